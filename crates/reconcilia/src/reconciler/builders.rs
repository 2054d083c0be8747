//! The two builders that a reconciler is handed.
//!
//! `Reconciler` names these types and their methods name `Reconciler`, so the methods are in `workflow`, `setup`,
//! `sources` and `timers`.

use std::{cell::RefCell, marker::PhantomData, sync::Arc};

use crate::{apply::Declaration, runtime::Settings};

/// The graph of a primary's dependents. Each method adds a node.
///
/// A desired object's name and namespace default to the primary's. The methods that end in `_with` take a
/// [`Handler`](crate::Handler), which can be async, fail, and read the reconciler and the node's parents.
///
/// ```
/// # use k8s_openapi::api::{apps::v1::Deployment, core::v1::{ConfigMap, Service}};
/// # use reconcilia::{Reconciler, Workflow};
/// # struct Sites;
/// # fn deployment(_: &ConfigMap) -> Deployment { Deployment::default() }
/// # fn service(_: &ConfigMap) -> Service { Service::default() }
/// impl Reconciler for Sites {
///     type Primary = ConfigMap;
///
///     fn dependents(&self, flow: &Workflow<Self>) {
///         let pods = flow.one("pods", deployment).ignore("/spec/replicas");
///         flow.one("service", service).after(pods).when(|site| site.data.is_some());
///     }
/// }
/// ```
pub struct Workflow<R>(pub(super) RefCell<Declaration>, pub(super) PhantomData<fn(R)>);

/// The settings of one reconciler.
///
/// ```
/// # use std::time::Duration;
/// # use k8s_openapi::api::core::v1::Pod;
/// # use reconcilia::prelude::*;
/// # struct Probes;
/// impl Reconciler for Probes {
///     type Primary = Pod;
///
///     fn setup(&self, setup: &mut Setup<Self>) {
///         setup.selector("probe=true").also_trigger_on(Trigger::Annotations);
///         setup.timer("probe", Period::every(Duration::from_secs(30)), Self::probe);
///     }
/// }
///
/// impl Probes {
///     async fn probe(&self, pod: &Pod, _: &Context<Pod>) -> anyhow::Result<Outcome<Pod>> {
///         println!("probing {}", Key::of(pod));
///         Ok(Outcome::done())
///     }
/// }
/// ```
pub struct Setup<R> {
    pub(super) settings: Settings,
    pub(super) reconciler: Arc<R>,
}
