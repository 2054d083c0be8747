//! etcd, kube-apiserver and kube-controller-manager, on loopback.

use std::{
    fs,
    net::TcpListener,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, bail, ensure};
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PublicKeyData};
use serde_json::{Value, json};

use crate::{Process, cluster::client_from, eventually, process::Scratch, programs::find};

pub(crate) struct ControlPlane {
    controllers: Mutex<Option<Process>>,
    /// etcd and kube-apiserver, and how each is started.
    servers: Mutex<Vec<Process>>,
    commands: Mutex<[Command; 2]>,
    scratch: Scratch,
}

/// The content of a cluster at one moment, from [`Cluster::back_up`](crate::Cluster::back_up).
pub struct Backup(Scratch);

const DATA: &str = "etcd";

pub(crate) fn kubeconfig(cluster: Value, token: &str) -> String {
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "default"}}],
    });
    config.to_string()
}

/// A token that other users of this machine cannot guess.
pub(crate) fn token() -> anyhow::Result<String> {
    Ok(KeyPair::generate()?.der_bytes()[1..17].iter().map(|byte| format!("{byte:02x}")).collect())
}

impl ControlPlane {
    pub async fn start(flags: &[String]) -> anyhow::Result<Self> {
        let mut tries = 0;
        loop {
            let plane = Self::spawn(flags)?;
            match plane.ready().await {
                // Another process can take a port between our choosing it and the server's binding it.
                Err(error) if tries < 3 && format!("{error:#}").contains("address already in use") => tries += 1,
                result => return result.map(|()| plane),
            }
        }
    }

    fn spawn(flags: &[String]) -> anyhow::Result<Self> {
        let (etcd, api_server, scratch) = (find("etcd")?, find("kube-apiserver")?, Scratch::new()?);
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0"));
        let ports: Vec<u16> =
            listeners.into_iter().map(|bound| Ok(bound?.local_addr()?.port())).collect::<anyhow::Result<_>>()?;
        let (store, peer) = (format!("http://127.0.0.1:{}", ports[0]), format!("http://127.0.0.1:{}", ports[1]));
        write_credentials(&scratch, ports[2])?;

        let mut etcd = Command::new(etcd);
        etcd.args(["--data-dir", DATA, "--unsafe-no-fsync", "--listen-peer-urls", &peer]);
        etcd.args(["--listen-client-urls", &store, "--advertise-client-urls", &store]);
        let mut api_server = Command::new(api_server);
        api_server.args(["--etcd-servers", &store, "--secure-port", &ports[2].to_string()]).args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            // The server then reaches a Service through its endpoints, and never dials the Service's own address.
            "--enable-aggregator-routing=true",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=accounts.pub",
            "--service-account-signing-key-file=accounts.key",
            "--service-cluster-ip-range=10.96.0.0/16",
            // Without the controller manager, no namespace gets the ServiceAccount that this would ask for.
            "--disable-admission-plugins=ServiceAccount",
        ]);
        api_server.args(flags);
        let commands = Mutex::new([etcd, api_server]);
        let plane = Self { servers: Mutex::default(), commands, controllers: Mutex::default(), scratch };
        plane.start_servers().map(|()| plane)
    }

    fn start_servers(&self) -> anyhow::Result<()> {
        for command in &mut *self.commands.lock() {
            self.servers.lock().push(Process::start(command.current_dir(self.scratch.path()))?);
        }
        Ok(())
    }

    /// etcd's files are copied while it is frozen, so they are as after a crash.
    pub fn back_up(&self) -> anyhow::Result<Backup> {
        let (backup, servers) = (Scratch::new()?, self.servers.lock());
        let etcd = servers.first().context("etcd is not running")?;
        etcd.signal("STOP")?;
        let copied = copy_data(self.scratch.path(), backup.path());
        etcd.signal("CONT")?;
        copied.map(|()| Backup(backup))
    }

    pub async fn restore(&self, backup: &Backup) -> anyhow::Result<()> {
        let had_controllers = self.controllers.lock().take().is_some();
        self.servers.lock().clear();
        fs::remove_dir_all(self.scratch.path().join(DATA))?;
        copy_data(backup.0.path(), self.scratch.path())?;
        self.start_servers()?;
        self.ready().await?;
        if had_controllers { self.start_controllers() } else { Ok(()) }
    }

    async fn ready(&self) -> anyhow::Result<()> {
        let client = client_from(&self.kubeconfig()).await?;
        let ended = || self.servers.lock().iter().position(|server| server.status().is_some());
        let answers = async |path| anyhow::Ok(client.request_text(http::Request::get(path).body(Vec::new())?).await?);
        let is_up = async || {
            Ok(ended().is_some() || answers("/readyz").await.and(answers("/api/v1/namespaces/default").await).is_ok())
        };
        let waited = eventually("the API server is ready", is_up).await;
        if waited.is_ok() && ended().is_none() {
            return Ok(());
        }
        let culprit = ended().unwrap_or(1);
        let log = self.servers.lock()[culprit].stderr();
        let tail: Vec<_> = log.lines().skip(log.lines().count().saturating_sub(15)).collect();
        bail!("the control plane did not start:\n{}", tail.join("\n"))
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.scratch.path().join("kubeconfig")
    }

    pub fn start_controllers(&self) -> anyhow::Result<()> {
        let mut controllers = self.controllers.lock();
        if controllers.is_none() {
            let mut command = Command::new(find("kube-controller-manager")?);
            command.current_dir(self.scratch.path()).args([
                "--kubeconfig=kubeconfig",
                "--secure-port=0",
                "--leader-elect=false",
                "--kube-api-qps=200",
                "--kube-api-burst=400",
                "--service-account-private-key-file=accounts.key",
                "--root-ca-file=ca.crt",
                "--flex-volume-plugin-dir=volumes",
            ]);
            *controllers = Some(Process::start(&mut command)?);
        }
        Ok(())
    }
}

fn copy_data(from: &Path, to: &Path) -> anyhow::Result<()> {
    let copied = Command::new("cp").arg("-R").arg(from.join(DATA)).arg(to).status()?;
    ensure!(copied.success(), "cannot copy etcd's data");
    Ok(())
}

/// rustls refuses a CA's own certificate as a server's, so there is a CA and a leaf.
fn write_credentials(scratch: &Scratch, port: u16) -> anyhow::Result<()> {
    let (authority_key, server_key, accounts_key) = (KeyPair::generate()?, KeyPair::generate()?, KeyPair::generate()?);
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "test authority");
    // A Pod reaches the server at the first address of the service range.
    let server = CertificateParams::new(["127.0.0.1", "10.96.0.1", "localhost"].map(String::from))?;
    let server = server.signed_by(&server_key, &Issuer::from_params(&authority, &authority_key))?;
    let token = token()?;
    let cluster =
        json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": scratch.path().join("ca.crt")});
    let files = [
        ("ca.crt", authority.self_signed(&authority_key)?.pem()),
        ("server.crt", server.pem()),
        ("server.key", server_key.serialize_pem()),
        ("accounts.key", accounts_key.serialize_pem()),
        ("accounts.pub", accounts_key.public_key_pem()),
        ("tokens.csv", format!("{token},admin,admin,system:masters\n")),
        ("kubeconfig", kubeconfig(cluster, &token)),
    ];
    files
        .iter()
        .try_for_each(|(name, text)| fs::write(scratch.path().join(name), text))
        .context("cannot write credentials")
}
