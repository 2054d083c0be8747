//! An operator for the benchmark of sharding. A Parcel says how long its pass waits, and how many ConfigMaps it has.

use std::{process::ExitCode, time::Duration};

use k8s_openapi::api::core::v1::ConfigMap;
use reconcilia::prelude::*;

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "bench.reconcilia.dev", version = "v1", kind = "Parcel", namespaced)]
struct ParcelSpec {
    wait: u32,
    parts: u8,
    seed: u32,
}

struct Parcels;

/// Each has 1 KiB of its own, which neither compresses nor is shared with another.
fn parts(parcel: &Parcel) -> Vec<ConfigMap> {
    let mut random = fastrand::Rng::with_seed(parcel.spec.seed.into());
    let part = |number| ConfigMap {
        metadata: meta(&parcel.namespace().unwrap_or_default(), &format!("{}-{number}", parcel.name_any())),
        data: Some([("payload".into(), (0..1024).map(|_| random.alphanumeric()).collect())].into()),
        ..ConfigMap::default()
    };
    (0..parcel.spec.parts).map(part).collect()
}

impl Reconciler for Parcels {
    type Primary = Parcel;

    fn dependents(&self, flow: &Workflow<Self>) {
        flow.many("parts", parts);
    }

    fn setup(&self, setup: &mut Setup<Self>) {
        // With more, the server on the same two cores would bound the work, and not the handlers.
        setup.concurrency(4);
    }

    async fn reconcile(&self, parcel: &Parcel, _: &Context<Parcel>) -> anyhow::Result<Outcome<Parcel>> {
        if parcel.spec.wait > 0 {
            tokio::time::sleep(Duration::from_millis(parcel.spec.wait.into())).await;
        }
        Ok(Outcome::done())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    Operator::new("parcels").crd::<Parcel>().reconcile(Parcels).main().await
}
