//! Where the parts of an object's text lie. They are found in the one pass that checks the whole of it.

use std::{fmt, hash::Hasher, num::NonZeroU64, ops::Range};

use serde::{
    Deserialize, Deserializer,
    de::{Error, IgnoredAny, MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::memo::hasher;

pub(super) struct Layout<'a> {
    json: &'a str,
    pub header: Header<'a>,
    pub metadata: Range<usize>,
    status: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Header<'a> {
    pub name: String,
    pub namespace: Option<String>,
    pub uid: Box<str>,
    resource_version: Option<&'a RawValue>,
    pub generation: Option<i64>,
    pub deletion_timestamp: Option<&'a str>,
    managed_fields: Option<Vec<&'a RawValue>>,
}

impl<'a> Layout<'a> {
    pub fn of(json: &'a str) -> Result<Self, serde_json::Error> {
        let mut deserializer = serde_json::Deserializer::from_str(json);
        let layout = deserializer.deserialize_map(TopLevel(json))?;
        deserializer.end().map(|()| layout)
    }

    /// The resourceVersion, if it is a number. An aggregated API may use any text.
    pub fn version(&self) -> Option<u64> {
        self.header.resource_version?.get().trim_matches('"').parse().ok()
    }

    /// The list of `managedFields`, unless it has no entry.
    pub fn managed_fields(&self) -> Option<Range<usize>> {
        let entries = self.header.managed_fields.as_ref()?;
        let [first, last] = [entries.first()?, entries.last()?].map(|entry| range_of(entry.get(), self.json));
        Some(self.json[..first.start].rfind('[')?..last.end + self.json[last.end..].find(']')? + 1)
    }

    /// If there is a status, a hash of all that a write to the status leaves as it is. It means nothing to another process.
    pub fn hash_beside_status(&self) -> Option<NonZeroU64> {
        let range_of = |part: &str| range_of(part, self.json);
        let status = Some(range_of(self.status?.get()));
        let mut left_out = [status, self.header.resource_version.map(|it| range_of(it.get())), self.managed_fields()];
        left_out.sort_unstable_by_key(|range| range.as_ref().map(|range| range.start));
        let (mut hasher, mut from) = (hasher(), 0);
        for range in left_out.into_iter().flatten() {
            hasher.write(&self.json.as_bytes()[from..range.start]);
            from = range.end;
        }
        hasher.write(&self.json.as_bytes()[from..]);
        let entries = self.header.managed_fields.iter().flatten().map(|entry| entry.get());
        entries.filter(|it| !it.contains(r#""subresource":"status""#)).for_each(|it| hasher.write(it.as_bytes()));
        Some(NonZeroU64::MIN | hasher.finish())
    }
}

/// Reads the fields of an object whose text it holds. A decoded value does not tell where it lay, but a raw key does.
struct TopLevel<'a>(&'a str);

impl<'a> Visitor<'a> for TopLevel<'a> {
    type Value = Layout<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut fields: M) -> Result<Layout<'a>, M::Error> {
        let Self(json) = self;
        let (mut header, mut status, mut metadata_end) = (None, None, None);
        while let Some(key) = fields.next_key::<&RawValue>()? {
            let place = range_of(key.get(), json);
            metadata_end = metadata_end.or(header.is_some().then_some(place.start));
            match key.get() {
                r#""metadata""# if header.is_some() => return Err(Error::duplicate_field("metadata")),
                r#""metadata""# => header = Some((place.end, fields.next_value::<Header>()?)),
                r#""status""# => status = fields.next_value()?,
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        let (metadata_start, header) = header.ok_or_else(|| Error::missing_field("metadata"))?;
        // It lies between a colon and a comma, or the object's last brace.
        let around = json[metadata_start..metadata_end.unwrap_or(json.len())].trim();
        let metadata = around.strip_prefix(':').and_then(|rest| rest.strip_suffix([',', '}']));
        let metadata = range_of(metadata.ok_or_else(|| Error::custom("trailing characters"))?.trim(), json);
        Ok(Layout { json, header, metadata, status })
    }
}

fn range_of(part: &str, whole: &str) -> Range<usize> {
    let start = part.as_ptr() as usize - whole.as_ptr() as usize;
    start..start + part.len()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_parts_are_found_in_any_order_and_spacing() {
        let entries = json!([{"manager": "]"}, {"manager": "["}]);
        let metadata = json!({"labels": {"metadata": "},"}, "managedFields": entries, "name": "é"});
        let others = [json!({}), json!({"a": ":"}), json!({"z": {"metadata": 1}}), json!({"a": [], "status": {}})];
        for mut object in others {
            object["metadata"] = metadata.clone();
            for json in [object.to_string(), format!(" {object:#}\n")] {
                let (layout, read) = (Layout::of(&json).unwrap(), |range| json[range as Range<_>].parse::<Value>());
                assert_eq!(read(layout.metadata.clone()).unwrap(), metadata);
                assert_eq!(read(layout.managed_fields().unwrap()).unwrap(), entries);
                assert_eq!(layout.header.name, "é");
            }
        }
    }

    #[test]
    fn a_version_may_be_any_text() {
        for (text, number) in [("17", Some(17)), ("", None), ("\"17\"", None), ("a\n", None), ("-1", None)] {
            let json = json!({"metadata": {"resourceVersion": text}}).to_string();
            assert_eq!(Layout::of(&json).unwrap().version(), number, "{text}");
        }
    }

    #[test]
    fn a_text_that_is_cut_or_is_not_one_object_is_an_error() {
        let json = r#"{"a":"é","metadata":{"name":"a"},"status":{"b":[1]}}"#;
        let cut = (0..json.len()).filter_map(|end| json.get(..end));
        let wrong = ["[]", "{}", r#"{"metadata":1}"#, r#"{"metadata":{}}}"#, r#"{"metadata":{},"metadata":{}}"#];
        for json in cut.chain(wrong).chain([r#"{"metadata":{}}é"#, r#"{"metadata":{},"spec":[1,]}"#]) {
            assert!(Layout::of(json).is_err(), "{json}");
        }
    }

    #[test]
    fn only_a_write_to_the_status_leaves_the_hash_as_it_was() {
        let entries = json!([{"manager": "us", "fieldsV1": {}}, {"manager": "kubelet", "subresource": "status"}]);
        let metadata = json!({"uid": "u", "resourceVersion": "1", "labels": {}, "managedFields": entries});
        let object = json!({"metadata": metadata, "spec": {}, "status": {}, "z": 1});
        let hash = |object: &Value| Layout::of(&object.to_string()).unwrap().hash_beside_status();
        let is_kept_by = |pointer: &str| {
            let mut changed = object.clone();
            *changed.pointer_mut(pointer).unwrap() = json!("other");
            hash(&changed) == hash(&object)
        };
        for pointer in ["/status", "/metadata/resourceVersion", "/metadata/managedFields/1/manager"] {
            assert!(is_kept_by(pointer), "{pointer}");
        }
        let entries = ["/metadata/managedFields/0/fieldsV1", "/metadata/managedFields/1/subresource"];
        for pointer in ["/spec", "/z", "/metadata/uid", "/metadata/labels"].into_iter().chain(entries) {
            assert!(!is_kept_by(pointer), "{pointer}");
        }
        assert_eq!(hash(&json!({"metadata": {}, "status": null})), None);
    }
}
