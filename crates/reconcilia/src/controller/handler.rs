//! Turns the author's typed functions into the untyped hooks that the runtime calls.

use std::sync::Arc;

use anyhow::Context as _;
use futures::future::BoxFuture;

use super::{Cleanup, Context, Gone, Reconciler, outcome::Effects, reconciler::Written, visit::Visit};
use crate::{
    cluster::Reader,
    dependent::{Env, Hook, Test},
    object::{DecodeError, Kind, Object},
};

/// An async function of the reconciler, the primary and a context, which returns `anyhow::Result<T>`.
///
/// A method is one: `async fn tick(&self, primary: &P, cx: &Context<P>) -> anyhow::Result<T>`, passed as
/// `Self::tick`. So is an async closure that captures nothing. Shared state belongs in the reconciler.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler",
    note = "expected `async fn(&self, &Primary, &Context<Primary>) -> anyhow::Result<{T}>`",
    note = "its future must be `Send`, and an async closure must not capture anything"
)]
pub trait Handler<R: Reconciler, T, C = Context<<R as Reconciler>::Primary>>:
    AsyncFn(&R, &R::Primary, &C) -> anyhow::Result<T>
    + for<'a> sealed::Sends<'a, R, R::Primary, C, T>
    + Send
    + Sync
    + 'static
{
}

impl<F, R: Reconciler, T, C> Handler<R, T, C> for F where
    F: AsyncFn(&R, &R::Primary, &C) -> anyhow::Result<T>
        + for<'a> sealed::Sends<'a, R, R::Primary, C, T>
        + Send
        + Sync
        + 'static
{
}

pub(super) mod sealed {
    use futures::future::BoxFuture;

    /// `AsyncFn` cannot say that its future is `Send`. This can.
    pub trait Sends<'a, R, P, C, T> {
        fn start(&self, reconciler: &'a R, primary: &'a P, context: &'a C) -> BoxFuture<'a, anyhow::Result<T>>;
    }

    impl<'a, F, Fut, R: 'a, P: 'a, C: 'a, T> Sends<'a, R, P, C, T> for F
    where
        F: Fn(&'a R, &'a P, &'a C) -> Fut,
        Fut: Future<Output = anyhow::Result<T>> + Send + 'a,
    {
        fn start(&self, reconciler: &'a R, primary: &'a P, context: &'a C) -> BoxFuture<'a, anyhow::Result<T>> {
            Box::pin(self(reconciler, primary, context))
        }
    }
}

/// What an [`Env`] holds.
pub(super) struct Arguments<R: Reconciler> {
    pub reconciler: Arc<R>,
    pub primary: R::Primary,
    pub cx: Context<R::Primary>,
}

impl<R: Reconciler> Arguments<R> {
    pub fn of(env: &Env) -> anyhow::Result<&Self> {
        env.downcast_ref().context("a handler was called for another reconciler")
    }
}

/// A hook that calls `handler` and converts its result.
pub(super) fn hook<R: Reconciler, T: 'static, U: 'static>(
    handler: impl Handler<R, T>,
    convert: fn(T) -> anyhow::Result<U>,
) -> Hook<U> {
    Box::new(move |env| {
        let started = Arguments::<R>::of(env).map(|args| handler.start(&*args.reconciler, &args.primary, &args.cx));
        Box::pin(async move { convert(started?.await?) })
    })
}

pub(super) fn test<R: Reconciler, T>(
    function: impl Fn(&R, &R::Primary) -> anyhow::Result<T> + Send + Sync + 'static,
) -> Test<Env, T> {
    Box::new(move |env| Arguments::<R>::of(env).and_then(|args| function(&args.reconciler, &args.primary)))
}

/// A hook that calls a plain function.
pub(super) fn plain<R: Reconciler, T: Send + 'static>(
    function: impl Fn(&R::Primary) -> anyhow::Result<T> + Send + Sync + 'static,
) -> Hook<T> {
    Box::new(move |env| Box::pin(std::future::ready(Arguments::<R>::of(env).and_then(|args| function(&args.primary)))))
}

type Call<'a, T> = BoxFuture<'a, anyhow::Result<T>>;

/// A [`Reconciler`] without its types.
pub(super) trait Handlers: Send + Sync {
    fn written(&self) -> Written;
    fn bind(&self, visit: &Arc<Visit>, object: &Object, kind: &Kind) -> Result<Arc<Env>, DecodeError>;
    fn reconcile<'a>(&self, env: &'a Env) -> Call<'a, Effects>;
    fn on_error(&self, env: &Env, error: &anyhow::Error) -> anyhow::Result<Effects>;
    fn before_teardown<'a>(&self, env: &'a Env) -> Call<'a, Cleanup>;
    fn cleanup<'a>(&self, env: &'a Env) -> Call<'a, Cleanup>;
    fn gone<'a>(&self, env: &'a Env, reason: Gone) -> Call<'a, ()>;
    fn synced<'a>(&'a self, cache: &'a Reader) -> Call<'a, ()>;
}

pub(super) struct Typed<R>(pub Arc<R>);

fn with<'a, R: Reconciler, T: 'a, F: Future<Output = anyhow::Result<T>> + Send>(
    env: &'a Env,
    call: impl FnOnce(&'a R, &'a R::Primary, &'a Context<R::Primary>) -> F + Send + 'a,
) -> Call<'a, T> {
    Box::pin(crate::failure::guarded_async(async move {
        let Arguments { reconciler, primary, cx } = Arguments::<R>::of(env)?;
        call(reconciler, primary, cx).await
    }))
}

impl<R: Reconciler> Handlers for Typed<R> {
    fn written(&self) -> Written {
        Written::by::<R>()
    }

    fn bind(&self, visit: &Arc<Visit>, object: &Object, kind: &Kind) -> Result<Arc<Env>, DecodeError> {
        let primary = object.decode(kind)?;
        Ok(Arc::new(Arguments { reconciler: self.0.clone(), primary, cx: Context::new(visit.clone()) }))
    }

    fn reconcile<'a>(&self, env: &'a Env) -> Call<'a, Effects> {
        with(env, |this: &'a R, primary, cx| async { Ok(this.reconcile(primary, cx).await?.0) })
    }

    fn on_error(&self, env: &Env, error: &anyhow::Error) -> anyhow::Result<Effects> {
        let args = Arguments::<R>::of(env)?;
        crate::failure::guarded(|| Ok(self.0.on_error(&args.primary, error, &args.cx).0))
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
        Box::pin(crate::failure::guarded_async(async { self.0.synced(cache).await }))
    }
}
