//! The garbage collector and the namespace controller.

use std::{collections::BTreeMap, rc::Rc};

use serde_json::{Value, json};

use super::{
    Server,
    address::Kind,
    deletion::{FOREGROUND, ORPHAN},
    object::Object,
    request::{Request, Verb},
};

/// One write that a built-in controller has decided on.
pub(crate) enum Chore {
    ForOwners(Request),
    ForNamespace(Request),
    /// The namespace is empty, and goes.
    EndNamespace(Rc<Object>),
}

/// Does the chores that are due, and says whether there were any.
pub fn collect(server: &mut Server) -> bool {
    let chores = Chore::due(server);
    for chore in &chores {
        match chore {
            Chore::ForOwners(request) | Chore::ForNamespace(request) => drop(server.handle(request)),
            Chore::EndNamespace(namespace) => server.finish_delete(namespace),
        }
    }
    !chores.is_empty()
}

impl Chore {
    pub fn due(server: &Server) -> Vec<Self> {
        let by_uid: BTreeMap<_, _> = server.objects().map(|object| (object.uid(), &**object)).collect();
        let mut chores = Vec::new();
        for object in server.objects() {
            chores.extend(as_dependent(object, &by_uid).or_else(|| as_owner(object, server)).map(Self::ForOwners));
            if object.address.kind == Kind::Namespace && object.is_terminating() {
                let content: Vec<_> =
                    server.objects().filter(|it| it.address.namespace == object.address.name).collect();
                chores.extend(content.is_empty().then(|| Self::EndNamespace(object.clone())));
                // Its deletes also end the waits for dependents.
                let live = content
                    .iter()
                    .filter(|it| !it.is_terminating() || waits_for(it, ORPHAN) || waits_for(it, FOREGROUND));
                chores.extend(live.map(|it| Self::ForNamespace(delete(it, "Background"))));
            }
        }
        chores
    }
}

fn waits_for(owner: &Object, finalizer: &str) -> bool {
    owner.is_terminating() && owner.has_finalizer(finalizer)
}

/// Deletes an object that has no owner left, or takes off the references that no longer count.
fn as_dependent(object: &Object, by_uid: &BTreeMap<&str, &Object>) -> Option<Request> {
    let references = object.owner_references();
    let owner = |reference: &Value| by_uid.get(reference["uid"].as_str()?).copied();
    let orphans = |reference: &&Value| owner(reference).is_some_and(|owner| waits_for(owner, ORPHAN));
    let is_solid = |reference: &&Value| owner(reference).is_some_and(|owner| !waits_for(owner, FOREGROUND));
    let keep = |kept: Vec<&Value>| patch(object, "ownerReferences", &json!(kept));
    if references.iter().any(|reference| orphans(&reference)) {
        return Some(keep(references.iter().filter(|reference| !orphans(reference)).collect()));
    }
    let solid: Vec<_> = references.iter().filter(is_solid).collect();
    let is_due = solid.len() < references.len() && !object.is_terminating();
    is_due.then(|| if solid.is_empty() { delete(object, propagation(object, by_uid)) } else { keep(solid) })
}

/// A deletion in the foreground goes on down the graph. Otherwise an object's own finalizers decide.
fn propagation(object: &Object, by_uid: &BTreeMap<&str, &Object>) -> &'static str {
    let mut owners = object.owner_references().iter().filter_map(|reference| by_uid.get(reference["uid"].as_str()?));
    let is_its = |other: &&Object| other.owner_references().iter().any(|reference| reference["uid"] == object.uid());
    match () {
        () if owners.any(|owner| waits_for(owner, FOREGROUND)) && by_uid.values().any(is_its) => "Foreground",
        () if object.has_finalizer(ORPHAN) => "Orphan",
        () if object.has_finalizer(FOREGROUND) => "Foreground",
        () => "Background",
    }
}

/// Takes the collector's finalizer off an owner whose dependents have been seen to.
fn as_owner(owner: &Object, server: &Server) -> Option<Request> {
    let finalizer = [ORPHAN, FOREGROUND].into_iter().find(|finalizer| waits_for(owner, finalizer))?;
    let holds_it_up = |reference: &Value| {
        reference["uid"] == owner.uid() && (finalizer == ORPHAN || reference["blockOwnerDeletion"] == true)
    };
    let is_free = !server.objects().any(|object| object.owner_references().iter().any(holds_it_up));
    let rest: Vec<_> = owner.finalizers().filter(|name| *name != finalizer).collect();
    is_free.then(|| patch(owner, "finalizers", &json!(rest)))
}

fn patch(object: &Object, field: &str, value: &Value) -> Request {
    let patch = json!({"metadata": {field: value, "resourceVersion": object.version()}});
    Request::new("kube-controller-manager", Verb::Merge, &object.address, patch)
}

fn delete(object: &Object, propagation: &str) -> Request {
    let options = json!({"propagationPolicy": propagation, "preconditions": {"uid": object.uid()}});
    Request::new("kube-controller-manager", Verb::Delete, &object.address, options)
}
