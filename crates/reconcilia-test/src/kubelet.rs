//! A stand-in for the kubelet and for a provisioner of volumes. It runs nothing, and only writes statuses.

use std::{net::IpAddr, sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Namespace, PersistentVolume, PersistentVolumeClaim, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use reconcilia::{
    KubeObject,
    kube_runtime::{WatchStreamExt, reflector, watcher},
};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

/// What becomes of a Pod.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum PodFate {
    /// It is left as it is.
    Wait,
    /// It runs, and is ready.
    Ready,
    /// It runs, and is not ready.
    Unready,
    /// It ends well, with this termination message.
    Succeed(String),
    /// It ends badly, with this termination message.
    Fail(String),
}

impl PodFate {
    /// A Pod that would be restarted becomes ready, and any other succeeds.
    pub fn usual(pod: &Pod) -> Self {
        let policy = pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref());
        if matches!(policy, None | Some("Always")) { Self::Ready } else { Self::Succeed(String::new()) }
    }
}

type Rule<K, T> = Arc<dyn Fn(&K) -> T + Send + Sync>;

/// Makes Pods ready, ends those of Jobs, and binds and grows claims, as a test says.
///
/// The rules are asked again and again until a Pod has ended, so their answers may change. A Pod waits for its claims and
/// its scheduling gates. The cluster's controllers must run, since they make the Pods and finish the binding.
///
/// ```no_run
/// # use reconcilia_test::{Cluster, Kubelet, PodFate};
/// # async fn test(cluster: &Cluster, namespace: &str) -> anyhow::Result<()> {
/// cluster.start_controllers()?;
/// let is_migration = |name: &Option<String>| name.as_ref().is_some_and(|name| name.starts_with("migrate-"));
/// let _kubelet = Kubelet::new()
///     .pods(move |pod| if is_migration(&pod.metadata.name) { PodFate::Fail("no".into()) } else { PodFate::usual(pod) })
///     .start(cluster.client().await?, namespace);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Kubelet {
    fate: Rule<Pod, PodFate>,
    address: Rule<Pod, Option<IpAddr>>,
    provides: Rule<PersistentVolumeClaim, bool>,
}

/// The stand-in stops when this is dropped.
#[must_use]
pub struct RunningKubelet {
    _task: AbortOnDropHandle<()>,
}

impl Default for Kubelet {
    fn default() -> Self {
        Self { fate: Arc::new(PodFate::usual), address: Arc::new(|_| None), provides: Arc::new(|_| true) }
    }
}

impl Kubelet {
    /// One under which everything goes well.
    pub fn new() -> Self {
        Self::default()
    }

    /// Says what becomes of each Pod.
    pub fn pods(self, fate: impl Fn(&Pod) -> PodFate + Send + Sync + 'static) -> Self {
        Self { fate: Arc::new(fate), ..self }
    }

    /// Gives a Pod that starts an address, where the test may serve in its place. By default it gets none.
    pub fn addresses(self, address: impl Fn(&Pod) -> Option<IpAddr> + Send + Sync + 'static) -> Self {
        Self { address: Arc::new(address), ..self }
    }

    /// Says whether a claim gets what it asks for. If not, it stays pending, or stays at the size that it has.
    pub fn claims(self, provides: impl Fn(&PersistentVolumeClaim) -> bool + Send + Sync + 'static) -> Self {
        Self { provides: Arc::new(provides), ..self }
    }

    /// Serves one namespace. The volumes that it makes go with that namespace.
    pub fn start(self, client: Client, namespace: &str) -> RunningKubelet {
        RunningKubelet { _task: AbortOnDropHandle::new(tokio::spawn(self.serve(client, namespace.into()))) }
    }

    async fn serve(self, client: Client, namespace: String) {
        let (pod_api, claim_api) = (
            Api::<Pod>::namespaced(client.clone(), &namespace),
            Api::<PersistentVolumeClaim>::namespaced(client, &namespace),
        );
        let ((pods, watch_pods), (claims, watch_claims)) = (follow(pod_api.clone()), follow(claim_api.clone()));
        let serve = async {
            loop {
                tokio::time::sleep(Duration::from_millis(20)).await;
                let claims = claims.state();
                // Whatever is refused, such as a write to a state that the watch has yet to replace, is tried again.
                for claim in claims.iter().filter(|it| it.metadata.deletion_timestamp.is_none() && (self.provides)(it))
                {
                    let _ = provide(&claim_api, claim).await;
                }
                for pod in pods.state().iter().filter(|pod| can_run(pod, &claims)) {
                    if let Some(status) = self.next_status(pod) {
                        let _ = set_status(&pod_api, &**pod, status).await;
                    }
                }
            }
        };
        tokio::join!(watch_pods, watch_claims, serve);
    }

    fn next_status(&self, pod: &Pod) -> Option<Value> {
        let (fate, old) = ((self.fate)(pod), json!(pod.status));
        let now = format!("{:.0}", reconcilia::jiff::Timestamp::now());
        let end = |code: u8, message| json!({"terminated": {"exitCode": code, "message": message, "finishedAt": now}});
        let (phase, state) = match &fate {
            PodFate::Wait => return None,
            PodFate::Ready | PodFate::Unready => ("Running", json!({"running": {}})),
            PodFate::Succeed(message) => ("Succeeded", end(0, message)),
            PodFate::Fail(message) => ("Failed", end(1, message)),
        };
        let is_ready = fate == PodFate::Ready;
        if old["phase"] == phase && old["containerStatuses"][0]["ready"] == is_ready {
            return None;
        }
        let containers = pod.spec.iter().flat_map(|spec| &spec.containers).map(|it| {
            json!({"name": it.name, "image": it.image, "imageID": "", "ready": is_ready, "restartCount": 0, "state": state})
        });
        let ready =
            json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }, "lastTransitionTime": now});
        let mut status =
            json!({"phase": phase, "conditions": [ready], "containerStatuses": Vec::from_iter(containers)});
        if let Some(address) = old["podIP"].is_null().then(|| (self.address)(pod)).flatten() {
            (status["podIP"], status["podIPs"]) = (json!(address), json!([{"ip": address}]));
        }
        Some(status)
    }
}

fn follow<K: KubeObject + Clone + std::fmt::Debug>(api: Api<K>) -> (reflector::Store<K>, impl Future<Output = ()>) {
    let (store, writer) = reflector::store();
    (store, reflector(writer, watcher(api, watcher::Config::default()).default_backoff()).for_each(async |_| {}))
}

fn can_run(pod: &Pod, claims: &[Arc<PersistentVolumeClaim>]) -> bool {
    let Some(spec) = &pod.spec else { return false };
    let is_bound = |name: &str| claims.iter().any(|it| it.name_any() == name && json!(it.status)["phase"] == "Bound");
    let mut mounted = spec.volumes.iter().flatten().filter_map(|volume| volume.persistent_volume_claim.as_ref());
    !matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
        && pod.metadata.deletion_timestamp.is_none()
        && spec.scheduling_gates.as_ref().is_none_or(Vec::is_empty)
        && mounted.all(|mounted| is_bound(&mounted.claim_name))
}

async fn set_status<K: KubeObject + Clone + std::fmt::Debug>(api: &Api<K>, of: &K, status: Value) -> kube::Result<K> {
    let patch = json!({"metadata": {"resourceVersion": of.resource_version()}, "status": status});
    api.patch_status(&of.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await
}

async fn provide(api: &Api<PersistentVolumeClaim>, claim: &PersistentVolumeClaim) -> anyhow::Result<()> {
    let (spec, status, client) = (json!(claim.spec), json!(claim.status), api.clone().into_client());
    let capacity = &spec["resources"]["requests"];
    if status["phase"] == "Bound" && status["capacity"] != *capacity {
        set_status(api, claim, json!({"capacity": capacity})).await?;
    }
    let (volumes, name) =
        (Api::<PersistentVolume>::all(client.clone()), format!("claim-{}", claim.uid().unwrap_or_default()));
    if spec["volumeName"].is_string() || volumes.get_opt(&name).await?.is_some() {
        return Ok(());
    }
    let namespace = Api::<Namespace>::all(client).get(&claim.namespace().unwrap_or_default()).await?;
    let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": namespace.name_any(), "uid": namespace.uid()});
    let volume = json!({
        "metadata": {"name": name, "ownerReferences": [owner]},
        "spec": {
            "claimRef": {"namespace": namespace.name_any(), "name": claim.name_any(), "uid": claim.uid()},
            "capacity": capacity, "accessModes": spec["accessModes"], "volumeMode": spec["volumeMode"],
            "storageClassName": spec["storageClassName"], "hostPath": {"path": "/nonexistent"},
        },
    });
    volumes.create(&PostParams::default(), &serde_json::from_value(volume)?).await?;
    Ok(())
}
