//! The trait that an author implements.

use std::{any::TypeId, marker::PhantomData, pin::Pin, task::Poll};

use super::{
    builders::{Setup, Workflow},
    context::Context,
    outcome::Outcome,
};
use crate::{
    cluster::Reader,
    object::KubeObject,
    runtime::{Cleanup, Gone, Written},
};

/// Every type has it. It is there for its message: about `type Primary` itself, the compiler names only kube's traits.
#[diagnostic::on_unimplemented(
    message = "`{K}` is not a Kubernetes object, so it cannot be the `Primary`",
    note = "for a custom resource, use the type that `#[kube(kind = \"…\")]` names (not its spec)"
)]
pub trait HasPrimary<K> {}

#[diagnostic::do_not_recommend]
impl<R, K: KubeObject> HasPrimary<K> for R {}

/// What to do about one kind of object. Every method is optional.
///
/// For one primary, no two handlers run at once. A handler that fails or panics is tried again with backoff, unless
/// its error is marked with [`Retry`](crate::Retry). The [crate's page](crate) has an example.
#[diagnostic::on_unimplemented(
    note = "implement `Reconciler` for it, with `type Primary` set to the kind to reconcile"
)]
pub trait Reconciler: HasPrimary<Self::Primary> + Sized + Send + Sync + 'static {
    /// The kind that is reconciled: custom or built-in, namespaced or cluster-scoped.
    ///
    /// For a custom resource it is the type that `#[kube(kind = "…")]` names, and not its spec.
    type Primary: KubeObject;

    /// Declares the dependents. Watches, ownership, the finalizer, readiness and RBAC follow from this.
    #[allow(unused_variables)]
    fn dependents(&self, flow: &Workflow<Self>) {}

    /// Declares timers, daemons and event sources, and changes the defaults.
    #[allow(unused_variables)]
    fn setup(&self, setup: &mut Setup<Self>) {}

    /// Runs in each pass after the dependents have been applied, also if some of them failed.
    #[allow(unused_variables)]
    fn reconcile(
        &self,
        primary: &Self::Primary,
        cx: &Context<Self::Primary>,
    ) -> impl Future<Output = anyhow::Result<Outcome<Self::Primary>>> + Send {
        async { Ok(Outcome::done()) }
    }

    /// Turns a failed pass into status. The pass is tried again whatever this returns.
    #[allow(unused_variables)]
    fn on_error(
        &self,
        primary: &Self::Primary,
        error: &anyhow::Error,
        cx: &Context<Self::Primary>,
    ) -> Outcome<Self::Primary> {
        Outcome::done()
    }

    /// Runs when deletion has begun and the dependents still exist: for a last backup, or a drain.
    ///
    /// Implementing it adds the finalizer.
    #[allow(unused_variables)]
    fn before_teardown(
        &self,
        primary: &Self::Primary,
        cx: &Context<Self::Primary>,
    ) -> impl Future<Output = anyhow::Result<Cleanup>> + Send {
        Absent(PhantomData)
    }

    /// Runs once the dependents are gone. Implementing it adds the finalizer, which stays until this is done.
    ///
    /// Once it is done for a uid, this process never calls it again. After a crash another process may.
    #[allow(unused_variables)]
    fn cleanup(
        &self,
        primary: &Self::Primary,
        cx: &Context<Self::Primary>,
    ) -> impl Future<Output = anyhow::Result<Cleanup>> + Send {
        Absent(PhantomData)
    }

    /// Runs once a primary has been deleted or has left, with its last known state, before any handler of a namesake.
    ///
    /// It needs no finalizer and no write permission. In return it misses what goes while no operator runs.
    #[allow(unused_variables)]
    fn gone(
        &self,
        last: &Self::Primary,
        reason: Gone,
        cx: &Context<Self::Primary>,
    ) -> impl Future<Output = anyhow::Result<()>> + Send {
        Absent(PhantomData)
    }

    /// Runs once, when every primary of the first full list has had its first pass, successful or not.
    ///
    /// With sharding it runs in each replica, when those of its own first buckets have. `cache` has all the primaries.
    #[allow(unused_variables)]
    fn synced(&self, cache: &Reader) -> impl Future<Output = anyhow::Result<()>> + Send {
        async { Ok(()) }
    }
}

/// The future of a hook that the author has not written.
///
/// A hook is told from its default by this type, so there is no flag beside it to forget.
struct Absent<T>(PhantomData<fn() -> T>);

impl<T: Default> Future for Absent<T> {
    type Output = anyhow::Result<T>;

    fn poll(self: Pin<&mut Self>, _: &mut std::task::Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(Ok(T::default()))
    }
}

/// Which of the optional hooks `R` has.
pub(super) fn written<R: Reconciler>() -> Written {
    type Cx<R> = Context<<R as Reconciler>::Primary>;
    fn is_written<R: Reconciler, T: 'static, F: Future<Output = anyhow::Result<T>> + 'static>(
        _: impl FnOnce(&'static R, &'static R::Primary, &'static Cx<R>) -> F,
    ) -> bool {
        TypeId::of::<F>() != TypeId::of::<Absent<T>>()
    }
    Written {
        before_teardown: is_written(R::before_teardown),
        cleanup: is_written(R::cleanup),
        gone: is_written(|this: &'static R, last, cx| this.gone(last, Gone::Deleted, cx)),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    #[test]
    fn a_written_hook_is_told_from_its_default() {
        struct Bare;
        impl Reconciler for Bare {
            type Primary = Pod;
        }
        struct Cleans;
        impl Reconciler for Cleans {
            type Primary = Pod;

            async fn cleanup(&self, _: &Pod, _: &Context<Pod>) -> anyhow::Result<Cleanup> {
                Ok(Cleanup::done())
            }
        }
        assert_eq!(written::<Bare>(), Written { before_teardown: false, cleanup: false, gone: false });
        assert_eq!(written::<Cleans>(), Written { before_teardown: false, cleanup: true, gone: false });
    }
}
