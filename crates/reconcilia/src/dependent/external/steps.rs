//! Makes and removes external things.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, anyhow, bail};
use futures::{StreamExt, stream};
use serde_json::Value;

use super::{AnySpec, Claim, ExternalNode, Found};
use crate::{
    dependent::{CONCURRENCY, Env, Output, Pass, call, pass::sum_up, prune::POLL},
    failure::{Failure, Retry},
    ownership::{Estate, Marker, Place},
};

/// The thing's marker, if its tag is one that this node wrote for a primary of the claim's name.
pub(super) fn tag_of(estate: &Estate, claim: &Claim, found: &Found<Value>) -> Option<Marker> {
    let ours = &claim.marker;
    let marker = estate.marker(Marker::parse(found.tag.as_deref()?))?;
    (marker.owner.place == ours.owner.place && marker.node == ours.node && marker.object == ours.object)
        .then_some(marker)
}

impl Pass {
    fn claim(&self, node: usize, name: &str, id: Option<String>) -> Claim {
        let (estate, spec) = (self.estate(), &self.nodes()[node]);
        let (retain, place) = (spec.retain || self.primary.retains(), Place { name: name.into(), ..Place::default() });
        let marker = Marker::new(&estate.identity, self.primary.owner(), &spec.name, retain, place);
        Claim { marker, id, client: estate.client.clone() }
    }

    /// The names and ids of the things that a node may have.
    fn known_things(&self, node: usize) -> anyhow::Result<BTreeMap<String, Option<String>>> {
        let listed = self.dependents.listed.of(&self.primary.key).into_iter().filter(|(of, _)| *of == node);
        let recorded = self.records()?.into_iter().filter(|record| record.node == self.nodes()[node].name);
        let listed = listed.map(|(_, claim)| (claim.name().to_owned(), claim.id));
        Ok(listed.chain(recorded.map(|record| (record.name, record.id))).collect())
    }

    /// Applies each thing of a node, removes those that it no longer desires, and says what the node waits for.
    pub(in crate::dependent) async fn apply_externals(
        &self,
        node: usize,
        external: &ExternalNode,
        env: &Env,
    ) -> Result<Option<String>, Failure> {
        external.poll.into_iter().for_each(|period| self.poll_within(period));
        let desired = call(&external.desired, env).await?;
        let names: Vec<&str> = desired.iter().map(|(name, _)| &**name).collect();
        if names.iter().collect::<HashSet<_>>().len() < names.len() {
            return Err(Retry::never(anyhow!("two things have the same name")).into());
        }
        let known = self.known_things(node)?;
        let claim = |name: &String| self.claim(node, name, known.get(name).cloned().flatten());
        let work: Vec<_> = desired.iter().map(|(name, spec)| self.apply_thing(external, claim(name), spec)).collect();
        let (mut states, mut results) = (Vec::new(), Vec::new());
        for (name, state) in names.iter().zip(stream::iter(work).buffered(CONCURRENCY).collect::<Vec<_>>().await) {
            results.push(state.with_context(|| name.to_string()).and_then(|state| {
                let waits = self.waits_for(node, || &state, || Ok(None))?;
                if waits.is_some() && external.poll.is_none() {
                    self.poll_within(POLL);
                }
                states.extend(Some(state).filter(|state| !self.is_dry() || !state.is_null()));
                Ok(waits.map(|why| format!("{name}: {why}")))
            }));
        }
        self.progress.lock().outputs.insert(node, Output::States(states));
        let removing = self.remove_externals(node, external, &names).await;
        match (sum_up(results), removing) {
            (Ok(waits), Ok(removing)) => Ok(waits.or(removing)),
            (applied, removed) => Failure::join(applied.err().into_iter().chain(removed.err())).map_or(Ok(None), Err),
        }
    }

    async fn apply_thing(&self, external: &ExternalNode, mut claim: Claim, spec: &AnySpec) -> anyhow::Result<Value> {
        let (system, node, name) = (&external.system, claim.marker.node.clone(), claim.name().to_owned());
        let plan = |verb| self.plan(verb, None, format!("{node} {name}"), Value::Null, Value::Null);
        let Some(found) = system.find(&claim).await? else {
            if self.is_dry() {
                plan("create");
                return Ok(Value::Null);
            }
            // The intent comes first, without the id of any earlier thing, so that a crash leaves a way to find it.
            claim.id = None;
            self.write_record(&node, &name, Some(None)).await?;
            let made = system.make(&claim, spec).await?;
            self.write_record(&node, &name, Some(made.id.as_deref())).await?;
            return Ok(made.state);
        };
        let Some(tag) = tag_of(self.estate(), &claim, &found) else {
            bail!("it exists and is not owned by this {}; remove it or choose another name", self.estate().kind);
        };
        if tag.owner != claim.marker.owner {
            self.inherit().await?;
        }
        claim.id = found.id.or(claim.id);
        let outdated = system.is_outdated(spec, &found.state).await?;
        if self.is_dry() {
            outdated.then(|| plan("change"));
            return Ok(found.state);
        }
        self.write_record(&node, &name, Some(claim.id())).await?;
        if tag != claim.marker {
            system.mark(&claim).await?;
        }
        if outdated { system.change(&claim, spec, found.state).await } else { Ok(found.state) }
    }

    /// Removes a node's things but for `kept`, and says which are still there.
    pub(in crate::dependent) async fn remove_externals(
        &self,
        node: usize,
        external: &ExternalNode,
        kept: &[&str],
    ) -> Result<Option<String>, Failure> {
        let mut results = Vec::new();
        let things =
            self.known_things(node).or_else(|error| self.primary.retains().then(BTreeMap::new).ok_or(error))?;
        for (name, id) in things.into_iter().filter(|(name, _)| !kept.contains(&&**name)) {
            let claim = self.claim(node, &name, id);
            results.push(match self.remove_thing(external, claim.clone()).await {
                Ok(true) => {
                    self.dependents.listed.forget(&self.primary.key, node, &name);
                    let forgets = !self.primary.is_ending() && !self.is_dry();
                    if forgets {
                        self.write_record(&claim.marker.node, &name, None).await.map(|()| None)
                    } else {
                        Ok(None)
                    }
                }
                Ok(false) => {
                    self.poll_within(POLL);
                    Ok(Some(format!("{name} is being deleted")))
                }
                // Without a sweep to fear, retaining takes no call that has to succeed.
                Err(error) if claim.marker.retain && external.lister.is_none() && self.primary.is_ending() => {
                    tracing::warn!("left {name} as it is: {}", self.failure(&error).message);
                    Ok(None)
                }
                Err(error) if claim.marker.retain => Err(error.context(format!("cannot mark {name} as retained"))),
                Err(error) => {
                    Err(error
                        .context(format!("cannot delete {name} (set reconcilia.dev/on-delete: retain to leave it)")))
                }
            });
        }
        sum_up(results)
    }

    /// Says whether the thing is gone, retained or not ours.
    async fn remove_thing(&self, external: &ExternalNode, mut claim: Claim) -> anyhow::Result<bool> {
        self.ensure_fresh()?;
        let Some(found) = external.system.find(&claim).await? else { return Ok(true) };
        let Some(tag) = tag_of(self.estate(), &claim, &found) else { return Ok(true) };
        if tag.retain || tag.owner != claim.marker.owner && !self.holds_name().await? {
            return Ok(true);
        }
        claim.id = found.id.or(claim.id);
        if self.is_dry() {
            let verb = if claim.marker.retain { "release" } else { "delete" };
            self.plan(verb, None, format!("{} {}", claim.marker.node, claim.name()), Value::Null, Value::Null);
            return Ok(true);
        }
        if claim.marker.retain {
            return external.system.mark(&claim).await.map(|()| true);
        }
        external.system.remove(&claim).await?;
        Ok(external.system.find(&claim).await?.is_none())
    }

    /// Writes retention into the tags of listed things, which the sweep would otherwise delete.
    pub(in crate::dependent) async fn retain_listed(&self, node: usize, external: &ExternalNode) -> anyhow::Result<()> {
        for (name, id) in self.known_things(node)? {
            self.remove_thing(external, self.claim(node, &name, id)).await?;
        }
        Ok(())
    }
}
