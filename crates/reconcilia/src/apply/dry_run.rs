//! The executor that changes nothing. It has the server check each action, and writes the actions down.
//!
//! The server forgets a dry run at once. Where an action rests on an earlier one, this makes up for that.

use std::{collections::BTreeMap, fmt, sync::Arc};

use k8s_openapi::api::core::v1::Namespace;
use parking_lot::Mutex;
use serde_json::Value;

use super::{
    executor::{Executor, Request, Thing, send},
    external::Found,
    hook::Call,
};
use crate::{
    cluster::{Answer, ApiError, Clusters, Permit, Sender, Term, Write},
    json::merge_patch,
    object::{Address, Key, Kind, Object},
    ownership::Identity,
    plan::{Action, Fields, Operation, ThingAction},
};

/// What a pass would do to one object or thing. Several actions on it are taken together.
pub(crate) struct Planned {
    pub verb: Verb,
    pub subject: Subject,
    /// The object before and after. Either is null where there is nothing to show.
    pub before: Value,
    pub after: Value,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verb {
    Create,
    Change,
    Delete,
    Release,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    Object(Address),
    Thing { node: String, name: String },
}

impl Subject {
    pub fn is_secret(&self) -> bool {
        matches!(self, Self::Object(address) if address.kind.is_secret())
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Object(address) => address.fmt(f),
            Self::Thing { node, name } => write!(f, "{node} {name}"),
        }
    }
}

pub(crate) struct DryRun {
    clusters: Arc<Clusters>,
    client: kube::Client,
    manager: String,
    identity: Identity,
    /// No other lock is taken under this one.
    planned: Mutex<Steps>,
}

#[derive(Default)]
struct Steps {
    /// A step that a later one has taken the place of leaves a gap.
    in_order: Vec<Option<Planned>>,
    /// The position of each subject's last step.
    last: BTreeMap<Subject, usize>,
}

impl DryRun {
    pub fn new(clusters: &Arc<Clusters>, identity: &Identity) -> Self {
        let client = clusters.home().authors_client(&Self::permit());
        Self {
            clusters: clusters.clone(),
            client,
            manager: identity.manager(),
            identity: identity.clone(),
            planned: Mutex::default(),
        }
    }

    /// The permit of a dry run, which allows no write.
    pub fn permit() -> Permit {
        Permit::new(Term::Refused("a plan sends no write"))
    }

    pub fn take_planned(&self) -> Vec<Planned> {
        std::mem::take(&mut *self.planned.lock()).in_order.into_iter().flatten().collect()
    }

    /// Writes a step down. It takes the place of an earlier change to the same subject.
    fn record(&self, mut step: Planned) {
        let Steps { in_order, last } = &mut *self.planned.lock();
        let earlier = last.insert(step.subject.clone(), in_order.len());
        let earlier = earlier.and_then(|earlier| in_order[earlier].take_if(|earlier| earlier.verb == Verb::Change));
        if let Some(earlier) = earlier.filter(|_| step.verb == Verb::Change) {
            step.before = earlier.before;
        }
        in_order.push(Some(step));
    }

    /// Whether the server refuses a create only because an earlier step has not really happened.
    fn is_refused_for_dry_run(&self, address: &Address, error: &ApiError) -> bool {
        let Steps { in_order, last } = &*self.planned.lock();
        let last_verb = |address: Address| Some(in_order[*last.get(&Subject::Object(address))?].as_ref()?.verb);
        match (error.code(), address.key.namespace()) {
            (Some(404), Some(namespace)) => {
                let made = last_verb(Address::new(address.cluster, &Kind::of::<Namespace>(), &Key::named(namespace)));
                matches!(made, Some(Verb::Create | Verb::Change))
            }
            (Some(409), _) => last_verb(address.clone()) == Some(Verb::Delete),
            _ => false,
        }
    }

    /// The change of `managedFields` before an update has had no effect, so the apply has removed too little. This
    /// has the server show the object without the rest.
    async fn without_dropped_fields(
        &self,
        action: &Action,
        live: &Object,
        applied: &Object,
        body: &Value,
    ) -> Result<Answer, ApiError> {
        let (address, before, mut after) = (&action.address, live.value(), applied.value());
        after["metadata"]["managedFields"] = before["metadata"]["managedFields"].clone();
        let after = Fields::of(&after, self.identity.managers(), address.kind.api_version()).pruned(body);
        let mut patch = merge_patch(&before, &after).unwrap_or_default();
        live.guard(&mut patch, &live.meta());
        self.write(&address.key, address, self.sender(action), Write::Merge(&patch)).await
    }

    fn sender<'a>(&'a self, action: &'a Action) -> Sender<'a> {
        Sender { manager: &self.manager, account: action.account.as_ref() }
    }

    async fn try_out(&self, lane: &Key, action: &Action) -> Result<Answer, ApiError> {
        let address = &action.address;
        // The apply would be refused again, since the patch that clears its way has no effect.
        if let Operation::Update { first: Some(patch), .. } = &action.operation
            && patch["metadata"].get("managedFields").is_none()
        {
            return self.write(lane, address, self.sender(action), Write::Merge(patch)).await;
        }
        match (&action.operation, send(self, lane, &self.manager, action).await) {
            (Operation::Create { body, .. }, Err(error)) if self.is_refused_for_dry_run(address, &error) => {
                Ok(Answer::Stored(Arc::new(Object::parse(&body.to_string()).map_err(|_| error)?)))
            }
            (Operation::Update { live, body, .. }, Ok(Answer::Stored(applied))) => {
                self.without_dropped_fields(action, live, &applied, body).await
            }
            // What would be terminating counts as gone, so that the plan shows what comes after it.
            (Operation::Delete { live, .. }, Ok(_)) => Ok(Answer::Removed(live.uid.clone())),
            (_, answer) => answer,
        }
    }
}

impl Executor for DryRun {
    fn client(&self) -> &kube::Client {
        &self.client
    }

    fn carry_out<'a>(&'a self, lane: &'a Key, action: &'a Action) -> Request<'a, Answer> {
        Box::pin(async move {
            let answer = self.try_out(lane, action).await?;
            let stored = || if let Answer::Stored(object) = &answer { object.value() } else { Value::Null };
            let subject = Subject::Object(action.address.clone());
            let step = |verb, before, after| Planned { verb, subject, before, after };
            self.record(match &action.operation {
                Operation::Create { .. } => step(Verb::Create, Value::Null, stored()),
                Operation::Mark { live, .. } | Operation::Update { live, .. } => {
                    step(Verb::Change, live.value(), stored())
                }
                Operation::Delete { .. } => step(Verb::Delete, Value::Null, Value::Null),
                Operation::Release { .. } => step(Verb::Release, Value::Null, Value::Null),
            });
            Ok(answer)
        })
    }

    fn carry_out_external<'a>(&'a self, action: ThingAction, thing: Thing<'a>) -> Call<'a, Option<Found<Value>>> {
        let verb = match action {
            ThingAction::Create => Verb::Create,
            ThingAction::Retag | ThingAction::Update => Verb::Change,
            ThingAction::Delete => Verb::Delete,
            ThingAction::Release => Verb::Release,
        };
        let subject = Subject::Thing { node: thing.claim.marker.node.clone(), name: thing.claim.name().into() };
        self.record(Planned { verb, subject, before: Value::Null, after: Value::Null });
        Box::pin(std::future::ready(Ok(thing.found.filter(|_| verb != Verb::Delete))))
    }

    fn write<'a>(
        &'a self,
        _: &'a Key,
        address: &'a Address,
        sender: Sender<'a>,
        write: Write<'a>,
    ) -> Request<'a, Answer> {
        Box::pin(
            async move { self.clusters.get(address.cluster).dry_run(&address.kind, &address.key, sender, write).await },
        )
    }

    fn take_warnings(&self) -> Vec<String> {
        Vec::new()
    }

    fn takes_effect(&self) -> bool {
        false
    }

    /// The primary is the one that is being planned for, whatever the cluster has.
    fn read_primary<'a>(&'a self, _: &'a Address, known: &'a Arc<Object>) -> Request<'a, Option<Arc<Object>>> {
        Box::pin(std::future::ready(Ok(Some(known.clone()))))
    }

    fn write_primary<'a>(&'a self, _: &'a Address, known: &'a Arc<Object>, _: Write<'a>) -> Request<'a, Answer> {
        Box::pin(std::future::ready(Ok(Answer::Stored(known.clone()))))
    }
}
