//! What stands behind a handler's `Context` when there is no cluster.

use std::{
    any::TypeId,
    future::ready,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, anyhow};
use jiff::Timestamp;
use serde_json::Value;

use super::{
    backend::{Backend, PrimaryPatch},
    blueprint::Blueprint,
    conditions::status_of,
    events::Severity,
};
use crate::{
    apply::{Call, Given, Output, Renderer, Rendering, Report},
    cluster::{Objects, Origin, Reader},
    object::{Key, Kind, Object},
    ownership::{ObjectId, Owner},
};

const NO_CLUSTER: &str = "there is no cluster while objects are rendered";

/// Computes the desired objects of `primary`. It fails only if that does not decode.
pub(crate) async fn render(
    blueprint: &Arc<Blueprint>,
    primary: &Arc<Object>,
    given: &Arc<Given>,
) -> anyhow::Result<Rendering> {
    let owner = Owner { id: ObjectId::new(&blueprint.kind, &primary.key), uid: primary.uid.to_string() };
    let backend = Arc::new(Offline {
        blueprint: blueprint.clone(),
        primary: primary.clone(),
        renderer: Renderer::new(given.clone(), owner),
        reader: Reader::new(Arc::new(GivenObjects { blueprint: blueprint.clone(), given: given.clone() }))
            .with_primaries(&blueprint.kind),
        client: OnceLock::new(),
    });
    let env = blueprint.handlers.bind(backend.clone(), primary)?;
    Ok(backend.renderer.render(&blueprint.declared, &*env).await)
}

struct GivenObjects {
    blueprint: Arc<Blueprint>,
    given: Arc<Given>,
}

impl Objects for GivenObjects {
    fn get(&self, _: Origin, kind: &Kind, key: &Key) -> anyhow::Result<Option<Arc<Object>>> {
        Ok(self.given.get(kind, key))
    }

    fn all(&self, _: Origin, kind: &Kind) -> anyhow::Result<Vec<Arc<Object>>> {
        Ok(self.given.all(kind))
    }

    fn indexed(&self, _: Origin, kind: &Kind, name: &str, value: &str) -> anyhow::Result<Vec<Arc<Object>>> {
        let index = self.blueprint.settings.indexes.iter().find(|index| index.kind == *kind && index.name == name);
        let index = index.with_context(|| format!("{kind} has no index {name:?}; declare it with `Setup::index`"))?;
        Ok(self.given.all(kind).into_iter().filter(|it| (index.indexer)(it).iter().any(|it| it == value)).collect())
    }
}

struct Offline {
    blueprint: Arc<Blueprint>,
    primary: Arc<Object>,
    renderer: Renderer,
    reader: Reader,
    client: OnceLock<kube::Client>,
}

fn refused<'a, T: Send + 'a>() -> Call<'a, T> {
    Box::pin(ready(Err(anyhow!(NO_CLUSTER))))
}

impl Backend for Offline {
    fn attempt(&self) -> u32 {
        1
    }

    fn previous(&self) -> Option<&Object> {
        None
    }

    fn latest(&self) -> Arc<Object> {
        self.primary.clone()
    }

    fn status(&self) -> Value {
        status_of(&self.primary)
    }

    fn has_changed(&self) -> bool {
        false
    }

    fn is_pass_queued(&self) -> bool {
        false
    }

    fn due(&self) -> Option<Timestamp> {
        None
    }

    fn last_due(&self, timer: &str) -> anyhow::Result<Option<Timestamp>> {
        self.blueprint.settings.check_catches_up(timer)?;
        Ok(self.renderer.given.last_due.get(timer).copied())
    }

    fn report(&self) -> Option<&Report> {
        None
    }

    fn run_workflow(&self) -> Call<'_, &Report> {
        refused()
    }

    fn output(&self, node: &str, live_type: TypeId) -> anyhow::Result<Output> {
        let declared = &self.blueprint.declared;
        Ok(self.renderer.output(&declared.nodes[declared.typed(node, live_type)?]))
    }

    fn pods(&self, node: &str, live_type: TypeId) -> anyhow::Result<Vec<Arc<Object>>> {
        self.blueprint.declared.watching_pods(node, live_type)?;
        Ok(self.renderer.given.all(&Kind::pods()))
    }

    fn reader(&self) -> &Reader {
        &self.reader
    }

    fn client(&self) -> &kube::Client {
        let refuse = |_| ready(Err::<http::Response<kube::client::Body>, _>(tower::BoxError::from(NO_CLUSTER)));
        self.client.get_or_init(|| kube::Client::new(tower::service_fn(refuse), "default"))
    }

    fn publish(&self, _: Severity, _: &str, _: &str) {}

    fn edit_primary<'a>(&'a self, _: PrimaryPatch<'a>) -> Call<'a, Option<Arc<Object>>> {
        refused()
    }

    fn apply(&self, _: Kind, _: Key, _: Value) -> Call<'_, Option<Arc<Object>>> {
        refused()
    }

    fn patch<'a>(&'a self, _: Kind, _: Key, _: &'a str, _: Value) -> Call<'a, Option<Arc<Object>>> {
        refused()
    }

    fn delete<'a>(&'a self, _: Kind, _: Key, _: &'a str) -> Call<'a, ()> {
        refused()
    }

    fn request_pass(&self) {}

    fn request_section(&self) {}
}
