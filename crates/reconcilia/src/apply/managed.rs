//! Runs a node of Kubernetes objects: claims them, takes each to its desired state, and sums up their readiness.

use std::sync::Arc;

use anyhow::{Context, bail};
use futures::{StreamExt, stream};
use serde_json::Value;

use super::{
    applier::CONFLICT_TRIES,
    declaration::Managed,
    dependents::CONCURRENCY,
    hook::{Env, call},
    inbox::Ticket,
    pass::{Output, Pass},
    removal::remove_object,
};
use crate::{
    cluster::ApiError,
    failure::{Failure, Retry},
    object::Object,
    ownership::ObjectId,
    plan::{Action, DeleteOptions, Desired, OnImmutable, Ownership, Progress, Target, readiness},
};

enum Applied {
    Live(Arc<Object>),
    /// It can be made again once it is gone. This says what that waits for.
    Terminating(String),
}

/// How one try at an object ended.
enum Attempt {
    Ended(Applied),
    /// The object is not as it was read.
    Outdated,
    /// It has been deleted, in order to be made again.
    Deleted,
}

pub(super) async fn desired_objects(pass: &Pass, managed: &Managed, env: &Env) -> anyhow::Result<Vec<Desired>> {
    let bodies = call(&managed.desired, env).await?;
    bodies.into_iter().map(|body| Desired::new(&managed.kind, &pass.inbox().key, body)).collect()
}

pub(super) async fn apply_objects(pass: &Pass, node: usize, managed: &Managed, env: &Env) -> Result<Progress, Failure> {
    let (kind, spec, owned) = (&managed.kind, &pass.nodes()[node], pass.owned());
    let all = desired_objects(pass, managed, env).await?;
    all.iter().for_each(|desired| pass.secrets.note(kind, || desired.body.clone()));
    pass.turn_to_claim(node).await;
    let retain = spec.retain || pass.inbox().retains();
    let (mut targets, mut results) = (Vec::new(), Vec::new());
    for claim in pass.update_plan(|plan| plan.claim(node, managed.cluster, kind, &all)) {
        match claim {
            Ok((address, desired)) => targets.push(Target {
                identity: &owned.identity,
                primary_kind: &owned.primary_kind,
                rules: &managed.rules,
                marker: pass.marker(node, ObjectId::new(kind, &address.key), retain),
                address,
                desired,
            }),
            Err(error) => results.push(Err(error)),
        }
    }

    let work: Vec<_> = targets.iter().map(|target| ObjectApply { pass, target, ticket: None }.run()).collect();
    let mut live = Vec::new();
    for (target, applied) in targets.iter().zip(stream::iter(work).buffered(CONCURRENCY).collect::<Vec<_>>().await) {
        results.push(match applied {
            Ok(Applied::Terminating(why)) => Ok(Progress::Waiting(why)),
            Ok(Applied::Live(object)) => {
                pass.secrets.note(kind, || object.value());
                let built_in = || readiness(kind, &if object.has_status { object.value() } else { Value::Null });
                let progress = spec.readiness(|| object.value(), built_in);
                live.push(object);
                progress.map(|progress| progress.of(&target.address)).with_context(|| target.address.to_string())
            }
            Err(error) => {
                live.extend(as_cached(pass, target));
                Err(error)
            }
        });
    }
    pass.set_output(node, Output::Objects(kind.clone(), live));
    Progress::of_all(results)
}

/// What there is of an object whose write has failed.
fn as_cached(pass: &Pass, target: &Target) -> Option<Arc<Object>> {
    let owned = pass.owned().owned(target.address.clone(), pass.owned().cached(&target.address)?)?;
    (owned.marker.owner == target.marker.owner).then_some(owned.object)
}

/// Takes one object to its desired state.
struct ObjectApply<'a> {
    pass: &'a Pass,
    target: &'a Target<'a>,
    /// This is set while the object may be ours without being in the cache. A failure leaves it unconfirmed.
    ticket: Option<Ticket>,
}

impl ObjectApply<'_> {
    async fn run(mut self) -> anyhow::Result<Applied> {
        let (owned, address) = (self.pass.owned(), &self.target.address);
        self.target.check_address(owned.targets.as_ref()).map_err(Retry::never)?;
        let mut live = owned.cached(address);
        for _ in 0..CONFLICT_TRIES {
            let attempt = match &live {
                None => self.create().await,
                Some(object) => Box::pin(self.update(object)).await,
            };
            live = match attempt {
                Ok(Attempt::Ended(applied)) => return Ok(applied),
                Ok(Attempt::Deleted) => None,
                Err(error) if !error.downcast_ref().is_some_and(ApiError::is_outdated) => return Err(error),
                Ok(Attempt::Outdated) | Err(_) => {
                    // It may be an object of ours that has lost its labels, which the read then takes out of the cache.
                    self.unconfirm();
                    owned.refresh(address).await?
                }
            };
        }
        bail!("cannot write {address}: it keeps changing")
    }

    fn unconfirm(&mut self) {
        self.ticket = Some(self.pass.inbox().post_unconfirmed(&self.target.address));
    }

    fn confirm(&mut self) {
        self.ticket.take().into_iter().for_each(|ticket| self.pass.inbox().confirm(ticket));
    }

    /// Returns the object afterwards, unless the server has removed it.
    async fn carry_out(&self, action: &Action) -> Result<Option<Arc<Object>>, ApiError> {
        Ok(self.pass.applier.executor.carry_out(&self.pass.inbox().key, action).await?.stored())
    }

    async fn create(&mut self) -> anyhow::Result<Attempt> {
        if self.pass.inbox().is_ending() {
            return Err(Retry::stale("the primary is being deleted"));
        }
        let action = self.target.create()?;
        self.unconfirm();
        let created = self.carry_out(&action).await;
        if !created.as_ref().is_err_and(|error| error.may_have_happened() || error.is_outdated()) {
            self.confirm();
        }
        Ok(ended(created?))
    }

    async fn check_ownership(&self, live: &Object) -> anyhow::Result<()> {
        match self.target.ownership(&live.meta())? {
            Ownership::Ours => Ok(()),
            Ownership::ToTakeOver => self.pass.check_bears_name().await,
        }
    }

    async fn update(&mut self, found: &Arc<Object>) -> anyhow::Result<Attempt> {
        let target = self.target;
        if let Err(error) = self.check_ownership(found).await {
            self.confirm();
            return Err(error);
        }
        let marked = match target.mark(found) {
            Some(action) => self.carry_out(&action).await?,
            None => Some(found.clone()),
        };
        let Some(live) = marked else { return Ok(Attempt::Outdated) };
        self.confirm();
        if live.deleting {
            let why = format!("{} is terminating, and will be made again", target.address);
            return Ok(Attempt::Ended(Applied::Terminating(why)));
        }
        let Some(action) = target.update(&live)? else { return Ok(ended(Some(live))) };
        match self.carry_out(&action).await {
            Err(error) if error.is_immutable() => match target.on_immutable() {
                OnImmutable::Recreate => self.delete(&live).await,
                OnImmutable::Report => Err(error.into()),
                OnImmutable::ReportWithAdvice => Err(anyhow::Error::from(error)
                    .context("an immutable field differs, and the node has no `recreate_if_immutable`")),
            },
            updated => Ok(ended(updated?)),
        }
    }

    async fn delete(&self, live: &Arc<Object>) -> anyhow::Result<Attempt> {
        let options = DeleteOptions { retain: false, foreground: self.target.rules.foreground };
        tracing::info!(node = self.target.marker.node, "an immutable field changed");
        Ok(match remove_object(self.pass, &self.target.as_owned(live), options).await? {
            Progress::Waiting(why) => Attempt::Ended(Applied::Terminating(why)),
            Progress::Done => Attempt::Deleted,
        })
    }
}

fn ended(stored: Option<Arc<Object>>) -> Attempt {
    stored.map_or(Attempt::Outdated, |object| Attempt::Ended(Applied::Live(object)))
}
