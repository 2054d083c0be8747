//! Runs a node of objects of several kinds: finds out their kinds, claims them, and applies them wave by wave.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{anyhow, ensure};
use futures::{StreamExt, future::join_all, stream};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    declaration::Mixed,
    dependents::CONCURRENCY,
    destination::Destination,
    hook::Env,
    items::{check_count, prepared},
    managed::{as_cached, judge},
    object::apply_object,
    on_demand::{UNSERVED_RETRY, await_watch},
    output::Output,
    pass::{POLL, Pass},
    recorded_clusters, recorded_kinds,
    targets::{check_address, target_at},
};
use crate::{
    cluster::{ApiError, Reach, Remote, awaited},
    failure::{Failure, Retry},
    object::{Address, ClusterId, Key, Kind, Object, TypeName},
    ownership::RecordedCluster,
    plan::{Manifest, Progress, Tally, defined_by, readiness},
};

/// How long a pass waits for the server to serve a CRD that the pass has made. With several servers that takes 5 s.
const CRD_PATIENCE: Duration = Duration::from_secs(6);

/// What is known of a kind before anything is applied.
#[derive(Clone)]
struct Finding {
    /// While it is awaited, this is good only for an address.
    kind: Kind,
    /// The CRD among the node's objects that is yet to bring it.
    awaited: Option<Key>,
}

/// A manifest, and where its object is.
struct Item<'a> {
    manifest: &'a Manifest,
    address: Address,
    awaited: Option<Key>,
}

impl PartialEq for Item<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.manifest.body == other.manifest.body
    }
}

pub(super) async fn apply_mixed(
    pass: &Pass,
    node: usize,
    mixed: &Mixed,
    env: &Env,
    destination: &Destination,
) -> Result<Progress, Failure> {
    let manifests = mixed.manifests(env).await?;
    check_count(pass, node, manifests.iter().map(|it| (&it.type_name, &it.key)))?;
    let away = match destination {
        Destination::Cluster(secret) => Some((&**secret, recorded_clusters::enter(pass, secret).await?)),
        Destination::Home | Destination::Account(_) => None,
    };
    let mut run = NodeRun { pass, node, mixed, away, tally: Tally::default(), live: Vec::new(), crd_deadline: None };
    let items = run.place(&manifests).await;

    pass.wait_for(|plan| plan.may_claim(node)).await;
    let claims = pass.update_plan(|plan| {
        let claims = plan.claim_at(node, &items, |item| item.address.clone());
        // An object with a misspelt version may stand for one that is live.
        if items.len() < manifests.len() {
            plan.leave_undecided(node);
        }
        claims
    });
    let mut claimed = Vec::new();
    for claim in claims {
        match claim {
            Ok(item) => claimed.push(item),
            Err(error) => run.tally.add(Err(error)),
        }
    }

    let waves = Vec::from_iter(claimed.chunk_by(|a, b| a.manifest.wave == b.manifest.wave));
    for wave in waves {
        run.apply_wave(wave).await;
    }
    pass.set_output(node, Output::Mixed(run.live));
    run.tally.sum()
}

/// Where the desired objects would be, as far as their kinds are watched.
pub(super) async fn watched_addresses(pass: &Pass, node: usize, mixed: &Mixed, env: &Env) -> Vec<Address> {
    let cluster = match Destination::of(&pass.nodes()[node], env, &pass.inbox().key) {
        Ok(Destination::Cluster(secret)) => match pass.visits().unwrap_or_default().0.get(&secret) {
            Some(Ok(visit)) => visit.remote.cluster,
            _ => return Vec::new(),
        },
        _ => ClusterId::HOME,
    };
    let address = |manifest: &Manifest| {
        let is_it = |kind: &Kind| kind.is(manifest.type_name.group(), manifest.type_name.name());
        Some(address_of(pass, cluster, manifest, &pass.owned().served(cluster, is_it)?))
    };
    mixed.manifests(env).await.unwrap_or_default().iter().filter_map(address).collect()
}

fn address_of(pass: &Pass, cluster: ClusterId, manifest: &Manifest, kind: &Kind) -> Address {
    Address::new(cluster, kind, &kind.place(&manifest.key, pass.inbox().key.namespace()))
}

async fn find_served(pass: &Pass, cluster: ClusterId, type_name: &TypeName) -> Result<Option<Kind>, ApiError> {
    match pass.owned().served(cluster, |kind| type_name.is(kind)) {
        None => pass.owned().clusters.get(cluster).discover_at(type_name).await,
        known => Ok(known),
    }
}

async fn find<'a>(
    pass: &Pass,
    cluster: ClusterId,
    type_name: &'a TypeName,
    all: &[Manifest],
) -> (&'a TypeName, Result<Finding, Failure>) {
    let among_the_objects = || {
        let finding =
            |crd: &Manifest| Some(Finding { kind: crd.defines(type_name)?, awaited: Some(Key::named(crd.key.name())) });
        let unserved = || anyhow!("{type_name} is not served; mend that, or install its CRD");
        all.iter().find_map(finding).ok_or_else(|| Retry::after(UNSERVED_RETRY, unserved()))
    };
    let finding = match find_served(pass, cluster, type_name).await {
        Ok(Some(kind)) => Ok(Finding { kind, awaited: None }),
        Ok(None) => among_the_objects(),
        Err(error) => Err(error.into()),
    };
    (type_name, finding.map_err(Failure::from))
}

/// Asks for a kind until the server serves it, for as long as a CRD of ours is about to bring it.
async fn await_crd(
    pass: &Pass,
    type_name: &TypeName,
    crd: Address,
    deadline: Instant,
) -> Result<Option<Kind>, ApiError> {
    let brings_it = |live: &Value| defined_by(live, type_name).is_some() && readiness(&crd.kind, live).is_ok();
    loop {
        let found = find_served(pass, crd.cluster, type_name).await?;
        let is_coming = || as_cached(pass, &crd).is_some_and(|live| !live.deleting && brings_it(&live.value()));
        if found.is_some() || !pass.applier.executor.takes_effect() || Instant::now() >= deadline || !is_coming() {
            return Ok(found);
        }
        sleep(Duration::from_millis(200)).await;
    }
}

/// Watches the kind of an item, and returns it unless it is not served yet.
async fn watch<'a>(pass: &Pass, item: &Item<'a>, deadline: Instant) -> (&'a TypeName, Result<Option<Kind>, Failure>) {
    let (type_name, Address { cluster, kind: assumed, .. }) = (&item.manifest.type_name, &item.address);
    let watch = async {
        let served = match &item.awaited {
            Some(crd) => {
                awaited(await_crd(pass, type_name, Address::new(*cluster, &Kind::crds(), crd), deadline), || {}).await?
            }
            None => Some(assumed.clone()),
        };
        let Some(kind) = served else { return Ok(None) };
        ensure!(
            kind.is_namespaced() == assumed.is_namespaced(),
            "{type_name} is served with another scope than its CRD has"
        );
        let cache = pass.hold(pass.owned().watch_on_demand(*cluster, &kind));
        await_watch(pass.owned(), &cache, Reach::PrimaryIn(pass.inbox().key.namespace())).await?;
        Ok((!cache.is_unserved()).then_some(kind))
    };
    (type_name, watch.await.map_err(Failure::from))
}

/// One node's part in one pass.
struct NodeRun<'a> {
    pass: &'a Pass,
    node: usize,
    mixed: &'a Mixed,
    /// The name of the Secret and its cluster, unless the node writes to the primary's.
    away: Option<(&'a str, Remote)>,
    tally: Tally,
    live: Vec<(Kind, Arc<Object>)>,
    /// It is set by the first wave that waits for a CRD, so that many waves do not wait for longer.
    crd_deadline: Option<Instant>,
}

impl NodeRun<'_> {
    /// Each manifest whose kind is known. The others fail.
    async fn place<'m>(&mut self, manifests: &'m [Manifest]) -> Vec<Item<'m>> {
        let (pass, type_names) = (self.pass, BTreeSet::from_iter(manifests.iter().map(|it| &it.type_name)));
        let cluster = self.away.as_ref().map_or(ClusterId::HOME, |(_, remote)| remote.cluster);
        let findings = join_all(type_names.into_iter().map(|type_name| find(pass, cluster, type_name, manifests)));
        let (findings, mut items) = (BTreeMap::from_iter(findings.await), Vec::new());
        for manifest in manifests {
            match findings[&manifest.type_name].clone() {
                Ok(Finding { kind, awaited }) => {
                    items.push(Item { manifest, address: address_of(pass, cluster, manifest, &kind), awaited });
                }
                Err(failure) => self.tally.add(Err(failure.into_error().context(manifest.place.to_string()))),
            }
        }
        items
    }

    /// A wave does not wait for the one before it to be ready, since a workload may need what comes after it.
    async fn apply_wave(&mut self, wave: &[&Item<'_>]) {
        let (pass, node, mixed) = (self.pass, self.node, self.mixed);
        let usable = self.prepare_wave(wave).await;
        let kinds = usable.iter().map(|(address, _)| address.kind.qualified()).collect();
        let recorded = match &self.away {
            Some((secret, Remote { id, .. })) => {
                recorded_clusters::record(pass, &RecordedCluster { secret: (*secret).into(), id: id.clone(), kinds })
                    .await
            }
            None => recorded_kinds::record(pass, &kinds).await,
        };
        if let Err(error) = recorded {
            return self.tally.add(Err(error));
        }
        let work = stream::iter(0..usable.len()).map(|at| apply(pass, node, mixed, &usable[at].0, usable[at].1));
        let mut work = work.buffered(CONCURRENCY).enumerate();
        while let Some((at, applied)) = work.next().await {
            let address = &usable[at].0;
            let (object, progress) = applied.unwrap_or_else(|error| (as_cached(pass, address), Err(error)));
            self.live.extend(object.map(|object| (address.kind.clone(), object)));
            self.tally.add(progress);
            tokio::task::coop::consume_budget().await;
        }
    }

    /// The objects of a wave that are watched and may be where they are desired. The others wait or fail.
    async fn prepare_wave<'m>(&mut self, wave: &[&Item<'m>]) -> Vec<(Address, &'m Manifest)> {
        let (pass, samples) = (self.pass, BTreeMap::from_iter(wave.iter().map(|it| (&it.manifest.type_name, *it))));
        let deadline = self.crd_deadline.unwrap_or_else(|| Instant::now() + CRD_PATIENCE);
        if samples.values().any(|item| item.awaited.is_some()) {
            self.crd_deadline = Some(deadline);
        }
        let watches = join_all(samples.into_values().map(|item| watch(pass, item, deadline)));
        let (kinds, mut usable) = (BTreeMap::from_iter(watches.await), Vec::new());
        for Item { manifest, address, awaited } in wave {
            // Its address rests on what the text says of its scope.
            if awaited.is_some() && !matches!(kinds[&manifest.type_name], Ok(Some(_))) {
                pass.update_plan(|plan| plan.leave_undecided(self.node));
            }
            match kinds[&manifest.type_name].clone() {
                Ok(Some(kind)) => {
                    let address = Address { kind, ..address.clone() };
                    match check_address(pass, &self.mixed.rules, &address) {
                        Ok(()) => usable.push((address, *manifest)),
                        Err(error) => self.tally.add(Err(error)),
                    }
                }
                Ok(None) => {
                    pass.poll_within(POLL);
                    self.tally.add(Ok(Progress::Waiting(format!("{address}: its kind is not served yet"))));
                }
                Err(failure) => self.tally.add(Err(failure.into_error().context(address.to_string()))),
            }
        }
        usable
    }
}

/// Returns what there is of the object afterwards, and how far it has come.
async fn apply(
    pass: &Pass,
    node: usize,
    mixed: &Mixed,
    address: &Address,
    manifest: &Manifest,
) -> anyhow::Result<(Option<Arc<Object>>, anyhow::Result<Progress>)> {
    let desired = prepared(pass, address.cluster, &address.kind, manifest.body.clone()).await?;
    let target = target_at(pass, node, &mixed.rules, address.clone(), &desired)?;
    judge(pass, node, &target, apply_object(pass, node, &target).await?)
}
