//! Keeps each key of each selected ConfigMap and Secret as a file. It sends no write to the cluster.

mod folder;

use std::{collections::BTreeMap, marker::PhantomData, path::PathBuf, process::ExitCode, sync::Arc};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use reconcilia::{KubeObject, Reader, prelude::*};

use self::folder::{Folder, Shelf};

trait Source: KubeObject {
    const SHELF: Shelf;

    fn files(&self) -> BTreeMap<&str, &[u8]>;
}

impl Source for ConfigMap {
    const SHELF: Shelf = Shelf { name: "configmap", private: false };

    fn files(&self) -> BTreeMap<&str, &[u8]> {
        let texts = self.data.iter().flatten().map(|(key, text)| (&**key, text.as_bytes()));
        texts.chain(self.binary_data.iter().flatten().map(|(key, bytes)| (&**key, &*bytes.0))).collect()
    }
}

impl Source for Secret {
    const SHELF: Shelf = Shelf { name: "secret", private: true };

    fn files(&self) -> BTreeMap<&str, &[u8]> {
        self.data.iter().flatten().map(|(key, bytes)| (&**key, &*bytes.0)).collect()
    }
}

struct Files<K>(Arc<Folder>, PhantomData<K>);

impl<K: Source> Reconciler for Files<K> {
    type Primary = K;

    async fn reconcile(&self, source: &K, _: &Context<K>) -> anyhow::Result<Outcome<K>> {
        self.0.store(K::SHELF, &Key::of(source), &source.files())?;
        Ok(Outcome::done())
    }

    async fn gone(&self, last: &K, _: Gone, _: &Context<K>) -> anyhow::Result<()> {
        self.0.remove(K::SHELF, &Key::of(last))
    }

    /// Removes the files of what went while this was not running.
    async fn synced(&self, cache: &Reader) -> anyhow::Result<()> {
        self.0.keep_only(K::SHELF, || cache.keys::<K>())
    }
}

#[derive(clap::Args, Default)]
struct Flags {
    /// Files go to `DIR/<namespace>/<configmap|secret>/<name>/<key>`
    #[arg(long, value_name = "DIR")]
    folder: PathBuf,
}

#[tokio::main]
async fn main() -> ExitCode {
    let operator = Operator::new("sidecar").observer().arg("--folder=/files").deployment(|deployment| {
        if let Some(pod) = &mut deployment.spec.template.spec {
            pod.volumes = serde_json::from_str(r#"[{"name": "files", "emptyDir": {"medium": "Memory"}}]"#).ok();
            pod.containers[0].volume_mounts =
                serde_json::from_str(r#"[{"name": "files", "mountPath": "/files"}]"#).ok();
        }
    });
    let finish = |operator: Operator, flags: Flags| {
        let folder = Arc::new(Folder::new(flags.folder)?);
        Ok(operator
            .reconcile(Files::<ConfigMap>(folder.clone(), PhantomData))
            .reconcile(Files::<Secret>(folder, PhantomData)))
    };
    operator.main_with(finish).await
}
