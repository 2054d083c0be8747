//! Which member is to have which bucket. Every replica works this out from the same Leases, without I/O.

use std::{cmp::Reverse, collections::BTreeMap};

use ring::digest::{SHA512, digest};

use crate::object::{Bucket, Buckets};

/// Each member's due, given what each `holds`. The dues are equal to within one, and as few buckets move as that allows.
///
/// Rendezvous hashing settles the rest. So the answer stays the same while the moves that it asks for are made.
pub(super) fn dues<'a>(holds: &BTreeMap<&'a str, Buckets>) -> BTreeMap<&'a str, Buckets> {
    let Some(least) = Bucket::COUNT.checked_div(holds.len()) else { return BTreeMap::new() };
    let mut members = Vec::from_iter(holds.keys().copied());
    members.sort_by_key(|member| holds[member].len() <= least);
    let quota = |place: usize| least + usize::from(place < Bucket::COUNT % holds.len());
    let quotas = BTreeMap::from_iter(members.into_iter().enumerate().map(|(place, member)| (member, quota(place))));

    let mut dues = holds.clone();
    for (member, due) in dues.iter_mut().filter(|(member, due)| due.len() > quotas[*member]) {
        let mut held = Vec::from_iter(due.iter());
        let weight = weights(member);
        held.sort_by_key(|bucket| Reverse(weight(*bucket)));
        *due = held.into_iter().take(quotas[member]).collect();
    }
    let mut spare = dues.values().fold(Buckets::ALL, |spare, due| spare - *due);
    let with_room = dues.iter().filter(|(member, due)| due.len() < quotas[*member]).map(|(member, _)| *member);
    let pairs_of = |member: &'a str| {
        let weight = weights(member);
        spare.iter().map(move |bucket| (Reverse(weight(bucket)), member, bucket))
    };
    let mut pairs = Vec::from_iter(with_room.flat_map(pairs_of));
    pairs.sort_unstable();
    for (_, member, bucket) in pairs {
        if let Some(due) = dues.get_mut(member).filter(|due| spare.contain(bucket) && due.len() < quotas[member]) {
            (*due, spare) = (*due | bucket.into(), spare - bucket.into());
        }
    }
    dues
}

/// How strongly a member draws each bucket. The replicas of two releases should agree on it, or buckets move in vain.
fn weights(member: &str) -> impl Fn(Bucket) -> u8 + use<> {
    let hash = digest(&SHA512, member.as_bytes());
    move |bucket| hash.as_ref()[usize::from(bucket.number())]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_come_and_go_and_only_the_buckets_that_must_move_do() {
        let names = Vec::from_iter((0..70).map(|number| format!("member-{number}")));
        for seed in 0..30 {
            let (rng, mut holds) = (&mut fastrand::Rng::with_seed(seed), BTreeMap::<&str, Buckets>::new());
            let names = &names[..if seed == 0 { 70 } else { 8 }];
            for step in 0..names.len().max(20) {
                let member = &*names[if seed == 0 { step } else { rng.usize(..names.len()) }];
                let left = holds.remove(member);
                holds.extend(left.is_none().then_some((member, Buckets::NONE)));
                let dues = dues(&holds);
                let Some(fewest) = dues.values().map(|due| due.len()).min() else { continue };
                assert!(dues.values().all(|due| due.len() <= fewest + 1));
                assert_eq!(dues.values().map(|due| due.len()).sum::<usize>(), Bucket::COUNT);
                assert_eq!(dues.values().fold(Buckets::NONE, |all, due| all | *due), Buckets::ALL);
                let moved = dues.iter().fold(Buckets::NONE, |moved, (member, due)| moved | (*due - holds[member]));
                assert_eq!(moved, left.unwrap_or_else(|| dues[member]));
                assert!(left.is_some() || moved.len() == fewest);
                holds = dues;
            }
        }
    }

    #[test]
    fn the_dues_stay_the_same_whichever_moves_have_been_made() {
        for seed in 0..20 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let names = &["a", "b", "c", "d", "e", "f", "g"][..rng.usize(2..=7)];
            let mut holds = BTreeMap::from_iter(names.iter().map(|name| (*name, Buckets::NONE)));
            for bucket in Buckets::ALL.iter() {
                let holder = names.get(rng.usize(..=names.len()).min(rng.usize(..=names.len() * 2)));
                holder.into_iter().for_each(|holder| *holds.get_mut(holder).unwrap() = holds[holder] | bucket.into());
            }
            let goal = dues(&holds);
            while holds != goal {
                let bucket = Buckets::from(Buckets::ALL.iter().nth(rng.usize(..Bucket::COUNT)).unwrap());
                let is_free = holds.values().all(|held| (*held & bucket).is_empty());
                let before = holds.clone();
                for (member, held) in &mut holds {
                    *held = if is_free { *held | (goal[member] & bucket) } else { *held - (bucket - goal[member]) };
                }
                assert!(holds == before || dues(&holds) == goal, "seed {seed}");
            }
        }
    }
}
