//! Reads and writes the records of nodes and timers on their primary.

use anyhow::{anyhow, bail};
use serde_json::json;

use super::pass::Pass;
use crate::{
    failure::Retry,
    object::{Meta, Object},
    ownership::{Ledger, Record, Request},
};

/// One record of one primary, as it was last read or written.
pub(crate) struct Recorded<'a, T> {
    pass: &'a Pass,
    name: &'a str,
    pub value: Option<T>,
}

impl<'a, T: Record> Recorded<'a, T> {
    pub fn read(pass: &'a Pass, name: &'a str) -> anyhow::Result<Self> {
        Ok(Self { pass, name, value: Ledger::read(&pass.owned().identity, &pass.inbox().latest().meta(), name)? })
    }

    fn is_in(&self, meta: &Meta) -> bool {
        Ledger::read::<T>(&self.pass.owned().identity, meta, self.name).is_ok_and(|stored| stored == self.value)
    }

    /// Fails unless the server still has this record, and the spec that the job began with. This comes before what
    /// cannot be undone.
    pub async fn confirm(&self) -> anyhow::Result<()> {
        self.pass.primary.check_up_to_date().await?;
        if self.is_in(&self.pass.inbox().latest().meta()) { Ok(()) } else { Err(Retry::stale("a record changed")) }
    }

    /// Records what has happened. It fails if the record has changed since it was read.
    pub async fn write(&mut self, new: T) -> anyhow::Result<()> {
        self.write_if(new, |_| true).await
    }

    /// Records what is about to happen. It also fails if the primary no longer asks for that.
    pub async fn begin(&mut self, new: T) -> anyhow::Result<()> {
        let at_start = &self.pass.primary.at_start;
        self.write_if(new, |now| now.generation == at_start.generation && !now.deleting).await
    }

    pub async fn remove(&mut self) -> anyhow::Result<()> {
        let patch = |_: &Object, meta: &Meta| {
            T::LEDGER.patch(&self.pass.owned().identity, meta, |all| _ = all.remove(self.name))
        };
        self.pass.primary.edit(|object, meta| patch(object, meta).filter(|_| self.is_in(meta))).await?;
        self.value = None;
        Ok(())
    }

    async fn write_if(&mut self, new: T, allows: impl Fn(&Object) -> bool + Sync) -> anyhow::Result<()> {
        if self.value.as_ref() == Some(&new) {
            return Ok(());
        }
        let (pass, entry) = (self.pass, json!(new));
        let patch = |object: &Object, meta: &Meta| {
            let patch =
                T::LEDGER.patch(&pass.owned().identity, meta, |all| _ = all.insert(self.name.into(), entry.clone()));
            patch.filter(|_| self.is_in(meta) && allows(object))
        };
        let Some(stored) = pass.primary.edit(patch).await? else { return Err(Retry::stale("the primary is gone")) };
        let is_undone = self.is_in(&stored.meta()) && allows(&stored);
        self.value = Some(new);
        if self.is_in(&stored.meta()) && allows(&stored) || !pass.applier.executor.takes_effect() {
            Ok(())
        } else if is_undone {
            bail!("the server did not keep our record of {}; does a webhook or a policy undo that?", self.name)
        } else {
            Err(Retry::stale("the primary changed"))
        }
    }
}

/// Tells of each request that no node takes, since whoever has misspelt one would wait for it in vain.
pub(super) fn report_unknown_requests(pass: &Pass) {
    let known = Vec::from_iter(pass.nodes().iter().filter_map(|node| Some(node.request()?.annotation(&node.name))));
    if known.is_empty() {
        return;
    }
    for name in pass.primary.at_start.meta().annotations.keys() {
        if Request::is_named(name) && !known.contains(name) {
            pass.notify("UnknownRequest", &format!("no node heeds the annotation {name}; use {}", known.join(" or ")));
        }
    }
}

/// What a run or an operation is wanted for.
pub(super) struct Demand {
    pub key: Option<String>,
    request: Option<String>,
}

impl Demand {
    pub fn new(pass: &Pass, node: usize, key: Option<String>) -> anyhow::Result<Self> {
        const LONGEST: usize = 1024;
        if let Some(length) = key.as_ref().map(String::len).filter(|length| *length > LONGEST) {
            return Err(Retry::never(anyhow!("its key has {length} bytes, and may have {LONGEST}; use a digest")));
        }
        Ok(Self { key, request: Request::Rerun.read(&pass.primary.at_start.meta(), &pass.nodes()[node].name) })
    }

    /// Whether a record with this key and this last request is for it.
    pub fn is_met_by(&self, key: &str, request: &Option<String>) -> bool {
        self.key.as_deref() == Some(key) && (self.request.is_none() || self.request == *request)
    }

    /// The last request, given the one that an earlier record has.
    pub fn request(&self, earlier: Option<&String>) -> Option<String> {
        self.request.as_ref().or(earlier).cloned()
    }
}
