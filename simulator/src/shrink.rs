//! Finds the few steps of a scenario that a violation needs.

use crate::{oracle::Rule, run::Run, scenario::Scenario};

/// Leaves out steps for as long as `rule` is still broken.
pub fn shrink(scenario: &Scenario, rule: Rule) -> Scenario {
    let fails = |numbers: &[usize]| Run::of(&scenario.keeping(numbers)).violation.is_some_and(|it| it.rule == rule);
    scenario.keeping(&minimise(scenario.step_numbers(), fails))
}

/// Drops ever smaller runs of items, from the end, until no single one can go.
fn minimise(mut kept: Vec<usize>, fails: impl Fn(&[usize]) -> bool) -> Vec<usize> {
    let mut size = kept.len().div_ceil(2).max(1);
    loop {
        let (before, mut end) = (kept.len(), kept.len());
        while end > 0 {
            let start = end.saturating_sub(size);
            let rest = [&kept[..start], &kept[end..]].concat();
            if fails(&rest) {
                kept = rest;
            }
            end = start;
        }
        if size == 1 && kept.len() == before {
            return kept;
        }
        size = size.div_ceil(2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_failure_needs_is_kept() {
        for needed in [&[][..], &[0], &[3, 41, 99]] {
            assert_eq!(minimise((0..100).collect(), |kept| needed.iter().all(|it| kept.contains(it))), needed);
        }
    }
}
