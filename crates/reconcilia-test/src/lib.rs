//! Tests Kubernetes operators on a real API server.
//!
//! - [`Cluster`] starts etcd and kube-apiserver on loopback, once for all the tests of a process.
//! - [`Running`] runs an operator in the test's process, and [`Process`] runs its binary.
//! - [`Kubelet`] stands in for the nodes: Pods become ready, Jobs end and claims bind, as a test says.
//! - [`Proxy`] stands between the two, records requests and injects faults.
//! - [`Checker`] replays a [`Scenario`] with a crash at every write, and with lagging and broken watches.
//! - [`check_round_trips`] tries an operator's conversions on random objects.
//! - [`run_locally`] runs an operator for its author to try by hand.
//!
//! ```no_run
//! # use k8s_openapi::api::core::v1::ConfigMap;
//! # use reconcilia_test::{Cluster, eventually};
//! # async fn test(operator: reconcilia::Operator) -> anyhow::Result<()> {
//! let cluster = Cluster::shared()?;
//! let namespace = cluster.namespace().await?;
//! let _running = cluster.run(operator, &namespace).await?;
//!
//! let maps = kube::Api::<ConfigMap>::namespaced(cluster.client().await?, &namespace);
//! eventually("the greeting exists", async || Ok(maps.get_opt("greeting").await?.is_some())).await?;
//! # Ok(())
//! # }
//! ```

mod account;
mod checker;
mod cluster;
mod control_plane;
mod crds;
mod fetch;
mod kubelet;
mod local;
mod process;
mod programs;
mod proxy;
mod round_trips;
mod running;
mod wait;
mod webhooks;

pub use self::{
    checker::{Change, Checker, History, Scenario, Stage, Subject, Summary},
    cluster::Cluster,
    control_plane::Backup,
    kubelet::{Kubelet, PodFate, RunningKubelet},
    local::run_locally,
    process::Process,
    programs::{install, install_kubernetes},
    proxy::{Fault, Injection, Proxy, Request},
    round_trips::check_round_trips,
    running::Running,
    wait::{eventually, is_ready},
};
