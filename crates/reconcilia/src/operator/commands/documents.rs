//! Reads a file of objects as kubectl does.

use std::{io::Read, path::Path};

use anyhow::{Context, anyhow, ensure};
use encoding_rs::{DecoderResult, UTF_8};
use serde_json::Value;

use crate::plan::documents::{self, Flaw, Limit, Lines, MOST_BYTES};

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
        format!("{}:{}", self.file, self.lines.of(field))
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
    let parsed = documents::parse(text).map_err(|Flaw { line, why, .. }| anyhow!("{file}:{line}: {why}"))?;
    Ok(parsed.into_iter().map(|it| Document { value: it.value, file: file.into(), lines: it.lines }).collect())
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
