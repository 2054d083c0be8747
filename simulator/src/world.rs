//! One world: the processes, the servers, and the network between them, driven on one thread.
//!
//! Each process has a clock of its own. The world runs each up to its next event, and stops it as soon as it sends
//! something. With several, one may thus be a little ahead of the rest, which to it is only a slow network.

mod agenda;
mod fleet;
mod watches;
mod wire;

use std::rc::Rc;

use serde_json::json;
use tokio::sync::oneshot;

use self::{
    agenda::Agenda,
    fleet::Fleet,
    watches::{Watch, Watches},
    wire::{Delivery, Flight, latency, open_stream, reset, response},
};
use crate::{
    cluster::{Backup, Cluster},
    controllers,
    faults::{Effect, Fault, Silence, Traps},
    link::{Answer, Message},
    oracle::{Actor, Rule, Violation, check_sending, made_for},
    scenario::{Scenario, Step},
    server::{Address, Kind, Object, Query, Reply, Request, Unmodelled, Verb},
    time::{Millis, seconds},
    trace::Topic,
    users::{Move, SITES, User, create_namespaces},
    workload::{FINALIZER, Installation},
};

/// How far one process may get ahead of another: little while there is work, and more the longer all is quiet.
const LEAD: std::ops::Range<Millis> = 4..250;

type Checked = Result<(), Violation>;

pub struct World {
    seed: u64,
    pub cluster: Cluster,
    agenda: Agenda<Event>,
    fleet: Fleet,
    watches: Watches,
    traps: Traps,
    backup: Backup,
    /// The API server refuses connections until then, and has dropped whatever was sent before.
    back_at: Millis,
    /// The requests that will never be answered.
    unanswered: Vec<oneshot::Sender<Answer>>,
    /// For each process, the place in order of the latest of its requests to have landed.
    landed: std::collections::BTreeMap<usize, u64>,
    messages: u64,
    lead: Millis,
    are_controllers_due: bool,
    /// The last write that the operator has sent, but for those to a Lease.
    pub last_write: Option<(Millis, Request)>,
}

enum Event {
    Step(Step),
    Land(Box<Flight>),
    Deliver(Delivery),
    TimeOutWatch(u64),
    FinishDelete(Rc<Object>),
    RunControllers,
    EndPolicy,
    Start { replica: usize },
    Thaw { process: usize },
}

impl World {
    pub fn new(scenario: &Scenario) -> Self {
        let mut cluster = Cluster::new(scenario.longest_page);
        create_namespaces(&mut cluster).expect("no rule is about namespaces");
        let mut agenda = Agenda::new();
        (0..scenario.installations.len()).for_each(|replica| agenda.add(0, Event::Start { replica }));
        scenario.steps.iter().for_each(|timed| agenda.add(timed.at, Event::Step(timed.step.clone())));
        Self {
            seed: scenario.seed,
            backup: cluster.back_up(),
            cluster,
            agenda,
            fleet: Fleet::new(scenario.seed, &scenario.installations),
            watches: Watches::default(),
            traps: Traps::default(),
            back_at: 0,
            unanswered: Vec::new(),
            landed: Default::default(),
            messages: 0,
            lead: LEAD.start,
            are_controllers_due: false,
            last_write: None,
        }
    }

    pub fn installations(&self) -> &[Installation] {
        self.fleet.installations()
    }

    /// No new fault comes after this. Those that have hit run their course.
    pub fn stop_faults(&mut self) {
        self.traps = Traps::default();
        self.cluster.api.policy = None;
    }

    pub fn restart_all(&mut self) {
        self.fleet.alive().into_iter().for_each(|process| self.terminate(process, 1));
    }

    pub fn run_for(&mut self, span: Millis) -> Checked {
        let end = self.cluster.now + span;
        while self.cluster.now < end {
            self.publish();
            let alive = self.fleet.alive();
            let lead = if alive.len() > 1 { self.lead } else { span };
            self.lead = (self.lead * 2).min(LEAD.end);
            let limit = end.min(self.cluster.now + lead);
            for process in alive {
                self.drive(process, limit)?;
            }
            self.cluster.now = self.cluster.now.max(limit.min(self.agenda.next_time()));
            while let Some(event) = self.agenda.take_due(self.cluster.now) {
                self.happen(event)?;
                self.publish();
            }
        }
        Ok(())
    }

    /// Runs a process until `limit`, or until the next event if that comes first.
    fn drive(&mut self, number: usize, limit: Millis) -> Checked {
        loop {
            let (horizon, member) = (limit.min(self.agenda.next_time()), &mut self.fleet.members[number]);
            let Some(process) = member.process.as_mut().filter(|process| process.now < horizon && !member.is_frozen)
            else {
                return Ok(());
            };
            let (messages, sent_at) = (process.run_until(horizon), process.now);
            // What it says is from its own time, which the world has not come to yet.
            let now = std::mem::replace(&mut self.cluster.now, sent_at);
            messages.into_iter().try_for_each(|message| self.receive(number, message))?;
            self.cluster.now = now;
        }
    }

    fn after(&mut self, span: Millis, event: Event) {
        self.agenda.add(self.cluster.now + span, event);
    }

    /// Tells the watches and the controllers of the latest commits.
    fn publish(&mut self) {
        for commit in std::mem::take(&mut self.cluster.news) {
            self.watches.publish(&mut self.cluster, &mut self.traps, &commit);
            if commit.address.kind != Kind::Lease {
                self.wake_controllers();
            }
        }
        self.watches.sent.drain(..).for_each(|(at, delivery)| self.agenda.add(at, Event::Deliver(delivery)));
    }

    fn wake_controllers(&mut self) {
        if !std::mem::replace(&mut self.are_controllers_due, true) {
            self.after(latency(self.seed, self.cluster.now).pow(3), Event::RunControllers);
        }
    }

    fn happen(&mut self, event: Event) -> Checked {
        self.lead = LEAD.start;
        match event {
            Event::Step(step) => self.take(step)?,
            Event::Land(flight) => self.land(*flight)?,
            Event::Deliver(delivery) => delivery.arrive(),
            Event::TimeOutWatch(number) => self.watches.time_out(&self.cluster, number),
            Event::FinishDelete(read) => self.finish_delete(&read),
            Event::RunControllers => {
                self.are_controllers_due = false;
                controllers::run_once(&mut self.cluster)?;
            }
            Event::EndPolicy => self.cluster.api.policy = None,
            Event::Start { replica } => {
                let text = self.fleet.start(replica, self.cluster.now);
                self.cluster.ledger.note_blind_spot(self.cluster.now);
                self.cluster.tell(Topic::Cause, text);
            }
            Event::Thaw { process } => {
                let (now, member) = (self.cluster.now, &mut self.fleet.members[process]);
                (member.is_frozen, member.thawed_at) = (false, now);
                member.process.iter_mut().for_each(|process| process.thaw(now));
            }
        }
        Ok(())
    }

    fn take(&mut self, step: Step) -> Checked {
        match step {
            Step::User { site, pick, moves } => {
                let site = Address::new(Kind::Site, SITES[site].0, SITES[site].1);
                let is_its = |object: &&Object| self.cluster.ledger.made(object).is_some_and(|made| made.owner == site);
                let dependents: Vec<_> = self.cluster.objects().filter(is_its).collect();
                let dependent = pick.checked_rem(dependents.len()).map(|pick| dependents[pick].address.clone());
                let mut user = User { cluster: &mut self.cluster, site, dependent };
                moves.iter().try_for_each(|action| user.make(action))?;
            }
            Step::TrapRequest(trap) => self.traps.requests.push(trap),
            Step::TrapWatch(trap) => self.traps.watches.push(trap),
            Step::Admit { policy, span } => {
                self.cluster.api.policy = Some(policy);
                self.cluster.tell(Topic::Cause, format!("for {}, {policy}", seconds(span)));
                self.after(span, Event::EndPolicy);
            }
            Step::BackUp => self.backup = self.cluster.back_up(),
            Step::Restore { bump, outage } => {
                let (now, told) = (self.cluster.now, self.watches.break_all(self.cluster.now));
                self.cluster.restore(&self.backup, bump, !told.is_empty());
                self.back_at = now + outage;
                for (number, member) in self.fleet.members.iter_mut().enumerate() {
                    member.restore = told.get(&number).map(|told_at| (now, *told_at));
                }
                self.wake_controllers();
            }
        }
        Ok(())
    }

    fn receive(&mut self, process: usize, message: Message) -> Checked {
        self.messages += 1;
        self.lead = LEAD.start;
        if self.fleet.members[process].process.is_none() {
            return Ok(());
        }
        match message {
            Message::Note(note) => self.cluster.hear(process, self.fleet.members[process].born, self.messages, &note),
            Message::Request { head, body, answer } => {
                let request =
                    Request::parse(&head, &body).or_else(|Unmodelled(what)| Rule::Modelled.broken(None, what))?;
                let sender = self.fleet.sender(process, self.cluster.now, self.messages);
                let excuses = check_sending(&self.cluster.ledger, &sender, &request)?;
                self.cluster.ledger.excused.extend(excuses);
                if request.is_write() && request.address.kind != Kind::Lease {
                    self.last_write = Some((self.cluster.now, request.clone()));
                }
                let effect = self.traps.spring_on_request(&request);
                self.launch(Flight { sender, request, answer, effect });
                Ok(())
            }
            Message::Exit(Ok(()) | Err(reconcilia::Error::LostLease(_) | reconcilia::Error::Connect(_))) => {
                self.cluster.tell(Topic::Cause, format!("process {process} exits"));
                self.end(process, self.fleet.members[process].down);
                Ok(())
            }
            Message::Exit(Err(error)) => Rule::NoCrash.broken(None, format!("process {process} fails: {error}")),
        }
    }

    fn end(&mut self, process: usize, down: Millis) {
        if let Some(replica) = self.fleet.end(process) {
            self.after(down, Event::Start { replica });
        }
    }

    fn terminate(&mut self, process: usize, down: Millis) {
        let member = &mut self.fleet.members[process];
        member.down = down;
        member.process.iter_mut().for_each(|process| process.terminate());
    }

    /// Sends a request on its way, with what its trap does to it or to its process as it leaves.
    fn launch(&mut self, flight: Flight) {
        let (process, request) = (flight.sender.process, &flight.request);
        let mut delay = latency(self.seed, (process, &request.address));
        let sending = |what: &str| format!("process {process} {what} as it sends \"{request}\"");
        match flight.effect {
            Some(Effect::Delay(span)) => delay += span,
            Some(Effect::Crash { delay: span, down }) => {
                self.cluster.count(Fault::ProcessCrashed, sending("crashes"));
                self.end(process, down);
                delay += span;
            }
            Some(Effect::Terminate { down }) => {
                self.cluster.count(Fault::ProcessTerminated, sending("gets SIGTERM"));
                self.terminate(process, down);
            }
            Some(Effect::Freeze(span)) if !self.fleet.members[process].is_frozen => {
                self.cluster.count(Fault::ProcessFrozen, sending(&format!("freezes for {}", seconds(span))));
                self.fleet.members[process].is_frozen = true;
                self.after(span, Event::Thaw { process });
            }
            _ => {}
        }
        self.after(delay, Event::Land(Box::new(flight)));
    }

    fn land(&mut self, Flight { mut sender, request, answer, effect }: Flight) -> Checked {
        let (process, mut back) = (sender.process, latency(self.seed, (&request.address, sender.process)));
        if request.address.kind != Kind::Queue && sender.sent_at < self.back_at {
            self.after(back, Event::Deliver(Delivery::Answer(answer, reset())));
            return Ok(());
        }
        let latest = self.landed.entry(process).or_default();
        let is_overtaken = std::mem::replace(latest, sender.order.max(*latest)) > sender.order;
        let about = |what: &str| format!("\"{request}\" of process {process} {what}");
        sender.has_given_up = answer.is_closed();
        match &effect {
            Some(Effect::Delay(span)) => {
                let fault = if is_overtaken { Fault::RequestReordered } else { Fault::RequestDelayed };
                self.cluster.count(fault, about(&format!("lands {} late", seconds(*span))));
            }
            Some(Effect::Refuse(code)) => {
                self.cluster.count(Fault::RequestRefused, about(&format!("is refused with {code}")));
                let refusal = response(Reply::status(*code, "Refused", "refused", &json!({})));
                self.after(back, Event::Deliver(Delivery::Answer(answer, refusal)));
                return Ok(());
            }
            Some(Effect::Lose(silence)) => {
                self.cluster.count(Fault::RequestLost, about(&format!("is lost ({silence:?})")));
                self.withhold(answer, *silence, back);
                return Ok(());
            }
            Some(Effect::DelayAnswer(span)) => {
                self.cluster.count(Fault::AnswerDelayed, about(&format!("gets its answer {} late", seconds(*span))));
                back += span;
            }
            Some(Effect::LoseAnswer(silence)) => {
                self.cluster.count(Fault::AnswerLost, about(&format!("lands, and its answer is lost ({silence:?})")));
                sender.has_given_up = true;
            }
            Some(Effect::Overtake(span)) => self.begin_delete(&request.address, *span),
            Some(Effect::Race(moves)) => self.race(&request, moves)?,
            _ => {}
        }
        let reply = match &request.verb {
            Verb::Watch(query) => self.open_watch(process, query, back),
            _ => response(self.cluster.serve(Actor::Operator(sender), &request)?),
        };
        if let Some(Effect::RaceAnswer(moves)) = &effect {
            self.race(&request, moves)?;
        }
        match effect {
            Some(Effect::LoseAnswer(silence)) => self.withhold(answer, silence, back),
            _ => self.after(back, Event::Deliver(Delivery::Answer(answer, reply))),
        }
        Ok(())
    }

    fn withhold(&mut self, answer: oneshot::Sender<Answer>, silence: Silence, back: Millis) {
        let instead = match silence {
            Silence::Hang => return self.unanswered.push(answer),
            Silence::Reset => reset(),
            Silence::GatewayTimeout => response(Reply::status(504, "Timeout", "no answer in time", &json!({}))),
        };
        self.after(back, Event::Deliver(Delivery::Answer(answer, instead)));
    }

    fn open_watch(&mut self, process: usize, query: &Query, back: Millis) -> Answer {
        self.publish();
        let (stream, answer) = open_stream();
        let (latency, clear_at) =
            (latency(self.seed, (process, query.kind, self.messages % 4)), self.cluster.now + back);
        self.cluster
            .tell(Topic::Detail, format!("process {process}: watch {} from {}", query.kind.plural(), query.from));
        let watch = Watch { process, query: query.clone(), stream, latency, clear_at };
        if let Some(number) = self.watches.open(&self.cluster, watch) {
            self.after(query.timeout, Event::TimeOutWatch(number));
        }
        answer
    }

    /// Lets a user work on the object of a request, and on the site that it is for.
    fn race(&mut self, request: &Request, moves: &[Move]) -> Checked {
        let (address, cluster) = (&request.address, &mut self.cluster);
        let owner = cluster.get(address).and_then(|object| made_for(&object.value)).or_else(|| made_for(&request.body));
        let site = if address.kind == Kind::Site { Some(address.clone()) } else { owner.map(|(site, _)| site) };
        let site = site.unwrap_or_else(|| Address::new(Kind::Site, SITES[0].0, SITES[0].1));
        let mut user = User { cluster, site, dependent: address.kind.is_dependent().then(|| address.clone()) };
        moves.iter().try_for_each(|action| user.make(action))
    }

    fn begin_delete(&mut self, site: &Address, span: Millis) {
        if let Some(read) = self.cluster.get(site).filter(|site| site.finalizers().next().is_none()).cloned() {
            self.after(span, Event::FinishDelete(read));
        }
    }

    fn finish_delete(&mut self, read: &Object) {
        let text = format!("{}: a DELETE that read it before it had a finalizer removes it", read.address);
        match self.cluster.get(&read.address).filter(|site| site.uid() == read.uid()) {
            Some(site) if site.has_finalizer(FINALIZER) => self.cluster.count(Fault::FinalizerOvertaken, text),
            Some(_) => self.cluster.tell(Topic::Cause, text),
            None => {}
        }
        self.cluster.finish_delete(read);
    }
}
