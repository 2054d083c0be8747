//! Takes one object to its desired state.

use std::{borrow::Cow, sync::Arc};

use anyhow::{anyhow, bail};
use serde_json::Value;

use super::{
    admission,
    applier::CONFLICT_TRIES,
    brake::{braked, count_repair},
    declaration::NodeSpec,
    finished_jobs,
    fitting::Fitting,
    history::{Futile, History},
    inbox::Ticket,
    marking::{depends_on_object, discreet, is_made_here, last_marker, marker_for, note_creation},
    pass::Pass,
    recreation::{check_not_put_back, give_up, make_way, restoration, return_of_fields},
    refusal::{Finding, Inquiry},
};
use crate::{
    cluster::ApiError,
    failure::Retry,
    object::Object,
    ownership::{Marker, RecordedRun},
    plan::{Action, Drift, Operation, Ownership, Progress, Target, Undoing, Update, drift, has_finished},
};

pub(super) enum Applied {
    Live(Arc<Object>),
    /// It is not as desired, and the repair is held back, for this reason.
    Braked(String),
    /// It can be made again once it is gone. This says what that waits for.
    Terminating(String),
    /// It has run, and is gone or going.
    Finished(RecordedRun),
    /// The server does not have it, and it may not be made. This is its last state, if this process has seen one.
    Absent(Option<Arc<Object>>),
}

/// How one try at an object ended.
enum Attempt {
    Ended(Applied),
    /// The object is not as it was read.
    Outdated,
    /// It is like this now, and there is more to do.
    Next(Option<Arc<Object>>),
}

pub(super) async fn apply_object(pass: &Pass, node: usize, target: &Target<'_>) -> anyhow::Result<Applied> {
    ObjectApply { pass, node: &pass.nodes()[node], target, ticket: None, last_ours: None }.run(None).await
}

/// The same for an object that may have to be fitted to its live state.
pub(super) async fn apply_fitted(fitting: Fitting<'_>, target: &Target<'_>) -> anyhow::Result<Applied> {
    let (pass, node) = (fitting.pass, &fitting.pass.nodes()[fitting.node]);
    let apply = ObjectApply { pass, node, target, ticket: None, last_ours: None };
    apply.run(Some(fitting).filter(|fitting| fitting.is_needed())).await
}

struct ObjectApply<'a> {
    pass: &'a Pass,
    node: &'a NodeSpec,
    target: &'a Target<'a>,
    /// This is set while the object may be ours without being in the cache. A failure leaves it unconfirmed.
    ticket: Option<Ticket>,
    /// The last state that this pass has read with our marker. The watch may not have reported its loss yet.
    last_ours: Option<Arc<Object>>,
}

impl ObjectApply<'_> {
    async fn run(mut self, fitting: Option<Fitting<'_>>) -> anyhow::Result<Applied> {
        let (owned, address) = (self.pass.owned(), &self.target.address);
        // A tenant is to learn from the server, and not from our cache, that another's object exists.
        let may_know =
            |live: &Arc<Object>| self.target.account.is_none() || self.pass.as_owned(address, live.clone()).is_some();
        let mut live = owned.cached(address).filter(may_know);
        for tries in 0..CONFLICT_TRIES {
            live = match self.attempt(live.as_ref(), tries > 0, fitting).await {
                Ok(Attempt::Ended(applied)) => return Ok(applied),
                Ok(Attempt::Next(live)) => live,
                Err(error) if !error.downcast_ref().is_some_and(ApiError::is_outdated) => return Err(error),
                Ok(Attempt::Outdated) | Err(_) => {
                    // It may be an object of ours that has lost its labels, which the read then takes out of the cache.
                    self.unconfirm();
                    owned.refresh(address).await?
                }
            };
        }
        // Other owners are taking their turns, or a controller is at work on what is new.
        if depends_on_object(self.target) {
            return Err(Retry::stale(format!("{address} keeps changing")));
        }
        bail!("cannot write {address}: it keeps changing")
    }

    /// Only an answer from the server `is_confirmed`, and nothing is concluded from an absence that is not.
    async fn attempt(
        &mut self,
        live: Option<&Arc<Object>>,
        is_confirmed: bool,
        fitting: Option<Fitting<'_>>,
    ) -> anyhow::Result<Attempt> {
        let found = match live {
            Some(live) => Some((live, self.check_ownership(live).await.inspect_err(|_| self.confirm())?)),
            None if self.target.may_create => None,
            None if !is_confirmed => return Ok(Attempt::Outdated),
            None => {
                self.confirm();
                return Ok(Attempt::Ended(Applied::Absent(self.departed())));
            }
        };
        let marked = live.filter(|_| depends_on_object(self.target));
        if fitting.is_none() && marked.is_none() {
            return self.write(found).await;
        }
        let marker = match marked {
            Some(live) => {
                let last = last_marker(self.pass, &self.target.address, live, self.departed());
                Box::pin(marker_for(self.pass, self.target, live, last)).await.inspect_err(|_| self.confirm())?
            }
            None => self.target.marker.clone(),
        };
        let departed = self.departed().filter(|_| live.is_none());
        let desired = match fitting {
            None => Cow::Borrowed(self.target.desired),
            Some(fitting) => match Box::pin(fitting.fit(self.target, live, departed.as_ref())).await {
                Err(_) if live.is_none() && !is_confirmed => return Ok(Attempt::Outdated),
                desired => Cow::Owned(desired?),
            },
        };
        let target = Box::new(Target { desired: &desired, marker, ..self.target.clone() });
        let mut fitted =
            ObjectApply { target: &target, ticket: self.ticket.take(), last_ours: self.last_ours.take(), ..*self };
        let attempt = fitted.write(found).await;
        (self.ticket, self.last_ours) = (fitted.ticket, fitted.last_ours);
        attempt
    }

    async fn write(&mut self, found: Option<(&Arc<Object>, Ownership)>) -> anyhow::Result<Attempt> {
        match found {
            None => self.create().await,
            Some((live, ownership)) => Box::pin(self.update(live, ownership)).await,
        }
    }

    fn unconfirm(&mut self) {
        self.ticket = Some(self.pass.inbox().post_unconfirmed(&self.target.address));
    }

    fn confirm(&mut self) {
        self.ticket.take().into_iter().for_each(|ticket| self.pass.inbox().confirm(ticket));
    }

    fn recall<T>(&self, find: impl FnOnce(&mut History) -> Option<T>) -> Option<T> {
        self.pass.inbox().histories.find(&self.target.address, find)
    }

    fn note_presence(&self, live: &Object) {
        self.pass.inbox().histories.edit_existing(&self.target.address, |history| history.note_presence(live));
    }

    /// Its last state as ours, if somebody else has deleted it or taken our marker off.
    fn departed(&self) -> Option<Arc<Object>> {
        let address = &self.target.address;
        // An object leaves its cache a moment before the listener notes that.
        self.pass.owned().cache(address.cluster, &address.kind).inspect(|cache| cache.wait_for_listeners());
        self.last_ours.clone().or_else(|| self.recall(|history| history.departed.clone()))
    }

    fn braked(&self) -> Option<Attempt> {
        let why = braked(self.pass, &self.target.address, || self.target.private_digest())?;
        Some(Attempt::Ended(Applied::Braked(why)))
    }

    fn count_repair(&self, undoing: Undoing) {
        count_repair(self.pass, &self.target.address, self.target.private_digest(), undoing);
    }

    /// Returns the object afterwards, unless the server has removed it.
    async fn carry_out(&self, action: &Action) -> Result<Option<Arc<Object>>, ApiError> {
        admission::carry_out(self.pass, &self.target.marker, action).await
    }

    async fn create(&mut self) -> anyhow::Result<Attempt> {
        let (pass, target, departed) = (self.pass, self.target, self.departed());
        if pass.inbox().is_ending() {
            return Err(Retry::stale("the primary is being deleted"));
        }
        if let Some(finished) = self.finished_run(departed.as_ref()).await? {
            self.confirm();
            return Ok(finished);
        }
        let predecessor = self.recall(|history| Some(history.predecessor.as_ref()?.object.value()));
        let was_undone =
            predecessor.is_none() && departed.is_some_and(|it| !has_finished(&target.address.kind, &it.value()));
        if let Some(braked) = self.braked().filter(|_| predecessor.is_none()) {
            return Ok(braked);
        }
        let action = target.create(predecessor.as_ref())?;
        let by_apply = matches!(action.operation, Operation::Create { by_apply: true, .. });
        let (created, is_whole) = match self.send_create(&action, &target.marker).await {
            Err(error) if by_apply && error.is_unexplained() => {
                (self.send_create(&target.post(predecessor.as_ref())?, &target.marker).await, false)
            }
            created => (created, true),
        };
        let created = match created {
            Ok(created) => created,
            Err(error) => return Err(Box::pin(self.after_failed_create(error)).await),
        };
        self.last_ours = None;
        created.iter().for_each(|created| self.note_presence(created));
        if was_undone {
            self.count_repair(Undoing::Deleted);
        }
        if target.is_recorded_run {
            pass.inbox().histories.edit(&target.address, |history| history.was_running = true);
        }
        // After a POST, only an update makes the empty values ours.
        let is_unsigned = target.marker.signed.is_some() && pass.applier.executor.takes_effect();
        Ok(if is_whole && !is_unsigned { ended(created) } else { Attempt::Next(created) })
    }

    async fn send_create(&mut self, action: &Action, marker: &Marker) -> Result<Option<Arc<Object>>, ApiError> {
        let was_unconfirmed = self.ticket.is_some();
        self.unconfirm();
        let created = admission::carry_out(self.pass, marker, action).await;
        note_creation(self.pass, self.target, &created);
        if !created.as_ref().is_err_and(|error| was_unconfirmed || error.may_have_happened() || error.is_outdated()) {
            self.confirm();
        }
        created
    }

    async fn after_failed_create(&mut self, error: ApiError) -> anyhow::Error {
        let (pass, target) = (self.pass, self.target);
        if error.is_over_quota() {
            pass.plan().note_full_quota(&target.address);
        }
        let Some(old) = give_up(pass, target, &error) else { return error.into() };
        let marker =
            pass.as_owned(&target.address, old.clone()).map(|old| old.marker).filter(|old| old.signed.is_none());
        let marker = marker.unwrap_or_else(|| target.marker.clone());
        let restored = match self.send_create(&restoration(pass, target, &old, &error), &marker).await {
            Ok(Some(restored)) => restored,
            Ok(None) => return error.into(),
            Err(worse) => return anyhow!("{error}; and the old object cannot be put back: {worse}"),
        };
        self.note_presence(&restored);
        if let Err(error) = Box::pin(return_of_fields(pass, target, &old, restored.clone())).await {
            tracing::warn!("{}", pass.failure(&error).message);
        }
        check_not_put_back(pass, target, &restored).err().unwrap_or_else(|| error.into())
    }

    /// Ends the attempt if this is a Job that has run for the desired state. `going` is its last state, if that is known.
    async fn finished_run(&self, going: Option<&Arc<Object>>) -> anyhow::Result<Option<Attempt>> {
        if !self.target.is_recorded_run {
            return Ok(None);
        }
        if let Some(job) = going {
            Box::pin(finished_jobs::record(self.pass, self.node, self.target, job, true)).await?;
        }
        let run = finished_jobs::finished_run(self.pass, self.target)?;
        if run.is_some() {
            self.recall(|history| history.departed.take());
        }
        Ok(run.map(|run| Attempt::Ended(Applied::Finished(run))))
    }

    /// Records a Job's result, and then lets its TTL begin. It returns the Job afterwards.
    async fn settle_run(&self, job: Arc<Object>) -> anyhow::Result<Option<Arc<Object>>> {
        if self.target.is_recorded_run
            && finished_jobs::record(self.pass, self.node, self.target, &job, false).await?
            && let Some(action) = self.target.start_ttl(&job, &job.value())
        {
            return Ok(self.carry_out(&action).await?);
        }
        Ok(Some(job))
    }

    async fn check_ownership(&mut self, live: &Arc<Object>) -> anyhow::Result<Ownership> {
        let has_marked = !depends_on_object(self.target) && self.target.has_marked(live);
        let ownership = if has_marked { Ownership::Ours } else { self.right_to(live).await? };
        match ownership {
            Ownership::Namesakes(ref uid) => self.pass.check_bears_name(uid).await?,
            Ownership::Ours if !self.target.marker.retain => self.last_ours = Some(live.clone()),
            Ownership::ToJoin if self.pass.inbox().is_ending() => {
                return Err(Retry::stale("the primary is being deleted"));
            }
            Ownership::Ours | Ownership::ToAdopt | Ownership::ToJoin | Ownership::Replaced => {}
        }
        Ok(ownership)
    }

    async fn right_to(&self, live: &Arc<Object>) -> anyhow::Result<Ownership> {
        let (target, meta) = (self.target, live.meta());
        let is_stray = || self.recall(|history| history.stray.as_ref()?.recognise(&target.address, live)).is_some();
        if matches!(target.ownership(&meta, false), Ok(Ownership::Ours)) || is_stray() {
            return Ok(Ownership::Ours);
        }
        match target.ownership(&meta, self.departed().is_some_and(|last| last.uid == live.uid)) {
            Ok(ownership) => Ok(ownership),
            Err(refusal) => Err(Box::pin(discreet(self.pass, target, refusal)).await),
        }
    }

    async fn update(&mut self, found: &Arc<Object>, ownership: Ownership) -> anyhow::Result<Attempt> {
        let (pass, target) = (self.pass, self.target);
        let mut live = found.clone();
        if let Some(mut action) = target.mark(found) {
            if let Some(braked) = self.braked().filter(|_| !is_made_here(pass, &target.address, &found.uid)) {
                return Ok(braked);
            }
            // Whoever comes to own an object must be able to patch it.
            if ownership != Ownership::Ours {
                action.account.clone_from(&target.account);
            }
            if ownership == Ownership::ToJoin {
                self.unconfirm();
            }
            if matches!(ownership, Ownership::ToAdopt | Ownership::Replaced) || target.ends_retention(&found.meta()) {
                Box::pin(pass.primary.check_up_to_date()).await?;
            }
            let Some(marked) = self.carry_out(&action).await? else { return Ok(Attempt::Outdated) };
            if ownership == Ownership::Replaced || ownership == Ownership::Ours && target.is_stripped(found) {
                self.count_repair(Undoing::of_metadata(target.identity, &target.address, found));
            }
            live = marked;
        }
        self.confirm();
        pass.inbox().histories.note_signature(&target.address);
        if live.deleting {
            let why = format!("{} is terminating, and will be made again", target.address);
            return Ok(self.finished_run(Some(&live)).await?.unwrap_or(Attempt::Ended(Applied::Terminating(why))));
        }
        self.note_presence(&live);
        target.conflict().map_err(Retry::never)?.into_iter().for_each(|why| pass.note_conflict(why));
        if let Some(action) = check_not_put_back(pass, target, &live)? {
            return Ok(self.carry_out(&action).await?.map_or(Attempt::Outdated, |live| Attempt::Next(Some(live))));
        }
        let Some(live) = self.settle_run(live).await? else { return Ok(Attempt::Outdated) };
        let Some(drift) = drift(target, &live)? else { return Ok(ended(Some(live))) };
        let futile = || Futile::new(target, &live, &drift);
        if self.recall(|history| Some(*history.futile.as_ref()? == futile())) == Some(true) {
            return Ok(ended(Some(live)));
        }
        if let Some(braked) = self.braked() {
            return Ok(braked);
        }
        let attempt = Box::pin(self.mend(&live, &live.value())).await?;
        match (&attempt, &drift) {
            (Attempt::Ended(Applied::Live(mended)), _) if mended.version == live.version && live.version != 0 => {
                let futile = futile();
                pass.inbox().histories.edit(&target.address, |history| history.futile = Some(futile));
            }
            (Attempt::Outdated, _) | (_, Drift::Desired) => {}
            (_, Drift::Undone(undoing)) => self.count_repair(undoing.clone()),
        }
        Ok(attempt)
    }

    /// Updates an object that has drifted, or deletes it where no update will do.
    async fn mend(&mut self, live: &Arc<Object>, value: &Value) -> anyhow::Result<Attempt> {
        let (pass, target) = (self.pass, self.target);
        let (inquiry, mut update) = (Inquiry { pass, target, live: value }, Update::new(target, live, value)?);
        let finding = if let Some(field) = update.unremovable_field() {
            inquiry.check_creatable().await?;
            Finding::Immutable(anyhow!("{field} cannot be removed from {}", target.address))
        } else if update.repeats_a_key() {
            inquiry.investigate(update).await?
        } else {
            if update.may_remove_admitted() {
                inquiry.fresh().await?.iter().for_each(|fresh| update.admit(fresh));
            }
            let action = update.apply(inquiry.served(update.former_version()).await?.as_deref());
            match self.carry_out(&action).await {
                Err(error) if error.code() == Some(422) || error.is_unexplained() => {
                    // The handover before the apply has changed the object, and a namesake is refused as invalid too.
                    let now = pass.owned().refresh(&target.address).await?;
                    let Some(now) =
                        now.filter(|now| now.uid == live.uid && target.mark(now).is_none() && !now.deleting)
                    else {
                        return Ok(Attempt::Outdated);
                    };
                    // Generated values were taken from the earlier state.
                    if target.address.kind.is_secret() && now.value()["data"] != value["data"] {
                        return Ok(Attempt::Outdated);
                    }
                    let value = now.value();
                    let finding =
                        Inquiry { pass, target, live: &value }.investigate(Update::new(target, &now, &value)?).await?;
                    return self.act_on(finding, &now).await;
                }
                updated => return Ok(ended(updated?)),
            }
        };
        self.act_on(finding, live).await
    }

    async fn act_on(&mut self, finding: Finding, live: &Arc<Object>) -> anyhow::Result<Attempt> {
        Ok(match finding {
            Finding::Rewrite(action) => ended(self.carry_out(&action).await?),
            Finding::Immutable(refusal) => match make_way(self.pass, self.target, live, refusal).await? {
                Progress::Waiting(why) => Attempt::Ended(Applied::Terminating(why)),
                Progress::Done => Attempt::Next(None),
            },
        })
    }
}

fn ended(stored: Option<Arc<Object>>) -> Attempt {
    stored.map_or(Attempt::Outdated, |object| Attempt::Ended(Applied::Live(object)))
}
