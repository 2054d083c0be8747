//! Lists and watches.

use std::{sync::Arc, time::Duration};

use bytes::BytesMut;
use http_body_util::BodyExt;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Api, ApiError, Call, Cause, Kind, Object, kind::escape, within};

/// A page is held whole while it is read, so its size bounds the memory that a list needs.
const PAGE: usize = 200;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Query {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub labels: String,
    pub fields: String,
    pub metadata_only: bool,
}

pub(crate) enum WatchEvent {
    Applied(Object),
    /// The object was deleted, or left the selector.
    Removed(Object),
    Bookmark(Object),
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: PageMeta,
    #[serde(borrow, default)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMeta {
    resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct Line<'a> {
    r#type: &'a str,
    object: &'a RawValue,
}

impl Query {
    pub fn new(kind: &Kind, namespace: Option<&str>) -> Self {
        let namespace = namespace.map(str::to_owned);
        Self { kind: kind.clone(), namespace, labels: String::new(), fields: String::new(), metadata_only: false }
    }

    fn call(&self, parameters: &str, partial: &'static str) -> Call<'_> {
        let mut url = format!("{}?{parameters}", self.kind.path(self.namespace.as_deref(), None));
        for (name, selector) in [("&labelSelector=", &self.labels), ("&fieldSelector=", &self.fields)] {
            if !selector.is_empty() {
                url.extend([name, &escape(selector)]);
            }
        }
        let call = Call::get(url, Some(&self.kind), None);
        Call { accept: if self.metadata_only { partial } else { call.accept }, ..call }
    }

    fn error(&self, verb: &str, cause: Cause) -> ApiError {
        let place = self.namespace.as_ref().map(|namespace| format!(" in {namespace}")).unwrap_or_default();
        ApiError { action: format!("{verb} {}{place}", self.kind.resource()), cause }
    }
}

impl Api {
    /// Lists the current state page by page, and returns its resourceVersion.
    pub async fn list(&self, query: &Query, mut each: impl FnMut(Object)) -> Result<String, ApiError> {
        const PARTIAL: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
        let garbled = |error| query.error("list", Cause::garbled(&error));
        let mut parameters = format!("limit={PAGE}");
        loop {
            let body =
                self.fetch(&query.call(&parameters, PARTIAL)).await.map_err(|cause| query.error("list", cause))?;
            let page: Page = serde_json::from_slice(&body).map_err(garbled)?;
            for item in page.items.unwrap_or_default() {
                each(Object::parse(item.get()).map_err(garbled)?);
            }
            if page.metadata.r#continue.is_empty() {
                return Ok(page.metadata.resource_version);
            }
            parameters = format!("limit={PAGE}&continue={}", escape(&page.metadata.r#continue));
        }
    }

    pub async fn list_all(&self, query: &Query) -> Result<Vec<Arc<Object>>, ApiError> {
        let mut objects = Vec::new();
        self.list(query, |object| objects.push(Arc::new(object))).await?;
        Ok(objects)
    }

    /// Watches from `version` until the server ends the watch, which it is asked to do after `length`.
    ///
    /// A watch that outlasts that by a fifth has gone silent, and is an error. `opened` is called once it is accepted.
    pub async fn watch(
        &self,
        query: &Query,
        version: &str,
        length: Duration,
        opened: impl FnOnce(),
        mut each: impl FnMut(WatchEvent),
    ) -> Result<(), ApiError> {
        const PARTIAL: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
        let seconds = length.as_secs().clamp(1, 3600);
        let parameters =
            format!("watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={}", escape(version));
        let watch = async {
            let mut body = self.open(&query.call(&parameters, PARTIAL)).await?.into_body();
            opened();
            let mut buffer = BytesMut::new();
            while let Some(frame) = body.frame().await {
                let Ok(data) = frame.map_err(Cause::unanswered)?.into_data() else { continue };
                for part in data.split_inclusive(|&byte| byte == b'\n') {
                    buffer.extend_from_slice(part);
                    if part.ends_with(b"\n") {
                        each(read_event(&buffer)?);
                        buffer.clear();
                    }
                }
            }
            Ok(())
        };
        within(Duration::from_secs(seconds + 1 + seconds / 5), watch).await.map_err(|cause| query.error("watch", cause))
    }
}

fn read_event(line: &[u8]) -> Result<WatchEvent, Cause> {
    let line: Line = serde_json::from_slice(line).map_err(|error| Cause::garbled(&error))?;
    let event = match line.r#type {
        "ADDED" | "MODIFIED" => WatchEvent::Applied,
        "DELETED" => WatchEvent::Removed,
        "BOOKMARK" => WatchEvent::Bookmark,
        _ => return Err(Cause::read(None, line.object.get().as_bytes(), None, None)),
    };
    Object::parse(line.object.get()).map(event).map_err(|error| Cause::garbled(&error))
}
