//! A controller without the runtime, which keeps the ConfigMap `c` for a Widget and can be given one flaw.

use std::collections::BTreeSet;

use anyhow::ensure;
use futures::StreamExt;
use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions};
use kube_runtime::{WatchStreamExt, watcher};
use reconcilia_test::{Stage, Subject, is_ready};

use crate::support::*;

const OWNER: &str = "example.com/widget";

#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    None,
    /// It adds the finalizer after the copy.
    CreatesFirst,
    /// It adds the finalizer only to the first Widget of each name.
    RemembersFinalizerByName,
    /// It deletes the copy after it has released the finalizer.
    ReleasesFirst,
    /// It releases the finalizer while the copy is terminating.
    DoesNotWait,
    /// It skips the teardown of a Widget that was terminating when it started. Its copy lies beside the Widget and has
    /// an ownerReference, so the garbage collector hides that.
    TearsDownFromMemory,
    /// It deletes whatever has the copy's name.
    DeletesByName,
    /// It takes over whatever has the copy's name.
    Overwrites,
}

pub struct ByHand {
    flaw: Flaw,
    /// Whether it writes the marker, the finalizer and the field manager of a reconcilia operator.
    marks: bool,
    copy_namespace: String,
    widgets: kube::Api<DynamicObject>,
    maps: kube::Api<ConfigMap>,
    finalized_names: BTreeSet<String>,
    seen_alive: BTreeSet<String>,
}

impl ByHand {
    /// Its writes look like the runtime's.
    pub fn marking(flaw: Flaw) -> Subject {
        Subject::task(move |client, stage| Self::run(client, stage, flaw, true))
    }

    /// It knows its copy by a label of its own.
    pub fn plain(flaw: Flaw) -> Subject {
        Subject::task(move |client, stage| Self::run(client, stage, flaw, false))
    }

    async fn run(client: kube::Client, stage: Stage, flaw: Flaw, marks: bool) {
        let widgets = Obj::new(&client, WIDGET, &stage.namespace(0), "").api;
        let mut events = watcher(widgets.clone(), Default::default()).default_backoff().applied_objects().boxed();
        let copy_namespace = stage.namespace(if flaw == Flaw::TearsDownFromMemory { 0 } else { 1 });
        let maps = kube::Api::namespaced(client, &copy_namespace);
        let mut this = Self {
            flaw,
            marks,
            copy_namespace,
            widgets,
            maps,
            finalized_names: BTreeSet::new(),
            seen_alive: BTreeSet::new(),
        };
        while let Some(event) = events.next().await {
            let Ok(widget) = event else { continue };
            while this.reconcile(&widget.name_any()).await.is_err() {
                tokio::time::sleep(MS * 20).await;
            }
        }
    }

    async fn reconcile(&mut self, name: &str) -> anyhow::Result<()> {
        let Some(widget) = self.widgets.get_opt(name).await? else { return Ok(()) };
        if widget.metadata.deletion_timestamp.is_some() {
            if self.flaw == Flaw::ReleasesFirst {
                self.set_finalizers(&widget, &[]).await?;
                return self.delete_copy(&widget).await;
            }
            if self.flaw != Flaw::TearsDownFromMemory || self.seen_alive.contains(name) {
                self.delete_copy(&widget).await?;
            }
            return self.set_finalizers(&widget, &[]).await;
        }
        self.seen_alive.insert(name.into());
        if is_ready(&json!(widget)) {
            return Ok(());
        }
        if self.flaw == Flaw::CreatesFirst {
            self.make_copy(&widget).await?;
        }
        let is_remembered = self.flaw == Flaw::RemembersFinalizerByName && self.finalized_names.contains(name);
        if widget.finalizers().is_empty() && !is_remembered {
            self.set_finalizers(&widget, &[if self.marks { FINALIZER } else { "example.com/copies" }]).await?;
            self.finalized_names.insert(name.into());
        }
        self.make_copy(&widget).await?;
        let ready = json!({
            "type": "Ready", "status": "True", "reason": "Copied", "message": "",
            "observedGeneration": widget.metadata.generation, "lastTransitionTime": "2025-01-01T00:00:00Z",
        });
        let status = Patch::Merge(json!({"status": {"conditions": [ready]}}));
        self.widgets.patch_status(name, &self.patch_parameters(), &status).await?;
        Ok(())
    }

    fn field_manager(&self) -> Option<String> {
        self.marks.then(|| "reconcilia/widgets".into())
    }

    fn patch_parameters(&self) -> PatchParams {
        PatchParams { field_manager: self.field_manager(), ..Default::default() }
    }

    async fn set_finalizers(&self, widget: &DynamicObject, finalizers: &[&str]) -> anyhow::Result<()> {
        let patch = json!({"metadata": {"finalizers": finalizers, "resourceVersion": widget.resource_version()}});
        self.widgets.patch(&widget.name_any(), &self.patch_parameters(), &Patch::Merge(patch)).await?;
        Ok(())
    }

    async fn make_copy(&self, widget: &DynamicObject) -> anyhow::Result<()> {
        let mut copy = map_in(&self.copy_namespace, "c");
        if copy.namespace() == widget.namespace() {
            let reference =
                json!({"apiVersion": WIDGET.0, "kind": WIDGET.1, "name": widget.name_any(), "uid": widget.uid()});
            copy.owner_references_mut().push(serde_json::from_value(reference)?);
        }
        copy.labels_mut().insert(OWNER.into(), widget.name_any());
        if self.marks {
            let owner = json!({
                "group": "tests.reconcilia.dev", "kind": "Widget",
                "namespace": widget.namespace(), "name": widget.name_any(), "uid": widget.uid(),
            });
            let marker = json!({
                "version": 1, "operator": "widgets", "owner": owner, "node": "copies", "retain": false,
                "object": {"group": "", "kind": "ConfigMap", "namespace": copy.namespace(), "name": "c"},
            });
            copy.annotations_mut().insert(MARKER.into(), marker.to_string());
        }
        if self.maps.get_opt("c").await?.is_none() {
            self.maps.create(&PostParams { field_manager: self.field_manager(), dry_run: false }, &copy).await?;
        } else if self.flaw == Flaw::Overwrites {
            self.maps.patch("c", &self.patch_parameters(), &Patch::Merge(copy)).await?;
        }
        Ok(())
    }

    async fn delete_copy(&self, widget: &DynamicObject) -> anyhow::Result<()> {
        let is_ours =
            |copy: &ConfigMap| self.flaw == Flaw::DeletesByName || copy.labels().get(OWNER) == Some(&widget.name_any());
        let Some(copy) = self.maps.get_opt("c").await?.filter(is_ours) else { return Ok(()) };
        let unchanged = Preconditions { uid: copy.uid(), resource_version: copy.resource_version() };
        self.maps.delete("c", &DeleteParams::default().preconditions(unchanged)).await?;
        ensure!(self.flaw == Flaw::DoesNotWait || self.maps.get_opt("c").await?.is_none(), "the copy is terminating");
        Ok(())
    }
}
