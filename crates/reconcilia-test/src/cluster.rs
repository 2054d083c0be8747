//! The cluster that tests run against.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use anyhow::{Context, anyhow, bail, ensure};
use k8s_openapi::{
    api::core::v1::Namespace, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, Config,
    api::{ObjectMeta, PostParams},
    config::Kubeconfig,
};
use reconcilia::{Key, KubeObject, Operator, Options};
use serde_json::Value;

use crate::{
    Running, account,
    control_plane::{Backup, ControlPlane},
    crds, eventually, is_ready,
    programs::find,
    webhooks::{self, Converter},
};

const EXISTING: &str = "RECONCILIA_TEST_KUBECONFIG";

/// A real API server. Its processes and files go when it is dropped, or when the test's process ends in any way.
///
/// The programs come from `KUBEBUILDER_ASSETS`, `PATH` or the cache, and are otherwise installed from conda-forge.
/// `RECONCILIA_TEST_KUBERNETES` picks a version from there.
pub struct Cluster {
    kubeconfig: PathBuf,
    converters: tokio::sync::Mutex<Vec<Converter>>,
    plane: Option<ControlPlane>,
}

pub(crate) async fn client_from(kubeconfig: &Path) -> anyhow::Result<Client> {
    Ok(config_from(kubeconfig).await?.try_into()?)
}

async fn config_from(kubeconfig: &Path) -> anyhow::Result<Config> {
    let file = Kubeconfig::read_from(kubeconfig).with_context(|| format!("cannot read {}", kubeconfig.display()))?;
    let mut config = Config::from_custom_kubeconfig(file, &Default::default()).await?;
    config.default_retry = false;
    Ok(config)
}

impl Cluster {
    /// The cluster that the tests of this process share. Each test should keep to namespaces of its own.
    ///
    /// If `RECONCILIA_TEST_KUBECONFIG` names a kubeconfig, that cluster is used. `KUBECONFIG` is never read.
    pub fn shared() -> anyhow::Result<&'static Self> {
        static SHARED: OnceLock<Result<Cluster, String>> = OnceLock::new();
        let start = || match std::env::var_os(EXISTING).filter(|path| !path.is_empty()) {
            Some(path) => {
                Ok(Self { kubeconfig: std::path::absolute(path)?, converters: Default::default(), plane: None })
            }
            None => tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(Self::start(&[])),
        };
        // The caller may be inside a runtime, which cannot block on another.
        let started = SHARED.get_or_init(|| match std::thread::spawn(start).join() {
            Ok(started) => started.map_err(|error| format!("{error:#}")),
            Err(_) => Err("starting the control plane panicked".into()),
        });
        started.as_ref().map_err(|error| anyhow!("{error}"))
    }

    /// A control plane of the caller's own, with further flags for kube-apiserver.
    pub async fn start(api_server_flags: &[String]) -> anyhow::Result<Self> {
        let plane = ControlPlane::start(api_server_flags).await?;
        Ok(Self { kubeconfig: plane.kubeconfig(), converters: Default::default(), plane: Some(plane) })
    }

    /// Starts kube-controller-manager, once: garbage collection, namespace deletion, Deployments and so on.
    ///
    /// Install CRDs first. The garbage collector takes up to 30 s to notice later ones.
    pub fn start_controllers(&self) -> anyhow::Result<()> {
        self.plane.as_ref().map_or(Ok(()), ControlPlane::start_controllers)
    }

    /// Saves what etcd holds. The cluster must come from [`start`](Self::start).
    pub fn back_up(&self) -> anyhow::Result<Backup> {
        self.own_plane()?.back_up()
    }

    /// Stops the control plane, puts a backup in place, and waits until it is up again, at the same address.
    ///
    /// resourceVersions go back too. Whatever else uses this cluster is struck, so do not restore the shared one.
    pub async fn restore(&self, backup: &Backup) -> anyhow::Result<()> {
        self.own_plane()?.restore(backup).await
    }

    fn own_plane(&self) -> anyhow::Result<&ControlPlane> {
        self.plane.as_ref().with_context(|| format!("the cluster comes from {EXISTING}, so its etcd is out of reach"))
    }

    /// An administrator's kubeconfig.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// An administrator's client. It belongs to the tokio runtime that asks for it.
    pub async fn client(&self) -> anyhow::Result<Client> {
        client_from(&self.kubeconfig).await
    }

    /// A `kubectl` command for this cluster.
    pub fn kubectl(&self) -> anyhow::Result<Command> {
        let mut kubectl = Command::new(find("kubectl")?);
        kubectl.arg("--kubeconfig").arg(&self.kubeconfig).arg("--cache-dir=");
        Ok(kubectl)
    }

    /// Makes a new namespace, labelled `reconcilia.dev/test=true`, and returns its name.
    pub async fn namespace(&self) -> anyhow::Result<String> {
        let name = format!("test-{:08x}", fastrand::u32(..));
        create_namespace(&self.client().await?, &name).await?;
        Ok(name)
    }

    /// Installs or updates CRDs, and waits until they are served.
    pub async fn install(&self, crds: &[CustomResourceDefinition]) -> anyhow::Result<()> {
        let client = self.client().await?;
        for crd in crds {
            crds::install(&client, crd).await?;
        }
        Ok(())
    }

    /// Installs an operator's CRDs, and runs it on the primaries in `namespace`.
    ///
    /// It has only the permissions that `manifests` gives it, so one that it fails to declare fails the test. Its
    /// webhooks are in force when this returns: admission for this namespace alone, and conversion from then on.
    pub async fn run(&self, operator: Operator, namespace: &str) -> anyhow::Result<Running> {
        if let Some(kind) = operator.primaries().find(|kind| !kind.is_namespaced()) {
            bail!("{kind} is cluster-scoped, so a namespace cannot keep this test apart; use `run_labelled`");
        }
        let mut options = Options::default();
        options.watch_namespaces = vec![namespace.into()];
        self.run_installed(operator, namespace, options).await
    }

    /// The same, on the primaries of the whole cluster that have the label `test` with `namespace` as its value.
    pub async fn run_labelled(&self, operator: Operator, namespace: &str) -> anyhow::Result<Running> {
        let mut options = Options::default();
        options.selector = format!("test={namespace}");
        self.run_installed(operator, namespace, options).await
    }

    async fn run_installed(
        &self,
        mut operator: Operator,
        namespace: &str,
        mut options: Options,
    ) -> anyhow::Result<Running> {
        (options.instance, options.lease_namespace) = (namespace.into(), Some(namespace.into()));
        let mut manifests = operator.manifests("none", namespace, &options)?;
        self.install_with_conversion(&mut operator).await?;
        for configuration in manifests.iter_mut().filter(|object| webhooks::is_configuration(object)) {
            webhooks::confine(configuration, namespace, &options);
        }
        self.run_under(manifests, operator, namespace, options).await
    }

    /// Runs an operator with the rights and the webhooks among its `manifests`. Its CRDs must be installed.
    pub(crate) async fn run_under(
        &self,
        mut manifests: Vec<Value>,
        operator: Operator,
        namespace: &str,
        mut options: Options,
    ) -> anyhow::Result<Running> {
        let (client, mut configurations) = (self.client().await?, Vec::new());
        for configuration in manifests.iter_mut().filter(|object| webhooks::is_configuration(object)) {
            webhooks::add_probe(configuration, namespace);
            configurations.push(configuration.clone());
        }
        let mut config = config_from(&self.kubeconfig).await?;
        config.auth_info.impersonate = Some(account::install(&client, namespace, manifests).await?);
        if !configurations.is_empty() {
            config.default_namespace = namespace.into();
            webhooks::on_loopback(&mut options);
        }
        let running = Running::start(operator, config.try_into()?, options);
        for configuration in &configurations {
            webhooks::wait_until_in_force(&client, configuration, namespace).await?;
        }
        Ok(running)
    }

    /// An operator whose CRDs differ from those of an earlier one takes their conversion over.
    async fn install_with_conversion(&self, operator: &mut Operator) -> anyhow::Result<()> {
        let crds = operator.crds();
        let Some(converting) = operator.__take_conversion() else { return self.install(&crds).await };
        let mut converters = self.converters.lock().await;
        self.install(&crds).await?;
        let mut converted = crds.iter().filter(|crd| crds::has_webhook(crd));
        if !converted.all(|crd| converters.iter().any(|converter| converter.crds.contains(crd))) {
            converters
                .retain(|it| it.crds.iter().all(|old| crds.iter().all(|new| new.metadata.name != old.metadata.name)));
            let mut config = config_from(&self.kubeconfig).await?;
            config.default_namespace = self.namespace().await?;
            converters.push(Converter::start(converting, config, &self.client().await?).await?);
        }
        Ok(())
    }

    /// Waits until `object` is `Ready` for its current generation, and returns it. A failure shows its status.
    pub async fn ready<K: KubeObject>(&self, object: &K) -> anyhow::Result<K> {
        let (client, key) = (self.client().await?, Key::of(object));
        let path = format!("{}/{}", K::url_path(&(), key.namespace()), key.name());
        let found = parking_lot::Mutex::new(Value::Null);
        let holds = async || {
            let now: Value = client.request(http::Request::get(&path).body(Vec::new())?).await?;
            ensure!(is_ready(&now), "its status is {:#}", now["status"]);
            *found.lock() = now;
            Ok(true)
        };
        eventually(&format!("{} {key} is ready", K::kind(&())), holds).await?;
        Ok(serde_json::from_value(found.into_inner())?)
    }
}

pub(crate) async fn create_namespace(client: &Client, name: &str) -> anyhow::Result<()> {
    let labels = Some([("reconcilia.dev/test".into(), "true".into())].into());
    let namespace = Namespace {
        metadata: ObjectMeta { name: Some(name.into()), labels, ..Default::default() },
        ..Default::default()
    };
    Api::all(client.clone()).create(&PostParams::default(), &namespace).await?;
    Ok(())
}
