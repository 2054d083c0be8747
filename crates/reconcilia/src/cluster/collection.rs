//! Lists and watches.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use http_body_util::BodyExt;
use kube::client::Body;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::{
    cache::{CacheSpec, Content},
    client::{Call, Client, parse, text},
    error::{ApiError, Cause},
    page::Page,
    permit::DEADLINE,
};
use crate::object::{Kind, Object, escape};

/// The server holds a page whole while it sends it, but for each page it may also count all the items that are left. So a
/// list begins with a small page, and goes on with as many items as are likely to fill `PAGE_BYTES`.
const SMALL_PAGE: usize = 500;
const LARGEST_PAGE: usize = 2000;
const PAGE_BYTES: usize = 4 << 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Query {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub labels: String,
    pub fields: String,
    pub metadata_only: bool,
}

pub(super) enum WatchEvent {
    Applied(Object),
    /// The object was deleted, or left the selector.
    Removed(Object),
    Bookmark(Object),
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

    /// What the watch of one namespace of a cache asks for.
    pub(super) fn of_cache(spec: &CacheSpec, namespace: Option<&str>) -> Self {
        Self {
            labels: spec.labels.to_string(),
            fields: spec.fields.clone(),
            metadata_only: spec.content == Content::Metadata,
            ..Self::new(&spec.kind, namespace)
        }
    }

    /// Only the object of this name, whatever other fields were selected.
    pub fn named(self, name: &str) -> Self {
        let name = name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        Self { fields: format!("metadata.name={name}"), ..self }
    }

    fn call(&self, parameters: &str, partial: &'static str) -> Call<'_> {
        let mut url = format!("{}?{parameters}", self.kind.path(self.namespace.as_deref(), None));
        for (name, selector) in [("&labelSelector=", &self.labels), ("&fieldSelector=", &self.fields)] {
            if !selector.is_empty() {
                url.extend([name, &escape(selector)]);
            }
        }
        let call = Call::get(url, Some(&self.kind), None);
        Call { accept: if self.metadata_only { partial } else { call.accept }, is_list_or_watch: true, ..call }
    }

    pub(super) fn error(&self, verb: &str, cause: Cause) -> ApiError {
        let place = self.namespace.as_ref().map(|namespace| format!(" in {namespace}")).unwrap_or_default();
        ApiError { action: format!("{verb} {}{place}", self.kind.resource()), cause }
    }
}

/// Lists the current state page by page, and returns its resourceVersion.
pub(super) async fn list(client: &Client, query: &Query, mut each: impl FnMut(Object)) -> Result<String, ApiError> {
    const PARTIAL: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
    let (mut limit, mut position) = (SMALL_PAGE, String::new());
    loop {
        let (parameters, mut items, mut bytes) = (format!("limit={limit}{position}"), 0, 0);
        let mut item = |item: &[u8]| {
            (items, bytes) = (items + 1, bytes + item.len());
            parse(item).map(&mut each)
        };
        let read = async {
            let (response, deadline) = client.open(&query.call(&parameters, PARTIAL), DEADLINE).await?;
            let mut page = Page::default();
            deadline.bound(read_chunks(response.into_body(), |bytes| page.read(bytes, &mut item))).await?;
            page.finish().map_err(|error| Cause::garbled(&error))
        };
        let page = read.await.map_err(|cause| query.error("list", cause)).inspect_err(|error| {
            // Over a slow link, or where later items are large, such a page would miss its deadline every time.
            if limit > SMALL_PAGE && error.code() != Some(410) {
                client.needs_small_pages.store(true, Relaxed);
            }
        })?;
        if page.r#continue.is_empty() {
            return Ok(page.resource_version);
        }
        let fitting =
            PAGE_BYTES.saturating_mul(items).checked_div(bytes).filter(|_| !client.needs_small_pages.load(Relaxed));
        limit = fitting.map_or(SMALL_PAGE, |fitting| fitting.clamp(SMALL_PAGE, LARGEST_PAGE));
        position = format!("&continue={}", escape(&page.r#continue));
    }
}

/// Watches from `version` until the server ends the watch, which it is asked to do after `length`.
///
/// It is an error if the watch ends sooner, or outlasts that by a fifth, since the server may have been away then.
/// `opened` is called once it is accepted.
pub(super) async fn watch(
    client: &Client,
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
        let (began, time) = (Instant::now(), Duration::from_secs(seconds + 1 + seconds / 5));
        let (response, deadline) = client.open(&query.call(&parameters, PARTIAL), time).await?;
        opened();
        let mut line = Vec::new();
        let read = |mut bytes: &[u8]| {
            while let Some(end) = memchr::memchr(b'\n', bytes) {
                line.extend_from_slice(&bytes[..end]);
                each(read_event(text(&line)?)?);
                line.clear();
                bytes = &bytes[end + 1..];
            }
            line.extend_from_slice(bytes);
            Ok(())
        };
        deadline.bound(read_chunks(response.into_body(), read)).await?;
        // The two clocks need not run at quite the same rate.
        let is_as_asked = began.elapsed() >= Duration::from_secs(seconds) * 9 / 10 && !deadline.has_passed();
        is_as_asked.then_some(()).ok_or_else(|| Cause::Unanswered("the watch did not end when it was to".into()))
    };
    watch.await.map_err(|cause| query.error("watch", cause))
}

async fn read_chunks(mut body: Body, mut each: impl FnMut(&[u8]) -> Result<(), Cause>) -> Result<(), Cause> {
    while let Some(frame) = body.frame().await {
        frame.map_err(Cause::unanswered)?.data_ref().map_or(Ok(()), |bytes| each(bytes))?;
    }
    Ok(())
}

fn read_event(line: &str) -> Result<WatchEvent, Cause> {
    // The usual form needs no scan to find the object.
    let usual = [r#"{"type":"MODIFIED","object":"#, r#"{"type":"ADDED","object":"#];
    if let Some(Ok(object)) =
        usual.iter().find_map(|start| line.strip_prefix(start)?.strip_suffix('}')).map(Object::parse)
    {
        return Ok(WatchEvent::Applied(object));
    }
    let line: Line = serde_json::from_str(line).map_err(|error| Cause::garbled(&error))?;
    let event = match line.r#type {
        "ADDED" | "MODIFIED" => WatchEvent::Applied,
        "DELETED" => WatchEvent::Removed,
        "BOOKMARK" => WatchEvent::Bookmark,
        _ => return Err(Cause::read(None, line.object.get().as_bytes(), None, None)),
    };
    Object::parse(line.object.get()).map(event).map_err(|error| Cause::garbled(&error))
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, sync::Arc};

    use http::{Request, Response};
    use serde_json::json;

    use super::*;
    use crate::metrics::Metrics;

    /// A server with two pages of one item. It times out on a limit above `most`, and its last version is the last limit.
    fn server(item_bytes: usize, most: usize) -> Client {
        let answer = move |request: Request<Body>| {
            let parameters = Vec::from_iter(request.uri().query().unwrap().split(['=', '&']));
            let (limit, next) = (parameters[1], if parameters.contains(&"continue") { "" } else { "next" });
            let item = json!({"metadata": {"name": "a"}, "data": "x".repeat(item_bytes - 35)});
            let page = json!({"metadata": {"resourceVersion": limit, "continue": next}, "items": [item]});
            let code = if limit.parse::<usize>().unwrap() > most { 504 } else { 200 };
            let response = Response::builder().status(code).body(Body::from(page.to_string().into_bytes()));
            std::future::ready(Ok::<_, Infallible>(response.unwrap()))
        };
        Client::new(kube::Client::new(tower::service_fn(answer), "a"), true, 1, Arc::new(Metrics::new()))
    }

    async fn second_limit(client: &Client) -> Option<String> {
        list(client, &Query::new(&Kind::config_maps(), None), drop).await.ok()
    }

    #[tokio::test]
    async fn pages_grow_only_for_small_items() {
        for (item_bytes, limit) in [(100, "2000"), (4096, "1024"), (1 << 20, "500")] {
            assert_eq!(second_limit(&server(item_bytes, usize::MAX)).await.unwrap(), limit);
        }
    }

    #[tokio::test]
    async fn pages_stay_small_once_a_large_one_has_failed() {
        let client = server(100, SMALL_PAGE);
        assert_eq!(second_limit(&client).await, None);
        assert_eq!(second_limit(&client).await.unwrap(), "500");
    }
}
