//! What users do to sites and to dependents.

use std::rc::Rc;

use serde_json::{Value, json};

use crate::{
    cluster::Cluster,
    oracle::{Actor, Violation, commons_of},
    server::{Address, Kind, Object, Request, Verb},
    trace::Topic,
    workload::{ABROAD, CLUSTER, FINALIZER, LEASE_NAMESPACE, MADE_FOR, ON_DELETE, RERUN, ROTATE, SiteSpec, TEAM},
};

pub const SITES: [(&str, &str); 3] = [("home-1", "a"), ("home-1", "b"), ("home-2", "c")];
pub const NAMESPACES: [&str; 5] = ["home-1", "home-2", "away-1", "away-2", LEASE_NAMESPACE];

/// The finalizer of some other controller.
pub const HOLD: &str = "example.com/hold";

/// The name of the one copy and the one queue that sites contend for.
pub const CONTESTED: &str = "contested";

/// One thing that a user does. It has no effect if its object is not there.
#[derive(Debug, Clone)]
pub enum Move {
    /// Creates the site, or else gives it this spec.
    PutSite {
        shape: Shape,
        team: &'static str,
    },
    DeleteSite(&'static str),
    Relabel(&'static str),
    /// Takes the operator's finalizer off the site.
    StripFinalizer,
    Retain(bool),
    /// Chooses in the spec whether the password is retained.
    Keep(bool),
    Rotate,
    Rerun,
    /// Gives the site a foreign finalizer, or takes that off.
    HoldSite(bool),
    Edit,
    /// Replaces the dependent by a state with none of its metadata, as `kubectl replace` does.
    Replace,
    StripLabels,
    Delete,
    Hold(bool),
    /// Deletes the dependent, and makes an object of the user's own by its name.
    Supplant,
    /// Makes a ConfigMap and a queue, by names that the site may come to desire.
    Plant(u8),
    /// Makes a ConfigMap that has the dependent's labels and annotations, by such a name or by one that nobody desires.
    CopyMarker(u8),
    DeleteNamespace,
    CreateNamespaces,
    /// These two are about one of the site's shared and exported objects.
    EditCommons(usize),
    DeleteCommons(usize),
    /// Gives the Secret of the second cluster another token.
    RotateCredentials,
}

/// A site's spec, whichever site it is for.
#[derive(Debug, Clone, Copy, Default)]
pub struct Shape {
    pub revision: u32,
    pub migration: u32,
    pub keep: bool,
    pub cache: bool,
    /// A bit for each of the places for a copy.
    pub copies: u8,
    pub queues: u8,
}

fn copy_places(site: &Address) -> [Address; 4] {
    let own = |namespace| Address::new(Kind::ConfigMap, namespace, &format!("{}-copy", site.name));
    [own("away-1"), own("away-2"), own(&site.namespace), Address::new(Kind::ConfigMap, "away-1", CONTESTED)]
}

fn queue_names(site: &Address) -> [String; 3] {
    [format!("{}-queue-1", site.name), format!("{}-queue-2", site.name), CONTESTED.into()]
}

impl Shape {
    fn spec(self, site: &Address) -> SiteSpec {
        fn picked<T>(bits: u8, all: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
            all.into_iter().enumerate().filter(move |(bit, _)| bits >> bit & 1 == 1).map(|(_, item)| item)
        }
        SiteSpec {
            revision: self.revision,
            migration: self.migration,
            keep: self.keep,
            cache: self.cache,
            copies: picked(self.copies, copy_places(site)).map(|it| format!("{}/{}", it.namespace, it.name)).collect(),
            queues: picked(self.queues, queue_names(site)).collect(),
        }
    }
}

/// A user, at work on one site and one of its dependents.
pub struct User<'a> {
    pub cluster: &'a mut Cluster,
    pub site: Address,
    pub dependent: Option<Address>,
}

impl User<'_> {
    pub fn make(&mut self, action: &Move) -> Result<(), Violation> {
        let find = |address: &Address| self.cluster.get(address).cloned();
        match (action, find(&self.site), self.dependent.as_ref().and_then(find)) {
            (Move::CreateNamespaces, ..) => create_namespaces(self.cluster),
            (Move::PutSite { shape, team }, None, _) => {
                let site = json!({"metadata": {"labels": {TEAM: team}}, "spec": shape.spec(&self.site)});
                let what = format!("creates it for the team {team}, with {}", site["spec"]);
                send(self.cluster, &what, Verb::Create, &self.site, site)
            }
            (Move::EditCommons(pick), ..) => {
                send(self.cluster, "edits it", Verb::Merge, &commons_of(&self.site)[*pick], content(Kind::ConfigMap))
            }
            (Move::DeleteCommons(pick), ..) => delete(self.cluster, &commons_of(&self.site)[*pick], "Background"),
            (Move::RotateCredentials, ..) => {
                let (secret, body) =
                    (Address::new(Kind::Secret, &self.site.namespace, CLUSTER), registration(self.cluster));
                send(self.cluster, "rotates its token", Verb::Merge, &secret, body)
            }
            (Move::Plant(place), ..) => self.plant(usize::from(*place)),
            (_, site, dependent) => {
                site.map_or(Ok(()), |site| on_site(self.cluster, action, &site))?;
                dependent.map_or(Ok(()), |dependent| self.on_dependent(action, &dependent))
            }
        }
    }

    fn plant(&mut self, place: usize) -> Result<(), Violation> {
        let (copy, queue) = (&copy_places(&self.site)[place % 4], &queue_names(&self.site)[place % 3]);
        let address = if place < 4 { copy.clone() } else { Address::new(Kind::Queue, "", queue) };
        send(self.cluster, "makes it as a stranger", Verb::Create, &address, content(address.kind))
    }

    fn on_dependent(&mut self, action: &Move, object: &Rc<Object>) -> Result<(), Violation> {
        let (cluster, address) = (&mut *self.cluster, &object.address);
        let (is_job, is_queue) = (address.kind == Kind::Job, address.kind == Kind::Queue);
        match action {
            Move::Edit if !is_job => send(cluster, "edits it", Verb::Merge, address, content(address.kind)),
            Move::Replace if !is_job => {
                let mut body = content(address.kind);
                body["metadata"] = json!({"resourceVersion": object.version()});
                send(cluster, "replaces it", Verb::Replace, address, body)
            }
            Move::StripLabels => {
                send(cluster, "strips its labels", Verb::Merge, address, json!({"metadata": {"labels": null}}))
            }
            Move::Delete => delete(cluster, address, "Background"),
            Move::Hold(holds) if !is_queue => set_finalizer(cluster, object, HOLD, *holds),
            Move::Supplant if !is_job => {
                delete(cluster, address, "Background")?;
                send(cluster, "makes it as a stranger", Verb::Create, address, content(address.kind))
            }
            Move::CopyMarker(place) if cluster.ledger.made(object).is_some() && !is_queue => {
                let undesired = Address::new(Kind::ConfigMap, "away-2", &format!("like-{}", address.name));
                let target = copy_places(&self.site).get(usize::from(*place)).cloned().unwrap_or(undesired);
                let mut copy = content(Kind::ConfigMap);
                copy["metadata"] =
                    json!({"labels": object.meta()["labels"], "annotations": object.meta()["annotations"]});
                copy["metadata"]["annotations"].as_object_mut().map(|annotations| annotations.remove(MADE_FOR));
                send(cluster, &format!("makes it with the metadata of {address}"), Verb::Create, &target, copy)
            }
            Move::DeleteNamespace if !is_queue => {
                delete(cluster, &Address::new(Kind::Namespace, "", &address.namespace), "Background")
            }
            _ => Ok(()),
        }
    }
}

fn on_site(cluster: &mut Cluster, action: &Move, site: &Object) -> Result<(), Violation> {
    let mut patch = |what: String, patch| send(cluster, &what, Verb::Merge, &site.address, patch);
    match action {
        Move::PutSite { shape, .. } => {
            let spec = json!(shape.spec(&site.address));
            patch(format!("sets its spec to {spec}"), json!({"spec": spec}))
        }
        Move::Relabel(team) => {
            patch(format!("gives it to the team {team}"), json!({"metadata": {"labels": {TEAM: team}}}))
        }
        Move::Retain(retains) => patch(
            format!("switches retention {}", if *retains { "on" } else { "off" }),
            json!({"metadata": {"annotations": {ON_DELETE: retains.then_some("retain")}}}),
        ),
        Move::Keep(keep) => patch(format!("sets keep to {keep}"), json!({"spec": {"keep": keep}})),
        Move::Rotate => ask(cluster, site, ROTATE),
        Move::Rerun => ask(cluster, site, RERUN),
        Move::DeleteSite(propagation) => delete(cluster, &site.address, propagation),
        Move::StripFinalizer => set_finalizer(cluster, site, FINALIZER, false),
        Move::HoldSite(holds) => set_finalizer(cluster, site, HOLD, *holds),
        _ => Ok(()),
    }
}

/// Gives an annotation a value that it has not had.
pub fn ask(cluster: &mut Cluster, site: &Object, annotation: &str) -> Result<(), Violation> {
    let patch = json!({"metadata": {"annotations": {annotation: format!("request-{}", cluster.moves)}}});
    send(cluster, &format!("asks for {annotation}"), Verb::Merge, &site.address, patch)
}

/// Content that no site desires.
fn content(kind: Kind) -> Value {
    // As a Secret's value, that is base64.
    if matches!(kind, Kind::Shard | Kind::Queue) {
        json!({"spec": {"revision": 999}})
    } else {
        json!({"data": {"revision": "mine"}})
    }
}

/// Sends a request, and tells the story of it if it has changed anything.
pub fn send(cluster: &mut Cluster, what: &str, verb: Verb, address: &Address, body: Value) -> Result<(), Violation> {
    let version = |cluster: &Cluster| cluster.get(address).map(|object| object.version().to_owned());
    let before = version(cluster);
    cluster.serve(Actor::User, &Request::new("kubectl", verb, address, body))?;
    if version(cluster) != before {
        cluster.moves += 1;
        cluster.tell(Topic::Cause, format!("{address}: a user {what}"));
    }
    Ok(())
}

pub fn delete(cluster: &mut Cluster, address: &Address, propagation: &str) -> Result<(), Violation> {
    send(
        cluster,
        &format!("deletes it ({propagation})"),
        Verb::Delete,
        address,
        json!({"propagationPolicy": propagation}),
    )
}

pub fn set_finalizer(cluster: &mut Cluster, object: &Object, name: &str, holds: bool) -> Result<(), Violation> {
    if object.has_finalizer(name) == holds {
        return Ok(());
    }
    let finalizers: Vec<_> = object.finalizers().filter(|other| *other != name).chain(holds.then_some(name)).collect();
    let what = format!("{} the finalizer {name}", if holds { "adds" } else { "removes" });
    send(cluster, &what, Verb::Merge, &object.address, json!({"metadata": {"finalizers": finalizers}}))
}

/// Makes those that are missing.
pub fn create_namespaces(cluster: &mut Cluster) -> Result<(), Violation> {
    for address in NAMESPACES.map(|name| Address::new(Kind::Namespace, "", name)) {
        match cluster.get(&address) {
            None if cluster.now == 0 => {
                drop(cluster.serve(Actor::User, &Request::new("kubectl", Verb::Create, &address, json!({})))?)
            }
            None => send(cluster, "makes it again", Verb::Create, &address, json!({}))?,
            Some(_) => {}
        }
    }
    if cluster.has_commons { register_cluster(cluster) } else { Ok(()) }
}

/// Makes what is missing of the second cluster, and of the Secrets that register it.
fn register_cluster(cluster: &mut Cluster) -> Result<(), Violation> {
    for (name, is_abroad) in [("kube-system", false), ("kube-system", true), (ABROAD, true)] {
        let request = Request::new("kubectl", Verb::Create, &Address::new(Kind::Namespace, "", name), json!({}));
        if cluster.server(is_abroad).get(&request.address).is_none() {
            cluster.serve(Actor::User, &Request { is_abroad, ..request })?;
        }
    }
    for secret in SITES.map(|(namespace, _)| Address::new(Kind::Secret, namespace, CLUSTER)) {
        if cluster.get(&secret).is_none() {
            let body = registration(cluster);
            send(cluster, "registers the second cluster", Verb::Create, &secret, body)?;
        }
    }
    Ok(())
}

/// No connection is really made, so any certificate will do.
fn registration(cluster: &Cluster) -> Value {
    let bytes = |text: String| k8s_openapi::ByteString(text.into_bytes());
    let authority = bytes("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n".into());
    let kubeconfig = json!({
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": "https://east.invalid", "certificate-authority-data": authority}}],
        "users": [{"name": "a", "user": {"token": format!("token-{}", cluster.moves)}}],
    });
    json!({"metadata": {"labels": {"reconcilia.dev/cluster": "true"}}, "data": {"kubeconfig": bytes(kubeconfig.to_string())}})
}
