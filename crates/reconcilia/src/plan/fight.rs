//! The brake on repairs of one object that another controller keeps undoing.

use std::{fmt, time::Duration};

use tokio::time::Instant;

use super::drift::Undoing;

/// So many repairs of one field in a row are made at once. Then the pause doubles from the first to the longest.
const FREE_REPAIRS: u32 = 5;
/// After so many repairs in a row, of whatever fields, each waits for the first pause.
const FREE_REPAIRS_OF_ANY_FIELDS: u32 = 20;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A repair that lasts this long ends the fight.
const CALM: Duration = Duration::from_secs(60);
/// After a pause, a repair must last up to this long before the status stops naming the rival.
const PROBATION: Duration = Duration::from_secs(5);

/// The latest run of repairs towards one desired state.
pub(crate) struct Fight {
    desire: String,
    undoing: Undoing,
    last_repair: Instant,
    alike: u32,
    in_all: u32,
    has_braked: bool,
}

impl Fight {
    /// Counts a repair. `desire` stands for the desired state, and a new one starts the count again. It is empty where
    /// that is not known.
    pub fn after_repair(earlier: Option<Self>, desire: String, undoing: Undoing, now: Instant) -> Self {
        let Some(earlier) = earlier.filter(|it| it.is_about(&desire) && now < it.last_repair + it.pause() + CALM)
        else {
            return Self { desire, undoing, last_repair: now, alike: 1, in_all: 1, has_braked: false };
        };
        let is_alike = match (&earlier.undoing, &undoing) {
            (Undoing::Changed { fields: old, .. }, Undoing::Changed { fields: new, .. }) => {
                old == new || new.iter().any(|field| old.contains(field))
            }
            (old, new) => old == new,
        };
        let alike = if is_alike { earlier.alike.saturating_add(1) } else { 1 };
        let desire = if desire.is_empty() { earlier.desire } else { desire };
        Self { desire, undoing, last_repair: now, alike, in_all: earlier.in_all.saturating_add(1), ..earlier }
    }

    fn pause(&self) -> Duration {
        match self.alike.checked_sub(FREE_REPAIRS) {
            Some(beyond) => FIRST_PAUSE.saturating_mul(1 << beyond.min(16)).min(LONGEST_PAUSE),
            None if self.in_all >= FREE_REPAIRS_OF_ANY_FIELDS => FIRST_PAUSE,
            None => Duration::ZERO,
        }
    }

    pub fn is_about(&self, desire: &str) -> bool {
        self.desire == desire || self.desire.is_empty() || desire.is_empty()
    }

    /// How much longer the next repair has to wait, if it has to.
    pub fn brake(&mut self, now: Instant) -> Option<Duration> {
        let left = self.left_of(self.pause(), now);
        self.has_braked |= left.is_some();
        left
    }

    /// How much longer it is too early to say that the rival has given up.
    pub fn probation(&self, now: Instant) -> Option<Duration> {
        self.left_of(self.pause().min(PROBATION), now).filter(|_| self.has_braked)
    }

    fn left_of(&self, period: Duration, now: Instant) -> Option<Duration> {
        Some((self.last_repair + period).saturating_duration_since(now)).filter(|left| !left.is_zero())
    }
}

/// It names no delay, so that the status stays the same throughout.
impl fmt::Display for Fight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 3;
        let Undoing::Changed { fields, manager } = &self.undoing else {
            return f.write_str("something keeps deleting it, so it is made again less and less often");
        };
        let who = manager.as_ref().map_or("something".into(), |manager| format!("the field manager {manager:?}"));
        let what = if fields.is_empty() { "it".into() } else { fields[..fields.len().min(SHOWN)].join(", ") };
        write!(
            f,
            "{who} keeps changing {what}, so it is repaired less and less often; stop that, or `ignore` the field"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pause in seconds after each repair, when each comes `gap` after the pause has ended.
    fn pauses(gap: Duration, repairs: impl IntoIterator<Item = (String, String)>) -> Vec<u64> {
        let (mut now, mut fight) = (Instant::now(), None);
        let repair = |(desire, field)| {
            let undoing = Undoing::Changed { fields: vec![field], manager: None };
            let next = Fight::after_repair(fight.take(), desire, undoing, now);
            let pause = fight.insert(next).brake(now).unwrap_or_default();
            now += pause + gap;
            pause.as_secs()
        };
        repairs.into_iter().map(repair).collect()
    }

    #[test]
    fn one_field_undone_again_and_again_is_repaired_ever_more_slowly() {
        let same = || (0..13).map(|_| ("desire".into(), "/a".into()));
        assert_eq!(pauses(Duration::ZERO, same()), [0, 0, 0, 0, 1, 2, 4, 8, 16, 32, 60, 60, 60]);
        assert_eq!(pauses(CALM, same()), [0; 13]);
    }

    #[test]
    fn a_new_desire_is_never_braked_and_changing_fields_are_only_slowed() {
        assert_eq!(pauses(Duration::ZERO, (0..30).map(|n| (n.to_string(), "/a".into()))), [0; 30]);
        let varied = pauses(Duration::ZERO, (0..30).map(|n| ("desire".into(), format!("/{}", n % 2))));
        assert_eq!((&varied[..19], &varied[19..]), (&[0; 19][..], &[1; 11][..]));
    }
}
