//! One state of an object.

use std::cell::OnceCell;

use serde_json::Value;

use super::address::Address;

/// One state of an object, which never changes.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Object {
    pub address: Address,
    pub value: Value,
    text: OnceCell<String>,
}

pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

impl Object {
    pub(super) fn new(address: &Address, value: Value) -> Self {
        Self { address: address.clone(), value, text: OnceCell::new() }
    }

    pub(super) fn text(&self) -> &str {
        self.text.get_or_init(|| serde_json::to_string(&self.value).expect("a value is JSON"))
    }

    pub(crate) fn meta(&self) -> &Value {
        &self.value["metadata"]
    }

    pub(crate) fn uid(&self) -> &str {
        self.meta()["uid"].as_str().unwrap_or_default()
    }

    pub(crate) fn version(&self) -> &str {
        self.meta()["resourceVersion"].as_str().unwrap_or_default()
    }

    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        self.meta()["labels"][key].as_str()
    }

    pub(crate) fn annotation(&self, key: &str) -> Option<&str> {
        self.meta()["annotations"][key].as_str()
    }

    pub(crate) fn finalizers(&self) -> impl Iterator<Item = &str> {
        items(&self.meta()["finalizers"]).iter().filter_map(Value::as_str)
    }

    pub(crate) fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers().any(|finalizer| finalizer == name)
    }

    pub(crate) fn owner_references(&self) -> &[Value] {
        items(&self.meta()["ownerReferences"])
    }

    pub(crate) fn is_terminating(&self) -> bool {
        !self.meta()["deletionTimestamp"].is_null()
    }

    pub(crate) fn condition(&self, name: &str) -> Option<&Value> {
        items(&self.value["status"]["conditions"]).iter().find(|condition| condition["type"] == name)
    }

    pub(crate) fn holds(&self, condition: &str) -> bool {
        self.condition(condition).is_some_and(|condition| condition["status"] == "True")
    }
}
