//! The marker: the annotation that says whose an object is. docs/ownership.md gives the format.

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::identity::{CLAIM_TEMPLATE, FORMER_OWNER, Identity, MANAGED_BY, MARKER, OWNER_UID};
use crate::{
    json::{digest_of, map_at},
    object::{Key, Kind, Meta, group_of},
};

const VERSION: u64 = 1;
/// A reader of version 1 would prune the claims of a running StatefulSet, so their markers have this one.
const VERSION_OF_CLAIMS: u64 = 2;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
    /// The StatefulSet whose claim it is.
    #[serde(default, rename = "statefulSet", skip_serializing_if = "Option::is_none")]
    pub stateful_set: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Owner {
    #[serde(flatten)]
    pub id: ObjectId,
    pub uid: String,
}

/// An object's identity, without an API version.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ObjectId {
    pub group: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

impl ObjectId {
    pub fn new(kind: &Kind, key: &Key) -> Self {
        let namespace = key.namespace().unwrap_or_default().into();
        Self { group: kind.group().into(), kind: kind.name().into(), namespace, name: key.name().into() }
    }

    pub fn key(&self) -> Key {
        Key::at(Some(&*self.namespace).filter(|namespace| !namespace.is_empty()), &self.name)
    }

    pub fn is_a(&self, kind: &Kind) -> bool {
        self.group == kind.group() && self.kind == kind.name() && self.namespace.is_empty() != kind.is_namespaced()
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.key())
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
    /// The marker, if `operator` wrote it for a primary of this kind. Nothing else makes an object ours.
    pub fn ours(self, operator: &str, primaries: &Kind) -> Option<Marker> {
        match self {
            Self::Marked(marker) if marker.operator == operator && marker.owner.id.is_a(primaries) => Some(*marker),
            _ => None,
        }
    }
}

impl Marker {
    pub fn new(identity: &Identity, owner: Owner, node: &str, retain: bool, object: ObjectId) -> Self {
        let (operator, node) = (identity.operator.clone(), node.into());
        Self { version: VERSION, operator, owner, node, retain, object, retainable: false, stateful_set: None }
    }

    pub fn of_set(self, name: &str) -> Self {
        Self { version: VERSION_OF_CLAIMS, stateful_set: Some(name.into()), ..self }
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

    /// The last marker of an object that this marker's owner, or a namesake, has retained.
    pub fn former(&self, meta: &Meta) -> Option<Box<Self>> {
        let Reading::Marked(former) = Self::parse(meta.annotation(FORMER_OWNER)?) else { return None };
        (former.operator == self.operator && former.owner.id == self.owner.id && former.object == self.object)
            .then_some(former)
    }

    /// The value of the label by which a namesake finds the retained claims, whose names it cannot know.
    pub fn former_owner_label(&self) -> String {
        digest_of(json!([self.operator, self.owner.id]))
    }

    pub fn parse(text: &str) -> Reading {
        match serde_json::from_str::<Self>(text) {
            Ok(marker) if marker.is_sound() => Reading::Marked(Box::new(marker)),
            _ => match serde_json::from_str::<Value>(text).ok().and_then(|marker| marker["version"].as_u64()) {
                Some(later) if later > VERSION => {
                    Reading::Unreadable(format!("has a marker of version {later}, which this release cannot read"))
                }
                _ => Reading::Unreadable("has a damaged marker".into()),
            },
        }
    }

    fn is_sound(&self) -> bool {
        let version = if self.stateful_set.is_some() { VERSION_OF_CLAIMS } else { VERSION };
        self.version == version && !self.owner.uid.is_empty() && self.owner.id.key().check().is_ok()
    }

    pub fn text(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Whether Kubernetes allows an ownerReference, and the garbage collector may act on it.
    pub fn wants_reference(&self) -> bool {
        let owner = &self.owner.id.namespace;
        !self.retain && !self.retainable && (owner.is_empty() || *owner == self.object.namespace)
    }

    /// Whether a reference is to our owner or to an earlier object of its name.
    pub fn is_owner(&self, reference: &OwnerReference) -> bool {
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

    /// Whether the labels and the annotation are as [`stamp`](Self::stamp) writes them.
    pub fn is_on(&self, identity: &Identity, meta: &Meta) -> bool {
        meta.labels.get(MANAGED_BY) == Some(&identity.label())
            && meta.labels.get(OWNER_UID) == Some(&self.owner.uid)
            && meta.annotation(MARKER) == Some(&self.text())
    }

    /// Names what an object lacks of them, in meaning and not just in spelling.
    pub fn lacking(&self, identity: &Identity, meta: &Meta) -> Vec<String> {
        let labels = [(MANAGED_BY, &identity.label()), (OWNER_UID, &self.owner.uid)];
        let labels = labels.iter().filter(|(name, value)| meta.labels.get(*name) != Some(value));
        let is_marked =
            matches!(meta.annotation(MARKER).map(Self::parse), Some(Reading::Marked(marker)) if *marker == *self);
        labels
            .map(|(name, _)| format!("label {name}"))
            .chain((!is_marked).then(|| format!("annotation {MARKER}")))
            .collect()
    }

    /// Writes the labels and the annotation into an object or a merge patch.
    pub fn stamp(&self, identity: &Identity, body: &mut Value) {
        let metadata = map_at(body, "metadata");
        let labels = map_at(metadata, "labels");
        labels[MANAGED_BY] = json!(identity.label());
        labels[OWNER_UID] = json!(self.owner.uid);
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
mod tests {
    use k8s_openapi::api::core::v1::{ConfigMap, Secret};

    use super::*;

    /// Clusters hold this text. It must read the same in every release.
    const VERSION_1: &str = concat!(
        r#"{"version":1,"operator":"mirror","#,
        r#""owner":{"group":"examples.reconcilia.dev","kind":"Mirror","namespace":"home","name":"m","uid":"u-1"},"#,
        r#""node":"copies","retain":false,"object":{"group":"","kind":"ConfigMap","namespace":"away","name":"c"}}"#
    );

    fn read(kind: Kind, namespace: &str, name: &str, text: &str) -> Reading {
        let meta = Meta { annotations: [(MARKER.into(), text.into())].into(), ..Meta::default() };
        Marker::read(&kind, &Key::new(namespace, name), &meta)
    }

    #[test]
    fn version_1_is_read_and_written_as_documented() {
        let Reading::Marked(marker) = read(Kind::of::<ConfigMap>(), "away", "c", VERSION_1) else { panic!() };
        assert_eq!((marker.owner.id.key(), &*marker.owner.uid), (Key::new("home", "m"), "u-1"));
        assert_eq!(marker.text(), VERSION_1);
    }

    #[test]
    fn a_marker_on_another_object_is_a_copy() {
        assert_eq!(read(Kind::of::<Secret>(), "away", "c", VERSION_1), Reading::Unmarked);
        assert_eq!(read(Kind::of::<ConfigMap>(), "other", "c", VERSION_1), Reading::Unmarked);
        assert_eq!(read(Kind::of::<ConfigMap>(), "away", "d", VERSION_1), Reading::Unmarked);
    }

    #[test]
    fn a_template_marks_only_the_claims_that_its_set_would_make() {
        let template = VERSION_1
            .replace(r#""version":1"#, r#""version":2"#)
            .replace("ConfigMap", "PersistentVolumeClaim")
            .replace(r#""c"}"#, r#""data-db"},"statefulSet":"db""#);
        let is_marked = |kind: Kind, namespace: &str, name: &str| {
            let meta = Meta { annotations: [(CLAIM_TEMPLATE.into(), template.clone())].into(), ..Meta::default() };
            matches!(Marker::read(&kind, &Key::new(namespace, name), &meta), Reading::Marked(it) if it.object.name == name)
        };
        assert!(is_marked(Kind::claims(), "away", "data-db-0") && is_marked(Kind::claims(), "away", "data-db-12"));
        for name in ["data-db", "data-db-01", "data-db-+1", "data-db-copy", "data-db-1-0", "other-db-0"] {
            assert!(!is_marked(Kind::claims(), "away", name), "{name}");
        }
        assert!(!is_marked(Kind::claims(), "other", "data-db-0") && !is_marked(Kind::secrets(), "away", "data-db-0"));
    }

    #[test]
    fn a_later_or_damaged_marker_is_never_read_as_ours() {
        let later = Marker::parse(&VERSION_1.replace(r#""version":1"#, r#""version":2"#));
        assert!(matches!(later, Reading::Unreadable(why) if why.contains("version 2")));
        let cut = (0..VERSION_1.len()).map(|end| VERSION_1[..end].to_owned());
        let edits = [(r#""retain":false,"#, ""), ("u-1", ""), (r#""m""#, r#""../m""#), (r#":1,"#, ":0,")];
        for text in cut.chain(edits.map(|(from, to)| VERSION_1.replace(from, to))) {
            assert_eq!(Marker::parse(&text), Reading::Unreadable("has a damaged marker".into()), "{text}");
        }
    }
}
