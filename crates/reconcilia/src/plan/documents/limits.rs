//! How much a text of objects may hold. The limits are far above real use, and keep any text from using up the memory.
//!
//! A text is measured before anything is built from it, since a value can take a hundred times the memory of its text, and
//! an alias far more. A mistake in the syntax ends the measuring, and is left for the parser to report.

use std::{collections::BTreeMap, fmt};

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::granit_parser::{self, ErrorKind, Event, Parser};

use crate::plan::desired::yaml_options;

pub(crate) const MOST_BYTES: usize = 64 << 20;
const MOST_DOCUMENTS: usize = 100_000;
const MOST_NODES: usize = 3_000_000;
const MOST_SHARED_NODES: usize = 1_000_000;
const MOST_LEVELS: usize = 64;

/// A limit that a text exceeds.
#[derive(Debug, Clone, Copy, thiserror::Error)]
pub(crate) enum Limit {
    #[error("this is more than 64 MiB; split the input")]
    Bytes,
    #[error("with its aliases expanded this is more than 64 MiB")]
    ExpandedBytes,
    #[error("there are more than 100,000 documents; split the input")]
    Documents,
    #[error("there are more than 3,000,000 keys and values; split the input")]
    Nodes,
    #[error("the anchors and aliases stand for more than 1,000,000 keys and values")]
    SharedNodes,
    #[error("this is nested more than 64 levels deep")]
    Levels,
}

/// The YAML parser's own limits refuse files that kubectl reads. These admit whatever [`check_yaml`] does.
pub(super) fn options() -> serde_saphyr::Options {
    let mut options = yaml_options();
    // A parser that keeps comments refuses more than 32 lines of them after a key.
    options.emit_comments = false;
    // A map or a list is two events.
    options.alias_limits.max_total_replayed_events = 2 * MOST_SHARED_NODES;
    options.budget = serde_saphyr::budget! {
        max_recorded_anchor_events: 2 * MOST_SHARED_NODES,
        max_total_scalar_bytes: MOST_BYTES,
        max_documents: MOST_DOCUMENTS,
        max_nodes: MOST_NODES,
        max_depth: MOST_LEVELS,
        // The number of nodes bounds these.
        max_events: usize::MAX,
        max_aliases: usize::MAX,
        max_anchors: usize::MAX,
        max_merge_keys: usize::MAX,
        enforce_alias_anchor_ratio: false,
    };
    options
}

#[derive(Clone, Copy, Default)]
struct Size {
    /// Keys and values.
    nodes: usize,
    bytes: usize,
}

/// What has been seen so far, with the aliases expanded.
#[derive(Default)]
struct Tally {
    documents: usize,
    size: Size,
    /// The nodes in anchors, and those that aliases repeat. The parser stores and replays them, which is slow.
    shared_nodes: usize,
    levels: usize,
}

impl Tally {
    fn check(&self) -> Result<(), Limit> {
        let limits = [
            (self.documents > MOST_DOCUMENTS, Limit::Documents),
            (self.shared_nodes > MOST_SHARED_NODES, Limit::SharedNodes),
            (self.size.nodes > MOST_NODES, Limit::Nodes),
            (self.size.bytes > MOST_BYTES, Limit::ExpandedBytes),
            (self.levels > MOST_LEVELS, Limit::Levels),
        ];
        limits.into_iter().try_for_each(|(is_exceeded, limit)| if is_exceeded { Err(limit) } else { Ok(()) })
    }

    fn add(&mut self, size: Size) {
        self.size.nodes += size.nodes;
        self.size.bytes += size.bytes;
    }

    fn since(&self, before: Size) -> Size {
        Size { nodes: self.size.nodes - before.nodes, bytes: self.size.bytes - before.bytes }
    }
}

/// An error has the line at which the limit is exceeded. An alias is counted and not followed, so a bomb takes no time.
pub(super) fn check_yaml(text: &str) -> Result<(), (usize, Limit)> {
    /// The parser's id for a node without an anchor.
    const NO_ANCHOR: usize = 0;
    let (mut tally, mut anchors, mut open) = (Tally::default(), BTreeMap::<usize, Size>::new(), Vec::new());
    for parsed in Parser::new_from_str_with_options(text, granit_parser::options! { emit_comments: false }) {
        let (event, span) = match parsed {
            Ok(parsed) => parsed,
            // The scanner looks ahead, and so can meet its own limit before the tally meets ours.
            Err(error) if matches!(error.kind(), ErrorKind::RecursionLimitExceeded) => {
                return Err((error.marker().line(), Limit::Levels));
            }
            Err(_) => break,
        };
        let (before, mut ended) = (tally.size, None);
        match event {
            Event::DocumentStart(..) => tally.documents += 1,
            Event::Scalar(value, _, anchor, _) => {
                tally.add(Size { nodes: 1, bytes: value.len() });
                ended = Some((anchor, before));
            }
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                tally.size.nodes += 1;
                open.push((anchor, before));
            }
            Event::SequenceEnd | Event::MappingEnd => ended = open.pop(),
            Event::Alias(anchor) => {
                let size = anchors.get(&anchor).copied().unwrap_or_default();
                tally.add(size);
                tally.shared_nodes += size.nodes;
            }
            _ => {}
        }
        if let Some((anchor, start)) = ended.filter(|(anchor, _)| *anchor != NO_ANCHOR) {
            let size = tally.since(start);
            tally.shared_nodes += size.nodes;
            anchors.insert(anchor, size);
        }
        tally.levels = open.len();
        tally.check().map_err(|limit| (span.start.line(), limit))?;
    }
    Ok(())
}

/// The same for JSON values, back to back.
pub(super) fn check_json(text: &str) -> Result<(), (usize, Limit)> {
    let (mut parser, mut tally) = (serde_json::Deserializer::from_str(text), Tally::default());
    // The end of the text is an error too.
    loop {
        if let Err(error) = tally.deserialize(&mut parser) {
            return tally.check().map_err(|limit| (error.line(), limit));
        }
    }
}

impl Tally {
    /// Counts a JSON key or value, as it starts.
    fn count<E: serde::de::Error>(&mut self) -> Result<(), E> {
        self.documents += usize::from(self.levels == 0);
        self.size.nodes += 1;
        self.check().map_err(E::custom)
    }

    /// Counts a JSON object or array, as it starts.
    fn descend<E: serde::de::Error>(&mut self) -> Result<(), E> {
        self.count()?;
        self.levels += 1;
        self.check().map_err(E::custom)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Tally {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($visit:ident($($type:ty)?))*) => {
        $(fn $visit<E: serde::de::Error>(self, $(_: $type)?) -> Result<(), E> { self.count() })*
    };
}

impl<'de> Visitor<'de> for &mut Tally {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    scalars! { visit_bool(bool) visit_i64(i64) visit_u64(u64) visit_f64(f64) visit_str(&str) visit_unit() }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.descend()?;
        while items.next_element_seed(&mut *self)?.is_some() {}
        self.levels -= 1;
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        self.descend()?;
        while fields.next_key_seed(&mut *self)?.is_some() {
            fields.next_value_seed(&mut *self)?;
        }
        self.levels -= 1;
        Ok(())
    }
}
