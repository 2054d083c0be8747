//! How far applying or removing something has come.

use crate::failure::Failure;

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

    /// Sums up the items of a node: it has failed if any has, and otherwise waits if any does.
    pub fn of_all(items: Vec<anyhow::Result<Self>>) -> Result<Self, Failure> {
        const SHOWN: usize = 10;
        let (mut waits, mut failures) = (Vec::new(), Vec::new());
        for item in items {
            match item {
                Ok(Self::Done) => {}
                Ok(Self::Waiting(why)) => waits.push(why),
                Err(error) => failures.push(Failure::of(&error)),
            }
        }
        if let Some(when) = failures.iter().map(|failure| failure.when).min() {
            return Err(Failure { message: summary(&failures), when });
        }
        if waits.len() > SHOWN {
            let more = waits.split_off(SHOWN).len();
            waits.push(format!("and {more} more"));
        }
        Ok(if waits.is_empty() { Self::Done } else { Self::Waiting(waits.join("; ")) })
    }
}

/// As many whole messages as leave room in a condition, and how many more there are.
fn summary(failures: &[Failure]) -> String {
    const ROOM: usize = 3000;
    let mut length = 0;
    let fits = |failure: &&Failure| {
        length += failure.message.len() + 2;
        length <= ROOM
    };
    let shown = failures.iter().take_while(fits).count().max(1);
    let mut messages = Vec::from_iter(failures[..shown].iter().map(|failure| failure.message.clone()));
    messages.extend((shown < failures.len()).then(|| format!("and {} more", failures.len() - shown)));
    messages.join("; ")
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;
    use crate::failure::{Retry, When};

    #[test]
    fn a_thousand_failures_give_a_bounded_message_that_counts_the_rest() {
        let permanent = (0..999).map(|number| Err(Retry::never(anyhow!("{number:098}"))));
        let failure = Progress::of_all(permanent.chain([Err(anyhow!("the only passing one"))]).collect()).unwrap_err();
        assert!(failure.message.ends_with("029; and 970 more") && failure.message.len() < 3100, "{}", failure.message);
        assert_eq!(failure.when, When::Backoff);
    }
}
