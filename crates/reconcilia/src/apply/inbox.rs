//! What has been heard about one primary, by uid: from the watches, and from the answers to our own requests.
//!
//! Watches post here at any time, also while a job has the primary's state. The job, its concurrent nodes and the
//! primary's daemons read it. News can come in any order, so an older state never replaces a newer one.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{history::Histories, trouble::Troubles};
use crate::{
    cluster::{Rewinds, Told},
    object::{Address, Key, Object},
    ownership::{self, Finalizer},
    signal::Signal,
};

pub(crate) struct Inbox {
    pub key: Key,
    pub uid: Box<str>,
    pub made_in: Rewinds,
    pub(super) finalizer: Arc<Finalizer>,
    /// No other lock is taken under this one.
    news: Mutex<News>,
    pub histories: Histories,
    /// The notices and the server's warnings that it has had an Event about.
    pub told: Told,
    /// This is held for the length of a write to the primary, since concurrent ones would only conflict.
    pub(super) writing: tokio::sync::Mutex<()>,
}

struct News {
    latest: Arc<Object>,
    /// Whether that has the annotation which asks for retention, once somebody has asked. Each item of a teardown does.
    asks_to_retain: Option<bool>,
    troubles: Troubles,
    /// The versions from before our latest run of writes, which nobody else came between, to its end.
    own_writes: Option<RangeInclusive<u64>>,
    /// The version on which a write may yet land: one of ours that has got no answer, or one of an earlier process.
    awaits_late_write: u64,
    existence: Existence,
    /// Whether the cluster has gone back in time, so that all this may be news of a future that is lost.
    is_rewound: bool,
    is_admitted: bool,
    was_held: bool,
    is_orphaning: bool,
    /// Whether the watch has shown the very moment of its deletion, and that was without `--cascade=orphan`.
    was_deleted_plainly: bool,
    /// Objects that may be ours although no cache shows them, each with its latest ticket. One GET settles each.
    unconfirmed: BTreeMap<Address, u64>,
    tickets_issued: u64,
    subscription: Option<Box<Subscription>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Existence {
    Exists,
    /// A handler has deleted it. Nothing more is written to it but the finalizer's removal.
    DeletedByHandler,
    Gone,
}

/// How a primary's daemons hear of it.
#[derive(Clone)]
pub(crate) struct Subscription {
    pub changed: Signal,
    pub stop: CancellationToken,
}

/// Stands for one time that an object became unconfirmed.
pub(crate) struct Ticket {
    pub address: Address,
    number: u64,
}

impl Inbox {
    pub fn new(finalizer: Arc<Finalizer>, object: &Arc<Object>, made_in: Rewinds) -> Self {
        let news = Mutex::new(News {
            latest: object.clone(),
            asks_to_retain: None,
            troubles: Troubles::default(),
            own_writes: None,
            awaits_late_write: object.version,
            existence: Existence::Exists,
            is_rewound: false,
            is_admitted: true,
            was_held: false,
            is_orphaning: false,
            was_deleted_plainly: false,
            unconfirmed: BTreeMap::new(),
            tickets_issued: 0,
            subscription: None,
        });
        let inbox = Self {
            key: object.key.clone(),
            uid: object.uid.clone(),
            made_in,
            finalizer,
            news,
            histories: Histories::default(),
            told: Told::default(),
            writing: tokio::sync::Mutex::default(),
        };
        inbox.note_finalizers(object);
        inbox
    }

    /// Takes in a state of this uid.
    pub fn post(&self, object: &Arc<Object>) {
        self.note_finalizers(object);
        let news = &mut *self.news.lock();
        if object.version >= news.latest.version {
            (news.latest, news.asks_to_retain) = (object.clone(), None);
        }
    }

    /// Takes in the answer to a write of ours that was based on the version `base`.
    pub(super) fn post_written(&self, base: u64, stored: &Arc<Object>) {
        {
            let run = &mut self.news.lock().own_writes;
            let first = run.as_ref().filter(|run| *run.end() == base).map_or(base, |run| *run.start());
            *run = (stored.version != 0).then_some(first..=stored.version);
        }
        // The echo may have come first, and the watch's copy is the smaller.
        if stored.version == 0 || stored.version != self.latest().version {
            self.post(stored);
        }
    }

    /// Takes note that a write which was based on the version `base` has got no answer.
    pub(super) fn post_unanswered(&self, base: u64) {
        self.news.lock().awaits_late_write = base;
    }

    /// Whether the change that follows on this state may be a write of this operator's that has landed late.
    pub fn may_be_overwritten(&self, state: &Object) -> bool {
        self.news.lock().awaits_late_write == state.version
    }

    /// Remembers what the finalizers of any one state of this uid show.
    pub fn note_finalizers(&self, object: &Object) {
        if object.deleting || !self.was_held() {
            let meta = object.meta();
            let mut news = self.news.lock();
            news.was_held |= self.finalizer.is_on(&meta);
            news.is_orphaning |= object.deleting && meta.finalizers.iter().any(|name| name == "orphan");
        }
    }

    pub fn latest(&self) -> Arc<Object> {
        self.news.lock().latest.clone()
    }

    /// The latest state if only our own writes lie between `seen` and it, and otherwise `seen`.
    pub fn after_own_writes(&self, seen: &Arc<Object>) -> Arc<Object> {
        let News { latest, own_writes, .. } = &*self.news.lock();
        let is_ours =
            own_writes.as_ref().is_some_and(|run| run.contains(&seen.version) && latest.version == *run.end());
        if is_ours { latest.clone() } else { seen.clone() }
    }

    /// Whether its last state that a watch has shown is one that we reconcile.
    pub fn is_admitted(&self) -> bool {
        self.news.lock().is_admitted
    }

    /// Sets that, and returns what it was.
    pub fn set_admitted(&self, is_admitted: bool) -> bool {
        std::mem::replace(&mut self.news.lock().is_admitted, is_admitted)
    }

    /// Whether this process has seen our finalizer on it.
    pub fn was_held(&self) -> bool {
        self.news.lock().was_held
    }

    /// Whether its dependents are to outlive it.
    pub fn retains(&self) -> bool {
        let News { is_orphaning, asks_to_retain, latest, .. } = &mut *self.news.lock();
        *is_orphaning || *asks_to_retain.get_or_insert_with(|| ownership::asks_to_retain(&latest.meta()))
    }

    /// What its last pass has run into.
    pub fn troubles(&self) -> Troubles {
        self.news.lock().troubles
    }

    pub(super) fn set_troubles(&self, troubles: Troubles) {
        self.news.lock().troubles = troubles;
    }

    /// Takes in the state that its deletion left it in.
    pub fn post_deletion(&self, object: &Object) {
        let is_plain = !object.meta().finalizers.iter().any(|name| name == "orphan");
        self.news.lock().was_deleted_plainly = is_plain;
    }

    /// If so, a dependent without our ownerReference has lost it in some other way than by `--cascade=orphan`.
    pub(super) fn was_deleted_plainly(&self) -> bool {
        self.news.lock().was_deleted_plainly
    }

    pub fn retain_all(&self) {
        self.news.lock().is_orphaning = true;
    }

    pub fn is_gone(&self) -> bool {
        self.news.lock().existence == Existence::Gone
    }

    pub fn set_gone(&self) {
        self.news.lock().existence = Existence::Gone;
    }

    pub fn set_deleted_by_handler(&self) {
        let existence = &mut self.news.lock().existence;
        *existence = Existence::DeletedByHandler.max(*existence);
    }

    pub fn takes_writes(&self) -> bool {
        let news = self.news.lock();
        news.existence == Existence::Exists && !news.is_rewound
    }

    pub fn is_rewound(&self) -> bool {
        self.news.lock().is_rewound
    }

    /// Takes note that nothing here may be acted on any more, and tells the daemons to stop.
    pub fn set_rewound(&self) {
        self.news.lock().is_rewound = true;
        self.subscription().inspect(|daemons| daemons.stop.cancel());
    }

    /// Whether it is gone or on its way.
    pub fn is_ending(&self) -> bool {
        let news = self.news.lock();
        news.existence != Existence::Exists || news.latest.deleting
    }

    /// Takes note that an object may be ours although no cache shows it.
    pub fn post_unconfirmed(&self, address: &Address) -> Ticket {
        let mut news = self.news.lock();
        news.tickets_issued += 1;
        let number = news.tickets_issued;
        news.unconfirmed.insert(address.clone(), number);
        Ticket { address: address.clone(), number }
    }

    /// Takes over what an earlier inbox of this uid knows of dependents that no watch shows.
    pub fn inherit(&self, earlier: &Self) {
        for Ticket { address, .. } in earlier.unconfirmed() {
            if let Some(stray) = earlier.histories.find(&address, |history| history.stray.clone()) {
                self.histories.edit(&address, |history| _ = history.stray.get_or_insert(stray));
            }
            if let Some(suspect) = earlier.histories.find(&address, |history| history.suspect.clone()) {
                self.histories.edit(&address, |history| _ = history.suspect.get_or_insert(suspect));
            }
            self.post_unconfirmed(&address);
        }
    }

    pub(super) fn unconfirmed(&self) -> Vec<Ticket> {
        let news = self.news.lock();
        news.unconfirmed.iter().map(|(address, &number)| Ticket { address: address.clone(), number }).collect()
    }

    /// Takes note that a request has settled the matter. It has not if the object became unconfirmed again meanwhile.
    pub(super) fn confirm(&self, ticket: Ticket) {
        let unconfirmed = &mut self.news.lock().unconfirmed;
        if unconfirmed.get(&ticket.address) == Some(&ticket.number) {
            unconfirmed.remove(&ticket.address);
        }
        // An emptied map would keep its first node, for as long as the primary lives.
        if unconfirmed.is_empty() {
            *unconfirmed = BTreeMap::new();
        }
    }

    pub fn subscription(&self) -> Option<Subscription> {
        self.news.lock().subscription.as_deref().cloned()
    }

    pub fn set_subscription(&self, subscription: Option<Subscription>) {
        self.news.lock().subscription = subscription.map(Box::new);
    }

    /// The inbox of a primary with this uid, which nobody holds.
    #[cfg(test)]
    pub fn for_test(key: &Key, uid: &str) -> Self {
        let identity = crate::ownership::Identity::new("op", "default");
        let json = serde_json::json!({"metadata": {"name": key.name(), "namespace": key.namespace(), "uid": uid}});
        let object = Arc::new(Object::parse(&json.to_string()).unwrap());
        Self::new(Arc::new(Finalizer::new(&identity, Vec::new())), &object, Rewinds::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::object::{ClusterId, Kind};

    #[test]
    fn an_object_that_becomes_unconfirmed_during_a_read_outlasts_it() {
        let inbox = Inbox::for_test(&Key::named("primary"), "uid");
        let address = Address::new(ClusterId::HOME, &Kind::cluster("v1", "Node", "nodes"), &Key::named("a"));
        inbox.post_unconfirmed(&address);
        let asked = inbox.unconfirmed().remove(0);
        inbox.post_unconfirmed(&address);
        inbox.confirm(asked);
        inbox.confirm(inbox.unconfirmed().pop().expect("the second ticket is lost"));
        assert!(inbox.unconfirmed().is_empty());
    }
}
