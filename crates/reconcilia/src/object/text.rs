//! An object's JSON, as it came or packed for a long stay in a cache. Packing loses nothing.
//!
//! Objects of one kind differ little in their names of fields, `managedFields` and markers, so each is compressed
//! against an earlier one. Long strings often pass from a primary to its dependents, so equal ones are held once.

use std::{borrow::Cow, ops::Range, sync::Arc};

use internment::ArcIntern;
use lz4_flex::block::{compress_prepend_size_with_dict, decompress_size_prepended_with_dict};
use memchr::{memchr, memchr_iter, memrchr};

/// The length from which a string is shared.
const LONG: usize = 256;
/// Stands for a shared string. JSON cannot hold it unescaped.
const GAP: u8 = 0;
/// Beyond this, the model lies outside LZ4's window.
const LARGEST: usize = 32 * 1024;
/// Versions, times and names drift away from the model's.
const USES: u32 = 128;

/// Every object holds one, so the pointer is a thin one.
type Model = Arc<Box<[u8]>>;

pub(super) enum Text {
    Plain(Box<str>),
    Packed(Packed),
}

pub(super) struct Packed {
    model: Model,
    /// The text without its long strings, compressed.
    frame: Box<[u8]>,
    long: Box<[ArcIntern<str>]>,
}

/// Packs the objects of one cache.
#[derive(Default)]
pub(crate) struct Packer {
    model: Model,
    uses_left: u32,
}

impl Packer {
    pub(super) fn pack(&mut self, json: &str) -> Text {
        let (mut frame, mut long) = (String::with_capacity(json.len().min(LARGEST)), Vec::new());
        let mut copied = 0;
        for run in long_runs(json.as_bytes()) {
            frame.push_str(&json[copied..run.start]);
            frame.push(GAP.into());
            copied = run.end;
            long.push(&json[run]);
        }
        frame.push_str(&json[copied..]);
        if frame.len() > LARGEST || memchr(GAP, json.as_bytes()).is_some() {
            return Text::Plain(json.into());
        }
        if self.uses_left == 0 || frame.len() > self.model.len() + self.model.len() / 8 {
            *self = Self { model: Arc::new(frame.as_bytes().into()), uses_left: USES };
        }
        self.uses_left -= 1;
        Text::Packed(Packed {
            model: self.model.clone(),
            // A copy of the exact size leaves fewer holes in the heap than shrinking does.
            frame: compress_prepend_size_with_dict(frame.as_bytes(), &self.model).as_slice().into(),
            long: long.into_iter().map(ArcIntern::from).collect(),
        })
    }
}

/// The stretches without a quote that are long, and end at one. Most strings are short, and are passed over many at a time.
fn long_runs(json: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        while let Some(last) = memrchr(b'"', json.get(start..start + LONG)?) {
            start += last + 1;
        }
        let run = start..start + memchr(b'"', &json[start..])?;
        start = run.end + 1;
        Some(run)
    })
}

impl Text {
    pub fn whole(&self) -> Cow<'_, str> {
        self.get(0..usize::MAX)
    }

    /// The bytes in `range`, as far as there are any.
    pub fn get(&self, range: Range<usize>) -> Cow<'_, str> {
        let packed = match self {
            Self::Plain(text) => return Cow::Borrowed(overlap(text, 0, &range)),
            Self::Packed(packed) => packed,
        };
        let frame = decompress_size_prepended_with_dict(&packed.frame, &packed.model);
        let frame = frame.ok().and_then(|frame| String::from_utf8(frame).ok()).unwrap_or_default();
        let long = packed.long.iter().map(|long| &**long);
        let length = frame.len() + long.clone().map(str::len).sum::<usize>();
        let (mut text, mut offset, mut start) = (String::with_capacity(length.min(range.len())), 0, 0);
        let ends = memchr_iter(GAP, frame.as_bytes()).chain([frame.len()]);
        let between_gaps = ends.map(|end| &frame[std::mem::replace(&mut start, end + 1)..end]);
        for piece in between_gaps.zip(long.chain([""])).flat_map(<[&str; 2]>::from) {
            text.push_str(overlap(piece, offset, &range));
            offset += piece.len();
        }
        Cow::Owned(text)
    }
}

/// The part of `piece`, which begins at `offset`, that lies in `range`.
fn overlap<'a>(piece: &'a str, offset: usize, range: &Range<usize>) -> &'a str {
    let within = |at: usize| at.saturating_sub(offset).min(piece.len());
    piece.get(within(range.start)..within(range.end)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_text(random: &mut fastrand::Rng) -> String {
        let pieces = ["\"", "\\\"", "{\"name\":", "é", "🦀", "a", &"x".repeat(LONG - 1), &"é".repeat(LONG)];
        let rare = ["\0", &"\"k\":1,".repeat(LARGEST / 5)];
        let piece = |_| if random.u16(..500) == 0 { rare[random.usize(..2)] } else { pieces[random.usize(..8)] };
        (0..20).map(piece).collect::<Vec<_>>()[..random.usize(..=20)].concat()
    }

    #[test]
    fn every_range_of_a_packed_text_reads_as_it_was() {
        let (mut random, mut packer) = (fastrand::Rng::with_seed(7), Packer::default());
        let texts: Vec<_> = (0..1000).map(|_| random_text(&mut random)).collect();
        let packed: Vec<_> = texts.iter().map(|text| packer.pack(text)).collect();
        for (text, packed) in texts.iter().zip(packed) {
            assert_eq!(packed.whole(), *text);
            let end = text.floor_char_boundary(random.usize(..=text.len()));
            let start = text.floor_char_boundary(random.usize(..=end));
            assert_eq!(packed.get(start..end), text[start..end]);
        }
    }

    #[test]
    fn like_objects_share_their_long_strings_and_keep_little_else() {
        let (mut packer, data) = (Packer::default(), "shared ".repeat(LONG));
        let fields: String = (0..50).map(|field| format!(r#""f:{field}":{{}},"#)).collect();
        let mut pack = |name| packer.pack(&format!(r#"{{{fields}"name":"{name}","data":"{data}"}}"#));
        let (Text::Packed(a), Text::Packed(b)) = (pack("a"), pack("b")) else { panic!("not packed") };
        assert!(std::ptr::eq::<str>(&*a.long[0], &*b.long[0]));
        assert!(b.frame.len() < fields.len() / 10, "{} bytes", b.frame.len());
    }
}
