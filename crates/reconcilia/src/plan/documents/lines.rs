//! The line on which each field of a document stands.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

use super::limits::options;

/// Where a value starts, and where its fields or items do.
#[derive(Clone, Default)]
pub(crate) struct Lines {
    line: u64,
    inner: Inner,
}

#[derive(Clone, Default)]
struct Inner(Vec<(String, Lines)>);

impl Lines {
    /// The line of a field such as `spec.targets[0]`, or of as much of it as there is.
    pub fn of(&self, field: &str) -> u64 {
        let mut lines = self;
        for step in field.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
            let Some(inner) = lines.get(step) else { break };
            lines = inner;
        }
        lines.line
    }

    /// Those of each item of a List.
    pub(super) fn into_items(self) -> impl Iterator<Item = Self> {
        let items = self.inner.0.into_iter().find(|(name, _)| name == "items").unwrap_or_default().1.inner.0;
        items.into_iter().map(|(_, lines)| lines)
    }

    pub(super) fn shift(&mut self, by: u64) {
        self.line += by;
        self.inner.0.iter_mut().for_each(|(_, lines)| lines.shift(by));
    }

    fn get(&self, step: &str) -> Option<&Self> {
        self.inner.0.iter().find_map(|(name, lines)| (name == step).then_some(lines))
    }
}

impl From<Spanned<Inner>> for Lines {
    fn from(spanned: Spanned<Inner>) -> Self {
        Self { line: spanned.referenced.line(), inner: spanned.value }
    }
}

/// Those of each document.
pub(super) fn lines_of(text: &str) -> Vec<Lines> {
    serde_saphyr::from_multiple_with_options::<Spanned<Inner>>(text, options())
        .unwrap_or_default()
        .into_iter()
        .map(Lines::from)
        .collect()
}

impl<'de> Deserialize<'de> for Inner {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! scalars {
    ($($visit:ident($($type:ty)?))*) => { $(fn $visit<E>(self, $(_: $type)?) -> Result<Self, E> { Ok(self) })* };
}

impl<'de> Visitor<'de> for Inner {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    scalars! { visit_bool(bool) visit_i64(i64) visit_u64(u64) visit_f64(f64) visit_str(&str) visit_unit() visit_none() }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Spanned<Self>>()? {
            self.0.push((self.0.len().to_string(), item.into()));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = fields.next_entry::<String, Spanned<Self>>()? {
            self.0.push((name, value.into()));
        }
        Ok(self)
    }
}
