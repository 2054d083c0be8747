//! Judges each write by guarantees 1, 2 and 4, at the moment when the proxy sends it to the real server.
//!
//! This file reads from the server what a write meets and what it does. The rules are in [`record`].

mod habits;
mod object;
mod record;
mod write;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Instant,
};

use anyhow::{Context, bail};
use bytes::Bytes;
use futures::FutureExt;
use http::{Response, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

pub(super) use self::habits::Habits;
use self::{
    object::{Address, Collection, Object},
    record::{Record, Scope},
    write::{Effect, Write},
};
use super::{
    history::{Change, History, Invariant},
    scenario::Stage,
    snapshot::read,
};
use crate::{
    Request,
    proxy::{Exchange, Witness},
};

pub(super) struct Judge {
    stage: Stage,
    primaries: Collection,
    record: Mutex<Record>,
    invariants: Vec<Invariant>,
    history: Mutex<History>,
    /// Writes to one collection take turns, so that each is on record before the next reads what it has left. Others
    /// overlap, as the operator sent them. A turn is the only lock that is held across a request.
    turns: Mutex<BTreeMap<Collection, Arc<tokio::sync::Mutex<()>>>>,
    /// A write on a connection that is older than this comes from a process that has been killed.
    last_kill: Mutex<Option<Instant>>,
    /// The first failure. `failed` is cancelled once it is set.
    failure: OnceLock<String>,
    failed: CancellationToken,
}

/// What a write is addressed to. A subresource counts as its object.
struct Target {
    collection: Collection,
    collection_path: String,
}

/// How things stood as a write went to the server.
struct Before {
    write: Write,
    /// There are several only when a collection is deleted.
    objects: Vec<Object>,
}

impl Target {
    fn of(request: &Request) -> Self {
        let segments: Vec<_> = request.url.split(['/', '?']).collect();
        let is_core = segments.get(1) == Some(&"api");
        let group = segments.get(2).filter(|_| !is_core).copied().unwrap_or_default().into();
        let length = if is_core { 4 } else { 5 } + if request.namespace.is_empty() { 0 } else { 2 };
        Self {
            collection: Collection { group, resource: request.resource.clone(), namespace: request.namespace.clone() },
            collection_path: segments[..length.min(segments.len())].join("/"),
        }
    }

    fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.collection_path)
    }
}

fn field_manager(request: &Request) -> String {
    let given = request.url.split(['?', '&']).find_map(|pair| pair.strip_prefix("fieldManager="));
    given.unwrap_or_default().replace("%2F", "/")
}

impl Judge {
    /// A run without faults has no `habits` to go by, and learns them.
    pub fn new(stage: Stage, habits: Option<&Habits>, invariants: &[Invariant]) -> Self {
        let primaries = Collection {
            group: stage.primaries.group.clone(),
            resource: stage.primaries.plural.clone(),
            namespace: if stage.namespaced { stage.namespace(0) } else { String::new() },
        };
        let mut record = Record::new(Scope {
            primaries: primaries.clone(),
            primary_kind: stage.primaries.kind.clone(),
            prefix: stage.prefix.clone(),
        });
        record.is_baseline = habits.is_none();
        record.habits = habits.map_or_else(Habits::default, |habits| habits.renamed("*", &stage.prefix));
        Self {
            stage,
            primaries,
            record: Mutex::new(record),
            invariants: invariants.into(),
            history: Mutex::default(),
            turns: Mutex::default(),
            last_kill: Mutex::default(),
            failure: OnceLock::new(),
            failed: CancellationToken::new(),
        }
    }

    pub fn note_stranger(&self, object: &Value) -> anyhow::Result<()> {
        let uid = object["metadata"]["uid"].as_str().context("a stranger has no uid")?;
        self.record.lock().strangers.insert(uid.into());
        Ok(())
    }

    pub fn note_kill(&self) {
        *self.last_kill.lock() = Some(Instant::now());
        self.record.lock().note_restart();
    }

    pub fn note_step(&self, name: &str) {
        self.history.lock().steps.push(name.into());
    }

    pub fn note_last_step(&self) {
        self.record.lock().is_last_step = true;
    }

    /// Puts the primaries on record, with the finalizers that they have now.
    pub async fn read_primaries(&self) -> anyhow::Result<()> {
        for primary in self.stage.primaries().await? {
            let primary = Object::parse(&self.primaries, &json!(primary)).context("a primary has no uid")?;
            self.record.lock().see_primary(&primary);
        }
        Ok(())
    }

    /// Runs `work` until a write breaks a guarantee. That failure comes before any that `work` ends with.
    pub async fn oversee(&self, work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
        let ended = self.failed.run_until_cancelled(work).await;
        self.verdict()?;
        ended.context("the judge stopped the replay")?
    }

    /// Waits for the writes that are under way, so that the time it takes to judge them is not taken for silence.
    pub async fn flush(&self) {
        let turns = Vec::from_iter(self.turns.lock().values().cloned());
        for turn in turns {
            drop(turn.lock().await);
        }
    }

    /// Gives the verdict on all writes.
    pub async fn finish(&self) -> anyhow::Result<Habits> {
        self.flush().await;
        self.verdict()?;
        Ok(self.record.lock().habits.renamed(&self.stage.prefix, "*"))
    }

    fn verdict(&self) -> anyhow::Result<()> {
        match self.failure.get() {
            Some(failure) => bail!("{failure}"),
            None => Ok(()),
        }
    }

    async fn read(&self, collection: &Collection, path: &str) -> anyhow::Result<Option<Object>> {
        Ok(read(&self.stage, path).await?.and_then(|value| Object::parse(collection, &value)))
    }

    async fn before(&self, request: &Request, target: &Target) -> anyhow::Result<Before> {
        let objects = async {
            Ok(if request.verb == "create" && request.subresource.is_empty() {
                Vec::new()
            } else if request.name.is_empty() {
                // A list takes the same selectors as the delete of a collection.
                let list = read(&self.stage, &request.url).await?.context("the collection does not exist")?;
                let items = list["items"].as_array().context("the list has no items")?.iter();
                items.filter_map(|item| Object::parse(&target.collection, item)).collect()
            } else {
                Vec::from_iter(self.read(&target.collection, &target.path(&request.name)).await?)
            })
        };
        let (objects, ()) = futures::try_join!(objects, self.read_primaries())?;
        let path = if request.subresource.is_empty() { request.object_path() } else { target.path(&request.name) };
        let mut write = Write {
            request: format!("{} {path}/{}", request.verb, request.subresource).trim_end_matches('/').into(),
            collection_path: target.collection_path.clone(),
            field_manager: field_manager(request),
            // The server ignores the metadata that is sent to a subresource.
            body: if request.subresource.is_empty() {
                String::from_utf8_lossy(&request.body).into()
            } else {
                String::new()
            },
            acknowledged: self.record.lock().acknowledged(),
            ..Write::default()
        };
        let has_finalizer = objects.iter().any(|object| !object.finalizers.is_empty());
        if target.collection == self.primaries && has_finalizer && write.sets_finalizers() {
            let locations = self.record.lock().locations();
            let reads = locations.iter().map(|location| self.read(&location.collection, &location.path));
            write.dependents = futures::future::try_join_all(reads).await?.into_iter().flatten().collect();
        }
        Ok(Before { write, objects })
    }

    async fn effects(
        &self,
        request: &Request,
        target: &Target,
        mut objects: Vec<Object>,
        answer: &Response<Bytes>,
    ) -> anyhow::Result<Vec<Effect>> {
        if answer.status() == StatusCode::NOT_FOUND {
            let address = Address { collection: target.collection.clone(), name: request.name.clone() };
            return Ok(vec![Effect::AlreadyGone(address)]);
        }
        if request.verb == "delete" || request.subresource == "eviction" {
            return Ok(objects.into_iter().map(Effect::Deleted).collect());
        }
        // The answer shows this very write, whereas a further read may show a later one too.
        let after = match serde_json::from_slice(answer.body()) {
            Ok(value) if matches!(&*request.subresource, "" | "status") => Object::parse(&target.collection, &value),
            _ if request.name.is_empty() => None,
            _ => self.read(&target.collection, &target.path(&request.name)).await?,
        };
        let Some(after) = after else { return Ok(Vec::new()) };
        if answer.status() == StatusCode::CREATED && request.subresource.is_empty() {
            return Ok(vec![Effect::Created(after)]);
        }
        // If a step has replaced the object since it was read, what the write met is not known.
        let before = objects.pop().filter(|before| before.uid == after.uid);
        Ok(Vec::from_iter(before.map(|before| Effect::Updated { before: before.into(), after: after.into() })))
    }

    fn check_invariants(&self, write: &Write, effect: &Effect) -> anyhow::Result<()> {
        let (Address { collection, name }, before, after) = match effect {
            Effect::Created(object) => (&object.address, &Value::Null, &object.whole),
            Effect::Updated { before, after } => (&after.address, &before.whole, &after.whole),
            Effect::Deleted(object) => (&object.address, &object.whole, &Value::Null),
            Effect::AlreadyGone(_) => return Ok(()),
        };
        let (resource, history) = (collection.resource.clone(), &mut *self.history.lock());
        history.changes.push(Change { resource, name: name.clone(), before: before.clone(), after: after.clone() });
        self.invariants.iter().try_for_each(|Invariant { name, test }| {
            test(history).with_context(|| format!("the invariant {name:?} is broken by `{}`", write.request))
        })
    }

    async fn judge(
        &self,
        request: &Request,
        connected: Instant,
        exchange: Exchange<'_>,
    ) -> anyhow::Result<Response<Bytes>> {
        let target = Target::of(request);
        let turn = self.turns.lock().entry(target.collection.clone()).or_default().clone();
        let _turn = turn.lock().await;
        let before = self.before(request, &target).await;
        let answer = exchange.await?;
        let finds_nothing =
            request.verb == "delete" && !request.name.is_empty() && answer.status() == StatusCode::NOT_FOUND;
        if !answer.status().is_success() && !finds_nothing {
            return Ok(answer);
        }
        let verdict = async {
            let cannot = || format!("cannot judge {} {}", request.verb, request.object_path());
            let Before { mut write, objects } = before.with_context(cannot)?;
            let effects = self.effects(request, &target, objects, &answer).await.with_context(cannot)?;
            write.is_late = self.last_kill.lock().is_some_and(|kill| connected < kill);
            effects.iter().try_for_each(|effect| self.record.lock().judge(&write, effect))?;
            effects.iter().try_for_each(|effect| self.check_invariants(&write, effect))
        };
        if let Err(failure) = verdict.await {
            self.failure.get_or_init(|| format!("{failure:#}"));
            self.failed.cancel();
        }
        Ok(answer)
    }
}

impl Witness for Judge {
    fn attend<'a>(&'a self, request: &'a Request, connected: Instant, exchange: Exchange<'a>) -> Exchange<'a> {
        // Events, Leases and dry runs have no number.
        if request.write_number.is_some() {
            return self.judge(request, connected, exchange).boxed();
        }
        async move {
            let answer = exchange.await?;
            if request.is("get", &self.primaries.resource) && answer.status() == StatusCode::NOT_FOUND {
                self.record.lock().confirmed_gone.insert(request.name.clone());
            }
            Ok(answer)
        }
        .boxed()
    }
}
