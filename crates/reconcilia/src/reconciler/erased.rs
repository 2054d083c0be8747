//! Turns a reconciler into the untyped blueprint that the runtime runs.

use std::sync::Arc;

use super::{
    builders::{Setup, Workflow},
    context::Context,
    handler::Arguments,
    reconciler::{Reconciler, written},
};
use crate::{
    apply::{Call, Env},
    cluster::Reader,
    failure::{guarded, guarded_async},
    object::{DecodeError, Kind, Object},
    runtime::{Backend, Blueprint, Cleanup, Effects, Gone, Handlers, Written},
};

pub(crate) fn blueprint<R: Reconciler>(reconciler: R) -> Blueprint {
    let reconciler = Arc::new(reconciler);
    let (declared, settings) = (Workflow::declared_by(&*reconciler), Setup::declared_by(&reconciler));
    Blueprint::new(Kind::of::<R::Primary>(), declared, settings, Box::new(Typed(reconciler)))
}

struct Typed<R>(Arc<R>);

fn with<'a, R: Reconciler, T: 'a, F: Future<Output = anyhow::Result<T>> + Send>(
    env: &'a Env,
    call: impl FnOnce(&'a R, &'a R::Primary, &'a Context<R::Primary>) -> F + Send + 'a,
) -> Call<'a, T> {
    Box::pin(guarded_async(async move {
        let Arguments { reconciler, primary, cx } = Arguments::<R>::of(env)?;
        call(reconciler, primary, cx).await
    }))
}

impl<R: Reconciler> Handlers for Typed<R> {
    fn written(&self) -> Written {
        written::<R>()
    }

    fn bind(&self, backend: Arc<dyn Backend>, primary: &Object) -> Result<Arc<Env>, DecodeError> {
        let primary = primary.decode(&Kind::of::<R::Primary>())?;
        Ok(Arc::new(Arguments { reconciler: self.0.clone(), primary, cx: Context::new(backend) }))
    }

    fn reconcile<'a>(&self, env: &'a Env) -> Call<'a, Effects> {
        with(env, |this: &'a R, primary, cx| async { Ok(this.reconcile(primary, cx).await?.0) })
    }

    fn on_error(&self, env: &Env, error: &anyhow::Error) -> anyhow::Result<Effects> {
        let args = Arguments::<R>::of(env)?;
        guarded(|| Ok(self.0.on_error(&args.primary, error, &args.cx).0))
    }

    fn before_teardown<'a>(&self, env: &'a Env) -> Call<'a, Cleanup> {
        with(env, R::before_teardown)
    }

    fn cleanup<'a>(&self, env: &'a Env) -> Call<'a, Cleanup> {
        with(env, R::cleanup)
    }

    fn gone<'a>(&self, env: &'a Env, reason: Gone) -> Call<'a, ()> {
        with(env, move |this: &'a R, last, cx| this.gone(last, reason, cx))
    }

    fn synced<'a>(&'a self, cache: &'a Reader) -> Call<'a, ()> {
        Box::pin(guarded_async(async { self.0.synced(cache).await }))
    }
}
