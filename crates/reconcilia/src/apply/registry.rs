//! The clusters that Secrets register: the connection to each, and what each Secret records of its use.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{executor::Executor, installation_record, owned_objects::OwnedObjects};
use crate::{
    cluster::{Cache, CacheSpec, Line, Reach, Remote, Scope, Write},
    failure::Retry,
    object::{ClusterId, Key, Kind, Namespaces, Object},
    ownership::{InstallationRecord, RecordedCluster, Registrar, Registration},
    plan::MOST_KINDS,
};

/// With the longest names, no more would fit into a Secret's annotations.
const MOST_PRIMARIES: usize = 800;
pub(super) const MOST_RECORDED_KINDS: usize = 4 * MOST_KINDS;
/// More would crowd the kinds out of the installation's record.
const MOST_RETAINERS: usize = 5000;

pub(crate) struct Registry {
    pub secrets: Arc<Cache>,
    /// The number of its index by the primaries that a Secret lists.
    by_primary: usize,
    pub registrar: Registrar,
    /// The operator's own, which has the Secrets of primaries without a namespace.
    namespace: String,
    is_namespaced: bool,
    retention: InstallationRecord,
    /// What a command has found of that record elsewhere. No other lock is taken under this one or the next.
    retained_afar: Mutex<BTreeSet<String>>,
    /// Each with when a job has last asked for it.
    lines: Mutex<BTreeMap<Key, (Arc<Line>, Instant)>>,
}

impl Registry {
    pub(super) fn new(owned: &OwnedObjects, namespace: &str) -> Self {
        let (identity, primaries) = (&owned.identity, &owned.primary_kind);
        let (registrar, is_namespaced) = (Registrar::new(identity, primaries), primaries.is_namespaced());
        let scope =
            if is_namespaced { Scope::WATCHED } else { Scope::Fixed(Namespaces::Only([namespace.into()].into())) };
        let secrets = owned.clusters.home().cache(CacheSpec::new(&Kind::secrets(), Registrar::selector(), scope));
        let reader = registrar.clone();
        let by_primary = secrets.add_index(Arc::new(move |secret| {
            listed(&reader, secret, is_namespaced).iter().map(Key::to_string).collect()
        }));
        Self {
            secrets,
            by_primary,
            registrar,
            namespace: namespace.into(),
            is_namespaced,
            retention: InstallationRecord::of_retention(identity, namespace, primaries),
            retained_afar: Mutex::default(),
            lines: Mutex::default(),
        }
    }

    /// The Secret that a primary means by `name`.
    pub fn secret(&self, primary: &Key, name: &str) -> Key {
        Key::new(primary.namespace().unwrap_or(&self.namespace), name)
    }

    /// The primaries that a Secret lists.
    pub fn listed_in(&self, secret: &Object) -> Vec<Key> {
        listed(&self.registrar, secret, self.is_namespaced)
    }

    /// Those that something in its cluster is marked for, whether or not it lists them.
    pub fn seen_through(&self, owned: &OwnedObjects, secret: &Key) -> BTreeSet<Key> {
        let remote = self.line(secret).and_then(|line| line.remote());
        owned.owners_in(|cluster| remote.as_ref().is_some_and(|remote| remote.cluster == cluster))
    }

    /// Those that any Secret lists.
    pub fn listed(&self) -> impl Iterator<Item = Key> + use<> {
        self.secrets.index_values(self.by_primary).into_iter().map(|primary| Key::parse(&primary))
    }

    /// The clusters whose Secrets list a primary.
    pub fn listing(&self, primary: &Key) -> Vec<RecordedCluster> {
        let recorded = |secret: &Arc<Object>| {
            let Registration { id, kinds, .. } = self.registrar.read(&secret.meta()).ok()?;
            Some(RecordedCluster { secret: secret.key.name().into(), id, kinds })
        };
        self.secrets.indexed(self.by_primary, &primary.to_string()).iter().filter_map(recorded).collect()
    }

    pub fn registration(&self, secret: &Key) -> Registration {
        self.secrets.get(secret).and_then(|secret| self.registrar.read(&secret.meta()).ok()).unwrap_or_default()
    }

    /// Whether a watch in a registered cluster is of a kind that has been made there.
    pub(super) fn may_have_made(&self, cluster: ClusterId, kind: &Kind) -> bool {
        let lines = self.lines();
        let mut its_own = lines.iter().filter(|(_, line)| line.remote().is_some_and(|it| it.cluster == cluster));
        its_own.any(|(secret, _)| self.registration(secret).kinds.contains(&kind.qualified()))
    }

    /// Asks the cluster that a Secret leads to which it is. It fails unless that is the one `expected`.
    pub(super) async fn reach(
        &self,
        owned: &OwnedObjects,
        secret: &Key,
        expected: Option<&str>,
    ) -> anyhow::Result<Remote> {
        let kubeconfig = self.kubeconfig(secret)?;
        if owned.home_id.get().is_none() {
            let id = owned.clusters.home().identify().await.context("in the operator's own cluster")?;
            owned.home_id.get_or_init(|| id);
        }
        let line = {
            let mut lines = self.lines.lock();
            let (line, asked_at) =
                lines.entry(secret.clone()).or_insert_with(|| (Arc::new(Line::new(secret)), Instant::now()));
            *asked_at = Instant::now();
            line.clone()
        };
        let remote = line.reach(&owned.clusters, &kubeconfig, false).await.map_err(anyhow::Error::msg)?;
        match expected.filter(|expected| *expected != remote.id) {
            Some(old) => bail!("Secret {secret} now leads to another cluster: its id is {}, and was {old}", remote.id),
            None => Ok(remote),
        }
    }

    /// Fails unless a Secret still leads to the cluster whose caches a job has read. Its address may have passed to another.
    pub(super) async fn check_still(&self, owned: &OwnedObjects, secret: &Key, remote: &Remote) -> anyhow::Result<()> {
        match self.reach(owned, secret, Some(&remote.id)).await {
            Ok(now) if now == *remote => Ok(()),
            _ => Err(Retry::stale(format!("cluster {} has changed meanwhile", secret.name()))),
        }
    }

    pub(super) fn kubeconfig(&self, secret: &Key) -> anyhow::Result<Vec<u8>> {
        self.secrets.check_current(Reach::Namespace(secret.namespace()))?;
        let found = self.secrets.get(secret);
        let found =
            found.with_context(|| format!("there is no Secret {secret} with the label {}", Registrar::selector()))?;
        let data = found.value()["data"].take();
        let text = data["kubeconfig"].as_str().or(data["value"].as_str());
        let bytes = text.and_then(|text| STANDARD.decode(text).ok());
        bytes.with_context(|| format!("Secret {secret} has neither the key kubeconfig nor the key value"))
    }

    pub(super) fn line(&self, secret: &Key) -> Option<Arc<Line>> {
        Some(self.lines.lock().get(secret)?.0.clone())
    }

    /// The Secrets that there is a connection for.
    pub fn connected(&self) -> Vec<Key> {
        self.lines.lock().keys().cloned().collect()
    }

    fn lines(&self) -> Vec<(Key, Arc<Line>)> {
        self.lines.lock().iter().map(|(secret, (line, _))| (secret.clone(), line.clone())).collect()
    }

    /// Closes the connection, unless a job has asked for it within `rest`.
    pub(super) fn hang_up(&self, owned: &OwnedObjects, secret: &Key, rest: Duration) {
        let mut lines = self.lines.lock();
        let is_idle = lines.get(secret).is_some_and(|(_, asked_at)| asked_at.elapsed() >= rest);
        let removed = is_idle.then(|| lines.remove(secret)).flatten();
        drop(lines);
        removed.iter().for_each(|(line, _)| line.hang_up(&owned.clusters));
    }

    /// Has the Secret list a primary and these kinds, which holds the Secret.
    pub(super) async fn enlist(
        &self,
        owned: &OwnedObjects,
        (executor, primary): (&dyn Executor, &Key),
        RecordedCluster { secret, id, kinds }: &RecordedCluster,
    ) -> anyhow::Result<()> {
        let key = self.secret(primary, secret);
        let change = |secret: &Object, registration: &mut Registration| {
            ensure!(Registrar::selector().matches(secret), "Secret {key} has lost the label {}", Registrar::selector());
            if registration.id != *id {
                ensure!(
                    registration.primaries.is_empty(),
                    "Secret {key} is in use for another cluster, {}",
                    registration.id
                );
                *registration = Registration { id: id.clone(), ..Registration::default() };
            }
            let is_new = registration.primaries.insert(primary.name().into());
            ensure!(!is_new || !secret.deleting, "Secret {key} is being deleted");
            ensure!(
                !is_new || registration.primaries.len() <= MOST_PRIMARIES,
                "Secret {key} serves {MOST_PRIMARIES} primaries, and may serve no more; use a second one"
            );
            registration.kinds.extend(kinds.iter().cloned());
            ensure!(
                registration.kinds.len() <= MOST_RECORDED_KINDS,
                "Secret {key} may record no more than {MOST_RECORDED_KINDS} kinds"
            );
            Ok(())
        };
        let is_done = |secret: Arc<Object>| matches!(self.patch(&secret, &change), Ok(None));
        if self.secrets.get(&key).is_some_and(is_done) || self.edit(owned, (executor, primary), &key, &change).await? {
            return Ok(());
        }
        bail!("Secret {key} is gone")
    }

    /// The opposite. The last primary lets go of the Secret.
    pub(super) async fn strike(
        &self,
        owned: &OwnedObjects,
        (executor, primary): (&dyn Executor, &Key),
        secret: &str,
    ) -> anyhow::Result<()> {
        let change = |_: &Object, registration: &mut Registration| {
            registration.primaries.remove(primary.name());
            Ok(())
        };
        self.edit(owned, (executor, primary), &self.secret(primary, secret), &change).await.map(drop)
    }

    fn patch(&self, secret: &Object, change: &Change<'_>) -> anyhow::Result<Option<serde_json::Value>> {
        let meta = secret.meta();
        let mut registration = self.registrar.read(&meta).with_context(|| format!("Secret {}", secret.key))?;
        change(secret, &mut registration)?;
        let mut patch = self.registrar.patch(&meta, &registration);
        patch.iter_mut().for_each(|patch| secret.guard(patch, &meta));
        Ok(patch)
    }

    /// Returns whether the Secret is still there. It may have lost its label.
    async fn edit(
        &self,
        owned: &OwnedObjects,
        (executor, lane): (&dyn Executor, &Key),
        key: &Key,
        change: &Change<'_>,
    ) -> anyhow::Result<bool> {
        let (address, manager) = (self.secrets.address(key), owned.identity.manager_for("clusters"));
        // Each conflict means that another primary has had its turn.
        for _ in 0..16 {
            let Some(secret) = owned.refresh(&address).await? else { return Ok(false) };
            let Some(patch) = self.patch(&secret, change)?.filter(|_| executor.takes_effect()) else { return Ok(true) };
            let stored = match executor.write(lane, &address, (&manager).into(), Write::Merge(&patch)).await {
                Err(error) if error.is_outdated() => continue,
                answer => answer?.stored(),
            };
            let Some(stored) = stored else { return Ok(false) };
            return self.patch(&stored, change)?.map_or(Ok(true), |_| {
                Err(anyhow!(
                    "the server did not keep our {} on {address}; does a webhook or a policy undo that?",
                    self.registrar.name
                ))
            });
        }
        Err(Retry::stale(format!("{address} keeps changing")))
    }

    /// Records that a primary retains what it has in a cluster whose markers cannot be made to say so.
    pub(super) async fn record_retention(
        &self,
        owned: &OwnedObjects,
        writer: (&dyn Executor, &Key),
        (uid, cluster_id): (&str, &str),
    ) -> anyhow::Result<()> {
        ensure!(
            installation_record::read(owned, &self.retention).await?.len() < MOST_RETAINERS,
            "ConfigMap {} lists {MOST_RETAINERS} retentions; take out those of clusters that will never return",
            self.retention.key
        );
        let line = InstallationRecord::retention(uid, cluster_id);
        installation_record::add(owned, writer, &self.retention, &[line].into()).await.map(drop)
    }

    /// The lines of all that have.
    pub(super) async fn retainers(&self, owned: &OwnedObjects) -> anyhow::Result<BTreeSet<String>> {
        let recorded = installation_record::read(owned, &self.retention).await?;
        Ok(&recorded | &self.retained_afar.lock())
    }

    /// A command may not know the operator's `namespace`.
    pub async fn find_retainers(&self, owned: &OwnedObjects, namespace: Option<&str>) -> anyhow::Result<()> {
        let found = installation_record::read_from_afar(owned, &self.retention, namespace).await?;
        *self.retained_afar.lock() = found;
        Ok(())
    }
}

type Change<'a> = dyn Fn(&Object, &mut Registration) -> anyhow::Result<()> + Sync + 'a;

fn listed(registrar: &Registrar, secret: &Object, is_namespaced: bool) -> Vec<Key> {
    let names = registrar.read(&secret.meta()).unwrap_or_default().primaries;
    let keys = names.iter().map(|name| Key::at(secret.key.namespace().filter(|_| is_namespaced), name));
    keys.filter(|key| key.check().is_ok()).collect()
}
