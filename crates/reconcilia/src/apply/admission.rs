//! Checks that a dependent still has our labels and our marker after admission has had its say.
//!
//! Without them no watch shows it, or nothing says whose it is. One that we have just created is taken back. Any other
//! stays, as a *stray* that is read in every pass, until it is whole again or its time to go has come.

use std::sync::Arc;

use super::{applier::CONFLICT_TRIES, history::Stray, pass::Pass, trouble::Trouble};
use crate::{
    cluster::{Answer, ApiError, Cause, Sender, Write},
    object::{Address, Object},
    ownership::{MANAGED_BY, MARKER, Marker, OWNER_UID, Owned},
    plan::{Action, Operation, Propagation},
};

/// Carries out an action that is to leave `marker` on its object, and returns the object unless it is gone.
pub(super) async fn carry_out(pass: &Pass, marker: &Marker, action: &Action) -> Result<Option<Arc<Object>>, ApiError> {
    let (executor, address) = (&pass.applier.executor, &action.address);
    let is_create = matches!(action.operation, Operation::Create { .. });
    // What replaces a deleted object must be made in any case, and may have taken over its Pods and claims.
    let is_successor =
        || pass.inbox().histories.find(address, |history| history.predecessor.as_ref().map(drop)).is_some();
    if pass.dependents().stripping.is_expected(address) && !(is_create && is_successor()) {
        Box::pin(try_out(pass, marker, action)).await?;
    }
    let answer = executor.carry_out(&pass.inbox().key, action).await;
    let answer = answer.inspect_err(|error| suspect_stripping(pass, marker, action, error))?;
    let Some(stored) = answer.stored() else { return Ok(None) };
    let Err(mut error) = check(pass, marker, address, &stored) else { return Ok(Some(stored)) };
    if executor.takes_effect() {
        keep_track(pass, marker, address, &stored);
        if is_create
            && !is_successor()
            && let Err(worse) = Box::pin(take_back(pass, address, &stored)).await
        {
            error.cause = Cause::Stripped(format!("{}; and it cannot be taken back: {worse}", error.cause));
        }
    }
    Err(error)
}

/// Fails, and names the keys, if the server's answer lacks anything of `marker`.
pub(super) fn check(pass: &Pass, marker: &Marker, address: &Address, answer: &Object) -> Result<(), ApiError> {
    let lacking = marker.lacking(&pass.owned().identity, &answer.meta());
    if lacking.is_empty() {
        return Ok(());
    }
    pass.dependents().stripping.note(address);
    pass.note_trouble(Trouble::Stripped);
    let why = format!("a webhook or a policy removes or changes our {}, which it must keep", lacking.join(" and our "));
    Err(ApiError { action: format!("write {address}"), cause: Cause::Stripped(why) })
}

/// Remembers that an object is ours although it does not show that.
pub(super) fn keep_track(pass: &Pass, marker: &Marker, address: &Address, object: &Object) {
    pass.inbox().histories.edit(address, |history| history.stray = Some(Box::new(Stray::new(marker, object))));
    pass.inbox().post_unconfirmed(address);
}

/// Takes note of an update to an object of ours that has got no answer, which would have shown whether it was stripped.
pub(super) fn suspect_stripping(pass: &Pass, marker: &Marker, action: &Action, error: &ApiError) {
    let (Operation::Mark { live, .. } | Operation::Update { live, .. }) = &action.operation else { return };
    let (address, inbox) = (&action.address, pass.inbox());
    // To take the marker off a retained object is a way to claim it.
    let is_ours = |was: Owned| was.marker.owner == marker.owner && !was.marker.retain;
    if error.may_have_happened() && pass.as_owned(address, live.clone()).is_some_and(is_ours) {
        inbox.histories.edit(address, |history| history.suspect = Some(Box::new(Stray::unmarked(marker, live))));
        inbox.post_unconfirmed(address);
    }
}

/// Makes a stray of such an object if it has lost its marker and nothing else, and a dry run shows that admission does that.
///
/// Otherwise a person may have taken the marker off, or another process may have released the object.
pub(super) async fn examine_suspect(pass: &Pass, address: &Address, live: &Arc<Object>) -> Result<(), ApiError> {
    let (identity, histories) = (&pass.owned().identity, &pass.inbox().histories);
    let suspect = histories.find(address, |history| history.suspect.as_ref()?.recognise(address, live));
    if let Some(suspect) = suspect.filter(|it| it.marker.has_labels_on(identity, &live.meta()))
        && let Some(action) = Action::mark(identity, &suspect, None)
    {
        match Box::pin(try_out(pass, &suspect.marker, &action)).await {
            Err(ApiError { cause: Cause::Stripped(_), .. }) => keep_track(pass, &suspect.marker, address, live),
            tried => tried?,
        }
    }
    histories.edit_existing(address, |history| history.suspect = None);
    Ok(())
}

async fn try_out(pass: &Pass, marker: &Marker, action: &Action) -> Result<(), ApiError> {
    let (Address { cluster, kind, key }, manager) = (&action.address, pass.owned().identity.manager());
    let write = match &action.operation {
        Operation::Create { body, by_apply: false } => Write::Create(body),
        Operation::Create { body, .. } | Operation::Update { body, .. } => Write::Apply(body),
        Operation::Mark { patch, .. } => Write::Merge(patch),
        Operation::Delete { .. } | Operation::Release { .. } => return Ok(()),
    };
    let sender = Sender { manager: &manager, account: action.account.as_ref() };
    match pass.owned().clusters.get(*cluster).dry_run(kind, key, sender, write).await {
        Ok(answer) => answer.stored().map_or(Ok(()), |answer| check(pass, marker, &action.address, &answer)),
        // The patch that comes before an update may clear its way, and the real one will tell.
        Err(error) if error.is_final() && matches!(action.operation, Operation::Update { .. }) => Ok(()),
        Err(error) => Err(error),
    }
}

/// A controller may write to it at once, so a conflict is tried again. The delete still depends on a version, since it
/// could land when another process has taken the object in.
async fn take_back(pass: &Pass, address: &Address, created: &Arc<Object>) -> Result<(), ApiError> {
    let (inbox, mut live) = (pass.inbox(), created.clone());
    let (ticket, mut tries) = (inbox.post_unconfirmed(address), 1);
    let claim = |object: &Object| {
        let meta = object.meta();
        let claims = [meta.annotations.get(MARKER), meta.labels.get(MANAGED_BY), meta.labels.get(OWNER_UID)];
        (object.uid.clone(), claims.map(Option::<&String>::cloned))
    };
    loop {
        let operation = Operation::Delete { live: live.clone(), propagation: Propagation::Background };
        match pass.applier.executor.carry_out(&inbox.key, &Action::new(address, operation)).await {
            Ok(Answer::Stored(_)) => return Ok(()),
            Ok(Answer::Removed(_)) => break,
            Err(error) if tries == CONFLICT_TRIES || !error.is_outdated() && !error.may_have_happened() => {
                return Err(error);
            }
            Err(error) => match pass.owned().refresh(address).await? {
                Some(now) if claim(&now) == claim(created) => (live, tries) = (now, tries + 1),
                Some(_) => return Err(error),
                None => break,
            },
        }
    }
    tracing::info!("took back {address}");
    inbox.histories.edit_existing(address, |history| history.stray = None);
    inbox.confirm(ticket);
    Ok(())
}
