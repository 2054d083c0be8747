//! Which requests reach an admission webhook. All others pass while no replica answers.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, Selector as Labels};
use serde_json::{Value, json};

use super::{
    hooks::{Hook, Purpose},
    named::service_name,
};
use crate::{conversion::KEPT, object::Selector, operator::site::Site};

const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// Those fields of the hook's entry in its configuration.
pub(super) fn triggers(hook: &Hook, site: &Site) -> anyhow::Result<Value> {
    let (kind, options) = (&hook.admission.kind, &site.options);
    let parse = |text: &str| text.parse::<Selector>().map(Selector::into_expressions).map_err(anyhow::Error::msg);
    let (mut namespaces, mut objects) = (Vec::new(), Vec::new());
    // Conversion serves the whole cluster, so the fields that it carries are kept everywhere.
    if hook.purpose != Purpose::Keep {
        namespaces = parse(options.namespace_selector.as_deref().unwrap_or_default())?;
        namespaces.extend(options.watched().map(|names| Expression::In(NAMESPACE_NAME.into(), names)));
    }
    // The cluster's network runs there, and no webhook can be reached without it.
    namespaces.extend((!hook.is_own).then(|| Expression::NotEqual(NAMESPACE_NAME.into(), "kube-system".into())));
    // A Scale has no labels. Where labels change unchecked, an object could leave the selector, be edited, and come back.
    if hook.is_primary && hook.purpose == Purpose::Object && hook.admission.reads_metadata {
        objects = parse(&options.selector)?;
    }
    let selector = |terms: Vec<_>| (!terms.is_empty()).then(|| LabelSelector::from(Labels::from_iter(terms)));

    let (operations, subresources): (&[&str], &[&str]) = match hook.purpose {
        Purpose::Object if kind.is("", "Pod") && !hook.admission.mutates => {
            (&["CREATE", "UPDATE"], &["", "/ephemeralcontainers", "/resize"])
        }
        Purpose::Object => (&["CREATE", "UPDATE"], &[""]),
        Purpose::Scale => (&["UPDATE"], &["/scale"]),
        Purpose::Keep => (&["UPDATE"], &[""]),
    };
    let rule = json!({
        "apiGroups": [kind.group()],
        "apiVersions": [if hook.purpose == Purpose::Keep { "*" } else { kind.version() }],
        "operations": operations,
        "resources": Vec::from_iter(subresources.iter().map(|subresource| format!("{}{subresource}", kind.plural()))),
    });
    let conditions = [("changes-what-is-read", Some(changes(hook))), ("is-not-the-operators-own", foreign(hook, site))];
    let conditions = conditions.into_iter().filter_map(|(name, test)| Some(json!({"name": name, "expression": test?})));
    Ok(json!({
        "rules": [rule],
        "namespaceSelector": selector(namespaces),
        "objectSelector": selector(objects),
        "matchConditions": Vec::from_iter(conditions),
    }))
}

/// The content is compared field by field, since a generation is not on every kind and changes only after defaulting.
fn changes(hook: &Hook) -> String {
    let in_metadata = |map: &str, counts: &str| {
        let of = |object: &str| format!("(has({object}.metadata.{map}) ? {object}.metadata.{map} : {{}})");
        differ(&of("object"), &of("oldObject"), counts)
    };
    if hook.purpose == Purpose::Keep {
        return in_metadata("annotations", &format!("k.startsWith('{KEPT}')"));
    }
    let content = differ("object", "oldObject", "!(k in ['apiVersion', 'kind', 'metadata', 'status'])");
    let mut tests = vec!["request.operation != 'UPDATE'".into(), content];
    if hook.admission.reads_metadata && hook.purpose == Purpose::Object {
        // Teardown writes our own labels and annotations, and other controllers may drop theirs with their finalizer.
        let maps = ["labels", "annotations"].map(|map| in_metadata(map, "!k.contains('reconcilia.dev/')"));
        tests.push(format!("!has(oldObject.metadata.deletionTimestamp) && ({})", maps.join(" || ")));
    }
    tests.join(" || ")
}

/// A CEL test that two maps differ in a key `k` that `counts`.
fn differ(a: &str, b: &str, counts: &str) -> String {
    format!("{a}.exists(k, {counts} && (!(k in {b}) || {a}[k] != {b}[k])) || {b}.exists(k, {counts} && !(k in {a}))")
}

/// A CEL test that a request is for nothing that a replica needs in order to start. The names in it are DNS labels.
fn foreign(hook: &Hook, site: &Site) -> Option<String> {
    let (kind, Site { operator, namespace, options }, name) = (&hook.admission.kind, site, site.name());
    if kind.is_crd() {
        return Some(format!("request.userInfo.username != 'system:serviceaccount:{namespace}:{name}'"));
    }
    let has_labels = |object: &str| {
        let labels = format!("{object}.metadata.labels");
        let has = |label: &str, value: &str| format!("'{label}' in {labels} && {labels}['{label}'] == '{value}'");
        let both = [has("app.kubernetes.io/name", operator), has("app.kubernetes.io/instance", &options.instance)];
        format!("has({labels}) && {}", both.join(" && "))
    };
    // An edit does not get past by bringing the labels along.
    let labels = format!("{} && (request.operation != 'UPDATE' || {})", has_labels("object"), has_labels("oldObject"));
    let names = format!("['{name}', '{}', 'kube-root-ca.crt']", service_name(site));
    let named = format!("has(object.metadata.name) && object.metadata.name in {names}");
    (kind.is_namespaced() && !hook.is_own)
        .then(|| format!("request.namespace != '{namespace}' || !({named} || {labels})"))
}
