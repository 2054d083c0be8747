//! One operator in four releases, which `RELEASE` chooses among. Its kind goes from `v1alpha1` to `v1`.
//!
//! | Release | Served | Stored |
//! |---|---|---|
//! | 1 | `v1alpha1` | `v1alpha1` |
//! | 2 | both | `v1alpha1` |
//! | 3 | both | `v1` |
//! | 4 | `v1` | `v1` |

use std::process::ExitCode;

use k8s_openapi::api::core::v1::ConfigMap;
use reconcilia::{Admission, Conversion, Review, Verdict, prelude::*};

mod v1alpha1 {
    use reconcilia::prelude::*;

    #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
    #[kube(group = "releases.reconcilia.dev", version = "v1alpha1", kind = "Pool", namespaced)]
    pub struct PoolSpec {
        pub size: u32,
    }
}

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "releases.reconcilia.dev", version = "v1", kind = "Pool", namespaced)]
struct PoolSpec {
    replicas: u32,
    tier: Option<String>,
}

fn summary(replicas: u32, tier: Option<&str>) -> ConfigMap {
    let text = format!("{replicas} {}", tier.unwrap_or("none"));
    ConfigMap { data: Some([("summary".into(), text)].into()), ..ConfigMap::default() }
}

struct FirstPools;

impl Reconciler for FirstPools {
    type Primary = v1alpha1::Pool;

    fn dependents(&self, flow: &Workflow<Self>) {
        flow.one("summary", |pool| summary(pool.spec.size, None));
    }
}

struct Pools;

impl Reconciler for Pools {
    type Primary = Pool;

    fn dependents(&self, flow: &Workflow<Self>) {
        flow.one("summary", |pool| summary(pool.spec.replicas, pool.spec.tier.as_deref()));
    }
}

async fn validate(review: Review<Pool>) -> anyhow::Result<Verdict> {
    let is_zero = review.object.spec.replicas == 0;
    Ok(if is_zero { Verdict::allow().refuse("spec.replicas", "must not be 0") } else { Verdict::allow() })
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<ExitCode> {
    let release = std::env::var("RELEASE")?;
    let operator = Operator::new("pools").local_dependents().env("RELEASE", &release);
    let current = |operator: Operator| operator.crd::<Pool>().admission(Admission::validate(validate)).reconcile(Pools);
    let conversion = Conversion::between::<v1alpha1::Pool, Pool>().rename("/spec/size", "/spec/replicas");
    let operator = match &*release {
        "1" => operator.crd::<v1alpha1::Pool>().reconcile(FirstPools),
        "2" => current(operator).conversion(conversion).stored::<v1alpha1::Pool>(),
        "3" => current(operator).conversion(conversion).stored::<Pool>(),
        "4" => current(operator).stored::<Pool>(),
        other => anyhow::bail!("there is no release {other}"),
    };
    Ok(operator.main().await)
}
