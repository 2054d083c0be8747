//! Cuts a list into its items as the bytes arrive, so that no page is ever held whole.

use serde::Deserialize;

/// Finds the objects in the list's one top-level array. serde_json checks each, and at the end all that is left.
#[derive(Default)]
pub(super) struct Page {
    /// The page, with `0` in the place of each item.
    rest: Vec<u8>,
    item: Vec<u8>,
    depth: usize,
    in_items: bool,
    in_string: bool,
    escaped: bool,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PageMeta {
    pub resource_version: String,
    pub r#continue: String,
}

impl Page {
    pub fn read<E>(&mut self, bytes: &[u8], mut each: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        let (mut start, mut at) = (0, 0);
        while let Some(&byte) = bytes.get(at) {
            at += 1;
            match byte {
                _ if self.escaped => self.escaped = false,
                b'\\' => self.escaped = true,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => at += memchr::memchr2(b'"', b'\\', &bytes[at..]).unwrap_or(bytes.len() - at),
                b'{' | b'[' => {
                    self.depth += 1;
                    if self.depth == 2 {
                        self.in_items = byte == b'[';
                    } else if self.depth == 3 && self.in_items {
                        self.rest.extend_from_slice(&bytes[start..at - 1]);
                        start = at - 1;
                    }
                }
                b'}' | b']' => {
                    if self.depth == 3 && self.in_items {
                        self.item.extend_from_slice(&bytes[start..at]);
                        start = at;
                        each(&self.item)?;
                        self.item.clear();
                        self.rest.push(b'0');
                    }
                    self.depth = self.depth.saturating_sub(1);
                }
                _ => {}
            }
        }
        let unfinished = if self.depth >= 3 && self.in_items { &mut self.item } else { &mut self.rest };
        unfinished.extend_from_slice(&bytes[start..]);
        Ok(())
    }

    /// Fails unless the page was whole. What a cut list leaves out would be taken for deleted.
    pub fn finish(self) -> Result<PageMeta, serde_json::Error> {
        #[derive(Deserialize)]
        struct Rest {
            metadata: PageMeta,
            #[serde(rename = "items", default)]
            _items: Option<Vec<u8>>,
        }
        serde_json::from_slice::<Rest>(&self.rest).map(|rest| rest.metadata)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(text: &[u8], chunk: usize) -> Result<(Vec<Value>, PageMeta), serde_json::Error> {
        let (mut page, mut items) = (Page::default(), Vec::new());
        for bytes in text.chunks(chunk) {
            page.read(bytes, |item| serde_json::from_slice(item).map(|item| items.push(item)))?;
        }
        Ok((items, page.finish()?))
    }

    fn list() -> Value {
        let items = json!([{"a": "}]\\", "b": [{"c": "\"{["}], "é": {}}, {}, {"items": [{"metadata": "\\\\\""}]}]);
        json!({"items": items, "metadata": {"resourceVersion": "7", "continue": "[{", "more": {"a": [{}]}}})
    }

    #[test]
    fn the_items_are_the_same_however_the_bytes_arrive() {
        for text in [list().to_string(), format!("{:#}\n", list())] {
            for chunk in 1..=text.len() {
                let (items, meta) = read(text.as_bytes(), chunk).unwrap();
                assert_eq!(Value::Array(items), list()["items"]);
                assert_eq!(meta, PageMeta { resource_version: "7".into(), r#continue: "[{".into() });
            }
        }
        assert!(read(br#"{"metadata":{},"items":null}"#, 5).unwrap().0.is_empty());
    }

    #[test]
    fn a_page_that_is_cut_or_is_no_list_is_an_error() {
        let text = list().to_string();
        for end in 0..text.len() {
            assert!(read(&text.as_bytes()[..end], 9).is_err(), "{}", &text[..end]);
        }
        for text in [r#"{"metadata":{},"items":{"a":{}}}"#, r#"{"metadata":{},"items":["a"]}"#, "]]}<html>"] {
            assert!(read(text.as_bytes(), 9).is_err(), "{text}");
        }
    }
}
