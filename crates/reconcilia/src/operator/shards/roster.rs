//! The Leases of one sharded installation: what they are named, and what they say. docs/sharding.md gives their format.

use std::{collections::BTreeMap, sync::Arc};

use tokio::time::Instant;

use crate::{
    json::digest,
    object::{Bucket, Buckets, Key, Object, Selector},
    operator::lease::{duration_of, holder},
};

/// A label on each of them, with the operator's name. No Lease is written or deleted that lacks it.
pub(super) const SHARDS_OF: &str = "reconcilia.dev/shards-of";
/// On a member's Lease: the buckets that it may be working on.
pub(super) const BUCKETS: &str = "reconcilia.dev/buckets";
/// On a member's Lease: `true` once it is to be given no bucket.
pub(super) const LEAVING: &str = "reconcilia.dev/leaving";

/// No election's Lease has a dot in its name.
#[derive(Clone)]
pub(in crate::operator) struct Names {
    pub operator: String,
    pub installation: String,
}

impl Names {
    pub(super) fn bucket(&self, bucket: Bucket) -> String {
        format!("{}.bucket-{bucket}", self.installation)
    }

    pub(super) fn member(&self, identity: &str) -> String {
        format!("{}.member-{}", self.installation, &digest(identity.as_bytes())[..16])
    }

    /// What the name of a Lease of this installation's has after the dot.
    fn role_of<'a>(&self, lease: &'a Key) -> Option<&'a str> {
        lease.name().strip_prefix(&self.installation)?.strip_prefix('.')
    }

    pub(super) fn is_member(&self, lease: &Key) -> bool {
        self.role_of(lease).is_some_and(|role| role.starts_with("member-"))
    }

    fn bucket_of(&self, lease: &Key) -> Option<Bucket> {
        Bucket::parse(self.role_of(lease)?.strip_prefix("bucket-")?)
    }

    pub fn selector(&self) -> Selector {
        Selector::equal(SHARDS_OF, &self.operator)
    }

    pub(super) fn has_label(&self, lease: &Object) -> bool {
        lease.meta().labels.get(SHARDS_OF) == Some(&self.operator)
    }
}

pub(in crate::operator) struct Member {
    pub lease: Arc<Object>,
    /// It has none once it is revoked, and it never has one again.
    pub identity: Option<String>,
    pub is_leaving: bool,
    pub(super) buckets: Buckets,
    /// When this process will have seen the Lease as it is for its whole duration.
    pub(super) expiry: Instant,
}

pub(super) struct Claim {
    pub lease: Arc<Object>,
    /// The name of the Lease of the member that it names.
    pub member: Option<String>,
}

#[derive(Default)]
pub(in crate::operator) struct Roster {
    /// By the name of its Lease.
    pub members: BTreeMap<String, Member>,
    pub(super) claims: BTreeMap<Bucket, Claim>,
}

impl Roster {
    /// From all the Leases of a namespace.
    pub fn of(names: &Names, leases: Vec<Arc<Object>>) -> Self {
        let mut roster = Self::default();
        leases.iter().for_each(|lease| roster.update(names, &lease.key, Some(lease)));
        roster
    }

    /// Takes in the state of any Lease of its namespace, or that it is gone.
    pub(super) fn update(&mut self, names: &Names, key: &Key, lease: Option<&Arc<Object>>) {
        let ours = || lease.filter(|lease| names.has_label(lease)).cloned();
        if names.is_member(key) {
            let same =
                self.members.remove(key.name()).filter(|it| lease.is_some_and(|lease| it.lease.is_same_state(lease)));
            let member = same.or_else(|| ours().map(Member::read));
            self.members.extend(member.map(|member| (key.name().into(), member)));
        } else if let Some(bucket) = names.bucket_of(key) {
            self.claims.remove(&bucket);
            let claim = |lease: Arc<Object>| Claim { member: holder(&lease).map(|it| names.member(&it)), lease };
            self.claims.extend(ours().map(|lease| (bucket, claim(lease))));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty() && self.claims.is_empty()
    }

    pub(super) fn member_named_by(&self, bucket: Bucket) -> Option<&str> {
        self.claims.get(&bucket)?.member.as_deref()
    }

    /// The buckets whose Leases name a member.
    pub fn buckets_of(&self, member: &str) -> Buckets {
        self.claims.iter().filter(|(_, claim)| claim.member.as_deref() == Some(member)).map(|(it, _)| *it).collect()
    }

    /// The members that are not revoked.
    pub fn living(&self) -> impl Iterator<Item = (&str, &Member)> {
        self.members.iter().filter(|(_, member)| member.identity.is_some()).map(|(name, member)| (&**name, member))
    }

    pub fn unheld(&self) -> Buckets {
        self.living().fold(Buckets::ALL, |unheld, (name, _)| unheld - self.buckets_of(name))
    }
}

impl Member {
    fn read(lease: Arc<Object>) -> Self {
        let meta = lease.meta();
        Self {
            identity: holder(&lease),
            is_leaving: meta.annotation(LEAVING) == Some("true"),
            buckets: Buckets::parse(meta.annotation(BUCKETS).unwrap_or_default()),
            expiry: Instant::now() + duration_of(&lease),
            lease,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Clusters hold such Leases, and the replicas of two releases read each other's.
    #[tokio::test]
    async fn the_leases_are_read_as_documented() {
        let lease = |name: &str, of: &str, holder: Option<&str>| {
            let annotations = json!({"reconcilia.dev/buckets": "07,08", "reconcilia.dev/leaving": "true"});
            let metadata =
                json!({"name": name, "labels": {"reconcilia.dev/shards-of": of}, "annotations": annotations});
            Arc::new(
                Object::parse(&json!({"metadata": metadata, "spec": {"holderIdentity": holder}}).to_string()).unwrap(),
            )
        };
        let member = "db-blue.member-f3f1b69520b2b1d7";
        let leases = vec![
            lease(member, "db", Some("pod_1")),
            lease("db-blue.member-revoked", "db", None),
            lease("db-blue.member-strangers", "other", Some("pod_2")),
            lease("db.member-of-another-instance", "db", Some("pod_3")),
            lease("db-blue.bucket-07", "db", Some("pod_1")),
            lease("db-blue.bucket-08", "other", Some("pod_1")),
            lease("db-blue.bucket-09", "db", Some("pod_2")),
            lease("db-blue.bucket-64", "db", Some("pod_1")),
        ];
        let roster = Roster::of(&Names { operator: "db".into(), installation: "db-blue".into() }, leases);
        let living = Vec::from_iter(roster.living().map(|(name, it)| (name, it.is_leaving, it.buckets.to_string())));
        assert_eq!((living, roster.members.len()), (vec![(member, true, "07,08".into())], 2));
        assert_eq!((roster.buckets_of(member).to_string(), roster.unheld().len()), ("07".into(), 63));
    }
}
