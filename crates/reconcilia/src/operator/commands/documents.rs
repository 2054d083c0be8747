//! Reads a file of objects as kubectl does, and remembers the line of each field.

mod limits;

use std::{fmt, io::Read, path::Path};

use anyhow::{Context, anyhow, bail, ensure};
use encoding_rs::{DecoderResult, UTF_8};
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::Spanned;

use self::limits::{Limit, MOST_BYTES, check_json, check_yaml, options};

pub(in crate::operator) struct Document {
    pub value: Value,
    file: String,
    lines: Lines,
}

impl Document {
    pub fn kind(&self) -> &str {
        self.value["kind"].as_str().unwrap_or_default()
    }

    pub fn api_version(&self) -> &str {
        self.value["apiVersion"].as_str().unwrap_or_default()
    }

    /// `file:line` of a field such as `spec.targets[0]`, or of as much of it as there is.
    pub fn place(&self, field: &str) -> String {
        let mut lines = &self.lines;
        for step in field.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
            let Some(inner) = lines.get(step) else { break };
            lines = inner;
        }
        format!("{}:{}", self.file, lines.line)
    }
}

pub(in crate::operator) fn read_documents(path: &Path) -> anyhow::Result<Vec<Document>> {
    if path == "-" {
        return read_from("standard input", &mut std::io::stdin());
    }
    let file = path.display().to_string();
    read_from(&file, &mut std::fs::File::open(path).with_context(|| format!("cannot read {file}"))?)
}

fn read_from(file: &str, input: &mut dyn Read) -> anyhow::Result<Vec<Document>> {
    let mut bytes = Vec::new();
    input.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {file}"))?;
    ensure!(bytes.len() <= MOST_BYTES, "{file}: {}", Limit::Bytes);
    parse(file, &decode(file, &bytes)?)
}

/// Reads UTF-8, or the UTF-16 with a byte order mark that PowerShell's redirection writes.
fn decode(file: &str, bytes: &[u8]) -> anyhow::Result<String> {
    let mut decoder = UTF_8.new_decoder();
    let capacity = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(capacity.with_context(|| format!("{file} is too large"))?);
    // The decoder stops at the first invalid byte, so the text up to there gives the line.
    let (result, _) = decoder.decode_to_string_without_replacement(bytes, &mut text, true);
    ensure!(
        result == DecoderResult::InputEmpty,
        "{file}:{}: this is not {}; save the file as UTF-8",
        text.matches('\n').count() + 1,
        decoder.encoding().name()
    );
    Ok(text)
}

fn parse(file: &str, text: &str) -> anyhow::Result<Vec<Document>> {
    let may_be_json = text.trim_start().starts_with('{');
    if may_be_json {
        check_json(text).map_err(|(line, limit)| anyhow!("{file}:{line}: {limit}"))?;
    }
    let parsed = match may_be_json.then(|| json(file, text)) {
        Some(Ok(parsed)) => parsed,
        Some(Err(error)) => yaml(file, text).map_err(|_| error)?,
        None => yaml(file, text)?,
    };
    let mut documents = Vec::new();
    parsed
        .into_iter()
        .try_for_each(|(value, lines)| unwrap_lists(Document { value, file: file.into(), lines }, &mut documents))?;
    Ok(documents)
}

/// One or more JSON values, back to back.
fn json(file: &str, text: &str) -> anyhow::Result<Vec<(Value, Lines)>> {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut parsed, mut start, mut lines_before) = (Vec::new(), 0, 0);
    while let Some(value) = stream.next() {
        let value = value.map_err(|error| anyhow!("{file}:{}: {error}", error.line()))?;
        let own_text = &text[start..stream.byte_offset()];
        let mut lines = lines_of(own_text).into_iter().next().unwrap_or_default();
        lines.shift(lines_before);
        parsed.push((value, lines));
        lines_before += own_text.matches('\n').count() as u64;
        start = stream.byte_offset();
    }
    Ok(parsed)
}

fn yaml(file: &str, text: &str) -> anyhow::Result<Vec<(Value, Lines)>> {
    check_yaml(text).map_err(|(line, limit)| anyhow!("{file}:{line}: {limit}"))?;
    // The parser's own message quotes the file, which may hold a Secret.
    let values: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options()).map_err(|error| {
        anyhow!("{file}:{}: {}", error.location().map_or(1, |place| place.line()), error.without_snippet())
    })?;
    Ok(values.into_iter().zip(lines_of(text).into_iter().chain(std::iter::repeat_with(Lines::default))).collect())
}

fn unwrap_lists(mut document: Document, all: &mut Vec<Document>) -> anyhow::Result<()> {
    if document.value.is_null() {
        return Ok(());
    }
    let Some(kind) = document.value["kind"].as_str() else {
        bail!("{}: this is not an object with a kind", document.place(""))
    };
    if !(kind.ends_with("List") && document.value.get("items").is_some()) {
        ensure!(document.value["apiVersion"].is_string(), "{}: this {kind} has no apiVersion", document.place(""));
        all.push(document);
        return Ok(());
    }
    let items = document.value["items"].as_array_mut().map(std::mem::take).unwrap_or_default();
    let places = document.lines.inner.0.into_iter().find(|(name, _)| name == "items").unwrap_or_default().1.inner.0;
    let places = places.into_iter().map(|(_, lines)| lines).chain(std::iter::repeat_with(Lines::default));
    for (value, lines) in items.into_iter().zip(places) {
        unwrap_lists(Document { value, file: document.file.clone(), lines }, all)?;
    }
    Ok(())
}

/// Where a value starts, and where its fields or items do.
#[derive(Clone, Default)]
struct Lines {
    line: u64,
    inner: Inner,
}

#[derive(Clone, Default)]
struct Inner(Vec<(String, Lines)>);

impl Lines {
    fn shift(&mut self, by: u64) {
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

fn lines_of(text: &str) -> Vec<Lines> {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> anyhow::Result<Vec<(String, String)>> {
        let documents = read_from("f", &mut &*bytes)?;
        Ok(documents.iter().map(|document| (document.value["kind"].to_string(), document.place("spec.a[1]"))).collect())
    }

    #[test]
    fn every_form_gives_the_same_objects_with_their_lines() {
        let yaml =
            "# note\n---\nkind: A\napiVersion: v1\n---\n---\napiVersion: v1\nkind: B\nspec:\n  a:\n  - x\n  - y\n";
        let list =
            "kind: List\nitems:\n- {kind: A, apiVersion: v1}\n- kind: B\n  apiVersion: v1\n  spec: {a: [x, y]}\n";
        let json = "{\"kind\": \"A\", \"apiVersion\": \"v1\"}\n{\"kind\": \"B\", \"apiVersion\": \"v1\",\n\t\"spec\": {\"a\": [1, 2]}}";
        let windows = format!("\u{feff}{}", yaml.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let forms = [
            (yaml.as_bytes(), 3, 12),
            (windows.as_bytes(), 3, 12),
            (&utf16, 3, 12),
            (list.as_bytes(), 3, 6),
            (json.as_bytes(), 1, 3),
        ];
        for (bytes, first, second) in forms {
            let expected = [("\"A\"".to_owned(), format!("f:{first}")), ("\"B\"".to_owned(), format!("f:{second}"))];
            assert_eq!(read(bytes).unwrap(), expected);
        }
    }

    #[test]
    fn an_error_gives_the_line_and_does_not_quote_the_file() {
        let cases: [(&[u8], &str); 4] = [
            (b"kind: Secret\nstringData: {a: hunter2}\n  b: [\n", "f:3:"),
            (b"{\"kind\": \"A\",\n\"b\": hunter2 }}", "f:2:"),
            (b"kind: A\napiVersion: v1\n---\nname: hunter2\n", "f:4:"),
            (b"kind: A\nname: caf\xe9\n", "f:2:"),
        ];
        for (bytes, place) in cases {
            let error = read(bytes).unwrap_err().to_string();
            assert!(error.starts_with(place) && !error.contains("hunter2"), "{error}");
        }
    }

    /// The text as UTF-8 without and with a byte order mark, and then as UTF-16LE and UTF-16BE.
    fn encodings(text: &str) -> [Vec<u8>; 4] {
        let marked = format!("\u{feff}{text}");
        let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
        [text.into(), marked.as_str().into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
    }

    #[test]
    fn every_syntax_is_read_in_every_encoding() {
        // A replacement character that the file itself holds is valid text.
        let name = "é日本🦀\u{fffd}";
        let block = format!("kind: A\napiVersion: v1\nname: {name}\n---\nkind: B\napiVersion: v1\n");
        let flow = format!("{{kind: A, apiVersion: v1, name: {name}}}\n---\n{{kind: B, apiVersion: v1}}\n");
        let json = format!(r#"{{"kind":"A","apiVersion":"v1","name":"{name}"}}{{"kind":"B","apiVersion":"v1"}}"#);
        for bytes in [block, flow, json].iter().flat_map(|text| encodings(text)) {
            let documents = parse("f", &decode("f", &bytes).unwrap()).unwrap();
            assert_eq!(documents.len(), 2);
            assert_eq!([&documents[0].value["name"], &documents[1].value["kind"]], [name, "B"]);
        }
    }

    #[test]
    fn many_documents_a_long_list_and_a_much_used_anchor_are_read() {
        let object = "{kind: A, apiVersion: v1, data: {a: 1, b: 2, c: 3, d: 4, e: 5, f: 6}}";
        let last_of = |text: String| read(text.as_bytes()).unwrap().pop().unwrap().1;
        assert_eq!(last_of(format!("---\n{object}\n").repeat(2000)), "f:4000");
        assert_eq!(last_of(format!("kind: List\nitems:\n{}", format!("- {object}\n").repeat(15_000))), "f:15002");
        assert_eq!(last_of(format!("kind: A\napiVersion: v1\na: &a x\nb: [{}]", "*a, ".repeat(200))), "f:1");
    }

    #[test]
    fn an_alias_bomb_is_refused() {
        let level = |n: u8| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9));
        let nested = format!("a0: &a0 x\n{}", String::from_iter((1..12).map(level)));
        let long = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a, ".repeat(1000));
        let merge = |n: u8| format!("a{n}: &a{n} {{<<: [*a{0}, *a{0}], k{n}: v}}\n", n - 1);
        let merged = format!("a0: &a0 {{k: v}}\n{}", String::from_iter((1..40).map(merge)));
        for bomb in [nested, long, merged] {
            let error = read(format!("kind: A\napiVersion: v1\n{bomb}").as_bytes()).unwrap_err().to_string();
            assert!(error.contains("aliases"), "{error}");
        }
    }

    #[test]
    fn every_item_of_a_long_list_may_merge_an_anchor() {
        let text = format!("kind: List\nitems:\n- &a {{kind: A, apiVersion: v1}}\n{}", "- <<: *a\n".repeat(15_000));
        assert_eq!(read(text.as_bytes()).unwrap().len(), 15_001);
    }

    #[test]
    fn a_long_run_of_comments_is_read_and_hides_no_bomb() {
        let head = format!("kind: A\napiVersion: v1\nspec:\n{}  a: [x, y]\n", "# note\n".repeat(300));
        assert_eq!(read(head.as_bytes()).unwrap()[0].1, "f:304");
        let bomb = format!("{head}a: &a {}\nb: [{}]", "x".repeat(100_000), "*a, ".repeat(1000));
        let error = read(bomb.as_bytes()).unwrap_err().to_string();
        assert_eq!(error, "f:306: with its aliases expanded this is more than 64 MiB");
    }

    #[test]
    fn input_without_an_end_is_refused() {
        let error = read_from("f", &mut std::io::repeat(b' ')).err().unwrap().to_string();
        assert!(error.starts_with("f: this is more than 64 MiB"), "{error}");
    }

    #[test]
    fn json_has_the_limits_of_yaml() {
        let nested = |levels: usize| format!("{}{}", "[".repeat(levels - 1), "]".repeat(levels - 1));
        let forms = |value: String| {
            [
                format!(r#"{{"kind": "A", "apiVersion": "v1", "a": {value}}}"#),
                format!("kind: A\napiVersion: v1\na: {value}"),
            ]
        };
        for text in forms(nested(64)) {
            // The commands run on the main thread, which has this much stack.
            let reader = std::thread::Builder::new().stack_size(8 << 20).spawn(move || read(text.as_bytes()));
            assert_eq!(reader.unwrap().join().unwrap().unwrap().len(), 1);
        }
        let mut cases = vec![
            ("{}".repeat(100_001), "more than 100,000 documents"),
            ("---\n".repeat(100_001), "more than 100,000 documents"),
            (format!(r#"{{"a": [{}0]}}"#, "0,".repeat(3_000_000)), "more than 3,000,000 keys and values"),
        ];
        cases.extend([65, 100_000].map(nested).into_iter().flat_map(forms).map(|text| (text, "more than 64 levels")));
        for (text, limit) in cases {
            let error = read(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(limit), "{error}");
        }
    }

    #[test]
    fn a_file_without_text_has_no_objects() {
        for bytes in encodings("") {
            assert_eq!(read(&bytes).unwrap(), []);
        }
    }

    #[test]
    fn invalid_text_is_refused_with_its_line() {
        let [plain, marked, little, big] = encodings("kind: \u{fffd}\napiVersion: v1\nname: ");
        let cases: [(&[u8], &[u8], &str); 6] = [
            (&plain, b"\xe9\n\n", "UTF-8"),
            (&plain, b"\xe6\x97", "UTF-8"),
            (&marked, b"\xe9\n\n", "UTF-8"),
            (&little, b"\x00\xd8\n\x00", "UTF-16LE"),
            (&little, b"a", "UTF-16LE"),
            (&big, b"\xdc\x00\x00\n", "UTF-16BE"),
        ];
        for (valid, invalid, encoding) in cases {
            let error = read(&[valid, invalid].concat()).unwrap_err().to_string();
            assert_eq!(error, format!("f:3: this is not {encoding}; save the file as UTF-8"));
        }
    }
}
