//! What the commands beside `run` ask of a controller. Its caches are filled, and its queue does not run.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::anyhow;

use super::{
    context::{JobContext, PassContext},
    controller::Controller,
    state::{Phase, PrimaryState},
    teardown::{Blocked, finished, probe_once},
};
use crate::{
    apply::{
        self, Applier, DryRun, Orphans, OwnerState, Planned, Report, Visits, find_owner, list_things, run_workflow,
        tear_down,
    },
    cluster::Permit,
    failure::When,
    object::{DecodeError, Key, Object},
    ownership::Inventory,
    plan::Progress,
};

/// What a pass would come to.
pub(crate) struct Forecast {
    pub report: Report,
    pub steps: Vec<Planned>,
}

/// What a sweep would find.
pub(crate) struct Survey {
    pub orphans: Vec<Orphans>,
    /// The owners that the server could not be asked about, each with the reason.
    pub unknown: Vec<String>,
}

fn context(
    controller: &Arc<Controller>,
    applier: Applier,
    object: &Arc<Object>,
) -> (Arc<PassContext>, Box<PrimaryState>) {
    let state = PrimaryState::new(controller.primaries.inbox(object), Phase::Active);
    (JobContext { controller: controller.clone(), applier, attempt: 1 }.pass_context(&state), state)
}

fn dry_run(controller: &Arc<Controller>, object: &Arc<Object>) -> (Arc<PassContext>, Arc<DryRun>) {
    let executor = Arc::new(DryRun::new(&controller.shared.clusters, controller.identity()));
    let applier = Applier { executor: executor.clone(), ..controller.applier(&DryRun::permit(), &object.key) };
    let (cx, _) = context(controller, applier, object);
    (cx, executor)
}

/// Starts to watch every kind that a mixed node may have made. `namespace` is the operator's, if that is known.
pub(crate) async fn watch_mixed_kinds(controller: &Controller, namespace: Option<&str>) -> anyhow::Result<()> {
    let (Some(on_demand), owned) = (&controller.dependents.on_demand, controller.owned()) else { return Ok(()) };
    let primaries = controller.primaries.caches().flat_map(|cache| cache.all());
    let recorded = primaries.flat_map(|primary| Inventory::read(&owned.identity, &primary.meta()).kinds).collect();
    on_demand.survey_from_afar(owned, namespace, recorded).await
}

/// The same for those that one primary records.
pub(crate) async fn watch_kinds_of(controller: &Controller, primary: &Object) -> anyhow::Result<()> {
    let (Some(on_demand), owned) = (&controller.dependents.on_demand, controller.owned()) else { return Ok(()) };
    on_demand.watch(owned, Inventory::read(&owned.identity, &primary.meta()).kinds).await
}

/// Watches all that has been made in other clusters. `namespace` is the operator's, if that is known.
pub(crate) async fn visit_all(controller: &Controller, namespace: Option<&str>) -> anyhow::Result<Visits> {
    let (Some(registry), owned) = (&controller.dependents.registry, controller.owned()) else {
        return Ok(Visits::default());
    };
    registry.find_retainers(owned, namespace).await?;
    Ok(Visits::begin_all((registry, owned)).await)
}

/// The same for what one primary has.
pub(crate) async fn visit(controller: &Controller, primary: &Object) -> anyhow::Result<Visits> {
    let (Some(registry), owned) = (&controller.dependents.registry, controller.owned()) else {
        return Ok(Visits::default());
    };
    Visits::begin((registry, owned), &primary.key, Inventory::read(&owned.identity, &primary.meta()).clusters()?).await
}

pub(crate) fn check_decodes(controller: &Arc<Controller>, object: &Arc<Object>) -> Result<(), DecodeError> {
    let (cx, _) = dry_run(controller, object);
    controller.handlers.bind(cx, object).map(drop)
}

/// Runs the workflow for a primary as a dry run.
pub(crate) async fn plan(controller: &Arc<Controller>, object: &Arc<Object>) -> anyhow::Result<Forecast> {
    let (cx, executor) = dry_run(controller, object);
    let report = run_workflow(&cx.pass, &*cx.bind()?).await;
    let mut steps = executor.take_planned();
    // A Secret's own values are masked when it is shown, in a way that still tells which of them change.
    for step in steps.iter_mut().filter(|step| !step.subject.is_secret()) {
        cx.pass.secrets.scrub_value(&mut step.before);
        cx.pass.secrets.scrub_value(&mut step.after);
    }
    Ok(Forecast { report, steps })
}

/// It is about the owners that are `wanted`.
pub(crate) async fn survey(controller: &Controller, wanted: &(dyn Fn(&Key) -> bool + Sync)) -> anyhow::Result<Survey> {
    let Controller { dependents, primaries, .. } = controller;
    for (node, lister) in dependents.listers() {
        list_things(dependents, node, lister, |owner, uid| primaries.lack(owner, uid)).await?;
    }
    let mut owners = BTreeSet::from_iter(dependents.owners());
    owners.retain(|owner| wanted(owner) && primaries.cover(owner) && primaries.cached(owner).is_none());
    let mut survey = Survey { orphans: Vec::new(), unknown: Vec::new() };
    for owner in owners {
        let orphans = Orphans::find(dependents, &owner).await?;
        match find_owner(dependents, &primaries.finalizer, &owner).await {
            Ok(OwnerState::Gone) => survey.orphans.push(orphans),
            Ok(OwnerState::Present | OwnerState::HeldBy(_)) => {}
            Err(error) => survey.unknown.push(format!("what is marked for {} {owner}: {error}", controller.kind())),
        }
    }
    Ok(survey)
}

pub(crate) async fn load_key(controller: &Controller, permit: &Permit, lane: &Key) -> anyhow::Result<()> {
    controller.applier(permit, lane).load_key(lane).await
}

pub(crate) async fn sweep(controller: &Controller, permit: &Permit, orphans: Orphans) -> anyhow::Result<()> {
    apply::sweep(&controller.applier(permit, &orphans.owner), orphans).await
}

/// Labels for another instance what this one has made for the primaries that the other holds, and returns what failed.
pub(crate) async fn hand_over_strays(controller: &Controller, permit: &Permit) -> Vec<anyhow::Error> {
    let (primaries, mut failures) = (&controller.primaries, Vec::new());
    for owner in BTreeSet::from_iter(controller.dependents.owners()) {
        let state = primaries.cached(&owner).map(|primary| OwnerState::of(&primary, &primaries.finalizer));
        if let Some(OwnerState::HeldBy(holder)) = state {
            let hand_over = async {
                let found = Orphans::find(&controller.dependents, &owner).await?;
                apply::hand_over_all(&controller.applier(permit, &owner), &found, &holder).await
            };
            failures.extend(hand_over.await.err());
        }
    }
    failures
}

/// The primaries that this instance holds, or has dependents for although no other instance holds them.
pub(crate) fn holdings(controller: &Controller) -> Vec<Arc<Object>> {
    let primaries = &controller.primaries;
    let mut all: Vec<_> = primaries.caches().flat_map(|cache| cache.all()).collect();
    all.retain(|object| primaries.is_held_by_us(object) || controller.dependents.has_traces_of(&object.key));
    all.retain(|object| !matches!(OwnerState::of(object, &primaries.finalizer), OwnerState::HeldBy(_)));
    all.sort_by(|a, b| a.key.cmp(&b.key));
    all.dedup_by(|a, b| a.key == b.key);
    all
}

/// Retains or deletes a primary's dependents, and releases it once they are gone.
pub(crate) async fn let_go(
    controller: &Arc<Controller>,
    permit: &Permit,
    object: &Arc<Object>,
    retain: bool,
) -> anyhow::Result<Progress> {
    let applier = controller.applier(permit, &object.key);
    let (cx, mut state) =
        context(controller, applier, controller.primaries.cached(&object.key).as_ref().unwrap_or(object));
    if retain {
        cx.inbox().retain_all();
    }
    let env = cx.bind().ok();
    if let Some(env) = &env {
        let _ = probe_once(&cx, &mut state, &**env).await;
    }
    match finished(&tear_down(&cx.pass, env.as_deref()).await) {
        Ok(()) => cx.pass.primary.release().await.map(|()| Progress::Done),
        Err(Blocked::Waiting { why, .. }) => Ok(Progress::Waiting(why)),
        Err(Blocked::Failed(failure)) if failure.when == When::Stale => Ok(Progress::Waiting(failure.message)),
        Err(Blocked::Failed(failure)) => Err(anyhow!(failure.message)),
    }
}
