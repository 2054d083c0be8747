//! How far applying or removing something has come.

use crate::failure::{Failure, When};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Progress {
    /// What is applied is ready, and what is removed is gone.
    Done,
    /// It waits, for this.
    Waiting(String),
}

impl Progress {
    pub fn is_done(&self) -> bool {
        *self == Self::Done
    }

    /// Both together: done if both are, and otherwise the first wait.
    pub fn and(self, other: Self) -> Self {
        if self.is_done() { other } else { self }
    }

    /// Says of a wait which object it is about.
    pub fn of(self, subject: impl std::fmt::Display) -> Self {
        match self {
            Self::Done => Self::Done,
            Self::Waiting(why) => Self::Waiting(format!("{subject}: {why}")),
        }
    }
}

/// Sums up the items of a node, in bounded memory: it has failed if any has, and otherwise waits if any does.
#[derive(Default)]
pub(crate) struct Tally {
    waits: Excerpt,
    failures: Excerpt,
    when: Option<When>,
}

impl Tally {
    pub fn add(&mut self, item: anyhow::Result<Progress>) {
        const WAITS_SHOWN: usize = 10;
        match item.map_err(Failure::from) {
            Ok(Progress::Done) => {}
            Ok(Progress::Waiting(_)) if self.waits.shown.len() == WAITS_SHOWN => self.waits.left_out += 1,
            Ok(Progress::Waiting(why)) => self.waits.add(why),
            Err(Failure { message, when }) => {
                self.failures.add(message);
                self.when = self.when.into_iter().chain([when]).min();
            }
        }
    }

    pub fn sum(self) -> Result<Progress, Failure> {
        match self.when {
            Some(when) => Err(Failure { message: self.failures.text(), when }),
            None if self.waits.shown.is_empty() => Ok(Progress::Done),
            None => Ok(Progress::Waiting(self.waits.text())),
        }
    }
}

impl Extend<anyhow::Result<Progress>> for Tally {
    fn extend<I: IntoIterator<Item = anyhow::Result<Progress>>>(&mut self, items: I) {
        items.into_iter().for_each(|item| self.add(item));
    }
}

/// As many whole messages as leave room in a condition, and how many more there are.
#[derive(Default)]
struct Excerpt {
    shown: Vec<String>,
    length: usize,
    left_out: usize,
}

impl Excerpt {
    fn add(&mut self, message: String) {
        const ROOM: usize = 3000;
        self.length += message.len() + 2;
        if self.shown.is_empty() || self.length <= ROOM {
            self.shown.push(message);
        } else {
            self.left_out += 1;
        }
    }

    fn text(mut self) -> String {
        self.shown.extend((self.left_out > 0).then(|| format!("and {} more", self.left_out)));
        self.shown.join("; ")
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;
    use crate::failure::{Retry, When};

    #[test]
    fn a_thousand_failures_give_a_bounded_message_that_counts_the_rest() {
        let permanent = (0..999).map(|number| Err(Retry::never(anyhow!("{number:098}"))));
        let mut tally = Tally::default();
        tally.extend(permanent.chain([Err(anyhow!("the only passing one"))]));
        let failure = tally.sum().unwrap_err();
        assert!(failure.message.ends_with("029; and 970 more") && failure.message.len() < 3100, "{}", failure.message);
        assert_eq!(failure.when, When::Backoff);
    }
}
