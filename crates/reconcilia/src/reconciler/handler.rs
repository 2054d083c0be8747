//! Turns the author's typed functions into the untyped hooks that the runtime calls.

use std::sync::Arc;

use anyhow::Context as _;

use super::{context::Context, reconciler::Reconciler};
use crate::apply::{Env, Hook, Test};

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
