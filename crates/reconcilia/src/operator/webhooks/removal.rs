//! Takes an operator's webhooks out of a cluster, so that nothing waits for a server that is gone.

use std::sync::Arc;

use anyhow::Context;
use futures::FutureExt;
use serde_json::json;

use super::{
    migration::{Goal, Migration},
    named::{configuration_kind, crd_kind, is_installed_by, manager, service_name},
    registration::{disowning, patch_state},
    versions::Versions,
};
use crate::{
    cluster::{Cluster, Permit, Write},
    json::items,
    object::{Key, Object},
    operator::{extension::Chore, site::Site},
    plan::Propagation,
};

/// Deletes the configuration of the mutating webhooks or of the validating ones, if it is ours.
pub(super) async fn remove_admission(
    site: &Site,
    mutates: bool,
    cluster: Arc<Cluster>,
    permit: Permit,
) -> anyhow::Result<Option<Chore>> {
    let (kind, key, manager) = (configuration_kind(mutates), Key::named(&site.name()), manager(site, "webhooks"));
    let Some(live) = cluster.get(&kind, &key).await?.filter(|live| is_installed_by(site, live)) else {
        return Ok(None);
    };
    let what = format!("remove {kind} {key}");
    let work = async move {
        let delete = Write::Delete { uid: &live.uid, version: None, propagation: Propagation::Background };
        Ok(cluster.write(&permit, &kind, &key, &manager, None, delete).await.map(drop)?)
    };
    Ok(Some(Chore { what, work: work.boxed() }))
}

/// Leaves a CRD that serves its stored version alone, unless another installation converts for it.
///
/// Without conversion the server would read one version as another, and drop fields. So all objects are migrated first.
pub(super) async fn remove_conversion(
    site: &Site,
    versions: Arc<Versions>,
    cluster: Arc<Cluster>,
    permit: Permit,
) -> anyhow::Result<Option<Chore>> {
    let (key, manager) = (versions.key(), manager(site, "webhooks"));
    let is_ours = |crd: &Arc<Object>| {
        let client = &crd.value()["spec"]["conversion"]["webhook"]["clientConfig"];
        client["url"].is_string() || client["service"]["name"] == *service_name(site)
    };
    let Some(crd) = cluster.get(&crd_kind(), &key).await?.filter(is_ours) else { return Ok(None) };
    let what =
        format!("turn conversion off in CustomResourceDefinition {key}, and serve only {}", Goal::of(&crd).stored);
    let migration = Migration::new(site, versions, cluster, permit, Default::default());
    let work = async move {
        let (Migration { cluster, permit, .. }, kind) = (&migration, crd_kind());
        let read = async || {
            cluster
                .get(&kind, &key)
                .await?
                .filter(|now| now.generation == crd.generation)
                .context("the CRD has changed")
        };
        migration.run(&*read().await?).await?;
        let live = read().await?;
        let mut versions = items(&live.value()["spec"]["versions"]).to_vec();
        versions.iter_mut().for_each(|version| version["served"] = json!(version["storage"] == true));
        let patch = json!({"spec": {"versions": versions, "conversion": {"strategy": "None", "webhook": null}}});
        let live =
            patch_state(cluster, permit, (&kind, &key), &live, &manager, patch).await?.context("the CRD is gone")?;
        // Installing the operator again is to meet no conflict.
        patch_state(cluster, permit, (&kind, &key), &live, &manager, disowning(&live, &manager)).await?;
        Ok(())
    };
    Ok(Some(Chore { what, work: work.boxed() }))
}
