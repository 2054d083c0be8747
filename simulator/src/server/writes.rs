//! Creates and updates, in the order in which the real server checks them.

use serde_json::{Value, json};

use super::{
    address::Kind,
    fields::has_empty_part,
    managers::Managers,
    object::{Object, items},
    patch,
    policy::Policy,
    reply::{Failure, Outcome, Reply, conflict, invalid, not_found, refusal},
    request::{Request, Verb},
    store::Store,
};
use crate::time::{Millis, SECOND, date};

/// The metadata that only the server sets.
const SYSTEM_FIELDS: [&str; 6] =
    ["uid", "resourceVersion", "creationTimestamp", "generation", "deletionTimestamp", "deletionGracePeriodSeconds"];

pub(super) struct Write<'a> {
    pub store: &'a mut Store,
    pub policy: Option<&'a Policy>,
    pub now: Millis,
    pub request: &'a Request,
}

pub(super) fn timestamp(now: Millis) -> String {
    date(now - now % SECOND).to_string()
}

impl Write<'_> {
    pub fn carry_out(mut self) -> Outcome {
        let Request { address, body, verb, .. } = self.request;
        if let Some(what) = self.unmodelled() {
            return Err(Failure::Unmodelled(format!("{}: {what}", self.request)));
        }
        let Some(live) = self.store.get(address).filter(|_| !matches!(verb, Verb::Create)).cloned() else {
            return match verb {
                Verb::Create | Verb::Apply => self.create(),
                _ => Err(not_found(address)),
            };
        };
        let mut new = live.value.clone();
        match verb {
            Verb::Replace => new.clone_from(body),
            Verb::Merge => patch::merge(&mut new, body),
            Verb::JsonPatch if patch::operate(&mut new, body)? => {}
            Verb::JsonPatch => return Err(Failure::Refused(Reply::status(422, "Invalid", "bad patch", &json!({})))),
            _ => new = self.applied_to(&live.value),
        }
        self.update(&live, new)
    }

    /// The cases in which the real server does something else than what follows.
    fn unmodelled(&self) -> Option<&'static str> {
        let Request { address, body, verb, .. } = self.request;
        let is_unmanaged = self.store.get(address).is_some_and(|live| live.meta()["managedFields"].is_null());
        match verb {
            Verb::Create if !body["metadata"]["resourceVersion"].is_null() => Some("it has a resourceVersion"),
            Verb::Replace if matches!(address.kind, Kind::Job | Kind::Lease) => Some("its kind has other rules"),
            Verb::Apply if has_empty_part(body) => Some("it has an empty map or list"),
            Verb::Apply if is_unmanaged => Some("the object has no managedFields"),
            _ => None,
        }
    }

    fn applied_to(&self, live: &Value) -> Value {
        let mut body = self.request.body.clone();
        copy_field(&mut body, &Value::Null, "status");
        let mut managers = Managers::of(live);
        let mut new = managers.apply(self.request, live, &body, &timestamp(self.now));
        managers.store_in(&mut new);
        new
    }

    /// Records who changed what, unless an apply has done so. A client may bring `managedFields` of its own.
    fn note_managers(&self, old: &Value, new: &mut Value) {
        if !matches!(self.request.verb, Verb::Apply) {
            let brings_some = !items(&new["metadata"]["managedFields"]).is_empty();
            let mut managers = Managers::of(if brings_some { new } else { old });
            managers.update(self.request, old, new, &timestamp(self.now));
            managers.store_in(new);
        }
    }

    /// Runs the policy, and says whether it took anything off.
    fn admit(&self, new: &mut Value) -> bool {
        let policy = self.policy.filter(|_| !self.request.is_status);
        let was_stripped = policy.is_some_and(|policy| policy.admit(self.request.address.kind, new));
        self.normalise(new);
        was_stripped
    }

    /// Does what decoding into Go's types does: it fills in defaults, and drops what is empty.
    fn normalise(&self, object: &mut Value) {
        let (address, kind) = (&self.request.address, self.request.address.kind);
        let is_empty = |value: &Value| value.is_null() || *value == json!({}) || *value == json!([]);
        object["apiVersion"] = json!(kind.api_version());
        object["kind"] = json!(format!("{kind:?}"));
        object["metadata"]["name"] = json!(address.name);
        if !address.namespace.is_empty() {
            object["metadata"]["namespace"] = json!(address.namespace);
        }
        object["metadata"].as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !is_empty(value)));
        if is_empty(&object["data"]) {
            copy_field(object, &Value::Null, "data");
        }
        if kind == Kind::Secret && object["type"].is_null() {
            object["type"] = json!("Opaque");
        }
    }

    fn create(&mut self) -> Outcome {
        let Request { address, body, verb, is_dry_run, .. } = self.request;
        let is_apply = matches!(verb, Verb::Apply);
        if is_apply && !body["metadata"]["uid"].is_null() {
            return Err(conflict(address, "uid mismatch, and no existing object was found"));
        }
        if let Some(namespace) = address.of_namespace()
            && self.store.find(&namespace)?.is_terminating()
        {
            return Err(refusal(403, "Forbidden", address, "its namespace is being terminated"));
        }
        // A struct of a built-in kind exists before anybody has written to it.
        let empty = if address.kind.is_custom() { json!({}) } else { json!({"spec": {}}) };
        let mut new = if is_apply { self.applied_to(&json!({})) } else { body.clone() };
        copy_field(&mut new, &Value::Null, "status");
        SYSTEM_FIELDS.iter().for_each(|field| copy_field(&mut new["metadata"], &Value::Null, field));
        // A dry run's answer keeps it.
        copy_field(&mut new["metadata"], &body["metadata"], "resourceVersion");
        self.normalise(&mut new);
        self.note_managers(&empty, &mut new);
        let was_stripped = self.admit(&mut new);
        if self.store.get(address).is_some() {
            return Err(refusal(409, "AlreadyExists", address, "it already exists"));
        }
        new["metadata"]["uid"] = json!(self.store.new_uid());
        new["metadata"]["creationTimestamp"] = json!(timestamp(self.now));
        if address.kind.has_status() {
            new["metadata"]["generation"] = json!(1);
        }
        let reply =
            if *is_dry_run { Reply::json(201, &new) } else { Reply::object(201, &self.store.put(address, new)) };
        Ok(Reply { was_stripped, ..reply })
    }

    fn update(&mut self, live: &Object, sent: Value) -> Outcome {
        let (address, old) = (&self.request.address, &live.value);
        let mut new = self.confine(live, sent)?;
        self.normalise(&mut new);
        self.note_managers(old, &mut new);
        let was_stripped = self.admit(&mut new);
        if address.kind.has_status() && new["spec"] != old["spec"] {
            new["metadata"]["generation"] = json!(live.meta()["generation"].as_i64().map(|generation| generation + 1));
        }
        let finalizers = items(&new["metadata"]["finalizers"]);
        if live.is_terminating() && !finalizers.iter().all(|it| items(&live.meta()["finalizers"]).contains(it)) {
            return Err(invalid(
                address,
                "metadata.finalizers",
                "none can be added to an object that is being deleted",
            ));
        }
        if address.kind == Kind::Job && new["spec"]["template"] != old["spec"]["template"] {
            return Err(invalid(address, "spec.template", "field is immutable"));
        }
        let reply = if self.request.is_dry_run || new == *old {
            Reply::json(200, &new)
        } else if live.is_terminating() && finalizers.is_empty() {
            self.store.remove(address);
            Reply::json(200, &new)
        } else {
            Reply::object(200, &self.store.put(address, new))
        };
        Ok(Reply { was_stripped, ..reply })
    }

    /// Checks the uid and the version that were sent, and undoes what this request may not change.
    fn confine(&self, live: &Object, mut sent: Value) -> Result<Value, Failure> {
        let Request { address, verb, is_status, .. } = self.request;
        let differs = |field: &str| sent["metadata"].get(field).is_some_and(|value| *value != live.meta()[field]);
        let is_replace = matches!(verb, Verb::Replace);
        if is_replace && differs("uid") {
            return Err(conflict(address, "the uid in the precondition does not match"));
        }
        if is_replace && address.kind.is_custom() && sent["metadata"]["resourceVersion"].is_null() {
            return Err(invalid(address, "metadata.resourceVersion", "must be specified for an update"));
        }
        if differs("resourceVersion") {
            return Err(conflict(address, "the object has been modified"));
        }
        if *is_status {
            let mut new = live.value.clone();
            copy_field(&mut new, &sent, "status");
            return Ok(new);
        }
        if differs("uid") {
            return Err(invalid(address, "metadata.uid", "field is immutable"));
        }
        copy_field(&mut sent, &live.value, "status");
        SYSTEM_FIELDS.iter().for_each(|field| copy_field(&mut sent["metadata"], live.meta(), field));
        Ok(sent)
    }
}

/// Gives `target` the field as `source` has it, or lacks it.
fn copy_field(target: &mut Value, source: &Value, field: &str) {
    match source.get(field) {
        Some(value) => target[field] = value.clone(),
        None => drop(target.as_object_mut().map(|fields| fields.remove(field))),
    }
}
