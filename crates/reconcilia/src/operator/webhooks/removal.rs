//! Takes an operator's webhooks out of a cluster, so that nothing waits for a server that is gone.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use futures::FutureExt;
use serde_json::{Value, json};

use super::{
    migration::{Goal, Migration},
    named::{configuration_kind, crd_kind, is_installed_by, is_meant_for, manager},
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
    let is_ours =
        |crd: &Arc<Object>| is_meant_for(site, crd, &crd.value()["spec"]["conversion"]["webhook"]["clientConfig"]);
    let Some(crd) = cluster.get(&crd_kind(), &key).await?.filter(is_ours) else { return Ok(None) };
    let what =
        format!("turn conversion off in CustomResourceDefinition {key}, and serve only {}", Goal::of(&crd).stored);
    let migration = Migration::new(site, versions, cluster, permit, Default::default());
    let work = async move {
        let versions_of = |crd: &Object| crd.value()["spec"]["versions"].take();
        let check = |live: &Object| {
            ensure!(versions_of(live) == versions_of(&crd), "the CRD has changed");
            Ok(())
        };
        let live = migration.cluster.get(&crd_kind(), &key).await?.context("the CRD is gone")?;
        check(&live)?;
        migration.run(&live, Goal::of(&live).serving_stored_alone()).await?;
        let mut versions = items(&versions_of(&crd)).to_vec();
        versions.iter_mut().for_each(|version| version["served"] = json!(version["storage"] == true));
        let patch = json!({"spec": {"versions": versions, "conversion": {"strategy": "None", "webhook": null}}});
        edit_crd(&migration, &key, &manager, |live| check(live).map(|()| patch.clone())).await?;
        // Installing the operator again is to meet no conflict.
        edit_crd(&migration, &key, &manager, |live| Ok(disowning(live, &manager))).await?;
        Ok(())
    };
    Ok(Some(Chore { what, work: work.boxed() }))
}

/// It tries again after a conflict, since the server's controllers write the status, and a replica may write its CA.
async fn edit_crd(
    Migration { cluster, permit, .. }: &Migration,
    key: &Key,
    manager: &str,
    patch_for: impl Fn(&Object) -> anyhow::Result<Value>,
) -> anyhow::Result<()> {
    let kind = crd_kind();
    for _ in 0..5 {
        let live = cluster.get(&kind, key).await?.context("the CRD is gone")?;
        match patch_state(cluster, permit, (&kind, key), &live, manager, patch_for(&live)?).await {
            Err(error) if error.is_outdated() => {}
            written => return Ok(written.map(drop)?),
        }
    }
    bail!("the CRD keeps changing")
}
