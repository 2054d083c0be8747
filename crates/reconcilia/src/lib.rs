//! Kubernetes operators that never leave an orphan or touch what is not their own.
//!
//! Implement [`Reconciler`], declare the dependents in its [`Workflow`], and hand it to an [`Operator`]. The
//! watches, the finalizer, ownership, drift repair, readiness, conditions and RBAC follow from that declaration.
//!
//! ```no_run
//! use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
//! use reconcilia::prelude::*;
//!
//! struct Greeter;
//!
//! impl Reconciler for Greeter {
//!     type Primary = Namespace;
//!
//!     fn dependents(&self, flow: &Workflow<Self>) {
//!         flow.one("greeting", |namespace| ConfigMap {
//!             metadata: meta(&namespace.name_any(), "greeting"),
//!             data: Some([("text".into(), "hello".into())].into()),
//!             ..ConfigMap::default()
//!         });
//!     }
//! }
//!
//! #[tokio::main]
//! async fn main() -> std::process::ExitCode {
//!     Operator::new("greeter").reconcile(Greeter).main().await
//! }
//! ```

// The layers, top to bottom. Imports point down.
mod opaque;

mod operator;

mod reconciler;

mod runtime;

mod apply;

mod cluster;

#[cfg(feature = "webhooks")]
mod conversion;

mod plan;

mod ownership;

mod object;

mod metrics;

mod failure;

mod environment;

mod signal;

mod json;

pub use {anyhow, clap, jiff, k8s_openapi, kube, kube_runtime, prometheus_client, schemars, serde, serde_json, tokio};

pub use self::{
    apply::{Check, Claim, External, Found, ListExternal, NodeName, NodeState, Report},
    cluster::{Reader, Watch},
    failure::Retry,
    object::{Allowance, DynamicPrimary, Key, Kind, KubeObject},
    operator::{Error, Operator, Options},
    ownership::{Operation, Run, RunState},
    plan::{Manifests, from_yaml, meta, quantity_in_bytes},
    reconciler::{
        Context, Daemon, Declared, Fixtures, Handler, Keys, Outcome, Reconciler, Rendered, Section, Setup, Step, Timer,
        Workflow, sort,
    },
    runtime::{Cleanup, Gone, Period, Trigger},
};
#[cfg(feature = "webhooks")]
pub use self::{
    conversion::Conversion,
    operator::{Admission, Review, Verdict},
};

/// What most operators need: `use reconcilia::prelude::*`.
pub mod prelude {
    pub use anyhow;
    pub use kube::{CustomResource, ResourceExt as _, core::ObjectMeta};
    pub use schemars::JsonSchema;
    pub use serde::{Deserialize, Serialize};

    pub use crate::{
        Check, Cleanup, Context, Daemon, Gone, Key, NodeName, Operator, Outcome, Period, Reconciler, Retry, Setup,
        Trigger, Watch, Workflow, meta,
    };
}
