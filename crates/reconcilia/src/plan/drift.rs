//! Whether a live object is as desired, and if it is not, whose doing that is.

use super::{
    desired::HASH,
    field_set::{NOTHING, is_filled, undesired},
    fields::{Fields, covers},
    pointer::{child, is_within},
    shares::{intruders, spare_ignored},
    target::Target,
};
use crate::{
    failure::guarded,
    object::{Address, Object},
    ownership::Identity,
};

/// Why an object needs an update.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Drift {
    /// The desired state has changed, or how we hold it has.
    Desired,
    Undone(Undoing),
}

/// What somebody else has done to an object that was as desired.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Undoing {
    /// `fields` are JSON pointers. There are none if the author's own test found the drift.
    Changed {
        fields: Vec<String>,
        manager: Option<String>,
    },
    Deleted,
}

impl Undoing {
    /// Someone has taken our marker, labels or ownerReference away.
    pub fn of_metadata(identity: &Identity, address: &Address, live: &Object) -> Self {
        let live = live.value();
        let fields = Fields::of(&live, identity.managers(), address.kind.api_version());
        let manager = fields.rival("/metadata", NOTHING).map(str::to_owned);
        Self::Changed { fields: vec!["/metadata".into()], manager }
    }
}

/// `None` means that a marked object is as desired.
///
/// Most passes find most objects as the last one left them, so an object remembers that it was as desired, also across
/// changes of its status.
pub(crate) fn drift(target: &Target, object: &Object) -> anyhow::Result<Option<Drift>> {
    if target.rules.create_only {
        return Ok(None);
    }
    let (rules, desire) = (target.rules, (&target.desired.body, target.ignored()));
    let depends_on_more = rules.drift.is_some() || !rules.exclusive.is_empty();
    if !depends_on_more && object.meets.holds(&desire) {
        return Ok(None);
    }
    let drift = compare(target, object)?;
    if !depends_on_more && drift.is_none() {
        object.meets.note(desire);
    }
    Ok(drift)
}

fn compare(target: &Target, object: &Object) -> anyhow::Result<Option<Drift>> {
    let (live, hash) = (&object.value(), target.hash());
    let (kind, fields) = (&target.address.kind, target.fields(live));
    let has_same_hash = live["metadata"]["annotations"][HASH] == hash;
    let is_new_desire = !has_same_hash && fields.holds_hash();
    let undone = match &target.rules.drift {
        Some(test) if guarded(|| test(&target.desired.manifest(kind, &hash), object))? => Vec::new(),
        Some(_) => return Ok(None),
        None if is_new_desire || fields.former_version().is_some() || fields.has_former_manager() => {
            return Ok(Some(Drift::Desired));
        }
        None => match undone_fields(target, &fields)? {
            undone if !undone.is_empty() => undone,
            _ if !has_same_hash => vec![child("/metadata/annotations", HASH)],
            // An update has got no further than its handover.
            _ if !fields.holds_hash() => return Ok(Some(Drift::Desired)),
            _ => return Ok(has_leftovers(target, &fields)?.then_some(Drift::Desired)),
        },
    };
    if is_new_desire {
        return Ok(Some(Drift::Desired));
    }
    let manager = fields.rival(undone.first().map_or("", String::as_str), &target.desired.body).map(str::to_owned);
    Ok(Some(Drift::Undone(Undoing::Changed { fields: undone, manager })))
}

fn undone_fields(target: &Target, fields: &Fields) -> anyhow::Result<Vec<String>> {
    let (ignored, desired) = (target.ignored(), &target.desired.body);
    let spared = (!ignored.is_empty()).then(|| {
        let mut body = desired.clone();
        spare_ignored(&mut body, &ignored, fields);
        body
    });
    let body = spared.as_ref().unwrap_or(desired);
    let mut undone = fields.missing(body);
    // A Secret's values are not in the hash, so they are compared.
    let data = body["data"].as_object().into_iter().flatten().filter(|_| target.address.kind.is_secret());
    undone.extend(
        data.filter(|(name, value)| fields.live["data"][name] != **value).map(|(name, _)| child("/data", name)),
    );
    // Whoever sets an ignored part of an atomic value takes the whole value.
    let differs_only_where_ignored = |pointer: &str| {
        let live = fields.place(pointer, body).map_or(NOTHING, |place| place.live);
        ignored.iter().any(|inner| is_within(inner, pointer))
            && body.pointer(pointer).is_some_and(|it| covers(live, it))
    };
    undone.retain(|it| !ignored.iter().any(|outer| is_within(it, outer)) && !differs_only_where_ignored(it));
    if !target.rules.exclusive.is_empty() {
        let manifest = target.manifest()?;
        let has_intruders = |pointer: &&String| is_filled(&intruders(pointer, &manifest, &ignored, fields));
        undone.extend(target.rules.exclusive.iter().filter(has_intruders).cloned());
    }
    undone.dedup();
    Ok(undone)
}

/// Whether we still hold, at another API version, a field that is no longer desired.
fn has_leftovers(target: &Target, fields: &Fields) -> anyhow::Result<bool> {
    if !is_filled(&fields.former) {
        return Ok(false);
    }
    let mut body = target.manifest()?;
    spare_ignored(&mut body, &target.ignored(), fields);
    Ok(is_filled(&undesired(&fields.former, &body)))
}
