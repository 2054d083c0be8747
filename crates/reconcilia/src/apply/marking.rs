//! The marker for an object that exists, where that depends on the object: beside its other owners, and signed for its uid.
//!
//! A signature lets the operator delete the object with its own rights. So this is where it is decided what may get one.

use std::sync::Arc;

use anyhow::{Context, bail};

use super::{
    pass::Pass,
    tenant_rights::{check_may_delete, check_may_get},
};
use crate::{
    cluster::ApiError,
    object::{Address, Object},
    ownership::{Marker, Proof, Reading},
    plan::Target,
};

/// Whether the marker that `target` has is good only for a new object.
pub(super) fn depends_on_object(target: &Target) -> bool {
    target.marker.shared.is_some() || target.marker.signed.is_some()
}

/// The marker that an object has, or last had. `departed` is the last state at its address that had one.
pub(super) fn last_marker(
    pass: &Pass,
    address: &Address,
    live: &Arc<Object>,
    departed: Option<Arc<Object>>,
) -> Option<Marker> {
    let of = |state: &Object| match Marker::read(&address.kind, &address.key, &state.meta()) {
        Reading::Marked(marker) if state.uid == live.uid => Some(*marker),
        _ => None,
    };
    let stray = || pass.inbox().histories.find(address, |history| history.stray.as_ref()?.recognise(address, live));
    of(live).or_else(|| Some(stray()?.marker)).or_else(|| of(&*departed?))
}

/// Fails unless `live` may get our marker. Its [`ownership`](Target::ownership) must have been checked.
pub(super) async fn marker_for(
    pass: &Pass,
    target: &Target<'_>,
    live: &Object,
    last: Option<Marker>,
) -> anyhow::Result<Marker> {
    let marker = last.iter().fold(target.marker.clone(), Marker::joining);
    if marker.signed.is_none() {
        return Ok(marker);
    }
    let retained = || marker.former(&live.meta()).map(|former| *former).filter(|it| it.owner.id == marker.owner.id);
    let proof = last.or_else(retained).map(|last| pass.owned().proof(target.address.cluster, &last, &live.uid));
    let (owned, address) = (pass.owned(), &target.address);
    match (proof, &target.account) {
        (Some(Proof::Whole), _) => {}
        (Some(Proof::Provisional), _) if is_made_here(pass, address, &live.uid) => {}
        (_, Some(account)) => {
            check_may_get(owned, account, address).await?;
            let why = || format!("{address} has no signed marker, and is taken over only if the account may delete it");
            check_may_delete(owned, account, address, &live.uid).await.with_context(why)?;
        }
        (_, None) if target.rules.adopt => {}
        (_, None) => {
            bail!("{address} has no signed marker, so it is left alone; delete it, or have the operator `adopt` it")
        }
    }
    Ok(owned.key().context("the signing key has not been read")?.sign(marker, &live.uid))
}

/// Whose an object is, is told only to a tenant that could read that itself.
pub(super) async fn discreet(pass: &Pass, target: &Target<'_>, refusal: anyhow::Error) -> anyhow::Error {
    let Some(account) = &target.account else { return refusal };
    check_may_get(pass.owned(), account, &target.address).await.map_or_else(Into::into, |()| refusal)
}

/// Remembers what a create has made, until that is signed.
pub(super) fn note_creation(pass: &Pass, target: &Target, answer: &Result<Option<Arc<Object>>, ApiError>) {
    let made = match answer {
        _ if target.marker.signed.is_none() => return,
        Ok(Some(created)) => Some(created.uid.clone()),
        // A tenant can bring about such a failure for an object that exists.
        Err(error) if error.may_have_happened() && target.account.is_none() => None,
        Ok(None) | Err(_) => return,
    };
    pass.inbox().histories.edit(&target.address, |history| history.unsigned = Some(made));
}

pub(super) fn is_made_here(pass: &Pass, address: &Address, uid: &str) -> bool {
    let made = pass.inbox().histories.find(address, |history| history.unsigned.clone());
    made.is_some_and(|made| made.is_none_or(|made| *made == *uid))
}
