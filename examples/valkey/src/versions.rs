//! The first version of the API, and what an edit may not do.

use reconcilia::{Conversion, Review, Verdict, quantity_in_bytes};

use crate::api::Valkey;

mod v1alpha1 {
    use reconcilia::prelude::*;

    use crate::api::{ValkeyStatus, one};

    /// A Valkey leader and its replicas.
    #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
    #[kube(
        group = "examples.reconcilia.dev",
        version = "v1alpha1",
        kind = "Valkey",
        namespaced,
        status = "ValkeyStatus"
    )]
    pub struct ValkeySpec {
        /// An image with `valkey-server`, `valkey-cli` and `sh`.
        image: String,
        /// How many members there are, the leader included.
        #[serde(default = "one")]
        #[schemars(range(min = 0, max = 100))]
        size: i32,
    }
}

pub fn conversion() -> Conversion {
    Conversion::between::<v1alpha1::Valkey, Valkey>().rename("/spec/size", "/spec/replicas")
}

pub async fn validate(review: Review<Valkey>) -> anyhow::Result<Verdict> {
    let (storage, had) = (review.object.spec.storage, review.old.and_then(|old| old.spec.storage));
    let bytes = storage.as_ref().and_then(quantity_in_bytes);
    Ok(match had {
        _ if storage.is_some() && bytes.is_none() => {
            Verdict::allow().refuse("spec.storage", "must be a size such as 1Gi")
        }
        Some(had) if bytes < quantity_in_bytes(&had) => {
            Verdict::allow().refuse("spec.storage", format!("cannot be smaller than the {} that it is", had.0))
        }
        _ => Verdict::allow(),
    })
}
