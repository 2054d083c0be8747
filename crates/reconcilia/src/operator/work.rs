//! What a replica does while it has a permit.

use std::{convert::Infallible, future::pending, pin::pin, sync::Arc};

use futures::{
    FutureExt,
    future::{BoxFuture, join_all, select_all},
};

use super::{controllers::Controllers, options::Options};
use crate::{
    cluster::{Permit, Share},
    object::Bucket,
    runtime,
};

pub(super) type Shutdown = BoxFuture<'static, ()>;

/// Work beside the controllers', which a standby does not do.
pub(super) type Duty = Box<dyn FnOnce(Permit) -> BoxFuture<'static, Infallible> + Send>;

/// A duty that one of the shards is enough for. The holder of the first bucket does it, and it must bear an overlap.
pub(super) fn for_one(
    share: Arc<Share>,
    duty: impl Fn(Permit) -> BoxFuture<'static, Infallible> + Send + Sync + 'static,
) -> Duty {
    let run = async move |permit: Permit| loop {
        share.served.until(|served| served.contain(Bucket::FIRST)).await;
        let running = duty(permit.clone());
        tokio::select! {
            biased;
            _ = share.served.until(|served| !served.contain(Bucket::FIRST)) => {}
            never = running => break never,
        }
    };
    Box::new(|permit| async move { run(permit).await }.boxed())
}

/// Runs the controllers until `shutdown`, and then lets them finish.
pub(super) async fn work(
    controllers: &Controllers,
    duties: Vec<Duty>,
    permit: &Permit,
    options: &Options,
    shutdown: &mut Shutdown,
) {
    let run = |controller: &Arc<_>| runtime::run(Arc::clone(controller), permit.clone()).boxed();
    let mut running = pin!(join_all(controllers.all.iter().map(run)));
    let duties = select_all(duties.into_iter().map(|duty| duty(permit.clone())).chain([pending().boxed()]));
    tokio::select! {
        biased;
        () = shutdown => {}
        _ = &mut running, if !controllers.all.is_empty() => return,
        (never, ..) = duties => match never {},
    }
    tracing::info!("shutting down");
    controllers.stop();
    if tokio::time::timeout(options.shutdown_deadline, running).await.is_err() {
        tracing::warn!("handlers that were still running at the deadline are aborted");
    }
}
