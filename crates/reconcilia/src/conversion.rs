//! Converts objects between the versions of a kind, and loses nothing on the way.
//!
//! Everything here works on JSON, since server-side apply asks for the conversion of partial objects. Nothing does I/O.

mod conversion;
mod converter;
mod kept;
mod managed_fields;
mod merge;
mod schema;
mod step;

pub use self::conversion::Conversion;
pub(crate) use self::{converter::Converter, kept::KEPT, managed_fields::moved_entries, merge::carry_over};
