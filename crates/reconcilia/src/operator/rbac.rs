//! The permissions that follow from what an operator declares.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Event, Namespace};
use serde_json::{Value, json};

use super::{
    crd,
    definition::{Definition, Permission},
    options::Options,
};
use crate::{
    apply::Sort,
    cluster::{Scope, Watch},
    object::{Kind, Namespaces},
    runtime::Blueprint,
};

/// `None` stands for the whole cluster.
type Where = Option<BTreeSet<String>>;

/// What one rule is about. Without a namespace, it belongs to the ClusterRole.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Resource {
    namespace: Option<String>,
    group: String,
    name: String,
}

/// The verbs on each resource.
#[derive(Default)]
struct Grants(BTreeMap<Resource, BTreeSet<String>>);

impl Grants {
    fn add(&mut self, kind: &Kind, subresource: &str, verbs: &[impl AsRef<str>], place: &Where) {
        let places = match place.as_ref().filter(|_| kind.is_namespaced()) {
            Some(namespaces) => namespaces.iter().cloned().map(Some).collect(),
            None => vec![None],
        };
        for namespace in places {
            let name = format!("{}{subresource}", kind.plural());
            let granted = self.0.entry(Resource { namespace, group: kind.group().into(), name });
            granted.or_default().extend(verbs.iter().map(|verb| verb.as_ref().to_owned()));
        }
    }

    fn add_watch(&mut self, kind: &Kind, watch: &Watch, watched: &Where, fetches: bool) {
        let place = match watch.scope() {
            Scope::Fixed(Namespaces::Only(names)) => Some(names),
            _ => watched.clone(),
        };
        if !watch.is_remote() {
            self.add(kind, "", &["list", "watch"], &place);
            if fetches {
                self.add(kind, "", &["get"], &place);
            }
        }
    }

    fn add_reconciler(&mut self, operator: &Definition, blueprint: &Blueprint, options: &Options, watched: &Where) {
        let kind = &blueprint.kind;
        self.add(kind, "", &["get", "list", "watch"], watched);
        if blueprint.releases_finalizers() {
            self.add(kind, "", &["patch"], watched);
        }
        if !operator.observer {
            let home = if kind.is_namespaced() { watched.clone() } else { Some(["default".into()].into()) };
            self.add(&Kind::of::<Event>(), "", &["create"], &home);
            if operator.crds.iter().any(|own| crd::qualified(own) == kind.qualified()) {
                self.add(kind, "/status", &["patch"], watched);
            }
        }
        let reach =
            watched.as_ref().zip(options.targets(operator.local_dependents)).map(|(homes, targets)| homes | &targets);
        for node in &blueprint.declared.nodes {
            match &node.sort {
                Sort::Managed(managed) => {
                    // A retained node deletes nothing, but OwnerReferencesPermissionEnforcement asks for `delete`
                    // from whoever removes an ownerReference.
                    self.add(&managed.kind, "", &["get", "list", "watch", "create", "patch", "delete"], &reach);
                }
                Sort::Observed(observed) => {
                    self.add_watch(&observed.kind, &observed.watch, watched, observed.watch.is_metadata_only())
                }
                Sort::External(_) => {}
            }
        }
        for former in &blueprint.declared.former {
            self.add(former, "", &["get", "list", "watch", "patch", "delete"], &reach);
        }
        for source in &blueprint.settings.sources {
            self.add_watch(&source.kind, &source.watch, watched, false);
        }
    }
}

/// The rules by namespace, for an operator that is installed in `home`. `None` is the ClusterRole.
pub(super) fn rules(operator: &Definition, options: &Options, home: &str) -> BTreeMap<Option<String>, Vec<Value>> {
    let watched = options.watched().filter(|_| operator.namespaces.is_none());
    let mut grants = Grants::default();
    for blueprint in &operator.blueprints {
        grants.add_reconciler(operator, blueprint, options, &watched);
    }
    for Permission { kind, verbs } in &operator.permissions {
        grants.add(kind, "", verbs, &watched);
    }
    if options.namespace_selector.is_some() {
        grants.add(&Kind::of::<Namespace>(), "", &["list", "watch"], &None);
    }
    let mut rules = BTreeMap::<_, Vec<Value>>::new();
    for (Resource { namespace, group, name }, verbs) in grants.0 {
        rules.entry(namespace).or_default().push(json!({"apiGroups": [group], "resources": [name], "verbs": verbs}));
    }
    for rule in &operator.rules {
        rules.entry(None).or_default().push(json!(rule));
    }
    if !operator.observer {
        let create = json!({"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["create"]});
        let mut own = create.clone();
        own["verbs"] = json!(["get", "list", "patch", "watch"]);
        own["resourceNames"] = json!([options.installation(&operator.name)]);
        rules.entry(Some(home.into())).or_default().extend([create, own]);
    }
    rules
}
