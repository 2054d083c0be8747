//! The record, on the primary, of the external things that it may have.
//!
//! It says where to look. Anyone who can edit the primary can edit it, so only a thing's tag authorises a delete.

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    dependent::{Pass, Sort},
    failure::Retry,
    object::Meta,
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Record {
    pub node: String,
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
}

impl Pass {
    fn parse_records(&self, meta: &Meta) -> anyhow::Result<Vec<Record>> {
        let annotation = &self.estate().hold.externals_annotation;
        serde_json::from_str(meta.annotation(annotation).unwrap_or("[]"))
            .with_context(|| format!("the annotation {annotation} is damaged; mend it or remove it"))
    }

    pub(super) fn records(&self) -> anyhow::Result<Vec<Record>> {
        self.parse_records(&self.primary.latest().meta())
    }

    /// Records a thing, with its id if it has one. With `None`, forgets it.
    pub(super) async fn write_record(&self, node: &str, name: &str, id: Option<Option<&str>>) -> anyhow::Result<()> {
        let wanted = id.map(|id| Record { node: node.into(), name: name.into(), id: id.map(str::to_owned) });
        let patch = |_: &_, meta: &Meta| {
            let mut records = self.parse_records(meta).ok()?;
            let known = records.extract_if(.., |record| record.node == node && record.name == name).last();
            records.extend(wanted.clone());
            let text = (!records.is_empty()).then(|| serde_json::to_string(&records).unwrap_or_default());
            let annotation = &self.estate().hold.externals_annotation;
            (known != wanted).then(|| json!({"metadata": {"annotations": {annotation: text}}}))
        };
        let written = self.primary.edit(patch).await?;
        match written.filter(|primary| !primary.deleting) {
            Some(primary) => self.parse_records(&primary.meta()).map(drop),
            None if wanted.is_some() => Err(Retry::stale("the primary is being deleted")),
            None => Ok(()),
        }
    }

    /// Fails if a thing is recorded that no node can remove.
    pub(in crate::dependent) fn check_external_records(&self) -> anyhow::Result<()> {
        if self.primary.retains() {
            return Ok(());
        }
        for Record { node, name, .. } in self.records()? {
            if !self.nodes().iter().any(|known| known.name == node && matches!(known.sort, Sort::External(_))) {
                bail!(
                    "an earlier release made {name} with the external node {node}; declare that node with a false \
                     `when` to remove it, or set reconcilia.dev/on-delete: retain to leave it"
                );
            }
        }
        Ok(())
    }
}
