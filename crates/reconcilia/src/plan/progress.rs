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
        if let Some(failure) = Failure::join(failures) {
            return Err(failure);
        }
        if waits.len() > SHOWN {
            let more = waits.split_off(SHOWN).len();
            waits.push(format!("and {more} more"));
        }
        Ok(if waits.is_empty() { Self::Done } else { Self::Waiting(waits.join("; ")) })
    }
}
