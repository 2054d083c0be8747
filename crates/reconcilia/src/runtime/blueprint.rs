//! All that an author has declared about one reconciler, without its types. It needs no cluster.

use std::sync::Arc;

use super::{
    backend::Backend,
    effects::{Cleanup, Effects, Gone},
    settings::Settings,
};
use crate::{
    apply::{Call, Declaration, Env},
    cluster::Reader,
    object::{DecodeError, Kind, Object},
};

pub(crate) struct Blueprint {
    pub kind: Kind,
    pub declared: Declaration,
    pub settings: Settings,
    pub handlers: Box<dyn Handlers>,
}

impl Blueprint {
    pub fn mistakes(&self) -> impl Iterator<Item = &String> {
        self.declared.mistakes.iter().chain(&self.settings.mistakes)
    }

    pub fn needs_finalizer(&self) -> bool {
        let written = self.handlers.written();
        self.declared.needs_finalizer() || written.cleanup || written.before_teardown
    }

    /// Whether it may have to remove a finalizer, if only an earlier release's.
    pub fn releases_finalizers(&self) -> bool {
        self.needs_finalizer() || !self.declared.former.is_empty() || !self.settings.former_finalizers.is_empty()
    }
}

/// The methods of a `Reconciler`. Each turns a panic into an error.
pub(crate) trait Handlers: Send + Sync {
    fn written(&self) -> Written;
    /// Decodes the primary, and puts it together with the other arguments of the author's functions.
    fn bind(&self, backend: Arc<dyn Backend>, primary: &Object) -> Result<Arc<Env>, DecodeError>;
    fn reconcile<'a>(&self, env: &'a Env) -> Call<'a, Effects>;
    fn on_error(&self, env: &Env, error: &anyhow::Error) -> anyhow::Result<Effects>;
    fn before_teardown<'a>(&self, env: &'a Env) -> Call<'a, Cleanup>;
    fn cleanup<'a>(&self, env: &'a Env) -> Call<'a, Cleanup>;
    fn gone<'a>(&self, env: &'a Env, reason: Gone) -> Call<'a, ()>;
    fn synced<'a>(&'a self, cache: &'a Reader) -> Call<'a, ()>;
}

/// Which of the optional hooks a reconciler has.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Written {
    pub before_teardown: bool,
    pub cleanup: bool,
    pub gone: bool,
}
