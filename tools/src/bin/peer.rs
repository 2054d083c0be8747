//! The benchmark's Rust peers of `mirror`: `peer tuned` on kube-runtime, and `peer floor`, a bare client.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, future::try_join_all};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, CustomResource, ResourceExt,
    api::{ListParams, ObjectMeta, Patch, PatchParams},
};
use kube_runtime::{
    Controller, WatchStreamExt,
    controller::{Action, Config},
    finalizer::{Event, finalizer},
    reflector::{self, ObjectRef, Store},
    watcher,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const FINALIZER: &str = "example.com/peer";
const OWNER: &str = "example.com/owner-uid";
const CONCURRENCY: usize = 16;

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(
    group = "examples.reconcilia.dev",
    version = "v1",
    kind = "Mirror",
    namespaced,
    status = "Value",
    schema = "disabled"
)]
struct MirrorSpec {
    targets: Vec<String>,
    data: Option<BTreeMap<String, String>>,
}

impl Mirror {
    fn api(&self, client: &Client) -> Api<Self> {
        Api::namespaced(client.clone(), &self.namespace().unwrap_or_default())
    }

    fn copy(&self) -> ConfigMap {
        let labels = Some([(OWNER.into(), self.uid().unwrap_or_default())].into());
        let annotations = Some([("example.com/namespace".into(), self.namespace().unwrap_or_default())].into());
        let metadata = ObjectMeta { name: Some(self.name_any()), labels, annotations, ..ObjectMeta::default() };
        ConfigMap { metadata, data: self.spec.data.clone(), ..ConfigMap::default() }
    }

    async fn report_ready(&self, client: &Client) -> kube::Result<()> {
        let generation = json!(self.metadata.generation);
        if self.status.as_ref().is_none_or(|status| status["observedGeneration"] != generation) {
            let ready =
                json!({"type": "Ready", "status": "True", "reason": "Reconciled", "observedGeneration": generation});
            let patch = json!({"status": {"observedGeneration": generation, "conditions": [ready]}});
            self.api(client).patch_status(&self.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
        }
        Ok(())
    }
}

fn maps(client: &Client, namespace: &str) -> Api<ConfigMap> {
    Api::namespaced(client.clone(), namespace)
}

async fn apply(mirror: &Mirror, client: &Client, copies: &Store<ConfigMap>) -> kube::Result<()> {
    let (name, copy, parameters) = (mirror.name_any(), Patch::Apply(mirror.copy()), PatchParams::apply("peer").force());
    let is_current = |target: &str| {
        copies.get(&ObjectRef::new(&name).within(target)).is_some_and(|live| live.data == mirror.spec.data)
    };
    let write = async |target: &String| maps(client, target).patch(&name, &parameters, &copy).await;
    try_join_all(mirror.spec.targets.iter().filter(|target| !is_current(target)).map(&write)).await?;
    mirror.report_ready(client).await
}

async fn clean_up(mirror: &Mirror, client: &Client) -> kube::Result<()> {
    let selector = ListParams::default().labels(&format!("{OWNER}={}", mirror.uid().unwrap_or_default()));
    let copies = Api::<ConfigMap>::all(client.clone()).list_metadata(&selector).await?;
    let delete =
        async |namespace: String, name: String| maps(client, &namespace).delete(&name, &Default::default()).await;
    try_join_all(copies.iter().map(|copy| delete(copy.namespace().unwrap_or_default(), copy.name_any())))
        .await
        .map(drop)
}

async fn tuned(client: Client) -> anyhow::Result<()> {
    let ((mirrors, mirror_writer), (copies, copy_writer)) = (reflector::store(), reflector::store());
    let primaries = watcher(Api::<Mirror>::all(client.clone()), watcher::Config::default()).default_backoff();
    let primaries =
        primaries.modify(|mirror| mirror.managed_fields_mut().clear()).reflect(mirror_writer).applied_objects();
    let dependents =
        watcher(Api::<ConfigMap>::all(client.clone()), watcher::Config::default().labels(OWNER)).default_backoff();
    let dependents = dependents.modify(|copy| copy.managed_fields_mut().clear()).reflect(copy_writer).touched_objects();
    let owner = |copy: ConfigMap| {
        Some(ObjectRef::new(&copy.name_any()).within(copy.annotations().get("example.com/namespace")?))
    };
    let reconcile = |mirror: Arc<Mirror>, context: Arc<(Client, Store<ConfigMap>)>| async move {
        let (client, copies) = &*context;
        let _ = copies.wait_until_ready().await;
        let handle = |event| async {
            match event {
                Event::Apply(mirror) => apply(&mirror, client, copies).await,
                Event::Cleanup(mirror) => clean_up(&mirror, client).await,
            }
            .map(|()| Action::await_change())
        };
        finalizer(&mirror.api(client), FINALIZER, mirror, handle).await
    };
    let controller = Controller::for_stream(primaries, mirrors).watches_stream(dependents, owner);
    let controller = controller.with_config(Config::default().concurrency(CONCURRENCY as u16));
    controller
        .run(reconcile, |_, _, _| Action::requeue(Duration::from_secs(1)), Arc::new((client, copies)))
        .for_each(async |_| {})
        .await;
    Ok(())
}

/// Sends only the writes that each state of a Mirror calls for. It watches no copy, and so repairs no drift.
async fn floor(client: Client) -> anyhow::Result<()> {
    let handle = async |mirror: Mirror| {
        let (name, api, targets, parameters) =
            (mirror.name_any(), mirror.api(&client), &mirror.spec.targets, PatchParams::default());
        let set_finalizers = async |names: &[&str]| {
            api.patch(&name, &parameters, &Patch::Merge(json!({"metadata": {"finalizers": names}}))).await
        };
        let observed = mirror.status.as_ref().and_then(|status| status["observedGeneration"].as_i64());
        if mirror.metadata.deletion_timestamp.is_some() {
            try_join_all(
                targets.iter().map(async |target| maps(&client, target).delete(&name, &Default::default()).await),
            )
            .await?;
            set_finalizers(&[]).await?;
        } else if mirror.finalizers().is_empty() {
            set_finalizers(&[FINALIZER]).await?;
            try_join_all(
                targets
                    .iter()
                    .map(async |target| maps(&client, target).create(&Default::default(), &mirror.copy()).await),
            )
            .await?;
            mirror.report_ready(&client).await?;
        } else if observed > Some(0) && observed < mirror.metadata.generation {
            let patch = Patch::Merge(json!({"data": mirror.spec.data}));
            try_join_all(
                targets.iter().map(async |target| maps(&client, target).patch(&name, &parameters, &patch).await),
            )
            .await?;
            mirror.report_ready(&client).await?;
        }
        kube::Result::<()>::Ok(())
    };
    let mirrors =
        watcher(Api::<Mirror>::all(client.clone()), watcher::Config::default()).default_backoff().applied_objects();
    let handled = mirrors.try_for_each_concurrent(CONCURRENCY, async |mirror| {
        // A Mirror that has vanished meanwhile is no reason to stop.
        let _ = handle(mirror).await;
        Ok(())
    });
    Ok(handled.await?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("tuned") => tuned(Client::try_default().await?).await,
        Some("floor") => floor(Client::try_default().await?).await,
        _ => anyhow::bail!("usage: peer tuned|floor"),
    }
}
