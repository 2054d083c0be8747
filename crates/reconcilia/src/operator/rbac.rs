//! The permissions that follow from what an operator declares.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Event, Namespace, ServiceAccount},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    crd,
    definition::{Definition, Permission},
    options::Options,
    teardown_binding::TeardownBinding,
};
use crate::{
    apply::{Declaration, Keyring, Names, Observed, Sort},
    cluster::{Scope, Watch},
    object::{Allowance, Kind, Namespaces},
    ownership::{Identity, InstallationRecord},
    runtime::Blueprint,
};

const MAKING: &[&str] = &["get", "list", "watch", "create", "patch", "delete"];
const REGISTERING: &[&str] = &["get", "list", "watch", "patch"];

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
    fn of(operator: &Definition, options: &Options, watched: &Where) -> Self {
        let mut grants = Self::default();
        for blueprint in &operator.blueprints {
            grants.add_reconciler(operator, blueprint, options, watched);
        }
        for Permission { kind, subresource, verbs } in &operator.permissions {
            let primaries = operator.blueprints.iter().filter(|it| it.settings.kind.is_some()).map(|it| &it.kind);
            let kinds = if kind.is_dynamic_primary() { primaries.collect() } else { vec![kind] };
            kinds.into_iter().for_each(|kind| grants.add(kind, subresource, verbs, watched));
        }
        if options.namespace_selector.is_some() {
            grants.add(&Kind::of::<Namespace>(), "", &["list", "watch"], &None);
        }
        grants
    }

    /// The rules by namespace.
    fn rules(self) -> BTreeMap<Option<String>, Vec<Value>> {
        let mut rules = BTreeMap::<_, Vec<Value>>::new();
        for (Resource { namespace, group, name }, verbs) in self.0 {
            rules
                .entry(namespace)
                .or_default()
                .push(json!({"apiGroups": [group], "resources": [name], "verbs": verbs}));
        }
        rules
    }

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

    fn add_mixed(&mut self, allowance: &Allowance, place: &Where, is_tenants: bool) {
        kinds_in_rules(allowance).iter().for_each(|kind| self.add(kind, "", MAKING, place));
        // Whoever may make any object can already come by any right, and RBAC's own objects take two more verbs.
        for plural in ["roles", "clusterroles"].into_iter().filter(|_| allowance.kinds().is_none() && !is_tenants) {
            self.add(&Kind::namespaced("rbac.authorization.k8s.io/v1", "", plural), "", &["bind", "escalate"], place);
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
        if blueprint.releases_finalizers() || blueprint.settings.has_catch_up() {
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
                Sort::Managed(managed) if node.keeps_claims() => {
                    self.add(&managed.kind, "", &["get", "list", "watch", "patch", "delete"], &reach);
                    // A set that is made again may leave its Pods behind.
                    self.add(&Kind::pods(), "", &["get", "delete"], &reach);
                    self.add(&Kind::stateful_sets(), "", &["get"], &reach);
                }
                Sort::Managed(managed) => {
                    if managed.watches_pods {
                        self.add(&Kind::pods(), "", &["list", "watch"], &reach);
                    }
                    // A Job's output is in its Pod.
                    if managed.is_run() {
                        self.add(&Kind::pods(), "", &["list"], &reach);
                    }
                    // A retained node deletes nothing, but OwnerReferencesPermissionEnforcement asks for `delete`
                    // from whoever removes an ownerReference.
                    self.add(&managed.kind, "", MAKING, &reach);
                }
                Sort::Mixed(mixed) => self.add_mixed(&mixed.allowance, &reach, node.account.is_some()),
                Sort::Observed(Observed { names, watch, .. }) => {
                    let kinds = match names {
                        Names::OfKind { kind, .. } => vec![kind.clone()],
                        Names::Mixed { allowance, .. } => kinds_in_rules(allowance),
                    };
                    kinds.iter().for_each(|kind| self.add_watch(kind, watch, watched, watch.is_metadata_only()));
                }
                Sort::External(_) | Sort::Held(_) | Sort::Operation(_) => {}
            }
        }
        if blueprint.declared.has_tenants() {
            self.add(&Kind::of::<ServiceAccount>(), "", &["impersonate"], watched);
        }
        if blueprint.declared.has_other_clusters() && kind.is_namespaced() {
            self.add(&Kind::secrets(), "", REGISTERING, watched);
        }
        for former in &blueprint.declared.former {
            self.add(former, "", &["get", "list", "watch", "patch", "delete"], &reach);
        }
        for source in &blueprint.settings.sources {
            self.add_watch(&source.kind, &source.watch, watched, false);
        }
        for source in &blueprint.settings.mixed_sources {
            kinds_in_rules(&source.allowance)
                .iter()
                .for_each(|kind| self.add_watch(kind, &source.watch, watched, false));
        }
    }
}

fn kinds_in_rules(allowance: &Allowance) -> Vec<Kind> {
    allowance.kinds().map_or_else(|| vec![Kind::namespaced("*/v1", "*", "*")], <[_]>::to_vec)
}

/// The rules of each role of one installation.
pub(super) struct Rules {
    /// `None` is the ClusterRole that is bound across the cluster.
    pub by_namespace: BTreeMap<Option<String>, Vec<Value>>,
    /// The namespaces that get a teardown binding.
    pub torn_down: BTreeSet<String>,
    /// What a teardown binding grants in its namespace.
    pub teardown: Vec<Value>,
    /// The reads by name, across the cluster, that show what has become of the namespaces with Roles.
    pub namespaces: Vec<Value>,
}

impl Rules {
    /// For an operator that is installed in `home`.
    pub fn new(operator: &Definition, options: &Options, home: &str) -> Self {
        let mut by_namespace = Grants::of(operator, options, &operator.watched(options)).rules();
        for rule in &operator.rules {
            by_namespace.entry(None).or_default().push(json!(rule));
        }
        if !operator.observer {
            let (leases, own) = (Kind::of::<Lease>(), [options.installation(&operator.name)]);
            let rules = [rule(&leases, &["create"]), rule_by_name(&leases, &["get", "list", "patch", "watch"], own)];
            by_namespace.entry(Some(home.into())).or_default().extend(rules);
        }
        let any = |test: fn(&Blueprint) -> bool| operator.blueprints.iter().any(test);
        let mut own_rules = Vec::new();
        // The names under which those reconcilers write that pass `test`.
        let names = |test: fn(&Declaration) -> bool| {
            let (installation, all) = (Identity::new(&operator.name, &options.instance), operator.blueprints.iter());
            BTreeSet::from_iter(all.filter(|it| test(&it.declared)).map(|it| it.identity(&installation).operator))
        };
        let recording = names(|it| it.needs_record_of_kinds() || it.has_other_clusters());
        if !recording.is_empty() {
            let own = Vec::from_iter(recording.iter().map(|name| InstallationRecord::name(name, &options.instance)));
            let maps = Kind::config_maps();
            own_rules.extend([rule(&maps, &["create"]), rule_by_name(&maps, &["get", "patch"], own)]);
        }
        let signing = names(Declaration::needs_key);
        if !signing.is_empty() {
            let (secrets, own) = (Kind::secrets(), Vec::from_iter(signing.iter().map(|name| Keyring::name(name))));
            own_rules.extend([rule(&secrets, &["create"]), rule_by_name(&secrets, &["get"], own)]);
        }
        if any(|it| it.declared.has_other_clusters() && !it.kind.is_namespaced()) {
            own_rules.push(rule(&Kind::secrets(), REGISTERING));
        }
        own_rules.into_iter().for_each(|rule| by_namespace.entry(Some(home.into())).or_default().push(rule));
        if any(|it| it.declared.has_other_clusters()) {
            by_namespace.entry(None).or_default().push(rule_by_name(
                &Kind::of::<Namespace>(),
                &["get"],
                ["kube-system"],
            ));
        }

        // The operator goes with its own namespace, so it can neither release a binding there nor see it go.
        let mut torn_down = operator.finalizes_under_roles(options);
        torn_down.remove(home);
        let others: Vec<_> = by_namespace.keys().flatten().filter(|namespace| *namespace != home).collect();
        let (mut teardown, mut namespaces) = (Vec::new(), Vec::new());
        if !others.is_empty() {
            namespaces.push(rule_by_name(&Kind::of::<Namespace>(), &["get"], others));
        }
        if !torn_down.is_empty() {
            let (bindings, own) = (TeardownBinding::kind(), [TeardownBinding::new(&operator.name, options).name]);
            namespaces.push(rule_by_name(&bindings, &["list", "watch"], &own));
            teardown = in_any_watched_namespace(operator, options);
            // Through a RoleBinding, a right to Namespaces covers only the binding's own.
            teardown.extend([rule(&Kind::of::<Namespace>(), &["get"]), rule_by_name(&bindings, &["patch"], &own)]);
        }
        Self { by_namespace, torn_down, teardown, namespaces }
    }
}

/// The rules that a namespace has just because primaries are watched in it.
fn in_any_watched_namespace(operator: &Definition, options: &Options) -> Vec<Value> {
    // It is not a valid name, so no other rule is about it.
    let any = "*".to_owned();
    Grants::of(operator, options, &Some([any.clone()].into())).rules().remove(&Some(any)).unwrap_or_default()
}

pub(super) fn rule(kind: &Kind, verbs: &[&str]) -> Value {
    json!({"apiGroups": [kind.group()], "resources": [kind.plural()], "verbs": verbs})
}

/// There must be a name, since a rule without any covers every object.
pub(super) fn rule_by_name(kind: &Kind, verbs: &[&str], names: impl Serialize) -> Value {
    let mut rule = rule(kind, verbs);
    rule["resourceNames"] = json!(names);
    rule
}
