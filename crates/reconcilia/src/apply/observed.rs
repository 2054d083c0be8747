//! Runs a node of objects that are read and watched, and never written.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, anyhow};

use super::{
    declaration::{Names, Observed},
    hook::{Env, call},
    items::check_count,
    mixed_observer::MixedObserver,
    observer::Observer,
    on_demand::{UNSERVED_RETRY, await_watch},
    output::Output,
    pass::Pass,
};
use crate::{
    cluster::Reach,
    failure::{Failure, Retry},
    object::{Allowance, Key, Kind, Object, TypeName},
    plan::{MOST_KINDS, Progress, Tally},
};

pub(super) async fn observe(pass: &Pass, node: usize, observed: &Observed, env: &Env) -> Result<Progress, Failure> {
    let (primary, may_be_absent) = (&pass.inbox().key, observed.may_be_absent);
    let mut reading = Reading { pass, node, may_be_absent, tally: Tally::default(), live: Vec::new(), is_whole: true };
    let output = match &observed.names {
        Names::OfKind { kind, keys } => {
            let observer = pass.dependents().observers.get(&node).context("the node has no watch")?;
            let keys = Vec::from_iter(call(keys, env).await?.iter().map(|key| kind.place(key, primary.namespace())));
            check_count(pass, node, keys.iter())?;
            observer.set_interests(primary, &keys);
            reading.read(observer, &keys).await;
            Output::Objects(kind.clone(), reading.live.into_iter().map(|(_, object)| object).collect())
        }
        Names::Mixed { allowance, references } => {
            let observers = pass.dependents().mixed_observers.get(&node).context("the node has no watch")?;
            let references = call(references, env).await?;
            check_count(pass, node, references.iter())?;
            Box::pin(reading.read_mixed(observers, by_kind(references, allowance)?)).await;
            Output::Mixed(reading.live)
        }
    };
    // Otherwise a handler would take an object that cannot be watched for an absent one.
    if reading.is_whole {
        pass.set_output(node, output);
    }
    reading.tally.sum()
}

pub(super) fn by_kind(
    references: Vec<(TypeName, Key)>,
    allowance: &Allowance,
) -> anyhow::Result<BTreeMap<TypeName, Vec<Key>>> {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    for (type_name, key) in references {
        if !allowance.allows(type_name.group(), type_name.name()) {
            return Err(Retry::never(anyhow!("{type_name} is not allowed; this node may observe {allowance}")));
        }
        by_kind.entry(type_name).or_default().push(key);
    }
    if by_kind.len() > MOST_KINDS {
        return Err(Retry::never(anyhow!("one node may have {MOST_KINDS} kinds, and this has {}", by_kind.len())));
    }
    Ok(by_kind)
}

/// What one node has read in one pass.
struct Reading<'a> {
    pass: &'a Pass,
    node: usize,
    may_be_absent: bool,
    tally: Tally,
    live: Vec<(Kind, Arc<Object>)>,
    /// Whether every object could be looked for.
    is_whole: bool,
}

impl Reading<'_> {
    /// `keys` must be the primary's interests.
    async fn read(&mut self, observer: &Observer, keys: &[Key]) {
        let (pass, spec) = (self.pass, &observer.cache.spec);
        let (kind, primary) = (&spec.kind, &pass.inbox().key);
        for (position, key) in keys.iter().enumerate() {
            tokio::task::coop::consume_budget().await;
            let read = observer.read(&pass.owned().clusters, primary, position, key).await;
            self.tally.add(read.and_then(|found| match found {
                None if self.may_be_absent => Ok(Progress::Done),
                None => {
                    let or = if spec.selects_all() { "" } else { ", or is not watched" };
                    Ok(Progress::Waiting(format!("{kind} {key} does not exist{or}")))
                }
                Some(object) => {
                    pass.secrets.note(kind, || object.value());
                    let progress =
                        pass.nodes()[self.node].readiness(|| object.value_with_kind(kind), || Ok(Progress::Done));
                    self.live.push((kind.clone(), object));
                    Ok(progress?.of(format_args!("{kind} {key}")))
                }
            }));
        }
        self.is_whole &= keys.iter().all(|key| observer.cache.is_current(Reach::Namespace(key.namespace())));
    }

    async fn read_mixed(&mut self, observers: &MixedObserver, wanted: BTreeMap<TypeName, Vec<Key>>) {
        for observer in observers.all() {
            if !wanted.keys().any(|type_name| type_name.is(&observer.cache.spec.kind)) {
                observer.set_interests(&self.pass.inbox().key, &[]);
            }
        }
        for (type_name, keys) in &wanted {
            if let Err(error) = self.read_kind(observers, type_name, keys).await {
                self.pass.note_unreadable(self.node, &error);
                self.tally.add(Err(error));
                self.is_whole = false;
            }
        }
    }

    async fn read_kind(&mut self, observers: &MixedObserver, type_name: &TypeName, keys: &[Key]) -> anyhow::Result<()> {
        let (pass, primary) = (self.pass, &self.pass.inbox().key);
        let served = match observers.served(type_name) {
            None => observers.cluster.discover_at(type_name).await?,
            known => known,
        };
        let Some(kind) = served else {
            pass.poll_within(UNSERVED_RETRY);
            self.tally
                .extend((!self.may_be_absent).then(|| Ok(Progress::Waiting(format!("{type_name} is not served")))));
            return Ok(());
        };
        let keys = Vec::from_iter(keys.iter().map(|key| kind.place(key, primary.namespace())));
        let observer = observers.set_interests(primary, (type_name, &kind), &keys).map_err(anyhow::Error::msg)?;
        await_watch(pass.owned(), &observer.cache, Reach::PrimaryIn(primary.namespace())).await?;
        self.read(&observer, &keys).await;
        Ok(())
    }
}
