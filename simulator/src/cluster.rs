//! The API servers and the broker, with every commit judged and recorded.

use std::{collections::BTreeMap, rc::Rc};

use crate::{
    faults::Fault,
    link::{Deed, Note},
    oracle::{
        Actor, Commons, Handlers, Ledger, LedgerBackup, Purpose, Rule, State, Violation, check_commit, is_commons,
    },
    server::{self, Address, Commit, Kind, Object, Policy, Reply, Request, Server, Unmodelled},
    time::Millis,
    trace::{Topic, Trace},
    workload::ABROAD,
};

pub struct Cluster {
    pub now: Millis,
    pub api: Server,
    broker: Server,
    /// The second cluster. It is empty unless the seed `has_commons`.
    abroad: Server,
    pub has_commons: bool,
    commons: Commons,
    pub ledger: Ledger,
    pub handlers: Handlers,
    state: State,
    pub trace: Trace,
    pub faults: BTreeMap<Fault, u64>,
    /// How often users have changed something.
    pub moves: u64,
    /// The commits of the API server that the watches have yet to hear of.
    pub news: Vec<Commit>,
}

pub struct Backup {
    revision: u64,
    at: Millis,
    etcd: server::Backup,
    ledger: LedgerBackup,
}

impl Cluster {
    pub fn new(longest_page: usize, has_commons: bool) -> Self {
        let mut api = Server::new("uid");
        api.longest_page = longest_page;
        Self {
            now: 0,
            api,
            broker: Server::new("queue"),
            abroad: Server::new("abroad"),
            has_commons,
            commons: Commons::default(),
            ledger: Ledger::default(),
            handlers: Handlers::default(),
            state: State::default(),
            trace: Trace::default(),
            faults: BTreeMap::new(),
            moves: 0,
            news: Vec::new(),
        }
    }

    pub fn get(&self, address: &Address) -> Option<&Rc<Object>> {
        if address.kind == Kind::Queue { &self.broker } else { self.server(address.namespace == ABROAD) }.get(address)
    }

    pub fn server(&self, is_abroad: bool) -> &Server {
        if is_abroad { &self.abroad } else { &self.api }
    }

    pub fn server_mut(&mut self, is_abroad: bool) -> &mut Server {
        if is_abroad { &mut self.abroad } else { &mut self.api }
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.api.objects().chain(self.broker.objects()).chain(self.abroad.objects()).map(|object| &**object)
    }

    pub fn set_policy(&mut self, policy: Option<Policy>) {
        self.ledger.note_end_of_policy();
        self.api.policy = policy;
    }

    pub fn tell(&mut self, topic: Topic, text: String) {
        self.trace.note(self.now, topic, text);
    }

    pub fn count(&mut self, fault: Fault, text: String) {
        *self.faults.entry(fault).or_default() += 1;
        self.tell(Topic::Cause, text);
    }

    /// Carries out a request, and fails if what it does breaks a rule.
    pub fn serve(&mut self, actor: Actor, request: &Request) -> Result<Reply, Violation> {
        let (now, is_abroad) = (self.now, request.is_abroad || request.address.namespace == ABROAD);
        let server = if request.address.kind == Kind::Queue { &mut self.broker } else { self.server_mut(is_abroad) };
        let revision = server.revision();
        server.now = now;
        let reply = server.handle(request).or_else(|Unmodelled(what)| Rule::Modelled.broken(None, what))?;
        let commit = server.since(revision).ok().and_then(|commits| commits.first().cloned());
        let (who, topic) = match (actor, commit.as_ref().and_then(|commit| self.ledger.site_of(commit))) {
            (Actor::Operator(sender), site) => (format!("process {}", sender.process), site.map(Topic::Site)),
            (Actor::GarbageCollector, site) => ("the garbage collector".into(), site.map(Topic::Site)),
            (Actor::Controller, site) => ("a controller".into(), site.map(Topic::Site)),
            (Actor::User, _) => ("a user".into(), None),
        };
        let outcome = commit.as_ref().map_or(reply.code.to_string(), describe);
        self.tell(topic.unwrap_or(Topic::Detail), format!("{who}: {request}: {outcome}"));
        if request.is_write() {
            self.tell(Topic::Detail, format!("  {}", request.body));
        }
        if let (Actor::Operator(_), true, Some(policy)) = (actor, reply.was_stripped, self.api.policy) {
            self.count(Fault::WriteStripped, format!("{policy}, and so off \"{request}\""));
        }
        let Some(commit) = commit else { return Ok(reply) };
        if self.has_commons {
            let abroad = |address: &Address| self.abroad.get(address).map(|object| &**object);
            self.commons.check(&self.ledger, abroad, (actor, request), &commit)?;
            if is_commons(&commit.address) {
                self.news.push(commit);
                return Ok(reply);
            }
        }
        let excuses = check_commit((&self.ledger, &self.handlers), self.objects(), (actor, request), &commit)?;
        self.ledger.excused.extend(excuses);
        let excuses = self.state.check(self.now, &self.ledger, actor, &commit)?;
        self.ledger.excused.extend(excuses);
        self.ledger.record(self.now, actor, Some(request), &commit);
        if let (Actor::Operator(sender), Kind::Lease) = (actor, commit.address.kind)
            && let Purpose::Bucket(bucket) = Purpose::of(&commit.address)
        {
            self.handlers.forget(sender.process, bucket);
        }
        if let (Actor::Operator(sender), true, None, Some(created)) =
            (actor, reply.was_stripped, &commit.before, &commit.after)
        {
            self.ledger.note_stripped_creation(sender.process, created);
        }
        self.news.extend((commit.address.kind != Kind::Queue).then_some(commit));
        Ok(reply)
    }

    /// Removes the object that a DELETE has read, whatever it has come to hold since.
    pub fn finish_delete(&mut self, read: &Object) {
        let revision = self.api.revision();
        self.api.finish_delete(read);
        for commit in self.api.since(revision).unwrap_or_default().to_vec() {
            self.ledger.record(self.now, Actor::User, None, &commit);
            self.news.push(commit);
        }
    }

    /// Takes in what a process says of its handlers.
    pub fn hear(&mut self, process: usize, born: Millis, order: u64, note: &Note) -> Result<(), Violation> {
        let Note { site, uid, version, deed, .. } = note;
        self.tell(Topic::Detail, format!("process {process}: {deed:?} for {site} ({uid}, version {version})"));
        if *deed == Deed::Evaluate {
            self.ledger.note_evaluation(self.now, process, order, note);
        }
        self.handlers.check(process, note, self.ledger.restored_at > Some(born))
    }

    /// Takes in which shared and exported objects a handler has been shown.
    pub fn hear_of_holding(&mut self, note: &Note, uids: &[String]) {
        let objects = self.api.objects().chain(self.abroad.objects());
        for object in objects.filter(|object| uids.iter().any(|uid| uid == object.uid())) {
            self.commons.note_holding(self.now, &self.ledger, note, object);
        }
    }

    pub fn back_up(&self) -> Backup {
        Backup { revision: self.api.revision(), at: self.now, etcd: self.api.back_up(), ledger: self.ledger.back_up() }
    }

    pub fn restore(&mut self, backup: &Backup, bump: bool, is_watched: bool) {
        let how = if bump { "with a bumped revision" } else { "with its old revision" };
        let text = format!("etcd is restored to {}, {how}", crate::time::seconds(backup.at));
        if is_watched && self.api.revision() != backup.revision {
            self.count(Fault::EtcdRestored, text);
        } else {
            self.tell(Topic::Cause, text);
        }
        self.api.restore(&backup.etcd, bump);
        self.ledger.restore(self.now, &backup.ledger, |site| self.api.get(site).cloned());
    }
}

fn describe(commit: &Commit) -> String {
    match (&commit.before, &commit.after) {
        (_, None) => "it is gone".into(),
        (None, Some(after)) => format!("it is {}", after.uid()),
        (Some(before), Some(after)) if !before.finalizers().eq(after.finalizers()) => {
            format!("version {}, finalizers {:?}", after.version(), Vec::from_iter(after.finalizers()))
        }
        (Some(_), Some(after)) => format!("version {}", after.version()),
    }
}
