//! Declaring event sources and indexes.

use std::{collections::BTreeMap, hash::Hash, sync::Arc, time::Duration};

use futures::{Stream, StreamExt};
use kube::core::DynamicObject;

use super::{builders::Setup, reconciler::Reconciler, timers::hash_of};
use crate::{
    cluster::{IndexSpec, Reader, Watch},
    failure::{guarded, guarded_async},
    object::{Allowance, DecodeError, Key, Kind, KubeObject, Object},
    runtime::{Mapper, MixedSource, Source},
};

fn mapper<K: 'static>(
    decode: fn(&Object, &Kind) -> Result<K, DecodeError>,
    map: impl Fn(Option<&K>, Option<&K>, &Reader) -> anyhow::Result<Vec<Key>> + Send + Sync + 'static,
) -> Mapper {
    Arc::new(move |kind, change, reader| {
        // A new state that does not decode must not look like a departure.
        let new = change.new.as_ref().map(|new| decode(new, kind)).transpose()?;
        let old = change.old.as_ref().and_then(|old| decode(old, kind).ok());
        if old.is_none() && new.is_none() { Ok(Vec::new()) } else { map(old.as_ref(), new.as_ref(), reader) }
    })
}

impl<R: Reconciler> Setup<R> {
    /// Watches and caches another kind. `map` gets the old state and the new, and names the primaries to reconcile.
    ///
    /// There is no old state for an arrival and no new one for a departure. `map` must be quick. With
    /// `PartialObjectMeta<K>` for the type, only metadata is watched.
    #[track_caller]
    pub fn watch<K: KubeObject>(
        &mut self,
        watch: Watch,
        map: impl Fn(Option<&K>, Option<&K>, &Reader) -> anyhow::Result<Vec<Key>> + Send + Sync + 'static,
    ) -> &mut Self {
        let (kind, watch) = (Kind::of::<K>(), if K::metadata_api() { watch.metadata_only() } else { watch });
        if let Err(error) = watch.spec(&kind) {
            return self.mistake(&error);
        }
        let map = mapper(|object, kind| object.decode(kind), map);
        self.set(|settings| settings.sources.push(Source { kind, watch, map }))
    }

    /// The same for kinds that have no Rust type, or that change while the operator runs. It watches those of `allowance`
    /// that `kinds` has last yielded, and goes on with them once that ends.
    ///
    /// The objects of a kind that is dropped depart. They are not in the cache that handlers read.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::Namespace;
    /// # use reconcilia::{Allowance, Kind, prelude::*};
    /// # struct Tenants;
    /// # impl Reconciler for Tenants {
    /// # type Primary = Namespace;
    /// fn setup(&self, setup: &mut Setup<Self>) {
    ///     let kinds = vec![Kind::namespaced("cert-manager.io/v1", "Certificate", "certificates")];
    ///     setup.watch_mixed(Allowance::only(kinds.clone()), futures::stream::iter([kinds]), Watch::new(), |old, new, _| {
    ///         Ok(new.or(old).and_then(|object| object.namespace()).iter().map(|name| Key::named(name)).collect())
    ///     });
    /// }
    /// # }
    /// ```
    #[track_caller]
    pub fn watch_mixed(
        &mut self,
        allowance: Allowance,
        kinds: impl Stream<Item = Vec<Kind>> + Send + 'static,
        watch: Watch,
        map: impl Fn(Option<&DynamicObject>, Option<&DynamicObject>, &Reader) -> anyhow::Result<Vec<Key>>
        + Send
        + Sync
        + 'static,
    ) -> &mut Self {
        if let Err(error) = watch.check() {
            return self.mistake(&error);
        }
        let (kinds, map) = (Some(kinds.boxed()).into(), mapper(|object, kind| object.decode_with_kind(kind), map));
        self.set(|settings| settings.mixed_sources.push(MixedSource { allowance, kinds, watch, map }))
    }

    /// Hands every watch event of a kind to `observe`, as its old state and its new, in order and not coalesced.
    ///
    /// It runs in a task of its own, outside any lane. Events wait in memory for it, so it must be quick.
    #[track_caller]
    pub fn on_event<K: KubeObject>(
        &mut self,
        watch: Watch,
        observe: impl Fn(Option<&K>, Option<&K>) + Send + Sync + 'static,
    ) -> &mut Self {
        self.watch(watch, move |old, new, _| {
            observe(old, new);
            Ok(Vec::new())
        })
    }

    /// Indexes a cached kind by the values that `values` gives, for [`Reader::indexed`].
    pub fn index<K: KubeObject>(
        &mut self,
        name: &str,
        values: impl Fn(&K) -> Vec<String> + Send + Sync + 'static,
    ) -> &mut Self {
        let kind = Kind::of::<K>();
        let index = name.to_owned();
        let indexer = Arc::new(move |object: &Object| {
            let Ok(decoded) = object.decode(&kind) else { return Vec::new() };
            guarded(|| Ok(values(&decoded))).unwrap_or_else(|_| {
                // The panic's own text may quote a Secret.
                tracing::warn!("{kind} {} is left out of the index {index:?}, whose function panicked", object.key);
                Vec::new()
            })
        });
        self.set(|settings| settings.indexes.push(IndexSpec { kind: Kind::of::<K>(), name: name.into(), indexer }))
    }

    /// Reconciles each primary that `keys` yields, say from an inbound webhook or a queue.
    ///
    /// Only the leader reads it. With sharding every replica does, and passes on the keys that are another's.
    pub fn stream(&mut self, keys: impl Stream<Item = Key> + Send + 'static) -> &mut Self {
        self.set(|settings| settings.streams.get_mut().push(keys.boxed()))
    }

    /// Calls `poll` at this interval, and reconciles each primary whose value has appeared, changed or gone.
    pub fn poll<V: Hash, F: Future<Output = anyhow::Result<Vec<(Key, V)>>> + Send>(
        &mut self,
        interval: Duration,
        poll: impl Fn(Arc<R>) -> F + Send + Sync + 'static,
    ) -> &mut Self {
        let shared = Arc::new((poll, self.reconciler.clone()));
        let rounds = futures::stream::unfold(None, move |last: Option<BTreeMap<Key, u64>>| {
            let shared = shared.clone();
            async move {
                if last.is_some() {
                    tokio::time::sleep(interval).await;
                }
                let (last, (poll, reconciler)) = (last.unwrap_or_default(), &*shared);
                let ask = async {
                    let values = poll(reconciler.clone()).await?;
                    Ok(values.into_iter().map(|(key, value)| (key, hash_of(&value))).collect::<BTreeMap<_, _>>())
                };
                let now = guarded_async(ask).await.unwrap_or_else(|error| {
                    tracing::warn!("a poll failed: {error:#}");
                    last.clone()
                });
                let keys = now.keys().chain(last.keys().filter(|key| !now.contains_key(key)));
                let changed: Vec<Key> = keys.filter(|key| last.get(key) != now.get(key)).cloned().collect();
                Some((futures::stream::iter(changed), Some(now)))
            }
        });
        self.set(|settings| settings.polls.get_mut().push(rounds.flatten().boxed()))
    }
}
