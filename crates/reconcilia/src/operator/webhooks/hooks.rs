//! The admission webhooks of an operator: the author's, and those that follow from them and from its conversions.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use futures::FutureExt;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use super::{
    admission::{Admission, Request, Verdict},
    versions::Versions,
};
use crate::{conversion::KEPT, json::map_at, object::Kind, operator::crd, plan::set_at};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// The author's function, on the object.
    Object,
    /// The author's validation, on the subresource `scale`.
    Scale,
    /// Keeps a client of one version from dropping or changing what the object holds for the others.
    Keep,
}

#[derive(Clone)]
pub(super) struct Hook {
    pub admission: Admission,
    pub purpose: Purpose,
    /// Whether its kind is one of the operator's CRDs, and whether it is reconciled.
    pub is_own: bool,
    pub is_primary: bool,
}

impl Hook {
    pub fn all(
        admissions: &[Admission],
        versions: &[Arc<Versions>],
        crds: &[CustomResourceDefinition],
        primaries: &[&Kind],
    ) -> anyhow::Result<Vec<Self>> {
        let hook = |admission: Admission, purpose| {
            let name = admission.kind.qualified();
            let is_own = crds.iter().any(|crd| crd::qualified(crd) == name);
            Self { admission, purpose, is_own, is_primary: primaries.iter().any(|kind| kind.qualified() == name) }
        };
        // The author's defaults are to see what has been put back, so these come first.
        let converted = versions.iter().filter(|versions| versions.converter.is_needed());
        let mut hooks = Vec::from_iter(converted.map(|versions| hook(keeping(&versions.stored), Purpose::Keep)));
        for admission in admissions {
            let (kind, new) = (&admission.kind, hook(admission.clone(), Purpose::Object));
            ensure!(
                hooks.iter().all(|it| it.name() != new.name()),
                "{kind} has two functions to {}; merge them",
                new.verb()
            );
            let allowed = Duration::from_millis(1)..=Duration::from_secs(28);
            ensure!(allowed.contains(&admission.timeout), "the timeout of {} must lie between 1ms and 28s", new.name());
            hooks.push(new);
            let replicas = replicas_pointer(kind, crds).filter(|_| !admission.mutates);
            hooks.extend(replicas.map(|pointer| hook(scaling(admission, pointer), Purpose::Scale)));
        }
        Ok(hooks)
    }

    fn verb(&self) -> &'static str {
        match self.purpose {
            Purpose::Object if self.admission.mutates => "mutate",
            Purpose::Object => "validate",
            Purpose::Scale => "validate-scale",
            Purpose::Keep => "keep-versions",
        }
    }

    /// Refusals show it. It must have three parts at least.
    pub fn name(&self) -> String {
        let kind = &self.admission.kind;
        format!("{}.{}.{}", self.verb(), kind.plural(), if kind.group().is_empty() { "core" } else { kind.group() })
    }

    /// It has no version if the function reads none, so that the replicas of two releases agree on it.
    pub fn path(&self) -> String {
        let version = if self.purpose == Purpose::Keep { "any" } else { self.admission.kind.version() };
        format!("/{}-{version}", self.name().replace('.', "-"))
    }
}

/// Where a kind has the number that its subresource `scale` sets, if it has that.
fn replicas_pointer(kind: &Kind, crds: &[CustomResourceDefinition]) -> Option<String> {
    let workloads =
        [("apps", "Deployment"), ("apps", "ReplicaSet"), ("apps", "StatefulSet"), ("", "ReplicationController")];
    if workloads.iter().any(|(group, name)| kind.is(group, name)) {
        return Some("/spec/replicas".into());
    }
    let mut versions =
        crds.iter().filter(|crd| crd::qualified(crd) == kind.qualified()).flat_map(|crd| &crd.spec.versions);
    let scale = versions.find(|version| version.name == kind.version())?.subresources.as_ref()?.scale.as_ref()?;
    Some(scale.spec_replicas_path.replace('.', "/"))
}

/// Shows a validation the whole object, with the number of replicas that a Scale asks for.
fn scaling(admission: &Admission, pointer: String) -> Admission {
    let (validate, kind) = (admission.judge.clone(), admission.kind.clone());
    let judge = move |mut request: Request, client: kube::Client| {
        let (validate, pointer, metadata) = (validate.clone(), pointer.clone(), &request.object["metadata"]);
        let path = kind.path(metadata["namespace"].as_str(), Some(metadata["name"].as_str().unwrap_or_default()));
        async move {
            let live: Value =
                client.request(http::Request::get(path).body(Vec::new())?).await.context("cannot read it")?;
            let replicas = request.object["spec"]["replicas"].as_i64().unwrap_or(0);
            (request.object, request.old_object) = (live.clone(), live);
            set_at(&mut request.object, &pointer, json!(replicas));
            validate(request, client).await
        }
        .boxed()
    };
    Admission { judge: Arc::new(judge), ..admission.clone() }
}

/// `kubectl replace` would drop those annotations, and an edit of one would change the spec without a new generation.
fn keeping(kind: &Kind) -> Admission {
    let judge = |Request { mut object, old_object, .. }, _| {
        let annotations = |object: &Value| object["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
        let own = annotations(&object).into_iter().filter(|(name, _)| !name.starts_with(KEPT));
        let kept = annotations(&old_object).into_iter().filter(|(name, _)| name.starts_with(KEPT));
        map_at(&mut object, "metadata")["annotations"] = own.chain(kept).collect();
        std::future::ready(Ok(Verdict { patched: Some(object), ..Verdict::allow() })).boxed()
    };
    Admission::new(kind.clone(), true, Arc::new(judge))
}
