//! The primaries of one controller: their caches, and which of them are ours to reconcile or to finalise.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::Value;

use super::{blueprint::Blueprint, shared::Shared};
use crate::{
    apply::{Inbox, Test},
    cluster::{Cache, CacheSpec, Scope},
    failure::guarded,
    object::{Key, Meta, Object},
    ownership::{Finalizer, Identity},
};

pub(super) const PAUSED: &str = "reconcilia.dev/paused";

pub(super) fn is_paused(meta: &Meta) -> bool {
    meta.annotation(PAUSED) == Some("true")
}

pub(crate) struct Primaries {
    /// Those that match the selector.
    pub selected: Arc<Cache>,
    /// With a selector, those that this instance holds, so that it never loses sight of a finalizer of its own.
    pub(super) held: Option<Arc<Cache>>,
    pub finalizer: Arc<Finalizer>,
    may_need_finalizer: bool,
    finalize_when: Option<Test<Object, bool>>,
    kinds_to_record: BTreeSet<String>,
    filter: Option<Test<Object, bool>>,
    shared: Arc<Shared>,
}

/// Whether a state of a primary is ours to reconcile.
pub(super) enum Admission {
    Admitted,
    Refused,
    /// The filter has panicked, so the primary is neither taken in nor let go.
    Unknown(anyhow::Error),
}

/// Where a primary stands at the start of a job.
#[derive(PartialEq, Eq)]
pub(super) enum Standing {
    Admitted,
    NotAdmitted,
    /// It has left the cache, and its lane is about to hear so.
    Departed,
}

impl Primaries {
    /// Opens the caches, and takes the tests of primaries out of `blueprint`.
    pub(super) fn new(blueprint: &mut Blueprint, identity: &Identity, shared: &Arc<Shared>) -> Self {
        let (home, settings) = (shared.clusters.home(), &blueprint.settings);
        let spec = |labels| CacheSpec::new(&blueprint.kind, labels, Scope::WATCHED);
        let labels = settings.selector.clone().and(&shared.selector);
        let selected = home.cache(CacheSpec { fields: settings.field_selector.clone(), ..spec(labels) });
        let may_lose_sight = blueprint.releases_finalizers() && !selected.spec.selects_all();
        let finalizer = Finalizer::new(identity, settings.former_finalizers.clone()).named(settings.finalizer.clone());
        Self {
            held: may_lose_sight.then(|| home.cache(spec(identity.held_primaries()))),
            selected,
            finalizer: Arc::new(finalizer),
            may_need_finalizer: blueprint.needs_finalizer(),
            finalize_when: blueprint.settings.finalize_when.take(),
            kinds_to_record: blueprint.declared.kinds_to_record(),
            filter: blueprint.settings.filter.take(),
            shared: shared.clone(),
        }
    }

    pub fn caches(&self) -> impl Iterator<Item = &Arc<Cache>> {
        [&self.selected].into_iter().chain(&self.held)
    }

    /// Whether a primary of this name would be watched.
    pub(super) fn cover(&self, key: &Key) -> bool {
        self.selected.covers(key.namespace())
    }

    /// The primary of this name in any cache, whether or not we reconcile it.
    pub(super) fn cached(&self, key: &Key) -> Option<Arc<Object>> {
        self.caches().filter_map(|cache| cache.get(key)).max_by_key(|object| object.version)
    }

    /// Whether the caches would show this primary, and do not.
    pub(super) fn lack(&self, key: &Key, uid: &str) -> bool {
        self.cover(key) && self.cached(key).is_none_or(|primary| *primary.uid != *uid)
    }

    pub(super) fn inbox(&self, object: &Arc<Object>) -> Inbox {
        Inbox::new(self.finalizer.clone(), object, self.selected.rewinds())
    }

    /// Whether the cluster has gone back in time since `inbox` was made.
    pub(super) fn has_outlived(&self, inbox: &Inbox) -> bool {
        inbox.made_in != self.selected.rewinds()
    }

    pub fn is_held_by_us(&self, object: &Object) -> bool {
        let meta = object.meta();
        !self.shared.observer && self.finalizer.is_on(&meta) && self.finalizer.other_holder(&meta).is_none()
    }

    pub(super) fn all_need_finalizer(&self) -> bool {
        self.may_need_finalizer && self.finalize_when.is_none()
    }

    /// This calls the author's `finalize_when`. If that gives no answer, the primary does.
    pub(super) fn needs_finalizer(&self, object: &Object) -> bool {
        self.may_need_finalizer
            && self.finalize_when.as_ref().is_none_or(|test| guarded(|| test(object)).unwrap_or(true))
    }

    /// Whether the author has exempted a primary from the hooks of teardown, and it has been released.
    pub(super) fn is_exempt(&self, object: &Object) -> bool {
        self.finalize_when.is_some() && !self.needs_finalizer(object) && !self.finalizer.is_on(&object.meta())
    }

    /// The patch that a primary needs before any dependent may be made for it, or `None` if it has had it.
    pub(super) fn finalizer_patch(&self, meta: &Meta) -> Option<Value> {
        self.finalizer.add(meta, &self.kinds_to_record)
    }

    /// Names what a primary lacks of that patch.
    pub(super) fn lacking(&self, meta: &Meta) -> Vec<String> {
        self.finalizer.lacking(meta, &self.kinds_to_record)
    }

    /// Whether judging a primary calls a function of the author's.
    pub(super) fn ask_author(&self) -> bool {
        self.filter.is_some() || self.finalize_when.is_some()
    }

    fn is_selected(&self, object: &Object) -> bool {
        let is_active = self.shared.active.read().contain(object.key.namespace());
        is_active && self.selected.spec.labels.matches(object)
    }

    /// This calls the author's filter. A primary that does not decode is let in, so that its pass can say so.
    pub(super) fn admission(&self, object: &Object) -> Admission {
        if !self.is_selected(object) {
            return Admission::Refused;
        }
        match self.filter.as_ref().map(|filter| guarded(|| Ok(filter(object)))) {
            None | Some(Ok(Ok(true) | Err(_))) => Admission::Admitted,
            Some(Ok(Ok(false))) => Admission::Refused,
            Some(Err(panic)) => Admission::Unknown(panic),
        }
    }

    pub(super) fn admit(&self, object: &Object) -> bool {
        matches!(self.admission(object), Admission::Admitted)
    }

    /// The same for a state from elsewhere than the watch on the selector. Only that can tell what a field selector says.
    pub(super) fn will_admit(&self, object: &Object) -> bool {
        let is_shown = || self.selected.get(&object.key).is_some_and(|shown| shown.uid == object.uid);
        self.admit(object) && (self.selected.spec.fields.is_empty() || is_shown())
    }

    /// The primaries that some replica is to reconcile.
    pub fn reconciled(&self) -> Vec<Arc<Object>> {
        self.selected.all().into_iter().filter(|object| self.admit(object)).collect()
    }

    /// Brings an inbox up to the cache, and judges its latest state.
    pub(super) fn standing(&self, inbox: &Inbox) -> Standing {
        let cached = self
            .selected
            .get(&inbox.key)
            .filter(|cached| cached.uid == inbox.uid && !inbox.is_gone() && !inbox.is_rewound());
        let Some(cached) = cached else { return Standing::Departed };
        // The cache may be ahead of the task that asks the filter.
        if cached.version > inbox.latest().version && !self.admit(&cached) {
            return Standing::NotAdmitted;
        }
        inbox.post(&cached);
        // An answer from the server may be ahead of the cache.
        if inbox.is_admitted() && self.is_selected(&inbox.latest()) {
            Standing::Admitted
        } else {
            Standing::NotAdmitted
        }
    }
}
