//! Which process may work on which bucket, by the writes to the Leases that the server has accepted.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    server::{Address, Object},
    time::{Millis, SECOND},
};

use super::ledger::Sender;

pub const BUCKETS: usize = 64;

/// How long a bucket waits for a write whose answer never came: the default duration of a Lease.
const PATIENCE: Millis = 15 * SECOND;

/// As docs/sharding.md specifies it.
pub fn bucket_of(site: &Address) -> usize {
    let name = format!("{}/{}", site.namespace, site.name);
    usize::from(ring::digest::digest(&ring::digest::SHA256, name.as_bytes()).as_ref()[0]) % BUCKETS
}

/// What a Lease is for.
#[derive(PartialEq, Eq)]
pub enum Purpose {
    Election,
    Member,
    Bucket(usize),
}

impl Purpose {
    pub fn of(lease: &Address) -> Self {
        match lease.name.split_once('.') {
            None => Self::Election,
            Some((_, role)) => {
                role.strip_prefix("bucket-").and_then(|it| it.parse().ok()).map_or(Self::Member, Self::Bucket)
            }
        }
    }
}

/// The number of the process that a Lease names.
pub fn process_in(lease: &Object) -> Option<usize> {
    lease.value["spec"]["holderIdentity"].as_str()?.strip_prefix("process-")?.split_once('_')?.0.parse().ok()
}

#[derive(Default)]
pub struct Shards {
    /// The instances whose election's Lease the members hold together.
    barred: BTreeSet<&'static str>,
    /// The processes that have joined, and have neither resigned nor been revoked.
    members: BTreeSet<usize>,
    /// By instance and bucket, the process that has claimed it last, unless it has released it.
    holders: BTreeMap<(&'static str, usize), usize>,
    /// By process and bucket, the requests with which it has let go of that.
    releases: BTreeMap<(usize, usize), Vec<Sender>>,
}

impl Shards {
    pub fn record(&mut self, sender: &Sender, before: Option<&Object>, after: &Object) {
        let (instance, process, is_held) =
            (sender.installation.instance(), sender.process, process_in(after).is_some());
        let mut release = |bucket| self.releases.entry((process, bucket)).or_default().push(*sender);
        match Purpose::of(&after.address) {
            Purpose::Election if after.value["spec"]["holderIdentity"] == "reconcilia.dev/shards" => {
                self.barred.insert(instance);
            }
            Purpose::Election => drop(self.barred.remove(instance)),
            Purpose::Bucket(bucket) if is_held => drop(self.holders.insert((instance, bucket), process)),
            Purpose::Bucket(bucket) => {
                release(bucket);
                self.holders.remove(&(instance, bucket));
            }
            Purpose::Member if is_held => drop(self.members.insert(process)),
            Purpose::Member => {
                let Some(member) = before.and_then(process_in) else { return };
                (0..BUCKETS).filter(|_| member == process).for_each(release);
                self.members.remove(&member);
            }
        }
    }

    /// Whether a process may work on `site`, or without one, on anything.
    pub fn permit(&self, process: usize, instance: &'static str, site: Option<&Address>) -> bool {
        self.barred.contains(instance)
            && self.members.contains(&process)
            && site.is_none_or(|site| self.holders.get(&(instance, bucket_of(site))) == Some(&process))
    }

    /// Whether the sender of a write that lands only now has let go of its bucket without waiting for it.
    pub fn has_overtaken(&self, write: &Sender, site: &Address) -> bool {
        let releases = self.releases.get(&(write.process, bucket_of(site))).into_iter().flatten();
        let mut later = releases.filter(|release| release.order > write.order);
        later.any(|release| !write.has_given_up || release.sent_at < write.sent_at + PATIENCE)
    }

    /// How many buckets each of these processes holds, unless an unsharded replica leads.
    pub fn loads(&self, instance: &'static str, processes: &[usize]) -> Option<Vec<usize>> {
        let load = |process: &usize| {
            let held = self.holders.values().filter(|holder| *holder == process).count();
            if self.members.contains(process) { held } else { 0 }
        };
        self.barred.contains(instance).then(|| processes.iter().map(load).collect())
    }
}
