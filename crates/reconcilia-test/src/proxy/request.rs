//! A request, as the proxy understands it.

use std::fmt;

use bytes::Bytes;
use http::request::Parts;
use serde_json::Value;

/// One request that reached the proxy.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Request {
    /// As RBAC has it: `get`, `list`, `watch`, `create`, `update`, `patch` or `delete`.
    pub verb: &'static str,
    /// The path and the query.
    pub url: String,
    /// The plural, such as `configmaps`. It is empty for discovery.
    pub resource: String,
    /// Such as `status`, or empty.
    pub subresource: String,
    /// Empty for a request across namespaces, or to a cluster-scoped kind.
    pub namespace: String,
    /// Empty for a list or a watch.
    pub name: String,
    /// The body.
    pub body: Bytes,
    /// What the real server answered. `None` if it has not, or was never asked.
    pub code: Option<u16>,
    /// For a write, how many writes came before it. Events and Leases are not counted, and have none.
    pub write_number: Option<usize>,
}

impl Request {
    pub(super) fn read(parts: &Parts, body: Bytes) -> Self {
        let segments: Vec<&str> = parts.uri.path().split('/').skip(1).collect();
        let (namespace, rest) = match segments
            .get(if segments[..].first() == Some(&"api") { 2.. } else { 3.. })
            .unwrap_or_default()
        {
            ["namespaces", namespace, rest @ ..] if !matches!(rest, [] | ["status" | "finalize"]) => (*namespace, rest),
            rest => ("", rest),
        };
        let segment = |position: usize| rest.get(position).copied().unwrap_or_default().to_owned();
        let is_watch = parts.uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
        let verb = match parts.method.as_str() {
            "POST" => "create",
            "PUT" => "update",
            "PATCH" => "patch",
            "DELETE" => "delete",
            _ if is_watch => "watch",
            _ if rest.len() == 1 => "list",
            _ => "get",
        };
        let (url, namespace) = (parts.uri.to_string(), namespace.to_owned());
        let mut request = Self {
            verb,
            url,
            resource: segment(0),
            name: segment(1),
            subresource: segment(2),
            namespace,
            body,
            ..Self::default()
        };
        if verb == "create" && request.name.is_empty() {
            request.name = request.json()["metadata"]["name"].as_str().unwrap_or_default().into();
        }
        request
    }

    /// Whether it asks for a change. A dry run does not.
    pub fn is_write(&self) -> bool {
        let is_dry = self.url.contains("dryRun=") || self.verb == "delete" && !self.json()["dryRun"].is_null();
        !matches!(self.verb, "get" | "list" | "watch") && !is_dry
    }

    /// Whether it has this verb and this resource.
    pub fn is(&self, verb: &str, resource: &str) -> bool {
        self.verb == verb && self.resource == resource
    }

    /// Whether the real server accepted it.
    pub fn succeeded(&self) -> bool {
        self.code.is_some_and(|code| code < 300)
    }

    /// The body as JSON, or `null`.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The path of the object that it is about.
    pub(crate) fn object_path(&self) -> String {
        let path = self.url.split('?').next().unwrap_or_default();
        if self.verb == "create" { format!("{path}/{}", self.name) } else { path.into() }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let code = self.code.map_or("not answered by the server".into(), |code| code.to_string());
        write!(f, "{} {} ({code})", self.verb, self.object_path())
    }
}
