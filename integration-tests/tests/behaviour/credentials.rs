//! A CA, a client certificate or an exec plugin's answer changes under a running operator.

use std::{fs, path::PathBuf};

use k8s_openapi::jiff::Timestamp;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use reconcilia_test::Cluster;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::support::*;

/// Under this name the server shows the certificate that a test can replace.
const SERVER_NAME: &str = "rotating.test";
const ADMINISTRATORS: &str = "system:masters";

struct Authority(CertifiedIssuer<'static, KeyPair>);

struct Identity {
    certificate: String,
    key: String,
}

impl Authority {
    fn new() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.distinguished_name.push(DnType::CommonName, format!("authority {}", fastrand::u64(..)));
        Self(CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap())
    }

    /// An identity that serves for the server, and for a client in `group`.
    fn issue(&self, group: &str) -> Identity {
        let (mut parameters, key) =
            (CertificateParams::new([SERVER_NAME.into()]).unwrap(), KeyPair::generate().unwrap());
        parameters.distinguished_name.push(DnType::OrganizationName, group);
        Identity { certificate: parameters.signed_by(&key, &self.0).unwrap().pem(), key: key.serialize_pem() }
    }
}

/// The files of an API server and of its operator. The server reads its own again when they change.
struct Files(tempfile::TempDir);

impl Files {
    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.path("next"), text).unwrap();
        fs::rename(self.path("next"), self.path(name)).unwrap();
    }

    fn write_identity(&self, name: &str, identity: &Identity) {
        self.write(&format!("{name}.key"), &identity.key);
        self.write(&format!("{name}.crt"), &identity.certificate);
    }

    /// Sets what [`Self::plugin`] answers.
    fn write_answer(&self, identity: &Identity, lifetime: Option<Duration>) {
        let status = json!({
            "clientCertificateData": identity.certificate, "clientKeyData": identity.key,
            "expirationTimestamp": lifetime.map(|lifetime| Timestamp::now() + lifetime),
        });
        self.write("answer", json!({"kind": "ExecCredential", "status": status}).to_string());
    }

    /// A user whose plugin adds a line to the file `runs`, and waits for as long as the file `hold` exists.
    fn plugin(&self) -> Value {
        let script = r#"cd "$0"; echo >>runs; while [ -e hold ]; do touch held; sleep 0.1; done; cat answer"#;
        json!({"exec": {"command": "sh", "args": ["-c", script, self.0.path()]}})
    }
}

/// A plain relay or an HTTP proxy to the server, whose connections can be cut.
struct Relay {
    address: String,
    is_proxy: bool,
    connections: Arc<parking_lot::Mutex<JoinSet<anyhow::Result<()>>>>,
}

impl Relay {
    async fn start(cluster: &Cluster, is_proxy: bool) -> Self {
        let config: Value = serde_json::from_slice(&fs::read(cluster.kubeconfig()).unwrap()).unwrap();
        let server = config["clusters"][0]["cluster"]["server"].as_str().unwrap().replace("https://", "");
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Self { address: listener.local_addr().unwrap().to_string(), is_proxy, connections: Arc::default() };
        let connections = relay.connections.clone();
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                connections.lock().spawn(Self::carry(near, server.clone(), is_proxy));
            }
        });
        relay
    }

    async fn carry(near: TcpStream, server: String, is_proxy: bool) -> anyhow::Result<()> {
        let mut near = BufReader::new(near);
        if is_proxy {
            while near.read_line(&mut String::new()).await? > "\r\n".len() {}
            near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        }
        copy_bidirectional(&mut near, &mut TcpStream::connect(server).await?).await?;
        Ok(())
    }

    fn cut(&self) {
        self.connections.lock().abort_all();
    }

    /// With a proxy, the kubeconfig names a server where there is none, so that there is no way around the proxy.
    fn kubeconfig(&self, user: &Value) -> String {
        let mut cluster = json!({"certificate-authority": "ca.crt", "tls-server-name": SERVER_NAME});
        cluster["server"] = json!(format!("https://{}", if self.is_proxy { "127.0.0.1:0" } else { &self.address }));
        cluster["proxy-url"] = json!(self.is_proxy.then(|| format!("http://{}", self.address)));
        let config = json!({
            "current-context": "a", "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": cluster}], "users": [{"name": "a", "user": user}],
        });
        config.to_string()
    }
}

/// A cluster in which `authority` has signed the server's certificate and the files `client.crt` and `client.key`.
async fn start_cluster(authority: &Authority) -> (Cluster, Files) {
    let files = Files(tempfile::tempdir().unwrap());
    files.write("ca.crt", authority.0.pem());
    files.write("client-ca.crt", authority.0.pem());
    files.write_identity("server", &authority.issue("servers"));
    files.write_identity("client", &authority.issue(ADMINISTRATORS));
    let folder = files.0.path().display();
    let flags = [
        format!("--tls-sni-cert-key={folder}/server.crt,{folder}/server.key:{SERVER_NAME}"),
        format!("--client-ca-file={folder}/client-ca.crt"),
    ];
    let cluster = Cluster::start(&flags).await.unwrap();
    cluster.install(&tools::crds(&example("mirror")).unwrap()).await.unwrap();
    (cluster, files)
}

fn user_with_files() -> Value {
    json!({"client-certificate": "client.crt", "client-key": "client.key"})
}

async fn start_operator(t: &World<'_>, files: &Files, kubeconfig: String) -> Binary {
    files.write("kubeconfig", kubeconfig);
    let mut command = t.command("mirror", &["run", "--leader-elect", "--lease-namespace", &t.home]);
    Binary::start(command.env("KUBECONFIG", files.path("kubeconfig")).env_remove("NO_PROXY").env_remove("no_proxy"))
        .await
}

/// Ends once both of the operator's clients have written: the one for its work, and the one for its Lease.
async fn works_and_leads(t: &World<'_>) {
    t.copied(MIRROR, &format!("m{}", fastrand::u32(..))).await;
    let renewed = async || t.here(LEASE, "").siblings("").await[0]["spec"]["renewTime"].clone();
    let before = renewed().await;
    until("the Lease is renewed", async || renewed().await != before).await;
}

/// Ends once the server has taken up its new files, so that it and a new client with the operator's files agree.
async fn server_has_rotated(files: &Files, relay: &Relay) {
    files.write("probe", relay.kubeconfig(&user_with_files()));
    let is_accepted = async || {
        let config = kube::Config::try_from(kube::config::Kubeconfig::read_from(files.path("probe"))?)?;
        Ok(kube::Client::try_from(config)?.list_core_api_versions().await.map(|_| true)?)
    };
    reconcilia_test::eventually("the server has read its new files", is_accepted).await.unwrap();
}

#[tokio::test]
async fn a_rotated_ca_file_is_picked_up_and_a_changed_kubeconfig_is_not() {
    let (cluster, files) = start_cluster(&Authority::new()).await;
    let direct = Relay::start(&cluster, false).await;
    for is_proxy in [false, true] {
        let (t, relay) = (World::in_cluster(&cluster).await, Relay::start(&cluster, is_proxy).await);
        let operator = start_operator(&t, &files, relay.kubeconfig(&user_with_files())).await;
        works_and_leads(&t).await;

        let elsewhere = Relay::start(&cluster, false).await;
        files.write("kubeconfig", elsewhere.kubeconfig(&user_with_files()));
        let next = Authority::new();
        files.write("ca.crt", next.0.pem());
        files.write_identity("server", &next.issue("servers"));
        server_has_rotated(&files, &direct).await;
        relay.cut();
        works_and_leads(&t).await;
        operator.readiness("200 OK").await;
        assert!(elsewhere.connections.lock().is_empty());
    }
}

#[tokio::test]
async fn files_that_are_damaged_leave_the_old_credentials_in_use_and_are_read_when_mended() {
    let authority = Authority::new();
    let (cluster, files) = start_cluster(&authority).await;
    let (t, relay) = (World::in_cluster(&cluster).await, Relay::start(&cluster, false).await);
    let operator = start_operator(&t, &files, relay.kubeconfig(&user_with_files())).await;
    works_and_leads(&t).await;

    let powerless = authority.issue("nobody");
    fs::remove_file(files.path("ca.crt")).unwrap();
    files.write("client.key", &powerless.key[..100]);
    operator.logs("ca.crt").await;
    operator.logs("client.key").await;
    relay.cut();
    works_and_leads(&t).await;

    // The server still accepts the old certificate, so only the change of the files can bring the new one in.
    files.write_identity("client", &powerless);
    operator.logs("is forbidden").await;
    assert!(!operator.process.stderr().contains(&powerless.key[30..60]));
}

#[tokio::test]
async fn a_client_certificate_that_the_server_refuses_is_replaced_and_fails_no_pass() {
    let mut authority = Authority::new();
    let (cluster, files) = start_cluster(&authority).await;
    let direct = Relay::start(&cluster, false).await;
    for (user, is_proxy) in [(user_with_files(), false), (files.plugin(), false), (files.plugin(), true)] {
        let (t, relay) = (World::in_cluster(&cluster).await, Relay::start(&cluster, is_proxy).await);
        files.write_answer(&authority.issue(ADMINISTRATORS), None);
        files.write("runs", "");
        let operator = start_operator(&t, &files, relay.kubeconfig(&user)).await;
        works_and_leads(&t).await;

        authority = Authority::new();
        files.write_identity("client", &authority.issue(ADMINISTRATORS));
        files.write_answer(&authority.issue(ADMINISTRATORS), None);
        files.write("client-ca.crt", authority.0.pem());
        server_has_rotated(&files, &direct).await;
        works_and_leads(&t).await;
        assert_eq!(operator.metric("controller_runtime_reconcile_errors_total", "").await, 0.0);
        // Both clients share one run at the start, and one after the refusal.
        let runs = fs::read_to_string(files.path("runs")).unwrap().lines().count();
        assert_eq!(runs, if user == files.plugin() { 2 } else { 0 });
    }
}

#[tokio::test]
async fn a_plugin_is_run_again_for_an_expiry_and_holds_nothing_up() {
    let (authority, soon) = (Authority::new(), Some(Duration::from_secs(3)));
    let (cluster, files) = start_cluster(&authority).await;
    let (t, relay) = (World::in_cluster(&cluster).await, Relay::start(&cluster, false).await);
    // The server accepts this certificate for ever, so only the expiry that the plugin states can replace it.
    files.write_answer(&authority.issue("nobody"), soon);
    let operator = start_operator(&t, &files, relay.kubeconfig(&files.plugin())).await;
    operator.readiness("is forbidden").await;
    files.write_answer(&authority.issue(ADMINISTRATORS), soon);
    works_and_leads(&t).await;

    files.write("hold", "");
    until("the plugin waits", async || files.path("held").exists()).await;
    works_and_leads(&t).await;
    assert!(!operator.process.stderr().contains("gave no answer"), "the operator has waited for the plugin");
    operator.process.signal("TERM").unwrap();
    assert!(operator.process.exited().await.unwrap().success());
}
