//! Objects as JSON, read and written as an administrator.

use std::fmt;

use anyhow::{Context, ensure};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use reconcilia_test::{eventually, is_ready};
use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub struct Kind<'a> {
    pub api_version: &'a str,
    pub name: &'a str,
}

pub const CONFIG_MAP: Kind = Kind { api_version: "v1", name: "ConfigMap" };
pub const MIRROR: Kind = Kind { api_version: "examples.reconcilia.dev/v1", name: "Mirror" };

/// One name of one kind, whether or not such an object exists.
pub struct Object {
    api: Api<DynamicObject>,
    resource: ApiResource,
    name: String,
}

impl Object {
    /// An empty namespace stands for a cluster-scoped kind.
    pub fn new(client: &Client, kind: Kind, namespace: &str, name: &str) -> Self {
        let (group, version) = kind.api_version.split_once('/').unwrap_or(("", kind.api_version));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind.name));
        let api = match namespace {
            "" => Api::all_with(client.clone(), &resource),
            _ => Api::namespaced_with(client.clone(), namespace, &resource),
        };
        Self { api, resource, name: name.into() }
    }

    pub async fn apply(client: &Client, manifest: &Value) -> anyhow::Result<()> {
        let text = |pointer| manifest.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let kind = Kind { api_version: text("/apiVersion"), name: text("/kind") };
        let object = Self::new(client, kind, text("/metadata/namespace"), text("/metadata/name"));
        object.api.patch(&object.name, &PatchParams::apply("check-release").force(), &Patch::Apply(manifest)).await?;
        Ok(())
    }

    pub async fn create(self, mut body: Value) -> anyhow::Result<Self> {
        body["apiVersion"] = json!(self.resource.api_version);
        body["kind"] = json!(self.resource.kind);
        body["metadata"]["name"] = json!(self.name);
        self.api.create(&Default::default(), &serde_json::from_value(body)?).await?;
        Ok(self)
    }

    pub async fn get(&self) -> anyhow::Result<Value> {
        Ok(json!(self.api.get(&self.name).await.with_context(|| format!("cannot read {self}"))?))
    }

    /// Lists the objects of its kind in its namespace.
    pub async fn siblings(&self) -> anyhow::Result<Vec<Value>> {
        Ok(self.api.list(&Default::default()).await?.iter().map(|object| json!(object)).collect())
    }

    pub async fn patch(&self, patch: Value) -> anyhow::Result<()> {
        self.api.patch(&self.name, &Default::default(), &Patch::Merge(patch)).await?;
        Ok(())
    }

    pub async fn set_status(&self, status: Value) -> anyhow::Result<()> {
        self.api.patch_status(&self.name, &Default::default(), &Patch::Merge(json!({"status": status}))).await?;
        Ok(())
    }

    pub async fn delete(&self) -> anyhow::Result<()> {
        self.api.delete(&self.name, &Default::default()).await?;
        Ok(())
    }

    /// Waits until it has `value` at the JSON pointer.
    pub async fn has(&self, pointer: &str, value: Value) -> anyhow::Result<()> {
        self.until(&format!("has {value} at {pointer}"), |object| object.pointer(pointer) == Some(&value)).await
    }

    pub async fn ready(&self) -> anyhow::Result<()> {
        self.until("is ready", is_ready).await
    }

    pub async fn until(&self, what: &str, test: impl Fn(&Value) -> bool) -> anyhow::Result<()> {
        let holds = async || {
            let object = self.get().await?;
            ensure!(test(&object), "it is {object}");
            Ok(true)
        };
        eventually(&format!("{self} {what}"), holds).await
    }

    pub async fn gone(&self) -> anyhow::Result<()> {
        eventually(&format!("{self} is gone"), async || self.check_absent().await.map(|()| true)).await
    }

    pub async fn check_absent(&self) -> anyhow::Result<()> {
        let found = self.api.get_opt(&self.name).await?;
        ensure!(found.is_none(), "{self} still exists: {}", json!(found));
        Ok(())
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.resource.kind, self.api.namespace().unwrap_or_default(), self.name)
    }
}
