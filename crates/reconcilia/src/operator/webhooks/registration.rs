//! A CRD or a webhook configuration, through which the API server knows where our webhooks are and whom to trust.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    authority::Bundle,
    named::{Watched, is_meant_for, manager, service_name},
};
use crate::{
    cluster::{ApiError, Cluster, Permit, Write},
    json::{items, map_at, merge_patch, remove_at},
    object::{Key, Kind, Object},
    operator::site::Site,
};

/// What each registration is to say.
pub(super) struct Wanted<'a> {
    pub site: &'a Site,
    /// Where the webhooks are, if not behind the Service.
    pub url: Option<&'a str>,
    /// The CAs of the leaf in use, and of the one that is to follow it.
    pub authorities: &'a Bundle,
    /// Other CAs go once nobody has changed the registration for so long.
    pub overlap: Duration,
}

pub(super) struct Registration {
    pub watched: Watched,
    seen: Option<Seen>,
    /// Whether it has pointed at this process. Another URL is then that of a later process, which keeps it.
    has_been_ours: bool,
}

/// What counts of one state, so that a large CRD is parsed once.
struct Seen {
    object: Arc<Object>,
    /// Each `clientConfig`, and since when all have been as they are.
    clients: Vec<Value>,
    since: Instant,
    /// Whether cert-manager's injector writes the `caBundle`.
    is_injected: bool,
    is_managed_by_us: bool,
}

impl Registration {
    pub fn new(watched: Watched) -> Self {
        Self { watched, seen: None, has_been_ours: false }
    }

    fn look(&mut self, wanted: &Wanted) {
        let (live, earlier) = (self.watched.get(), self.seen.take());
        let Some(object) = live else { return };
        if earlier.as_ref().is_some_and(|earlier| Arc::ptr_eq(&earlier.object, &object)) {
            return self.seen = earlier;
        }
        let (mut value, manager) = (object.value(), manager(wanted.site, "webhooks"));
        let clients = Vec::from_iter(client_configs(&mut value).into_iter().map(|client| client.clone()));
        self.has_been_ours |= clients.iter().any(|client| is_at_url(client, wanted));
        self.seen = Some(Seen {
            since: earlier
                .filter(|earlier| earlier.clients == clients)
                .map_or_else(Instant::now, |earlier| earlier.since),
            is_injected: object
                .meta()
                .annotations
                .keys()
                .any(|name| name.starts_with("cert-manager.io/inject-ca-from")),
            is_managed_by_us: items(&value["metadata"]["managedFields"])
                .iter()
                .any(|entry| entry["manager"] == *manager),
            object,
            clients,
        });
    }

    fn is_ours(&self, client: &Value, wanted: &Wanted) -> bool {
        let (service, site) = (&client["service"], wanted.site);
        match wanted.url {
            Some(_) => {
                let is_free = service.is_object() || is_at_url(client, wanted) || !self.has_been_ours;
                is_free && self.seen.as_ref().is_some_and(|seen| is_meant_for(site, &seen.object, client))
            }
            None => service["name"] == *service_name(site) && service["namespace"] == *site.namespace,
        }
    }

    /// Why the API server sends nothing to us through it, if that is so.
    pub fn shortcoming(&self, wanted: &Wanted) -> Option<String> {
        let is_ours = |client| self.is_ours(client, wanted);
        match &self.seen {
            None if self.watched.cache.is_filled() => {
                Some(format!("{} is not installed; apply the manifests", self.watched))
            }
            Some(seen) if !seen.clients.iter().any(is_ours) => {
                Some(format!("{} does not lead to this installation", self.watched))
            }
            _ => None,
        }
    }

    /// For how long the API server has been told to trust `authorities`. One that does not lead to us holds nothing up.
    pub fn has_trusted(&self, authorities: &Bundle, wanted: &Wanted) -> Option<Duration> {
        let Some(seen) = &self.seen else { return self.watched.cache.is_filled().then_some(Duration::MAX) };
        let ours = Vec::from_iter(seen.clients.iter().filter(|client| self.is_ours(client, wanted)));
        let trusts = |client: &&Value| {
            (wanted.url.is_none() || is_at_url(client, wanted))
                && (seen.is_injected || Bundle::read(&client["caBundle"]).includes(authorities))
        };
        if ours.is_empty() { Some(Duration::MAX) } else { ours.iter().all(trusts).then(|| seen.since.elapsed()) }
    }

    /// Sends one write at most, which depends on the state that it was worked out from.
    pub async fn keep(&mut self, wanted: &Wanted<'_>, cluster: &Cluster, permit: &Permit) -> Result<(), ApiError> {
        self.look(wanted);
        let Some(seen) = &self.seen else { return Ok(()) };
        let mended = Vec::from_iter(seen.clients.iter().map(|client| self.mended(client, seen, wanted)));
        let (object, manager) = (&seen.object, manager(wanted.site, "webhooks"));
        let patch = if mended != seen.clients {
            let mut value = object.value();
            client_configs(&mut value).into_iter().zip(mended).for_each(|(client, mended)| *client = mended);
            merge_patch(&object.value(), &value)
        } else {
            seen.is_managed_by_us.then(|| disowning(object, &manager))
        };
        let Some(patch) = patch else { return Ok(()) };
        let written =
            patch_state(cluster, permit, (self.watched.kind(), &self.watched.key), object, &manager, patch).await;
        self.look(wanted);
        written.map(drop).or_else(|error| if error.is_outdated() { Ok(()) } else { Err(error) })
    }

    fn mended(&self, client: &Value, seen: &Seen, wanted: &Wanted) -> Value {
        let mut mended = client.clone();
        if !self.is_ours(client, wanted) {
            return mended;
        }
        if let Some(url) = wanted.url {
            let of_url = || client["url"].as_str()?.rsplit('/').next();
            let path = client["service"]["path"].as_str().or_else(of_url).unwrap_or_default();
            mended["url"] = json!(format!("{url}/{}", path.trim_start_matches('/')));
            remove_at(&mut mended, "/service");
        }
        let (bundle, needed) = (Bundle::read(&client["caBundle"]), wanted.authorities);
        if seen.is_injected || *needed == Bundle::default() {
            return mended;
        }
        if !bundle.includes(needed) {
            mended["caBundle"] = bundle.and(needed).encoded();
        } else if !needed.includes(&bundle) && seen.since.elapsed() >= wanted.overlap {
            mended["caBundle"] = needed.encoded();
        }
        mended
    }
}

fn is_at_url(client: &Value, wanted: &Wanted) -> bool {
    let base = client["url"].as_str().and_then(|url| Some(url.rsplit_once('/')?.0));
    wanted.url.is_some() && base == wanted.url
}

fn client_configs(object: &mut Value) -> Vec<&mut Value> {
    let webhooks = match object.get("webhooks").is_some() {
        true => Vec::from_iter(object["webhooks"].as_array_mut().into_iter().flatten()),
        false => Vec::from_iter(object.pointer_mut("/spec/conversion/webhook")),
    };
    webhooks.into_iter().filter_map(|webhook| webhook.get_mut("clientConfig")).filter(|it| it.is_object()).collect()
}

/// Patches this very state, and returns the next.
pub(super) async fn patch_state(
    cluster: &Cluster,
    permit: &Permit,
    (kind, key): (&Kind, &Key),
    state: &Object,
    manager: &str,
    mut patch: Value,
) -> Result<Option<Arc<Object>>, ApiError> {
    state.guard(&mut patch, &state.meta());
    Ok(cluster.write(permit, kind, key, manager, None, Write::Merge(&patch)).await?.answer.stored())
}

/// The patch by which `manager` gives up what it has written, and leaves the values.
///
/// A `caBundle` with an owner would outlast the apply of a release that has no conversion, which the server then refuses.
/// A `url` goes to those who apply, so that their next apply can put the Service back in its place.
pub(super) fn disowning(object: &Object, manager: &str) -> Value {
    let mut entries = items(&object.value()["metadata"]["managedFields"]).to_vec();
    let ours = Vec::from_iter(entries.extract_if(.., |entry| entry["manager"] == manager));
    for applier in entries.iter_mut().filter(|entry| entry["operation"] == "Apply") {
        ours.iter().for_each(|ours| hand_over_urls(ours, applier));
    }
    // The server takes an empty list for no change.
    json!({"metadata": {"managedFields": if entries.is_empty() { json!([{}]) } else { json!(entries) }}})
}

fn hand_over_urls(ours: &Value, theirs: &mut Value) {
    for (name, ours) in ours.as_object().into_iter().flatten() {
        if name == "f:clientConfig" && ours["f:url"].is_object() {
            map_at(theirs, name)["f:url"] = json!({});
        } else if let Some(theirs) = theirs.get_mut(name) {
            hand_over_urls(ours, theirs);
        }
    }
}
