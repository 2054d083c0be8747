//! The desired objects of a mixed node, before the server has been asked about their kinds.

use std::{collections::BTreeSet, fmt};

use anyhow::{Context, anyhow};
use serde::Serialize;
use serde_json::Value;

use super::{
    documents::{self, Flaw},
    nulls::to_json_without_nones,
    wave::{WAVE, Wave, wave_of_kind},
};
use crate::{
    failure::Retry,
    json::{items, remove_at},
    object::{Allowance, Key, Kind, TypeName},
};

/// Each kind of one node costs a request or a watch.
pub(crate) const MOST_KINDS: usize = 500;

/// Objects of any kinds, for [`Workflow::mixed`](crate::Workflow::mixed). Their order does not matter.
///
/// ```
/// # use k8s_openapi::api::core::v1::ConfigMap;
/// # use reconcilia::{Manifests, meta};
/// let mut objects = Manifests::from_yaml("{apiVersion: v1, kind: ServiceAccount, metadata: {name: agent}}")?;
/// objects.push(&ConfigMap { metadata: meta("shop", "settings"), ..ConfigMap::default() })?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Default)]
pub struct Manifests(Vec<Manifest>);

impl Manifests {
    /// Reads YAML documents or JSON, as `kubectl apply` does. An error gives the document's number and the line.
    pub fn from_yaml(text: &str) -> anyhow::Result<Self> {
        // The deepest text that is allowed takes more stack than a tokio worker has.
        let parser = std::thread::Builder::new().stack_size(8 << 20);
        let parse = || documents::parse(text.trim_start_matches('\u{feff}'));
        let parsed = std::thread::scope(|scope| parser.spawn_scoped(scope, parse).map(|parser| parser.join()));
        let parsed = parsed.context("cannot start the parser")?.map_err(|_| anyhow!("the parser panicked"))?;
        let parsed = parsed.map_err(|Flaw { document, line, why }| Place::Document(document, line).refuse(why))?;
        let read = |it: documents::Document| Manifest::new(it.value, Place::Document(it.number, it.lines.of("")));
        parsed.into_iter().map(read).collect::<Result<_, _>>().map(Self)
    }

    /// Adds an object that gives its `apiVersion`, its `kind` and its name: a typed one, a `DynamicObject` or JSON.
    pub fn push(&mut self, object: &impl Serialize) -> anyhow::Result<()> {
        self.0.push(Manifest::new(to_json_without_nones(object)?, Place::Object(self.0.len() + 1))?);
        Ok(())
    }

    /// The objects by their waves. It fails if any is outside the allowance, or if there are too many kinds.
    pub(crate) fn in_order(mut self, allowance: &Allowance) -> anyhow::Result<Vec<Manifest>> {
        let mut kinds = BTreeSet::new();
        for Manifest { type_name, place, .. } in &self.0 {
            if !allowance.allows(type_name.group(), type_name.name()) {
                return Err(place.refuse(format_args!("{type_name} is not allowed; this node may make {allowance}")));
            }
            if kinds.insert(type_name) && kinds.len() > MOST_KINDS {
                return Err(
                    place.refuse(format_args!("one node may have {MOST_KINDS} kinds, and this is a further one"))
                );
            }
        }
        self.0.sort_by_key(|manifest| manifest.wave);
        Ok(self.0)
    }
}

/// Where the author or the user finds an object.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    /// The number of a document, and a line of the whole text.
    Document(usize, u64),
    Object(usize),
}

impl Place {
    fn refuse(self, why: impl fmt::Display) -> anyhow::Error {
        Retry::never(anyhow!("{self}: {why}"))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Document(number, line) => write!(f, "document {number}, line {line}"),
            Self::Object(number) => write!(f, "object {number}"),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Manifest {
    pub type_name: TypeName,
    /// As it is written, whatever the scope of its kind.
    pub key: Key,
    pub wave: Wave,
    pub body: Value,
    pub place: Place,
}

impl Manifest {
    fn new(mut body: Value, place: Place) -> anyhow::Result<Self> {
        let text = |field: &str| body[field].as_str().unwrap_or_default();
        let type_name = TypeName::new(text("apiVersion"), text("kind")).map_err(|why| place.refuse(why))?;
        let refuse = |why: &str| place.refuse(format_args!("this {} {why}", type_name.name()));
        let metadata = &body["metadata"];
        let name = metadata["name"].as_str().filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| refuse("needs a text as its metadata.name"))?;
        let namespace = match &metadata["namespace"] {
            Value::Null => None,
            Value::String(namespace) => Some(&**namespace).filter(|namespace| !namespace.is_empty()),
            _ => return Err(refuse("has a namespace that is not a text; put it in quotes")),
        };
        let wave = match &metadata["annotations"][WAVE] {
            Value::Null => Some(wave_of_kind(type_name.group(), type_name.name())),
            chosen => chosen.as_str().and_then(|wave| wave.parse().ok()),
        };
        let wave = wave.ok_or_else(|| refuse(&format!("needs a whole number in quotes as its annotation {WAVE}")))?;
        let key = Key::at(namespace, name);
        if key.namespace().is_none() {
            remove_at(&mut body, "/metadata/namespace");
        }
        Ok(Self { type_name, key, wave, body, place })
    }

    /// If this is the CRD of that kind at that version: the kind, as far as an address needs it.
    pub fn defines(&self, type_name: &TypeName) -> Option<Kind> {
        let is_crd = Kind::crds().is(self.type_name.group(), self.type_name.name());
        defined_by(&self.body, type_name).filter(|_| is_crd)
    }
}

/// The same for any state of a CRD.
pub(crate) fn defined_by(crd: &Value, type_name: &TypeName) -> Option<Kind> {
    let (spec, version) = (&crd["spec"], type_name.api_version().rsplit('/').next()?);
    let is_it = spec["group"] == type_name.group()
        && spec["names"]["kind"] == type_name.name()
        && items(&spec["versions"]).iter().any(|it| it["name"] == version && it["served"] == true);
    is_it.then(|| type_name.with_scope(spec["scope"] == "Namespaced"))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::apps::v1::Deployment;

    use super::*;

    fn read(text: &str, allowance: &Allowance) -> Result<Vec<String>, String> {
        let manifests = Manifests::from_yaml(text).and_then(|manifests| manifests.in_order(allowance));
        let names = |all: Vec<Manifest>| all.iter().map(|it| format!("{} {}", it.type_name.name(), it.key)).collect();
        manifests.map(names).map_err(|error| error.to_string())
    }

    fn document(api_version: &str, kind: &str, more: &str) -> String {
        format!("---\napiVersion: {api_version}\nkind: {kind}\nmetadata: {{name: a, {more}}}\n")
    }

    #[test]
    fn any_order_gives_the_same_waves() {
        let mut documents = [
            document("v1", "Pod", "annotations: {reconcilia.dev/wave: '-1'}"),
            document("apiextensions.k8s.io/v1", "CustomResourceDefinition", ""),
            document("rbac.authorization.k8s.io/v1", "Role", "namespace: ''"),
            document("rbac.authorization.k8s.io/v1", "RoleBinding", "namespace: b"),
            document("apps/v1", "Deployment", ""),
            document("gateway.networking.k8s.io/v1", "Gateway", ""),
            document("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", ""),
            document("v1", "Namespace", "annotations: {reconcilia.dev/wave: '60'}"),
        ];
        let kinds = "Pod a,CustomResourceDefinition a,Role a,RoleBinding b/a,Deployment a,Gateway a,ValidatingWebhookConfiguration a,Namespace a";
        for seed in 0..20 {
            fastrand::Rng::with_seed(seed).shuffle(&mut documents);
            assert_eq!(read(&documents.concat(), &Allowance::any()).unwrap().join(","), kinds);
        }
    }

    #[test]
    fn each_mistake_has_its_document_and_its_line_and_does_not_quote_the_text() {
        let head = format!("# note\n---\n{}---\n# empty\n", document("apps/v1", "Deployment", ""));
        let cases = [
            ("---\nkind: Secret\nstringData: {a: hunter2}\n  b: [\n".into(), "line 12", ""),
            ("---\nkind: Secret\npin: 48213e907\n".into(), "line 11", "needs quotes"),
            ("---\nkind: Secret\npin: *hunter2\n".into(), "line 11", ""),
            ("---\nkind: List\nitems: {kind: Pod}\n".into(), "line 10", "not a list"),
            ("---\nhunter2\n".into(), "line 10", "not an object"),
            ("---\nkind: Deployment\n".into(), "line 10", "no apiVersion"),
            ("---\nkind: Deployment\napiVersion: apps/v1\nmetadata: {name: 7}\n".into(), "line 10", "metadata.name"),
            (document("apps/v1", "Deployment", "namespace: 7"), "line 10", "namespace"),
            (document("apps/v1", "Deployment", "annotations: {reconcilia.dev/wave: 7}"), "line 10", "in quotes"),
            (document("apps/v1", "Deployment", "annotations: {reconcilia.dev/wave: last}"), "line 10", "whole number"),
            (document("../v1", "Deployment", ""), "line 10", "apiVersion"),
            (document("other.io/v1", "Deployment", ""), "line 10", "may make Deployment.apps"),
            ("---\nkind: List\nitems:\n- {kind: Pod, apiVersion: v1, metadata: {name: a}}\n".into(), "line 12", "Pod"),
        ];
        for (tail, line, cause) in cases {
            let tail: String = tail;
            let error = read(&(head.clone() + &tail), &Allowance::only([Kind::of::<Deployment>()])).unwrap_err();
            assert!(error.starts_with(&format!("document 2, {line}: ")) && error.contains(cause), "{error}");
            assert!(!error.contains("hunter2") && !error.contains("48213"), "{error}");
        }
    }

    #[test]
    fn the_items_of_a_typed_list_need_not_say_their_kind() {
        let text =
            "\u{feff}{\"kind\": \"PodList\", \"apiVersion\": \"v1\", \"items\": [{\"metadata\": {\"name\": \"a\"}}]}";
        assert_eq!(read(text, &Allowance::any()).unwrap(), ["Pod a"]);
        assert!(read(&text.replace("PodList", "List"), &Allowance::any()).unwrap_err().contains("with a kind"));
    }

    #[test]
    fn the_deepest_text_is_read_on_a_small_stack_and_too_many_kinds_are_refused() {
        let deep = format!("{}a: {}{}", document("v1", "Pod", ""), "[".repeat(63), "]".repeat(63));
        let reader = std::thread::Builder::new().stack_size(256 << 10).spawn(move || read(&deep, &Allowance::any()));
        assert_eq!(reader.unwrap().join().unwrap().unwrap(), ["Pod a"]);
        let many = String::from_iter((0..501).map(|number| document("v1", &format!("Kind{number}"), "")));
        assert!(read(&many, &Allowance::any()).unwrap_err().starts_with("document 501, "));
    }
}
