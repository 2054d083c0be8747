//! The `Warning` headers by which the server tells of a deprecated version, or of a policy that is not yet enforced.

use std::collections::BTreeSet;

use http::{HeaderMap, header};
use parking_lot::Mutex;

use crate::json::digest;

/// The text of each header, which reads `299 - "text"`.
pub(super) fn read(headers: &HeaderMap) -> Vec<String> {
    let text = |value: &http::HeaderValue| {
        let value = str::from_utf8(value.as_bytes()).ok()?;
        let quoted = &value[value.find('"')?..];
        // The server escapes only quotes and backslashes, as JSON does.
        serde_json::Deserializer::from_str(quoted).into_iter::<String>().next()?.ok()
    };
    headers.get_all(header::WARNING).iter().filter_map(text).collect()
}

/// The warnings that have been passed on. No other lock is taken under this one.
#[derive(Default)]
pub(crate) struct Told(Mutex<BTreeSet<String>>);

impl Told {
    /// Whether this is the first time. Beyond a bound it starts over, since a webhook's text may differ every time.
    pub fn is_new(&self, warning: &str) -> bool {
        const MOST: usize = 256;
        let (mut told, digest) = (self.0.lock(), digest(warning.as_bytes()));
        if told.len() >= MOST && !told.contains(&digest) {
            told.clear();
        }
        told.insert(digest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_loses_its_code_and_its_quoting() {
        let values =
            [r#"299 - "would violate \"restricted\"""#, "299 - unquoted", r#"299 - "dated" "Sat, 25 Aug 2012""#];
        let headers = values.into_iter().map(|value| (header::WARNING, value.parse().unwrap())).collect();
        assert_eq!(read(&headers), [r#"would violate "restricted""#, "dated"]);
    }
}
