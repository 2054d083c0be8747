//! What sites have in common, where a seed has two clusters: shared dependents, and dependents in the second cluster.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::DynamicObject;
use reconcilia::{Allowance, Kind, Manifests, prelude::*};

use super::{kinds::Site, nodes::marked};

/// The only namespace that sites use in the second cluster. The first has none of this name.
pub const ABROAD: &str = "abroad";
/// The Secret that registers the second cluster, in each namespace of sites.
pub const CLUSTER: &str = "east";

const COMMON: NodeName<ConfigMap> = NodeName::new("common");
const EXPORTS: NodeName<DynamicObject> = NodeName::new("exports");

fn config_map(metadata: ObjectMeta, revision: u32) -> ConfigMap {
    ConfigMap { metadata, data: Some([("revision".into(), revision.to_string())].into()), ..ConfigMap::default() }
}

async fn exports<R>(_: &R, site: &Site, _: &Context<Site>) -> anyhow::Result<Manifests> {
    let (mut objects, name) = (Manifests::default(), format!("{}-export", site.name_any()));
    objects.push(&config_map(marked(site, meta(ABROAD, &name)), site.spec.revision))?;
    if !site.spec.queues.is_empty() {
        let annotations = Some([("reconcilia.dev/shared".into(), "true".into())].into());
        objects.push(&config_map(ObjectMeta { annotations, ..meta(ABROAD, "common") }, 0))?;
    }
    Ok(objects)
}

pub fn declare<R: Reconciler<Primary = Site>>(flow: &Workflow<R>) {
    flow.one(COMMON, |site| config_map(meta("away-1", "common"), site.spec.revision / 2))
        .shared()
        .when(|site| site.spec.cache);
    flow.mixed(EXPORTS, Allowance::only([Kind::of::<ConfigMap>()]), exports::<R>)
        .in_cluster(|_| Some(CLUSTER.into()))
        .shared_when_annotated()
        .when(|site| site.spec.revision != 1);
}

/// The uids of the objects that a handler is told are its site's.
pub fn held(cx: &Context<Site>) -> Vec<String> {
    let at_home = cx.live_all(COMMON).unwrap_or_default().into_iter().filter_map(|object| object.uid());
    at_home.chain(cx.live_all(EXPORTS).unwrap_or_default().into_iter().filter_map(|object| object.uid())).collect()
}
