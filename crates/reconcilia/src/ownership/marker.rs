//! The marker: the annotation that says whose an object is. docs/ownership.md gives the format.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    co_owners::{CoOwner, CoOwners},
    identity::{CLAIM_TEMPLATE, FORMER_OWNER, Identity, MANAGED_BY, MARKER, OWNER_UID, SHARED_UID},
    owner::{ObjectId, Owner},
};
use crate::{
    json::{digest_of, map_at},
    object::{Key, Kind, Meta, group_of},
};

const VERSION_1: u64 = 1;
/// A reader of version 1 would prune the claims of a running StatefulSet, delete what other owners share, and sweep what
/// belongs to another cluster's primaries. So only such markers have this one.
const VERSION_2: u64 = 2;

/// Of an object with several owners, this is the view of one.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Marker {
    version: u64,
    pub operator: String,
    pub owner: Owner,
    pub node: String,
    pub retain: bool,
    /// Other controllers copy annotations. A marker that describes another object is such a copy.
    pub object: ObjectId,
    /// Whether the spec chooses its retention. Then it has no ownerReference, since the garbage collector would not ask.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retainable: bool,
    /// Whether its node has asked for no ownerReference. Without this, the lack of one would tell of `--cascade=orphan`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unreferenced: bool,
    /// The StatefulSet whose claim it is.
    #[serde(default, rename = "statefulSet", skip_serializing_if = "Option::is_none")]
    pub stateful_set: Option<String>,
    /// The id of its owner's cluster, if the object is in another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub home: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signed: Option<Box<Signature>>,
    /// All its owners, if it may have several. For this one, the fields above count.
    #[serde(skip)]
    pub shared: Option<Box<CoOwners>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Signature {
    /// The ServiceAccount that is creating the object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub account: Option<String>,
    pub mac: String,
}

/// How the marker of a shared object is stored.
#[derive(Serialize, Deserialize)]
struct SharedMarker {
    version: u64,
    operator: String,
    #[serde(flatten)]
    owners: CoOwners,
    object: ObjectId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    home: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    signed: Option<Box<Signature>>,
}

impl SharedMarker {
    fn first_view(self) -> Option<Marker> {
        let Self { version, operator, owners, object, home, signed } = self;
        let CoOwner { owner, node, retain, retainable, .. } = owners.all().first()?.clone();
        let shared = Some(Box::new(owners));
        Some(Marker {
            version,
            operator,
            owner,
            node,
            retain,
            object,
            retainable,
            unreferenced: false,
            stateful_set: None,
            home,
            signed,
            shared,
        })
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Reading {
    /// There is no marker, or only a copy of another object's.
    Unmarked,
    /// The marker cannot be read, for this reason.
    Unreadable(String),
    Marked(Box<Marker>),
}

impl Reading {
    /// The marker, if `operator` wrote it for primaries of this kind. Nothing else makes an object ours.
    ///
    /// `home` is the id of the primaries' cluster, if the object is in another.
    pub fn ours(self, operator: &str, primaries: &Kind, home: Option<&str>) -> Option<Marker> {
        match self {
            Self::Marked(it)
                if it.operator == operator && it.owner.id.is_a(primaries) && it.home.as_deref() == home =>
            {
                Some(*it)
            }
            _ => None,
        }
    }
}

impl Marker {
    pub fn new(identity: &Identity, owner: Owner, node: &str, retain: bool, object: ObjectId) -> Self {
        Self {
            version: VERSION_1,
            operator: identity.operator.clone(),
            owner,
            node: node.into(),
            retain,
            object,
            retainable: false,
            unreferenced: false,
            stateful_set: None,
            home: None,
            signed: None,
            shared: None,
        }
    }

    pub fn of_set(self, name: &str) -> Self {
        Self { version: VERSION_2, stateful_set: Some(name.into()), ..self }
    }

    pub fn away_from(self, home: &str) -> Self {
        Self { version: VERSION_2, home: Some(home.into()), ..self }
    }

    /// The marker of the first owner of a shared object. `desires` stands for the content that it wants.
    pub fn shared_for(self, desires: String) -> Self {
        let shared = Some(Box::new(CoOwners::first(self.as_co_owner(desires))));
        Self { version: VERSION_2, shared, unreferenced: false, ..self }
    }

    /// The same beside the owners that `live` has.
    pub fn joining(self, live: &Self) -> Self {
        let joined = self.own_entry().zip(live.shared.as_ref()).map(|(own, theirs)| Box::new(theirs.with(own)));
        Self { shared: joined.or(self.shared), ..self }
    }

    /// What is left when this owner goes, unless it is the last. The signature no longer holds.
    pub fn without_owner(&self, retains: bool) -> Option<Self> {
        let rest = self.shared.as_ref()?.without(&self.owner.id, retains);
        SharedMarker { signed: None, ..self.stored_with(rest) }.first_view()
    }

    /// The marker as the primary of this name has it, if that is among its owners.
    pub fn view(self, primary: &Key) -> Option<Self> {
        let Some(shared) = &self.shared else { return self.owner.id.has_key(primary).then_some(self) };
        let CoOwner { owner, node, retain, retainable, .. } =
            shared.all().iter().find(|it| it.owner.id.has_key(primary))?.clone();
        Some(Self { owner, node, retain, retainable, ..self })
    }

    pub fn views(self) -> Vec<Self> {
        if self.shared.is_none() {
            return vec![self];
        }
        self.owners().filter_map(|owner| self.clone().view(&owner.id.key())).collect()
    }

    pub fn owners(&self) -> impl Iterator<Item = &Owner> {
        let shared = self.shared.iter().flat_map(|shared| shared.all()).map(|it| &it.owner);
        shared.chain(self.shared.is_none().then_some(&self.owner))
    }

    pub fn has_others(&self) -> bool {
        self.owners().any(|owner| owner.id != self.owner.id)
    }

    /// Whether this owner retains the object, or one that has left it did.
    pub fn is_retained(&self) -> bool {
        self.retain || self.shared.as_ref().is_some_and(|shared| shared.retain)
    }

    /// Whether both say the same of this owner, whoever else has come or gone.
    pub fn is_same_for_owner(&self, other: &Self) -> bool {
        if self.shared.is_some() { self.own_entry() == other.own_entry() } else { self == other }
    }

    /// What it says of each owner, but for what they desire.
    pub(super) fn entries(&self) -> Vec<CoOwner> {
        let own = self.as_co_owner(String::new());
        self.shared.as_ref().map_or_else(|| vec![own.clone()], |shared| shared.with(own.clone()).all().to_vec())
    }

    fn as_co_owner(&self, desires: String) -> CoOwner {
        let (owner, node) = (self.owner.clone(), self.node.clone());
        CoOwner { owner, node, retain: self.retain, retainable: self.retainable, desires }
    }

    fn own_entry(&self) -> Option<CoOwner> {
        Some(self.as_co_owner(self.shared.as_ref()?.get(&self.owner.id)?.desires.clone()))
    }

    fn stored_with(&self, owners: CoOwners) -> SharedMarker {
        let Self { version, operator, object, home, signed, .. } = self.clone();
        SharedMarker { version, operator, owners, object, home, signed }
    }

    #[cfg(test)]
    pub fn retaining(self) -> Self {
        Self { retain: true, ..self }
    }

    pub fn read(kind: &Kind, key: &Key, meta: &Meta) -> Reading {
        let Some(text) = meta.annotation(MARKER) else {
            return Self::of_template(kind, key, meta).map_or(Reading::Unmarked, Reading::Marked);
        };
        match Self::parse(text) {
            Reading::Marked(marker) if marker.object != ObjectId::new(kind, key) => Reading::Unmarked,
            reading => reading,
        }
    }

    /// The marker that a claim has from its template. That names the claim, but for its ordinal.
    fn of_template(kind: &Kind, key: &Key, meta: &Meta) -> Option<Box<Self>> {
        let Reading::Marked(mut marker) = Self::parse(meta.annotation(CLAIM_TEMPLATE)?) else { return None };
        let ordinal: u32 = key.name().rsplit_once('-')?.1.parse().ok()?;
        marker.object.name += &format!("-{ordinal}");
        (marker.object == ObjectId::new(kind, key) && marker.stateful_set.is_some()).then_some(marker)
    }

    /// The last marker of an object that this marker's owner, or a namesake, has retained. One that was shared is for
    /// any primary that shares it.
    pub fn former(&self, meta: &Meta) -> Option<Box<Self>> {
        let Reading::Marked(former) = Self::parse(meta.annotation(FORMER_OWNER)?) else { return None };
        let is_for_us = former.owner.id == self.owner.id || self.may_join(&former);
        (former.operator == self.operator && former.object == self.object && former.home == self.home && is_for_us)
            .then_some(former)
    }

    pub fn may_join(&self, other: &Self) -> bool {
        self.shared.is_some() && other.shared.is_some() && self.owner.id.has_kind_of(&other.owner.id)
    }

    /// The value of the label by which a namesake finds the retained claims, whose names it cannot know.
    pub fn former_owner_label(&self) -> String {
        digest_of(json!([self.operator, self.owner.id]))
    }

    pub fn parse(text: &str) -> Reading {
        let shared = || serde_json::from_str::<SharedMarker>(text).ok()?.first_view();
        match serde_json::from_str::<Self>(text).ok().or_else(shared) {
            Some(marker) if marker.is_sound() => Reading::Marked(Box::new(marker)),
            _ => match serde_json::from_str::<Value>(text).ok().and_then(|marker| marker["version"].as_u64()) {
                Some(later) if later > VERSION_1 => {
                    Reading::Unreadable(format!("has a marker of version {later}, which this release cannot read"))
                }
                _ => Reading::Unreadable("has a damaged marker".into()),
            },
        }
    }

    fn is_sound(&self) -> bool {
        let is_plain = self.stateful_set.is_none() && self.home.is_none() && self.shared.is_none();
        self.version == if is_plain { VERSION_1 } else { VERSION_2 }
            && self.owners().all(Owner::is_sound)
            && self.shared.as_ref().is_none_or(|shared| shared.is_sound())
    }

    pub fn text(&self) -> String {
        match self.shared.as_ref().zip(self.own_entry()) {
            Some((shared, own)) => serde_json::to_string(&self.stored_with(shared.with(own))),
            None => serde_json::to_string(self),
        }
        .unwrap_or_default()
    }

    /// Whether Kubernetes allows an ownerReference, and the garbage collector may act on it.
    pub fn wants_reference(&self) -> bool {
        let owner = &self.owner.id.namespace;
        let is_ours_alone = self.shared.is_none() && !self.retain && !self.retainable;
        is_ours_alone
            && !self.unreferenced
            && self.home.is_none()
            && (owner.is_empty() || *owner == self.object.namespace)
    }

    /// Whether a reference is to our owner or to an earlier object of its name.
    pub fn is_owner(&self, reference: &OwnerReference) -> bool {
        // In another cluster, an object of our owner's name is a stranger.
        if self.home.is_some() {
            return reference.uid == self.owner.uid;
        }
        let group = group_of(&reference.api_version);
        let owner = &self.owner.id;
        let reachable = owner.namespace.is_empty() || owner.namespace == self.object.namespace;
        reachable && group == owner.group && reference.kind == owner.kind && reference.name == owner.name
    }

    /// The references in `existing`, with ours set or taken away.
    pub fn references(&self, owner: &Kind, existing: &[OwnerReference]) -> Vec<OwnerReference> {
        let mut ours = self.wants_reference().then(|| OwnerReference {
            api_version: owner.api_version().into(),
            kind: owner.name().into(),
            name: self.owner.id.name.clone(),
            uid: self.owner.uid.clone(),
            controller: Some(true),
            block_owner_deletion: None,
        });
        let keep =
            |reference: &OwnerReference| if self.is_owner(reference) { ours.take() } else { Some(reference.clone()) };
        let mut references: Vec<_> = existing.iter().filter_map(keep).collect();
        references.extend(ours);
        references
    }

    fn labels(&self, identity: &Identity) -> [(&'static str, String); 2] {
        let uid = if self.shared.is_some() { SHARED_UID } else { &self.owner.uid };
        [(MANAGED_BY, identity.label_from(self.home.as_deref())), (OWNER_UID, uid.into())]
    }

    /// Whether the labels and the annotation are as [`stamp`](Self::stamp) writes them.
    pub fn is_on(&self, identity: &Identity, meta: &Meta) -> bool {
        self.has_labels_on(identity, meta) && meta.annotation(MARKER) == Some(&self.text())
    }

    pub fn has_labels_on(&self, identity: &Identity, meta: &Meta) -> bool {
        self.labels(identity).iter().all(|(name, value)| meta.labels.get(*name) == Some(value))
    }

    /// Whether another instance of the operator watches the object.
    pub fn is_another_instances(&self, identity: &Identity, meta: &Meta) -> bool {
        meta.labels.get(MANAGED_BY).is_some_and(|label| *label != identity.label_from(self.home.as_deref()))
    }

    /// Names what an object lacks of them, in meaning and not just in spelling.
    pub fn lacking(&self, identity: &Identity, meta: &Meta) -> Vec<String> {
        let labels = self.labels(identity).into_iter().filter(|(name, value)| meta.labels.get(*name) != Some(value));
        let is_this = |marker: &Self| marker == self || marker.text() == self.text();
        let is_marked = matches!(meta.annotation(MARKER).map(Self::parse), Some(Reading::Marked(it)) if is_this(&it));
        labels
            .map(|(name, _)| format!("label {name}"))
            .chain((!is_marked).then(|| format!("annotation {MARKER}")))
            .collect()
    }

    /// Writes the labels and the annotation into an object or a merge patch.
    pub fn stamp(&self, identity: &Identity, body: &mut Value) {
        let metadata = map_at(body, "metadata");
        let labels = map_at(metadata, "labels");
        self.labels(identity).into_iter().for_each(|(name, value)| labels[name] = json!(value));
        map_at(metadata, "annotations")[MARKER] = json!(self.text());
    }

    /// The merge patch that takes this marker off. It leaves no trace, unless the spec has chosen retention.
    pub fn eraser(&self, meta: &Meta) -> Value {
        let others: Vec<_> = meta.owner_references.iter().filter(|reference| !self.is_owner(reference)).collect();
        let (mut labels, mut annotations) = (json!({MANAGED_BY: null, OWNER_UID: null}), json!({MARKER: null}));
        if self.retainable && self.retain {
            annotations[FORMER_OWNER] = json!(self.text());
            self.stateful_set.iter().for_each(|_| labels[FORMER_OWNER] = json!(self.former_owner_label()));
        }
        if meta.annotation(CLAIM_TEMPLATE).is_some() {
            annotations[CLAIM_TEMPLATE] = Value::Null;
        }
        json!({"metadata": {
            "labels": labels,
            "annotations": annotations,
            "ownerReferences": (!others.is_empty()).then_some(others),
        }})
    }
}

#[cfg(test)]
mod tests;
