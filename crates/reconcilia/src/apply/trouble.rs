//! The causes of a primary's not being ready that have a metric of their own.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trouble {
    /// Another controller keeps undoing a dependent.
    Contested,
    /// Admission removes or changes what we write.
    Stripped,
    TooManyItems,
}

impl Trouble {
    pub const ALL: [Self; 3] = [Self::Contested, Self::Stripped, Self::TooManyItems];

    pub fn label(self) -> &'static str {
        match self {
            Self::Contested => "contested",
            Self::Stripped => "stripped",
            Self::TooManyItems => "too_many_items",
        }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Troubles(u8);

impl Troubles {
    pub fn add(&mut self, trouble: Trouble) {
        self.0 |= 1 << trouble as u8;
    }

    pub fn has(self, trouble: Trouble) -> bool {
        self.0 & 1 << trouble as u8 != 0
    }
}
