//! `--check-permissions`: asks the server whether the operator has each right that `manifests` would grant it.

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::{definition::Definition, error::Error, manifests::Installation, site::Site};
use crate::json::items;

const REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
const AT_ONCE: usize = 16;
const MOST_NAMED: usize = 30;

/// The spec of a review for each right.
pub(super) struct Permissions(Vec<Value>);

impl Permissions {
    pub fn of(operator: &Definition, site: Site) -> Result<Self, Error> {
        let (has_lease, own_role) = (site.options.has_lease(), site.name());
        let home = site.namespace.clone();
        let objects =
            Installation { operator, site, image: "", flags: Vec::new(), fixed_user: true }.objects_after(Vec::new());
        let objects = objects.map_err(|error| Error::Setup(format!("{error:#}")))?;
        let mut reviews = Vec::new();
        for binding in objects.iter().filter(|object| object["roleRef"].is_object()) {
            let (role, namespace) = (&binding["roleRef"], &binding["metadata"]["namespace"]);
            let is_bound = |it: &&Value| {
                it["kind"] == role["kind"]
                    && it["metadata"]["name"] == role["name"]
                    && (it["kind"] == "ClusterRole" || it["metadata"]["namespace"] == *namespace)
            };
            // The manifests always turn election on.
            let is_for_election =
                |rule: &Value| role["name"] == own_role && *namespace == home && rule["resources"] == json!(["leases"]);
            let rules = objects.iter().filter(is_bound).flat_map(|role| items(&role["rules"]));
            reviews.extend(
                rules.filter(|rule| has_lease || !is_for_election(rule)).flat_map(|rule| reviews_of(rule, namespace)),
            );
        }
        Ok(Self(reviews))
    }

    pub async fn check(self, client: &kube::Client) -> Result<(), Error> {
        let ask = async |spec: Value| {
            let review =
                json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": spec});
            let request = http::Request::post(REVIEWS).header("content-type", "application/json");
            let answer: Value = client.request(request.body(review.to_string().into_bytes())?).await?;
            anyhow::Ok((answer["status"]["allowed"] != true).then(|| describe(&spec)))
        };
        let answers: anyhow::Result<Vec<_>> = stream::iter(self.0).map(ask).buffered(AT_ONCE).try_collect().await;
        let answers = answers.map_err(|error| Error::Connect(format!("cannot check the permissions: {error:#}")))?;
        let mut missing = Vec::from_iter(answers.into_iter().flatten());
        if missing.len() > MOST_NAMED {
            let rest = missing.split_off(MOST_NAMED);
            missing.push(format!("{} more", rest.len()));
        }
        if missing.is_empty() { Ok(()) } else { Err(Error::Forbidden(missing.join(", "))) }
    }
}

fn reviews_of(rule: &Value, namespace: &Value) -> Vec<Value> {
    let any_name = [Value::Null];
    let names = Some(items(&rule["resourceNames"])).filter(|names| !names.is_empty()).unwrap_or(&any_name);
    let mut reviews = Vec::new();
    for verb in items(&rule["verbs"]) {
        let on_path = |path| json!({"nonResourceAttributes": {"verb": verb, "path": path}});
        reviews.extend(items(&rule["nonResourceURLs"]).iter().map(on_path));
        for group in items(&rule["apiGroups"]) {
            for resource in items(&rule["resources"]).iter().filter_map(Value::as_str) {
                let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
                reviews.extend(names.iter().map(|name| {
                    json!({"resourceAttributes": {
                        "verb": verb, "group": group, "resource": resource, "subresource": subresource,
                        "namespace": namespace, "name": name,
                    }})
                }));
            }
        }
    }
    reviews
}

/// As in `patch deployments.apps/status in team-a`.
fn describe(spec: &Value) -> String {
    let attributes = spec.get("resourceAttributes").unwrap_or(&spec["nonResourceAttributes"]);
    let parts = [
        ("", "verb"),
        (" ", "path"),
        (" ", "resource"),
        (".", "group"),
        ("/", "subresource"),
        (" ", "name"),
        (" in ", "namespace"),
    ];
    let part = |(before, field): (&str, &str)| {
        attributes[field].as_str().filter(|text| !text.is_empty()).map(|text| format!("{before}{text}"))
    };
    parts.into_iter().filter_map(part).collect()
}
