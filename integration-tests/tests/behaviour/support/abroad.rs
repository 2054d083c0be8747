//! A second control plane, and a wire to it that a test can cut.

use parking_lot::Mutex;
use reconcilia_test::Cluster;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::*;

/// One test's namespace in the second cluster, which has no controllers.
pub struct Abroad {
    pub t: World<'static>,
    pub wire: Wire,
}

impl Abroad {
    pub async fn new() -> Self {
        static SECOND: tokio::sync::OnceCell<Cluster> = tokio::sync::OnceCell::const_new();
        let start = async || {
            let cluster = bare_cluster().await;
            cluster.install(&operator(Script::<Widget>::new(&Journal::default())).crds()).await.unwrap();
            cluster
        };
        let cluster = SECOND.get_or_init(start).await;
        let server =
            inline_kubeconfig(cluster)["clusters"][0]["cluster"]["server"].as_str().unwrap().replace("https://", "");
        Self { t: World::in_cluster(cluster).await, wire: Wire::to(server).await }
    }

    /// It leads through the wire.
    pub fn kubeconfig(&self) -> Value {
        let mut config = inline_kubeconfig(self.t.cluster);
        config["clusters"][0]["cluster"]["server"] = json!(format!("https://{}", self.wire.address));
        config
    }
}

/// An administrator's, which names no file.
pub fn inline_kubeconfig(cluster: &Cluster) -> Value {
    tools::inline_kubeconfig(cluster).unwrap()
}

/// The Secret that registers a cluster, which is also the patch that changes its kubeconfig.
pub fn registration(kubeconfig: &Value) -> Value {
    json!({"metadata": {"labels": {"reconcilia.dev/cluster": "true"}}, "stringData": {"kubeconfig": kubeconfig.to_string()}})
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outage {
    Refusing,
    /// It takes connections, and passes nothing on.
    Silent,
}

/// Passes TCP on, from a port on loopback.
pub struct Wire {
    address: std::net::SocketAddr,
    /// The token ends the connections that are open.
    state: Arc<Mutex<(Option<Outage>, CancellationToken)>>,
    _accepting: AbortOnDropHandle<()>,
}

impl Wire {
    async fn to(server: String) -> Self {
        let (listener, state) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(Mutex::new((None, CancellationToken::new()))));
        let (address, current) = (listener.local_addr().unwrap(), state.clone());
        let accept = async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let ((outage, end), server) = (current.lock().clone(), server.clone());
                tokio::spawn(end.run_until_cancelled_owned(async move {
                    match outage {
                        Some(Outage::Refusing) => Ok(()),
                        Some(Outage::Silent) => std::future::pending().await,
                        None => {
                            let mut far = TcpStream::connect(server).await?;
                            near.set_nodelay(true).and(far.set_nodelay(true))?;
                            tokio::io::copy_bidirectional(&mut near, &mut far).await.map(drop)
                        }
                    }
                }));
            }
        };
        Self { address, state, _accepting: AbortOnDropHandle::new(tokio::spawn(accept)) }
    }

    pub fn set(&self, outage: Option<Outage>) {
        std::mem::replace(&mut *self.state.lock(), (outage, CancellationToken::new())).1.cancel();
    }
}
