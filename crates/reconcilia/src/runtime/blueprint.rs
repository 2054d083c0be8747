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
    ownership::Identity,
};

pub(crate) struct Blueprint {
    pub kind: Kind,
    pub declared: Declaration,
    pub settings: Settings,
    pub handlers: Box<dyn Handlers>,
}

impl Blueprint {
    /// Puts the primaries' kind where `DynamicPrimary` stands for it, and adds the mistakes that lie in how the parts are combined.
    pub fn new(kind: Kind, declared: Declaration, mut settings: Settings, handlers: Box<dyn Handlers>) -> Self {
        let kind = settings.kind.clone().unwrap_or(kind);
        let of_sources = settings.sources.iter_mut().map(|source| &mut source.kind);
        for other in of_sources.chain(settings.indexes.iter_mut().map(|index| &mut index.kind)) {
            *other = other.or_of_primaries(&kind).clone();
        }
        let mut refuse = |is_wrong: bool, why: String| settings.mistakes.extend(is_wrong.then_some(why));
        refuse(
            kind.is_dynamic_primary(),
            "a reconciler of `DynamicPrimary` must name its kind, with `Setup::kind`".into(),
        );
        for node in &declared.nodes {
            let why = format!("{}: `DynamicPrimary` is for primaries; use `dynamic` or `observe_mixed`", node.line);
            refuse(node.kind().is_some_and(Kind::is_dynamic_primary), why);
        }
        refuse(
            settings.finalize_when.is_some() && declared.needs_finalizer(),
            format!(
                "nothing is made for a {kind} that lacks the finalizer, so `finalize_when` allows only nodes that are observed or `garbage_collected`"
            ),
        );
        Self { kind, declared, settings, handlers }
    }

    pub fn mistakes(&self) -> impl Iterator<Item = &String> {
        self.declared.mistakes.iter().chain(&self.settings.mistakes)
    }

    /// The names under which it writes, in an installation that has these.
    pub fn identity(&self, installation: &Identity) -> Identity {
        let Settings { name, field_manager, former_field_managers, .. } = &self.settings;
        let own = name.as_ref().map(|name| format!("{}.{name}", installation.operator));
        Identity {
            manager: field_manager.clone(),
            former_managers: former_field_managers.clone(),
            ..Identity::new(own.as_ref().unwrap_or(&installation.operator), &installation.instance)
        }
    }

    /// Whether any of its primaries does.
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
