//! The Secret with the operator's signing key. The first job that needs it makes it.

use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use base64::{Engine, engine::general_purpose::STANDARD};
use parking_lot::Mutex;
use ring::rand::{SystemRandom, generate};
use serde_json::json;

use super::executor::Executor;
use crate::{
    cluster::{Cluster, Query, Rewinds, Write},
    object::{Address, ClusterId, Key, Kind, Object, Selector},
    ownership::{Identity, SigningKey},
};

const KEY_OF: &str = "reconcilia.dev/key-of";

pub(crate) struct Keyring {
    identity: Identity,
    pub secret: Key,
    /// The key, and the cluster's count when it was read. No other lock is taken under this one.
    loaded: Mutex<Option<(Arc<SigningKey>, Rewinds)>>,
    /// This is held while the Secret is read or written.
    loading: tokio::sync::Mutex<()>,
}

impl Keyring {
    /// `namespace` is the operator's own. Its instances there have one key, since they hand dependents over.
    pub fn new(identity: &Identity, namespace: &str) -> Self {
        let secret = Key::new(namespace, &Self::name(&identity.operator));
        Self { identity: identity.clone(), secret, loaded: Mutex::default(), loading: Default::default() }
    }

    pub fn name(operator: &str) -> String {
        format!("{operator}.signing-key")
    }

    fn selector(&self) -> Selector {
        Selector::equal(KEY_OF, &self.identity.operator)
    }

    /// It is there for any job that has [loaded](Self::load) it.
    pub(super) fn key(&self) -> Option<Arc<SigningKey>> {
        Some(self.loaded.lock().as_ref()?.0.clone())
    }

    /// Reads the key, or makes it. One that a restore has lost is put back.
    pub(super) async fn load(&self, home: &Cluster, (executor, lane): (&dyn Executor, &Key)) -> anyhow::Result<()> {
        let is_loaded = || self.loaded.lock().as_ref().is_some_and(|(_, read_in)| *read_in == home.rewinds());
        if is_loaded() {
            return Ok(());
        }
        let _alone = self.loading.lock().await;
        let address = Address::new(ClusterId::HOME, &Kind::secrets(), &self.secret);
        // Another replica may make it first.
        for _ in 0..3 {
            if is_loaded() || self.read(home).await? {
                return Ok(());
            }
            let bytes = self.key().map_or_else(random_bytes, |key| Ok(key.bytes))?;
            let body = json!({
                "metadata": {"name": self.secret.name(), "labels": {KEY_OF: self.identity.operator}},
                "immutable": true,
                "data": {"key": STANDARD.encode(bytes)},
            });
            let manager = self.identity.manager_for("key");
            match executor.write(lane, &address, (&manager).into(), Write::Create(&body)).await {
                Err(error) if !error.is_outdated() => return Err(error.into()),
                _ => {}
            }
        }
        bail!("cannot make {address}: it keeps changing")
    }

    /// Returns whether there is a key.
    async fn read(&self, home: &Cluster) -> anyhow::Result<bool> {
        let rewinds = home.rewinds();
        let found = home.get(&Kind::secrets(), &self.secret).await?;
        found.map_or(Ok(false), |secret| self.take(&secret, rewinds).map(|()| true))
    }

    fn take(&self, secret: &Object, rewinds: Rewinds) -> anyhow::Result<()> {
        let bytes = bytes_of(secret).filter(|_| self.selector().matches(secret)).with_context(|| {
            format!(
                "Secret {} needs the label {} and a key of 32 bytes; put it back, or delete it",
                secret.key,
                self.selector()
            )
        })?;
        *self.loaded.lock() = Some((Arc::new(SigningKey::new(bytes)), rewinds));
        Ok(())
    }

    /// The same for a command, which makes none, and returns whether there is one.
    ///
    /// A tenant can make a Secret like it, so only a command that changes nothing `may_search` other namespaces.
    pub async fn load_from_afar(&self, home: &Cluster, may_search: bool) -> anyhow::Result<bool> {
        if self.read(home).await? {
            return Ok(true);
        }
        if may_search && let Ok([secret]) = home.list(&self.anywhere()).await.as_deref() {
            return self.take(secret, home.rewinds()).map(|()| true);
        }
        *self.loaded.lock() = Some((Arc::new(SigningKey::new(random_bytes()?)), home.rewinds()));
        Ok(false)
    }

    /// Fails if some namespace has another key. Then the one that was read may be a tenant's.
    pub async fn check_is_the_only_one(&self, home: &Cluster) -> anyhow::Result<()> {
        let (all, loaded) = (home.list(&self.anywhere()).await?, self.key().map(|key| key.bytes));
        match all.iter().find(|secret| secret.key.name() == self.secret.name() && bytes_of(secret) != loaded) {
            Some(other) => bail!("Secret {} has another key than Secret {}", other.key, self.secret),
            None => Ok(()),
        }
    }

    fn anywhere(&self) -> Query {
        Query { labels: self.selector().to_string(), ..Query::new(&Kind::secrets(), None) }
    }
}

fn bytes_of(secret: &Object) -> Option<[u8; 32]> {
    STANDARD.decode(secret.value()["data"]["key"].as_str()?).ok()?.try_into().ok()
}

fn random_bytes() -> anyhow::Result<[u8; 32]> {
    Ok(generate(&SystemRandom::new()).map_err(|_| anyhow!("the system gives no random bytes"))?.expose())
}
