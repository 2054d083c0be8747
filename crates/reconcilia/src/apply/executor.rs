//! The boundary between deciding and doing. All that a pass changes, anywhere, goes through an [`Executor`].

use std::sync::Arc;

use futures::future::BoxFuture;
use serde_json::Value;

use super::{
    external::{AnySpec, Claim, Found, System},
    hook::Call,
};
use crate::{
    cluster::{Answer, ApiError, Sender, Write},
    object::{Address, Key, Object},
    plan::{Action, Operation, ThingAction},
};

pub(super) type Request<'a, T> = BoxFuture<'a, Result<T, ApiError>>;

/// An external thing, with all that the author's methods need.
pub(crate) struct Thing<'a> {
    pub(super) system: &'a dyn System,
    pub(super) claim: &'a Claim,
    /// What is desired of it, unless it is being removed.
    pub(super) spec: Option<&'a AnySpec>,
    /// How it is, unless it is being created.
    pub(super) found: Option<Found<Value>>,
}

/// Each method that takes a `lane` acts for the primary of that name, which the write's echo then does not trigger.
pub(crate) trait Executor: Send + Sync {
    /// The client that the author's functions get.
    fn client(&self) -> &kube::Client;

    fn carry_out<'a>(&'a self, lane: &'a Key, action: &'a Action) -> Request<'a, Answer>;

    /// Returns the thing as it is afterwards, if it exists.
    fn carry_out_external<'a>(&'a self, action: ThingAction, thing: Thing<'a>) -> Call<'a, Option<Found<Value>>>;

    fn write<'a>(
        &'a self,
        lane: &'a Key,
        address: &'a Address,
        sender: Sender<'a>,
        write: Write<'a>,
    ) -> Request<'a, Answer>;

    /// The warnings that the server has attached to writes since the last call.
    fn take_warnings(&self) -> Vec<String>;

    /// Whether what is carried out really happens, so that an author's function could see it.
    fn takes_effect(&self) -> bool;

    /// Asks what bears the name of the primary whose state is `known`.
    fn read_primary<'a>(&'a self, address: &'a Address, known: &'a Arc<Object>) -> Request<'a, Option<Arc<Object>>>;

    fn write_primary<'a>(
        &'a self,
        address: &'a Address,
        known: &'a Arc<Object>,
        write: Write<'a>,
    ) -> Request<'a, Answer>;
}

/// Sends the writes that an action consists of. Each write to an existing object depends on the state that was read.
pub(super) async fn send(
    executor: &dyn Executor,
    lane: &Key,
    manager: &str,
    action: &Action,
) -> Result<Answer, ApiError> {
    let (address, sender) = (&action.address, Sender { manager, account: action.account.as_ref() });
    let guarded = |body: &Value, live: &Object| {
        let mut body = body.clone();
        live.guard(&mut body, &live.meta());
        body
    };
    match &action.operation {
        Operation::Create { body, by_apply: false } => executor.write(lane, address, sender, Write::Create(body)).await,
        Operation::Create { body, by_apply: true } => executor.write(lane, address, sender, Write::Apply(body)).await,
        Operation::Mark { live, patch } | Operation::Release { live, patch } => {
            executor.write(lane, address, sender, Write::Merge(&guarded(patch, live))).await
        }
        Operation::Update { live, first, body } => {
            let mut base = live.clone();
            if let Some(patch) = first {
                match executor.write(lane, address, sender, Write::Merge(&guarded(patch, live))).await? {
                    Answer::Stored(stored) => base = stored,
                    removed => return Ok(removed),
                }
            }
            executor.write(lane, address, sender, Write::Apply(&guarded(body, &base))).await
        }
        Operation::Delete { live, propagation } => {
            let version = live.meta().resource_version.clone();
            let delete = Write::Delete { uid: &live.uid, version: Some(&version), propagation: *propagation };
            executor.write(lane, address, sender, delete).await
        }
    }
}
