//! Reads an HTTP request. Whatever it does not know is an error, and is never passed over.

use std::{collections::BTreeMap, fmt};

use http::{Method, header, request::Parts};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{
    address::{Address, Kind},
    query::Query,
    reply::Unmodelled,
};

/// What is asked for.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Verb {
    Ping,
    /// It asks which kinds the core group has.
    Discover,
    Get,
    List(Query),
    Watch(Query),
    Create,
    Replace,
    Merge,
    JsonPatch,
    Apply,
    Delete,
}

/// Marks an HTTP request that goes to the second cluster.
#[derive(Clone, Copy)]
pub(crate) struct ToSecondCluster;

/// A request that is modelled.
#[derive(Debug, Clone)]
pub struct Request {
    #[allow(missing_docs)]
    pub verb: Verb,
    pub(crate) address: Address,
    /// Whether it is for the status subresource.
    pub(crate) is_status: bool,
    pub(crate) is_dry_run: bool,
    /// Whether it has come over a connection to the second cluster.
    pub(crate) is_abroad: bool,
    pub(crate) manager: String,
    pub(crate) body: Value,
}

impl Request {
    /// A request that does not come over HTTP: a user's, or a built-in controller's.
    pub(crate) fn new(manager: &str, verb: Verb, address: &Address, body: Value) -> Self {
        Self {
            verb,
            address: address.clone(),
            is_status: false,
            is_dry_run: false,
            is_abroad: false,
            manager: manager.into(),
            body,
        }
    }

    pub(crate) fn status(manager: &str, address: &Address, status: &Value) -> Self {
        Self { is_status: true, ..Self::new(manager, Verb::Merge, address, json!({"status": status})) }
    }

    /// Reads one from the wire.
    pub fn parse(head: &Parts, body: &[u8]) -> Result<Self, Unmodelled> {
        let request = parse(head, body).map_err(|why| Unmodelled(format!("{} {}: {why}", head.method, head.uri)))?;
        Ok(Self { is_abroad: head.extensions.get::<ToSecondCluster>().is_some(), ..request })
    }

    /// Whether it asks for a change.
    pub(crate) fn is_write(&self) -> bool {
        !self.is_dry_run
            && !matches!(self.verb, Verb::Ping | Verb::Discover | Verb::Get | Verb::List(_) | Verb::Watch(_))
    }
}

fn parse(head: &Parts, body: &[u8]) -> Result<Request, String> {
    if head.method == Method::GET && matches!(head.uri.path(), "/api" | "/api/v1") {
        let verb = if head.uri.path() == "/api" { Verb::Ping } else { Verb::Discover };
        return Ok(Request::new("", verb, &Address::new(Kind::Namespace, "", ""), Value::Null));
    }
    let (mut address, is_status) = read_path(head.uri.path()).ok_or("no such resource")?;
    let mut parameters = read_parameters(head.uri.query().unwrap_or_default());
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let body: Value = if body.is_empty() { Value::Null } else { serde_json::from_slice(body).or(Err("not JSON"))? };
    let verb = match (head.method.as_str(), address.name.is_empty(), header(header::CONTENT_TYPE)) {
        ("GET", false, _) => Verb::Get,
        ("GET", true, _) => {
            let is_watch = parameters.remove("watch").is_some();
            let query = Query::parse(&address, &mut parameters, header(header::ACCEPT))?;
            if is_watch { Verb::Watch(query) } else { Verb::List(query) }
        }
        ("POST", true, _) => {
            address.name = body["metadata"]["name"].as_str().ok_or("no name")?.into();
            Verb::Create
        }
        ("PUT", false, _) => Verb::Replace,
        ("PATCH", false, "application/merge-patch+json") => Verb::Merge,
        ("PATCH", false, "application/json-patch+json") => Verb::JsonPatch,
        ("PATCH", false, "application/apply-patch+yaml") if !is_status => {
            parameters.remove("force").map(|_| Verb::Apply).ok_or("an apply without force")?
        }
        ("DELETE", false, _) => Verb::Delete,
        _ => return Err("no such verb".into()),
    };
    let is_dry_run = parameters.remove("dryRun").is_some() || matches!(verb, Verb::Delete) && !body["dryRun"].is_null();
    let manager = parameters.remove("fieldManager").unwrap_or_else(|| "unknown".into());
    // Nothing is validated against a schema, so there is no unknown field to be strict about.
    parameters.remove("fieldValidation");
    match parameters.keys().next() {
        Some(name) => Err(format!("the parameter {name}")),
        None => Ok(Request { verb, address, is_status, is_dry_run, is_abroad: false, manager, body }),
    }
}

/// Gives the address, and whether the path is that of its status.
fn read_path(path: &str) -> Option<(Address, bool)> {
    let segments: Vec<_> = path.split('/').skip(1).collect();
    let (api_version, rest) = match &segments[..] {
        ["api", version, rest @ ..] => ((*version).to_owned(), rest),
        ["apis", group, version, rest @ ..] => (format!("{group}/{version}"), rest),
        _ => return None,
    };
    let (namespace, rest) = match rest {
        ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
        rest => ("", rest),
    };
    let kind = Kind::find(&api_version, rest.first()?)?;
    match &rest[1..] {
        [] => Some((Address::new(kind, namespace, ""), false)),
        [name] => Some((Address::new(kind, namespace, name), false)),
        [name, "status"] if kind.has_status() => Some((Address::new(kind, namespace, name), true)),
        _ => None,
    }
}

fn read_parameters(query: &str) -> BTreeMap<String, String> {
    let pairs = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    pairs.map(|(name, value)| (name.into(), percent_decode_str(value).decode_utf8_lossy().into())).collect()
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.verb {
            Verb::Ping => return f.write_str("ping"),
            Verb::Discover => return f.write_str("discover"),
            Verb::Get => "get",
            Verb::List(_) => "list",
            Verb::Watch(_) => "watch",
            Verb::Create => "create",
            Verb::Replace => "replace",
            Verb::Merge | Verb::JsonPatch if self.is_status => "patch the status of",
            Verb::Merge | Verb::JsonPatch => "patch",
            Verb::Apply => "apply",
            Verb::Delete => "delete",
        };
        write!(f, "{verb} {}{}", self.address, if self.is_dry_run { " (dry run)" } else { "" })
    }
}
