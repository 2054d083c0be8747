//! What runs have added up to.

use std::{collections::BTreeMap, fmt};

use crate::{cluster::Cluster, faults::Fault, oracle::Excuse};

/// The share of all dependents that one excuse may cover, once there are enough for a share to mean anything.
const MOST_EXCUSED_PERCENT: u64 = 2;
const ENOUGH_DEPENDENTS: u64 = 5000;

#[derive(Default)]
pub struct Tally {
    faults: BTreeMap<Fault, u64>,
    excuses: BTreeMap<Excuse, u64>,
    moves: u64,
    dependents: u64,
}

impl Tally {
    pub fn of(cluster: &Cluster) -> Self {
        let mut excuses = BTreeMap::new();
        cluster.ledger.excused.iter().for_each(|(excuse, _)| *excuses.entry(*excuse).or_default() += 1);
        Self {
            faults: cluster.faults.clone(),
            excuses,
            moves: cluster.moves,
            dependents: cluster.ledger.dependents_made,
        }
    }

    pub fn add(&mut self, other: &Self) {
        other.faults.iter().for_each(|(fault, count)| *self.faults.entry(*fault).or_default() += count);
        other.excuses.iter().for_each(|(excuse, count)| *self.excuses.entry(*excuse).or_default() += count);
        self.moves += other.moves;
        self.dependents += other.dependents;
    }

    pub fn faults(&self) -> u64 {
        self.faults.values().sum()
    }

    /// The excuses that cover so much that they may hide a fault of the runtime. Each counts as a violation.
    pub fn overused_excuses(&self) -> Vec<Excuse> {
        let is_overused = |count: u64| count * 100 > self.dependents.max(ENOUGH_DEPENDENTS) * MOST_EXCUSED_PERCENT;
        self.excuses.iter().filter(|(_, count)| is_overused(**count)).map(|(excuse, _)| *excuse).collect()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "faults that hit:")?;
        self.faults.iter().try_for_each(|(fault, count)| writeln!(f, "{count:>10}  {fault:?}"))?;
        writeln!(f, "{} changes by users, and {} dependents made. Excused by a limit:", self.moves, self.dependents)?;
        self.excuses.iter().try_for_each(|(excuse, count)| writeln!(f, "{count:>10}  {excuse:?}"))?;
        self.overused_excuses().iter().try_for_each(|excuse| {
            writeln!(f, "{excuse:?} excuses more than {MOST_EXCUSED_PERCENT}% of the dependents, which is a violation")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_excuse_cannot_swallow_a_run() {
        let tally = |excused, dependents| Tally {
            excuses: [(Excuse::LostLabels, excused)].into(),
            dependents,
            ..Tally::default()
        };
        assert_eq!(tally(201, 10_000).overused_excuses(), [Excuse::LostLabels]);
        assert!(tally(200, 10_000).overused_excuses().is_empty() && tally(3, 10).overused_excuses().is_empty());
    }
}
