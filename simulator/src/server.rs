//! An API server in memory, with what the guarantees depend on. A test compares it with the real one.

mod address;
mod collector;
mod deletion;
mod fields;
mod managers;
mod object;
mod patch;
mod policy;
mod query;
mod reply;
mod request;
mod store;
mod writes;

use std::rc::Rc;

use serde_json::json;

pub use self::{
    address::{Address, Kind},
    collector::collect,
    object::Object,
    query::Query,
    reply::{Reply, Unmodelled},
    request::{Request, Verb},
    store::Commit,
};
pub(crate) use self::{collector::Chore, policy::Policy, policy::Stripped, request::ToSecondCluster};
use self::{reply::Outcome, store::Store, writes::Write};
use crate::time::Millis;

/// The server, with its etcd.
pub struct Server {
    store: Store,
    /// The time that it stamps on objects.
    pub(crate) now: Millis,
    /// The most items in a page. A server may send fewer than the limit that was asked for.
    pub(crate) longest_page: usize,
    pub(crate) policy: Option<Policy>,
}

/// What etcd held at one moment.
pub(crate) struct Backup(Store);

impl Server {
    /// An empty server, whose uids begin with `name`.
    pub fn new(name: &'static str) -> Self {
        Self { store: Store::new(name), now: 0, longest_page: usize::MAX, policy: None }
    }

    /// Carries out any request but a watch, which is made of [`since`](Self::since) and [`Query::event`].
    pub fn handle(&mut self, request: &Request) -> Result<Reply, Unmodelled> {
        let outcome = match &request.verb {
            Verb::Ping => Ok(Reply::json(200, &json!({"kind": "APIVersions", "versions": ["v1"]}))),
            Verb::Discover => Ok(Reply::json(200, &json!({"groupVersion": "v1", "resources": Kind::core_resources()}))),
            Verb::Get => self.store.find(&request.address).map(|object| Reply::object(200, &object)),
            Verb::List(query) => self.list(query),
            Verb::Watch(_) => return Err(Unmodelled("a watch has no single answer".into())),
            Verb::Delete => deletion::delete(&mut self.store, request, self.now),
            Verb::Create | Verb::Replace | Verb::Merge | Verb::JsonPatch | Verb::Apply => {
                Write { store: &mut self.store, policy: self.policy.as_ref(), now: self.now, request }.carry_out()
            }
        };
        outcome.or_else(reply::Failure::into_reply)
    }

    fn list(&self, query: &Query) -> Outcome {
        let (revision, after) = query.resume.clone().unwrap_or((self.revision(), None));
        let objects = self.store.at(revision, query.kind).ok_or_else(reply::expired)?;
        let mut rest = objects.iter().filter(|it| Some(&it.address) > after.as_ref() && query.matches(it));
        let page: Vec<_> = rest.by_ref().take(query.limit.min(self.longest_page)).collect();
        Ok(query.page(revision, &page, rest.next().is_some()))
    }

    /// The revision of the latest commit.
    pub fn revision(&self) -> u64 {
        self.store.revision()
    }

    /// The commits after `revision`, unless they have been compacted.
    pub fn since(&self, revision: u64) -> Result<&[Commit], Reply> {
        self.store.since(revision).ok_or_else(Reply::expired)
    }

    /// Forgets all history, so that a watch or a list that needs it gets 410.
    pub fn compact(&mut self) {
        self.store.compact();
    }

    /// The object at `address`.
    pub fn get(&self, address: &Address) -> Option<&Rc<Object>> {
        self.store.get(address)
    }

    /// Every object, by address.
    pub fn objects(&self) -> impl Iterator<Item = &Rc<Object>> {
        self.store.objects()
    }

    /// Ends a DELETE that read `read` when that had no finalizer. It checks nothing again.
    pub(crate) fn finish_delete(&mut self, read: &Object) {
        if self.get(&read.address).is_some_and(|now| now.uid() == read.uid()) {
            self.store.remove(&read.address);
        }
    }

    pub(crate) fn back_up(&self) -> Backup {
        Backup(self.store.clone())
    }

    /// Goes back to a backup. With `bump` the revision leaps ahead, and without it revisions come round again.
    pub(crate) fn restore(&mut self, backup: &Backup, bump: bool) {
        self.store.restore(&backup.0, bump);
    }
}
