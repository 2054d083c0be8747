//! The Leases of one sharded installation: what they are named, and what they say. docs/sharding.md gives their format.

use std::{collections::BTreeMap, sync::Arc};

use tokio::time::Instant;

use crate::{
    json::digest,
    object::{Bucket, Buckets, Object, Selector},
    operator::election::holder,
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
    fn role_of<'a>(&self, lease: &'a Object) -> Option<&'a str> {
        lease.key.name().strip_prefix(&self.installation)?.strip_prefix('.')
    }

    pub(super) fn is_member(&self, lease: &Object) -> bool {
        self.role_of(lease).is_some_and(|role| role.starts_with("member-"))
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
    /// Since when this process has seen the Lease as it is.
    pub(super) since: Instant,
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
    /// Takes in all the Leases of a namespace. Only those that have changed are parsed.
    pub fn update(&mut self, names: &Names, leases: Vec<Arc<Object>>) {
        let mut earlier = std::mem::take(self);
        let mut claims = BTreeMap::from_iter(earlier.claims.into_iter().map(|it| (it.1.lease.key.clone(), it)));
        for lease in leases {
            let name = lease.key.name().to_owned();
            if names.is_member(&lease) {
                let is_same = |it: &Member| Arc::ptr_eq(&it.lease, &lease) || it.lease.is_same_state(&lease);
                let member = match earlier.members.remove(&name).filter(is_same) {
                    Some(same) => Some(Member { lease, ..same }),
                    None => names.has_label(&lease).then(|| Member::read(lease)),
                };
                self.members.extend(member.map(|member| (name, member)));
            } else {
                let same = claims.remove(&lease.key).filter(|(_, claim)| Arc::ptr_eq(&claim.lease, &lease));
                self.claims.extend(same.or_else(|| Claim::read(names, lease)));
            }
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
            since: Instant::now(),
            lease,
        }
    }
}

impl Claim {
    fn read(names: &Names, lease: Arc<Object>) -> Option<(Bucket, Self)> {
        let bucket = Bucket::parse(names.role_of(&lease)?.strip_prefix("bucket-")?)?;
        let member = holder(&lease).map(|identity| names.member(&identity));
        names.has_label(&lease).then_some((bucket, Self { lease, member }))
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
        let mut roster = Roster::default();
        roster.update(&Names { operator: "db".into(), installation: "db-blue".into() }, leases);
        let living = Vec::from_iter(roster.living().map(|(name, it)| (name, it.is_leaving, it.buckets.to_string())));
        assert_eq!((living, roster.members.len()), (vec![(member, true, "07,08".into())], 2));
        assert_eq!((roster.buckets_of(member).to_string(), roster.unheld().len()), ("07".into(), 63));
    }
}
