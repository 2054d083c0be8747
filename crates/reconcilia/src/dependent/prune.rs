//! Removes what a primary owns and no longer desires.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Context;
use futures::{StreamExt, stream};
use serde_json::Value;

use super::{CONCURRENCY, Env, NodeState, Pass, Report, Sort, call, pass::sum_up};
use crate::{
    failure::{Failure, Retry},
    object::{Key, Kind},
    ownership::{Manner, Owned, Removed},
};

/// How often something is looked at whose end no watch reports.
pub(super) const POLL: Duration = Duration::from_secs(2);

impl Pass {
    /// What is marked for this very primary.
    pub(super) fn own(&self) -> Vec<Owned> {
        let mut owned = self.estate().owned_by(&self.primary.key);
        owned.retain(|owned| owned.marker.owner.uid == *self.primary.uid);
        owned
    }

    /// The same, and what earlier primaries of its name left behind, as far as it is `wanted` and no node claims it.
    pub(super) async fn removable(&self, wanted: impl Fn(&Owned) -> bool) -> anyhow::Result<Vec<Owned>> {
        let is_claimed =
            |kind: &Kind, key: &Key| self.progress.lock().claims.contains_key(&(kind.clone(), key.clone()));
        let mut owned = self.estate().owned_by_except(&self.primary.key, is_claimed);
        owned.retain(wanted);
        let is_own = |owned: &Owned| owned.marker.owner.uid == *self.primary.uid;
        if !owned.iter().all(is_own) && !self.holds_name().await? {
            owned.retain(is_own);
        }
        Ok(owned)
    }

    pub(super) fn manner(&self, owned: &Owned) -> Manner {
        let node = self.dependents.declared.position(&owned.marker.node).map(|node| &self.nodes()[node]);
        let is_shared =
            || self.primary.is_ending() && owned.marker.owner == self.primary.owner() && owned.lost_reference();
        Manner {
            retain: node.is_some_and(|node| node.retain) || self.primary.retains() || is_shared(),
            foreground: node.and_then(|node| node.managed()).is_some_and(|managed| managed.foreground),
        }
    }

    pub fn ensure_fresh(&self) -> anyhow::Result<()> {
        if self.fresh { Ok(()) } else { Err(Retry::stale("the caches are older than the election")) }
    }

    pub(super) async fn remove_object(&self, owned: &Owned, manner: Manner) -> anyhow::Result<Removed> {
        self.ensure_fresh()?;
        let removed = self.estate().remove(owned, manner).await?;
        if self.is_dry() {
            let verb = if manner.retain || owned.marker.retain { "release" } else { "delete" };
            self.plan(verb, Some(&owned.kind), owned.object.key.to_string(), Value::Null, Value::Null);
            return Ok(Removed::Gone);
        }
        Ok(removed)
    }

    async fn remove_as_declared(&self, owned: &Owned) -> anyhow::Result<Option<String>> {
        Ok(match self.remove_object(owned, self.manner(owned)).await? {
            Removed::Gone => None,
            Removed::Terminating(why) => Some(why),
        })
    }

    /// Removes objects side by side, and says which of them are still terminating.
    pub(super) async fn remove_objects(&self, owned: &[Owned]) -> Result<Option<String>, Failure> {
        let work: Vec<_> = owned.iter().map(|owned| self.remove_as_declared(owned)).collect();
        sum_up(stream::iter(work).buffered(CONCURRENCY).collect().await)
    }

    /// A node of this kind that stays, and whose desired set is not known. An object may be moving to it.
    fn undecided(&self, kind: &Kind, leaving: &[bool]) -> Option<&str> {
        let computed = &self.progress.lock().computed;
        let mut staying =
            self.nodes().iter().enumerate().filter(|(node, _)| !leaving[*node] && !computed.contains(node));
        staying.find_map(|(_, node)| (node.managed()?.kind == *kind).then_some(&*node.name))
    }

    /// Removes all of a node, and says what it waits for.
    pub(super) async fn remove_node(
        &self,
        node: usize,
        leaving: &[bool],
        env: Option<&Env>,
    ) -> Result<Option<String>, Failure> {
        let spec = &self.nodes()[node];
        let owned = |owned: &Owned| owned.marker.node == spec.name && !self.is_collected(owned);
        let owned = self.removable(owned).await?;
        if let Some(other) = owned.iter().find_map(|owned| self.undecided(&owned.kind, leaving)) {
            return Ok(Some(format!("node {other} is held up, and may want the same objects")));
        }
        let mut waits = self.remove_objects(&owned).await?;
        if let Sort::External(external) = &spec.sort {
            waits = waits.or(self.remove_externals(node, external, &[]).await?);
        }
        if let Some((hook, env)) = spec.deleted.as_ref().zip(env).filter(|_| waits.is_none() && !self.is_dry()) {
            waits = call(hook, env).await?.objection("it is not deleted yet").filter(|_| !self.primary.retains());
            if waits.is_some() {
                self.poll_within(POLL);
            }
        }
        if !self.primary.is_ending() {
            self.memory.interests.lock().remove(&node);
        }
        Ok(waits)
    }

    /// Whether the garbage collector is about to delete it, as its node wishes.
    pub(super) fn is_collected(&self, owned: &Owned) -> bool {
        let node = self.dependents.declared.position(&owned.marker.node).and_then(|node| self.nodes()[node].managed());
        node.is_some_and(|node| node.collected)
            && self.primary.is_ending()
            && owned.marker.wants_reference()
            && !owned.lost_reference()
    }

    /// Removes the objects that no node claimed, of each kind whose nodes have all had their say.
    pub(super) async fn prune(&self, excluded: &[bool], report: &mut Report) {
        let is_surplus = |owned: &Owned| {
            let node = self.dependents.declared.position(&owned.marker.node);
            // An excluded node's objects go in the graph's order.
            node.is_none_or(|node| !excluded[node]) && self.undecided(&owned.kind, excluded).is_none()
        };
        self.remove_leftovers(is_surplus, report).await;
    }

    /// Removes the cached objects that are `surplus`, and whatever is left of dropped kinds and dropped external nodes.
    pub(super) async fn remove_leftovers(&self, surplus: impl Fn(&Owned) -> bool, report: &mut Report) {
        let mut note = |name: &str, result: Result<Option<String>, Failure>| match result {
            Ok(None) => {}
            Ok(Some(why)) => report.set(name, NodeState::Removing(why)),
            Err(failure) => report.fail(name, failure),
        };
        match self.removable(surplus).await {
            Ok(mut owned) => {
                owned.sort_by(|a, b| a.marker.node.cmp(&b.marker.node));
                for of_node in owned.chunk_by(|a, b| a.marker.node == b.marker.node) {
                    note(&of_node[0].marker.node, self.remove_objects(of_node).await);
                }
            }
            Err(error) => note("markers", Err(error.into())),
        }
        note("former kinds", self.remove_dropped_kinds().await);
        note("former nodes", self.check_external_records().map(|()| None).map_err(Failure::from));
    }

    /// Empties the kinds that the primary records and no node has any more, and then strikes them from the record.
    async fn remove_dropped_kinds(&self) -> Result<Option<String>, Failure> {
        let (estate, primary) = (self.estate(), &self.primary);
        let mut dropped = estate.hold.recorded_kinds(&primary.latest().meta());
        dropped.retain(|kind| !self.dependents.declared.managed().any(|node| node.kind.qualified() == *kind));
        let (mut emptied, mut waits) = (BTreeSet::new(), None);
        for name in dropped {
            if estate.holdings().any(|cache| cache.spec.kind.qualified() == name) {
                if self.fresh && !self.own().iter().any(|owned| owned.kind.qualified() == name) {
                    emptied.insert(name);
                }
                continue;
            }
            let advice = || format!("an earlier release made dependents of kind {name}; declare it with `former_kind`");
            let search = async {
                let Some(kind) = estate.caches.home().discover(&name).await? else { return Ok(Vec::new()) };
                estate.search(&kind, &primary.key, &primary.uid).await
            };
            let removed = self.remove_objects(&search.await.with_context(advice)?).await;
            match removed
                .map_err(|failure| Failure { message: format!("{}: {}", advice(), failure.message), ..failure })?
            {
                None => drop(emptied.insert(name)),
                Some(why) => {
                    self.poll_within(POLL);
                    waits = Some(why);
                }
            }
        }
        if !emptied.is_empty() && !primary.is_ending() && !self.is_dry() {
            primary.edit(|_, meta| estate.hold.forget_kinds(meta, &emptied)).await.map_err(anyhow::Error::from)?;
        }
        Ok(waits)
    }
}
