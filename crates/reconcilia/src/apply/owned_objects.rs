//! All that the primaries of one kind own, as the caches show it. A kind, in any cluster, can come and go at any time.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::keyring::Keyring;
use crate::{
    cluster::{ApiError, Cache, CacheSpec, Clusters, Content, Query, Reach, Scope, Sharing},
    object::{Address, ClusterId, Key, Kind, Namespaces, Object, Selector},
    ownership::{Identity, Marker, OWNER_UID, Owned, Proof, Reading, SHARED_UID, SigningKey},
};

type Subscriber = Box<dyn Fn(&Arc<Cache>) + Send + Sync>;

pub(crate) struct OwnedObjects {
    pub clusters: Arc<Clusters>,
    pub identity: Identity,
    pub primary_kind: Kind,
    /// Where dependents may be made, besides their primary's namespace. `None` stands for anywhere.
    pub targets: Option<BTreeSet<String>>,
    /// The id of the primaries' cluster. It is known before anything is watched in another.
    pub home_id: OnceLock<String>,
    pub keyring: Option<Keyring>,
    /// Whether a marker in the primaries' cluster counts only if it is signed.
    pub has_tenants: bool,
    /// Whether any object may have several owners.
    pub has_shared: bool,
    /// The kinds that are watched on demand at home, and whose nodes have chosen a version.
    pub activated: Vec<Kind>,
    /// The kinds that the author has an index on.
    indexed: Vec<Kind>,
    /// This lock is held while a kind is added or dropped, so that each subscriber hears of each cache once. It comes first.
    subscribers: Mutex<Vec<Subscriber>>,
    /// Only the list of clusters and the locks of a cache's store and health are taken under this one.
    watched: RwLock<Vec<WatchedKind>>,
}

struct WatchedKind {
    cache: Arc<Cache>,
    /// The number of the cache's index by owner.
    by_owner: usize,
    /// When it was last asked for. Each [`Hold`] has a copy.
    asked_at: Arc<Mutex<Instant>>,
}

/// A watch is not closed while this exists.
pub(crate) struct Hold {
    pub cache: Arc<Cache>,
    _asked_at: Arc<Mutex<Instant>>,
}

impl WatchedKind {
    fn is(&self, cluster: ClusterId, kind: &Kind) -> bool {
        self.cache.cluster == cluster && self.cache.spec.kind == *kind
    }

    fn is_superseded(&self, all: &[Self]) -> bool {
        let cache = &self.cache;
        let stands_in = |other: &Arc<Cache>| {
            other.cluster == cache.cluster
                && other.spec.kind.is_same(&cache.spec.kind)
                && other.is_current(Reach::ALL)
                && !other.is_unserved()
        };
        cache.spec.is_on_demand && !cache.is_current(Reach::ALL) && all.iter().any(|other| stands_in(&other.cache))
    }
}

impl OwnedObjects {
    pub fn new(
        clusters: Arc<Clusters>,
        identity: Identity,
        primary_kind: Kind,
        targets: Option<BTreeSet<String>>,
        indexed: Vec<Kind>,
    ) -> Self {
        Self {
            clusters,
            identity,
            primary_kind,
            targets,
            home_id: OnceLock::new(),
            keyring: None,
            has_tenants: false,
            has_shared: false,
            activated: Vec::new(),
            indexed,
            subscribers: Mutex::default(),
            watched: RwLock::default(),
        }
    }

    /// Where dependents may be.
    pub(super) fn scope(&self) -> Scope {
        self.targets.clone().map_or(Scope::Fixed(Namespaces::All), Scope::WatchedAnd)
    }

    /// An index is there to find other primaries' objects, so every replica keeps all of such a kind.
    pub(super) fn sharing(&self, kind: &Kind, otherwise: Sharing) -> Sharing {
        let is_sharded = self.clusters.settings.share.is_sharded();
        if is_sharded && !self.indexed.contains(kind) { otherwise } else { Sharing::Whole }
    }

    /// Starts to watch our objects of `kind` for good, unless they are watched already.
    pub fn watch(&self, cluster: ClusterId, kind: &Kind) {
        self.open(cluster, kind, false);
    }

    /// The same, until [`close_idle`](Self::close_idle) finds that they no longer need to be.
    pub fn watch_on_demand(&self, cluster: ClusterId, kind: &Kind) -> Hold {
        self.open(cluster, kind, true)
    }

    fn open(&self, cluster: ClusterId, kind: &Kind, is_on_demand: bool) -> Hold {
        let subscribers = self.subscribers.lock();
        if let Some(WatchedKind { cache, asked_at, .. }) = self.watched.read().iter().find(|it| it.is(cluster, kind)) {
            *asked_at.lock() = Instant::now();
            return Hold { cache: cache.clone(), _asked_at: asked_at.clone() };
        }
        let (home, connection) = (self.home_from(cluster).map(str::to_owned), self.clusters.get(cluster));
        let spec = CacheSpec::new(kind, self.identity.dependents(home.as_deref()), self.scope());
        let (content, sharing) = (Content::ObjectAndManagedFields, self.sharing(kind, Sharing::ByMarker));
        let cache = connection.cache(CacheSpec { content, sharing, is_on_demand, ..spec });
        let (operator, primary_kind, kind) = (self.identity.operator.clone(), self.primary_kind.clone(), kind.clone());
        let secret = connection.secret.clone();
        let by_owner = cache.add_index(Arc::new(move |object| {
            let marker =
                Marker::read(&kind, &object.key, &object.meta()).ours(&operator, &primary_kind, home.as_deref());
            let owners = marker.iter().flat_map(Marker::owners).map(|owner| owner.id.key());
            owners.filter(|owner| may_use(owner, secret.as_ref())).map(|owner| owner.to_string()).collect()
        }));
        let asked_at = Arc::new(Mutex::new(Instant::now()));
        self.watched.write().push(WatchedKind { cache: cache.clone(), by_owner, asked_at: asked_at.clone() });
        subscribers.iter().for_each(|subscriber| subscriber(&cache));
        Hold { cache, _asked_at: asked_at }
    }

    /// Closes each watch on demand that nobody has held for `rest`, if it has nothing to show. One that fails stays
    /// open while it `may_hide` something, unless its cluster has been closed.
    pub fn close_idle(&self, rest: Duration, may_hide: impl Fn(&Cache) -> bool) {
        let _alone = self.subscribers.lock();
        let open = self.clusters.ids();
        let watched = self.watched.read();
        let may_close = |it: &&WatchedKind| {
            let (cache, is_held) =
                (&it.cache, Arc::strong_count(&it.asked_at) > 1 || it.asked_at.lock().elapsed() < rest);
            let is_whole = || self.clusters.is_fresh(cache) && (cache.is_current(Reach::ALL) || !may_hide(cache));
            let is_empty = || is_whole() && cache.is_index_empty(it.by_owner);
            cache.spec.is_on_demand
                && !is_held
                && (is_empty()
                    || it.is_superseded(&watched) && !cache.problems().is_empty()
                    || !open.contains(&cache.cluster))
        };
        let idle = Vec::from_iter(watched.iter().filter(may_close).map(|it| it.cache.clone()));
        drop(watched);
        for cache in idle {
            self.watched.write().retain(|it| !Arc::ptr_eq(&it.cache, &cache));
            self.clusters.get(cache.cluster).close_cache(&cache);
        }
    }

    /// The kinds that are watched on demand at home, and of which there is something of ours.
    pub fn kinds_in_use(&self) -> BTreeSet<String> {
        let watched = self.watched.read();
        let at_home = watched.iter().filter(|it| it.cache.cluster == ClusterId::HOME);
        let in_use = at_home.filter(|it| it.cache.spec.is_on_demand && !it.cache.is_index_empty(it.by_owner));
        in_use.map(|it| it.cache.spec.kind.qualified()).collect()
    }

    /// Calls `subscriber` with each cache that there is, and with each that is added later.
    pub fn subscribe(&self, subscriber: impl Fn(&Arc<Cache>) + Send + Sync + 'static) {
        let mut subscribers = self.subscribers.lock();
        let all = Vec::from_iter(self.watched.read().iter().map(|it| it.cache.clone()));
        all.iter().for_each(&subscriber);
        subscribers.push(Box::new(subscriber));
    }

    /// Those of the primaries' own cluster.
    pub fn caches(&self) -> Vec<Arc<Cache>> {
        self.caches_in(ClusterId::HOME)
    }

    /// Every cache of a cluster, but for one on demand that does not work while another version of its kind does.
    pub fn caches_in(&self, cluster: ClusterId) -> Vec<Arc<Cache>> {
        let watched = self.watched.read();
        let its_own = watched.iter().filter(|it| it.cache.cluster == cluster && !it.is_superseded(&watched));
        its_own.map(|it| it.cache.clone()).collect()
    }

    pub fn cache(&self, cluster: ClusterId, kind: &Kind) -> Option<Arc<Cache>> {
        self.watched.read().iter().find(|it| it.is(cluster, kind)).map(|watched| watched.cache.clone())
    }

    /// The kind of a cache that passes `test` and whose watches work, so that the server need not be asked about it.
    pub fn served(&self, cluster: ClusterId, test: impl Fn(&Kind) -> bool) -> Option<Kind> {
        let mut caches = self.caches_in(cluster).into_iter();
        Some(caches.find(|cache| test(&cache.spec.kind) && cache.problems().is_empty())?.spec.kind.clone())
    }

    /// The same address, at an API version that is watched if its own is not.
    pub fn as_watched(&self, address: &Address) -> Address {
        let is_watched = self.caches_in(address.cluster).iter().any(|it| it.spec.kind == address.kind);
        let kind = (!is_watched).then(|| self.served(address.cluster, |kind| kind.is_same(&address.kind))).flatten();
        kind.map_or_else(|| address.clone(), |kind| Address { kind, ..address.clone() })
    }

    /// The object at `address`, if it is cached. That it has our label does not yet make it ours.
    pub fn cached(&self, address: &Address) -> Option<Arc<Object>> {
        self.cache(address.cluster, &address.kind)?.get(&address.key)
    }

    /// Fails unless the watch that would show the object at `address` is current.
    pub fn check_current(&self, address: &Address) -> anyhow::Result<()> {
        let cache = self.cache(address.cluster, &address.kind);
        cache.map_or(Ok(()), |cache| cache.check_current(Reach::Namespace(address.key.namespace())))
    }

    /// Reads an object from the server, and brings the caches up to the answer.
    pub async fn refresh(&self, address: &Address) -> Result<Option<Arc<Object>>, ApiError> {
        self.clusters.get(address.cluster).refresh(&address.kind, &address.key).await
    }

    /// What a marker in `cluster` gives as its home.
    pub fn home_from(&self, cluster: ClusterId) -> Option<&str> {
        (cluster != ClusterId::HOME).then(|| self.home_id.get().map_or("", String::as_str))
    }

    /// An address as it reads to someone who does not know its cluster.
    pub fn describe(&self, address: &Address) -> String {
        let secret = self.clusters.find(address.cluster).and_then(|cluster| cluster.secret.clone());
        secret.map_or_else(|| address.to_string(), |secret| format!("{address} in cluster {}", secret.name()))
    }

    /// The marker, if it says that this operator wrote it for a primary of this kind.
    pub fn marker(&self, cluster: ClusterId, reading: Reading) -> Option<Marker> {
        reading.ours(&self.identity.operator, &self.primary_kind, self.home_from(cluster))
    }

    /// The same for each of its owners that may have something in `cluster`.
    pub fn views(&self, cluster: ClusterId, reading: Reading) -> Vec<Marker> {
        let mut views = self.marker(cluster, reading).map(Marker::views).unwrap_or_default();
        if cluster != ClusterId::HOME {
            let secret = self.clusters.find(cluster).and_then(|cluster| cluster.secret.clone());
            views.retain(|view| may_use(&view.owner.id.key(), secret.as_ref()));
        }
        views
    }

    pub fn key(&self) -> Option<Arc<SigningKey>> {
        self.keyring.as_ref()?.key()
    }

    /// In another cluster, what writes an object also deletes it, so there a marker needs no signature.
    pub fn is_signed_in(&self, cluster: ClusterId) -> bool {
        self.has_tenants && cluster == ClusterId::HOME
    }

    /// How far a marker on the object with this uid can be believed.
    pub fn proof(&self, cluster: ClusterId, marker: &Marker, uid: &str) -> Proof {
        match self.is_signed_in(cluster) {
            true => self.key().map_or(Proof::None, |key| key.verify(marker, uid)),
            false => Proof::Whole,
        }
    }

    /// The object, if it is marked for a primary of this name, and nobody can have forged that.
    pub fn owned(&self, owner: &Key, address: Address, object: Arc<Object>) -> Option<Owned> {
        self.marked(owner, address, object).filter(|owned| self.is_believed(owned))
    }

    fn marked(&self, owner: &Key, address: Address, object: Arc<Object>) -> Option<Owned> {
        let marker = self.marker(address.cluster, Marker::read(&address.kind, &object.key, &object.meta()))?;
        Some(Owned { marker: marker.view(owner)?, address, object })
    }

    fn is_believed(&self, Owned { address, object, marker }: &Owned) -> bool {
        self.proof(address.cluster, marker, &object.uid) != Proof::None
    }

    /// What a primary of this name owns in its own cluster, whatever its uid.
    pub fn owned_by(&self, owner: &Key) -> Vec<Owned> {
        self.owned_in(&[ClusterId::HOME], owner, |_| false)
    }

    /// The same in these clusters, without the cost of reading the markers of objects that are left out.
    pub fn owned_in(&self, clusters: &[ClusterId], owner: &Key, is_left_out: impl Fn(&Address) -> bool) -> Vec<Owned> {
        let mut marked = self.marked_for(clusters, owner, is_left_out);
        marked.retain(|owned| self.is_believed(owned));
        marked
    }

    /// Says of each object that is marked for a primary, and has no proof of that, why it is left alone.
    pub fn unproven(&self, owner: &Key, is_left_out: impl Fn(&Address) -> bool) -> Vec<String> {
        let Some(keyring) = self.keyring.as_ref().filter(|_| self.has_tenants) else { return Vec::new() };
        let unproven =
            self.marked_for(&[ClusterId::HOME], owner, is_left_out).into_iter().filter(|it| !self.is_believed(it));
        unproven
            .map(|it| format!("{}, whose marker is not signed with the key in Secret {}", it.address, keyring.secret))
            .collect()
    }

    /// The caches, of any cluster, that have something which is marked for a primary of this name.
    pub fn caches_with(&self, owner: &Key) -> Vec<Arc<Cache>> {
        let (owner, watched) = (owner.to_string(), self.watched.read());
        watched
            .iter()
            .filter(|it| !it.cache.indexed(it.by_owner, &owner).is_empty())
            .map(|it| it.cache.clone())
            .collect()
    }

    fn marked_for(&self, clusters: &[ClusterId], key: &Key, is_left_out: impl Fn(&Address) -> bool) -> Vec<Owned> {
        let (owner, mut found) = (key.to_string(), Vec::new());
        let watched = self.watched.read();
        let is_read = |it: &&WatchedKind| clusters.contains(&it.cache.cluster) && !it.is_superseded(&watched);
        for WatchedKind { cache, by_owner, .. } in watched.iter().filter(is_read) {
            found.extend(
                cache.indexed(*by_owner, &owner).into_iter().map(|object| (cache.address(&object.key), object)),
            );
        }
        drop(watched);
        found.retain(|(address, _)| !is_left_out(address));
        // A kind may be watched at two versions. Then the later state counts.
        found.sort_by(|(a, a_state), (b, b_state)| a.cmp(b).then(b_state.version.cmp(&a_state.version)));
        found.dedup_by(|(a, _), (b, _)| a == b);
        found.into_iter().filter_map(|(address, object)| self.marked(key, address, object)).collect()
    }

    /// Every primary that something is marked for.
    pub fn owners(&self) -> BTreeSet<Key> {
        self.owners_in(|_| true)
    }

    pub(super) fn owners_in(&self, is_wanted: impl Fn(ClusterId) -> bool) -> BTreeSet<Key> {
        let watched = self.watched.read();
        let wanted = watched.iter().filter(|it| is_wanted(it.cache.cluster));
        wanted.flat_map(|it| it.cache.index_values(it.by_owner)).map(|owner| Key::parse(&owner)).collect()
    }

    /// Asks the server what is marked for a primary, for where no cache of ours would show it.
    pub async fn search(
        &self,
        cluster: ClusterId,
        kind: &Kind,
        owner: &Key,
        uid: &str,
    ) -> Result<Vec<Owned>, ApiError> {
        let namespaces: BTreeSet<Option<&str>> = match &self.targets {
            Some(targets) if kind.is_namespaced() => {
                targets.iter().map(String::as_str).chain(owner.namespace()).map(Some).collect()
            }
            _ => BTreeSet::from([None]),
        };
        let mut found = Vec::new();
        for label in [uid].into_iter().chain(self.has_shared.then_some(SHARED_UID)) {
            for &namespace in &namespaces {
                let query =
                    Query { labels: Selector::equal(OWNER_UID, label).to_string(), ..Query::new(kind, namespace) };
                for object in self.clusters.get(cluster).list(&query).await? {
                    found.extend(self.owned(owner, Address::new(cluster, kind, &object.key), object));
                }
            }
        }
        found.retain(|owned| owned.marker.owner.uid == uid);
        Ok(found)
    }
}

/// A Secret registers a cluster only for the primaries of its own namespace.
fn may_use(primary: &Key, secret: Option<&Key>) -> bool {
    primary.namespace().zip(secret).is_none_or(|(namespace, secret)| secret.namespace() == Some(namespace))
}
