//! What a node of Kubernetes objects desires: whole objects, or keys whose objects are computed one at a time.

use std::{borrow::Cow, collections::BTreeSet};

use anyhow::{Context, anyhow};
use serde_json::{Value, json};

use super::{
    declaration::{Desires, Managed},
    hook::{Env, call},
    pass::Pass,
    records::Recorded,
    trouble::Trouble,
};
use crate::{
    failure::{Retry, guarded},
    json::{map_at, remove_at},
    object::{ClusterId, Key, Kind},
    ownership::Run,
    plan::{Desired, has_null_fields},
};

#[derive(PartialEq)]
pub(super) enum Item {
    Whole(Desired),
    Named(Key),
}

impl AsRef<Key> for Item {
    fn as_ref(&self) -> &Key {
        match self {
            Self::Whole(desired) => &desired.key,
            Self::Named(key) => key,
        }
    }
}

/// Fails if a node has more distinct items than it may.
pub(super) fn check_count<T: Ord>(
    pass: &Pass,
    node: usize,
    items: impl ExactSizeIterator<Item = T>,
) -> anyhow::Result<()> {
    let most = pass.nodes()[node].max_items;
    let count = if items.len() > most { items.collect::<BTreeSet<_>>().len() } else { items.len() };
    if count <= most {
        return Ok(());
    }
    pass.note_trouble(Trouble::TooManyItems);
    Err(Retry::never(anyhow!(
        "it has {count} items, and its `max_items` is {most}; it changes nothing until it has fewer"
    )))
}

pub(super) async fn items(pass: &Pass, node: usize, managed: &Managed, env: &Env) -> anyhow::Result<Vec<Item>> {
    let mut items = Vec::new();
    match &managed.desires {
        Desires::Whole(objects) => {
            for body in call(objects, env).await? {
                items.push(Item::Whole(prepared(pass, managed.cluster, &managed.kind, body).await?));
            }
        }
        Desires::Run(_) => {
            let run = Recorded::<Run>::read(pass, &pass.nodes()[node].name)?.value;
            items.extend(run.map(|run| Item::Named(run.object())));
        }
        Desires::Claims => {}
        Desires::ByKey { keys, .. } => {
            let home = pass.inbox().key.namespace();
            items.extend(call(keys, env).await?.into_iter().map(|key| Item::Named(managed.kind.place(&key, home))));
        }
    }
    check_count(pass, node, items.iter().map(Item::as_ref))?;
    Ok(items)
}

pub(super) async fn desired<'a>(
    pass: &Pass,
    managed: &Managed,
    env: &Env,
    item: &'a Item,
) -> anyhow::Result<Cow<'a, Desired>> {
    match item {
        Item::Whole(desired) => Ok(Cow::Borrowed(desired)),
        Item::Named(key) => {
            let desired = prepared(pass, managed.cluster, &managed.kind, body_for_key(managed, env, key)?).await?;
            check_named(&managed.kind, key, desired).map(Cow::Owned)
        }
    }
}

pub(super) fn body_for_key(managed: &Managed, env: &Env, key: &Key) -> anyhow::Result<Value> {
    let Desires::ByKey { object, .. } = &managed.desires else { return Err(anyhow!("the node cannot compute {key}")) };
    let mut body = guarded(|| object(env, key)).with_context(|| format!("{} {key}", managed.kind))?;
    let metadata = map_at(&mut body, "metadata");
    for (field, value) in [("name", Some(key.name())), ("namespace", key.namespace())] {
        if metadata[field].is_null() {
            metadata[field] = json!(value);
        }
    }
    Ok(body)
}

pub(super) fn check_named(kind: &Kind, key: &Key, desired: Desired) -> anyhow::Result<Desired> {
    if desired.key == *key {
        return Ok(desired);
    }
    Err(Retry::never(anyhow!("the object for {kind} {key} is named {}; leave its name and namespace out", desired.key)))
}

pub(super) async fn prepared(pass: &Pass, cluster: ClusterId, kind: &Kind, mut body: Value) -> anyhow::Result<Desired> {
    remove_at(&mut body, "/status");
    let schema = match !kind.is_built_in() && has_null_fields(&body) {
        true => Some(Box::pin(pass.owned().clusters.get(cluster).schema(kind)).await?),
        false => None,
    };
    let desired = Desired::new(kind, &pass.primary.owner(), body, schema.as_deref())?;
    pass.secrets.note(kind, || desired.body.clone());
    Ok(desired)
}
