//! One world: the processes, the servers, and the network between them, driven on one thread.
//!
//! Each process has a clock of its own. The world runs each up to its next event, and stops it as soon as it sends
//! something. With several, one may thus be a little ahead of the rest, which to it is only a slow network.

mod agenda;
mod fleet;
mod flights;
mod sharing;
mod watches;
mod wire;

use std::{collections::BTreeMap, rc::Rc};

use tokio::sync::oneshot;

use self::{
    agenda::Agenda,
    fleet::Fleet,
    watches::Watches,
    wire::{Delivery, Flight, latency},
};
use crate::{
    cluster::{Backup, Cluster},
    controllers,
    faults::{Silence, Traps},
    link::{Answer, Deed, Message},
    oracle::{Excuse, Rule, Violation, check_sending, is_backup},
    scenario::{Scenario, Step},
    server::{Address, Kind, Object, Request, Unmodelled},
    time::{Millis, SECOND, seconds},
    trace::Topic,
    users::{SITES, User, create_namespaces},
    workload::Installation,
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
    /// Until when the second cluster is cut off, and how that shows.
    partition: Option<(Millis, Silence)>,
    /// The requests that will never be answered.
    unanswered: Vec<oneshot::Sender<Answer>>,
    /// For each process, the place in order of the latest of its requests to have landed.
    landed: BTreeMap<usize, u64>,
    messages: u64,
    lead: Millis,
    are_controllers_due: bool,
    /// The last write that the operator has sent, but for those to a Lease.
    pub last_write: Option<(Millis, Request)>,
    /// Whether a process may have a reason to lose its Lease.
    is_disturbed: bool,
}

enum Event {
    Step(Step),
    Land(Box<Flight>),
    Deliver(Delivery),
    TimeOutWatch(u64),
    FinishDelete(Rc<Object>),
    WakeControllers,
    RunControllers,
    EndPolicy,
    Start { replica: usize },
    Thaw { process: usize },
}

impl World {
    pub fn new(scenario: &Scenario) -> Self {
        let mut cluster = Cluster::new(scenario.longest_page, scenario.installations.iter().any(|it| it.has_commons));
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
            partition: None,
            unanswered: Vec::new(),
            landed: BTreeMap::new(),
            messages: 0,
            lead: LEAD.start,
            are_controllers_due: false,
            last_write: None,
            is_disturbed: false,
        }
    }

    pub fn installations(&self) -> &[Installation] {
        self.fleet.installations()
    }

    /// No new fault comes after this. Those that have hit run their course.
    pub fn stop_faults(&mut self) {
        self.traps = Traps::default();
        self.cluster.set_policy(None);
    }

    /// Takes some steps at once, and gives their faults a second to hit.
    pub fn shake(&mut self, steps: &[Step]) -> Checked {
        steps.iter().try_for_each(|step| self.take(step.clone()))?;
        self.run_for(SECOND)?;
        self.stop_faults();
        Ok(())
    }

    /// No fault may be left.
    pub fn restart_all(&mut self) {
        self.is_disturbed = false;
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
            if commit.before.is_none() && is_backup(&commit.address) {
                self.after(controllers::BACKUP_TIME, Event::WakeControllers);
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
            Event::WakeControllers => self.wake_controllers(),
            Event::RunControllers => {
                self.are_controllers_due = false;
                controllers::run_once(&mut self.cluster)?;
            }
            Event::EndPolicy => self.cluster.set_policy(None),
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
        self.is_disturbed |= !matches!(step, Step::User { .. } | Step::BackUp);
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
                self.cluster.set_policy(Some(policy));
                self.cluster.tell(Topic::Cause, format!("for {}, {policy}", seconds(span)));
                self.after(span, Event::EndPolicy);
            }
            Step::Partition { span, silence } => self.begin_partition(span, silence),
            Step::BackUp => self.backup = self.cluster.back_up(),
            Step::Restore { bump, outage } => self.restore(bump, outage),
            Step::Replace { replica, ending, down, coordination } => self.replace(replica, ending, down, coordination),
            Step::DeleteLease { of_member, pick } => self.delete_lease(of_member, pick)?,
        }
        Ok(())
    }

    fn restore(&mut self, bump: bool, outage: Millis) {
        let mut unwarned = self.fleet.alive();
        unwarned.retain(|number| !bump && self.fleet.members[*number].is_frozen && !self.watches.cover(*number));
        let (now, told) = (self.cluster.now, self.watches.break_all(self.cluster.now));
        self.cluster.restore(&self.backup, bump, !told.is_empty());
        self.back_at = now + outage;
        for (number, member) in self.fleet.members.iter_mut().enumerate() {
            member.restore = told.get(&number).map(|told_at| (now, *told_at));
        }
        for number in unwarned {
            self.cluster.ledger.excused.insert((Excuse::RestoreUnseen, format!("process-{number}")));
            self.cluster.tell(Topic::Cause, format!("a user restarts process {number}, which cannot tell"));
            self.end(number, outage);
        }
        self.wake_controllers();
    }

    fn receive(&mut self, process: usize, message: Message) -> Checked {
        self.messages += 1;
        self.lead = LEAD.start;
        if self.fleet.members[process].process.is_none() {
            return Ok(());
        }
        match message {
            Message::Note(note) => {
                self.cluster.hear(process, self.fleet.members[process].born, self.messages, &note)?;
                if matches!(note.deed, Deed::Enter(_)) { self.check_no_overlap() } else { Ok(()) }
            }
            Message::Holds(note, uids) => {
                self.cluster.hear_of_holding(&note, &uids);
                Ok(())
            }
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
            Message::Exit(Err(error)) if !self.is_disturbed => {
                Rule::NoCrash.broken(None, format!("process {process} fails although there is no fault: {error}"))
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
}
