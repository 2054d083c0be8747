//! A request's way to its server and back, with what its trap does to it.

use serde_json::json;
use tokio::sync::oneshot;

use super::{
    Checked, Event, World,
    watches::Watch,
    wire::{Delivery, Flight, latency, open_stream, reset, response},
};
use crate::{
    faults::{Effect, Fault, Silence},
    link::Answer,
    oracle::{Actor, check_landing, is_commons, made_for},
    server::{Address, Kind, Object, Query, Reply, Request, Verb},
    time::{Millis, seconds},
    trace::Topic,
    users::{Move, SITES, User},
    workload::FINALIZER,
};

impl World {
    /// Sends a request on its way, with what its trap does to it or to its process as it leaves.
    pub(super) fn launch(&mut self, flight: Flight) {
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

    pub(super) fn land(&mut self, Flight { mut sender, request, answer, effect }: Flight) -> Checked {
        let (process, mut back) = (sender.process, latency(self.seed, (&request.address, sender.process)));
        if request.address.kind != Kind::Queue && sender.sent_at < self.back_at {
            self.after(back, Event::Deliver(Delivery::Answer(answer, reset())));
            return Ok(());
        }
        if let Some((_, silence)) = self.partition.filter(|(until, _)| request.is_abroad && self.cluster.now < *until) {
            self.cluster.count(Fault::Partitioned, format!("\"{request}\" of process {process} does not get through"));
            self.withhold(answer, silence, back);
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
        check_landing(&self.cluster.ledger, &sender, &request)?;
        let reply = match &request.verb {
            Verb::Watch(query) => self.open_watch(process, query, request.is_abroad, back),
            _ => response(self.cluster.serve(Actor::Operator(sender), &request)?),
        };
        if request.address.kind == Kind::Lease && request.is_write() {
            self.check_no_overlap()?;
        }
        if let Some(Effect::RaceAnswer(moves)) = &effect {
            self.race(&request, moves)?;
        }
        match effect {
            Some(Effect::LoseAnswer(silence)) => self.withhold(answer, silence, back),
            _ => self.after(back, Event::Deliver(Delivery::Answer(answer, reply))),
        }
        Ok(())
    }

    /// Cuts the second cluster off for a while.
    pub(super) fn begin_partition(&mut self, span: Millis, silence: Silence) {
        let (now, text) =
            (self.cluster.now, format!("the second cluster is cut off for {} ({silence:?})", seconds(span)));
        self.partition = Some((now + span, silence));
        match self.watches.cut_off_abroad(now, matches!(silence, Silence::Hang)) {
            0 => self.cluster.tell(Topic::Cause, text),
            _ => self.cluster.count(Fault::Partitioned, text),
        }
    }

    fn withhold(&mut self, answer: oneshot::Sender<Answer>, silence: Silence, back: Millis) {
        let instead = match silence {
            Silence::Hang => return self.unanswered.push(answer),
            Silence::Reset => reset(),
            Silence::GatewayTimeout => response(Reply::status(504, "Timeout", "no answer in time", &json!({}))),
        };
        self.after(back, Event::Deliver(Delivery::Answer(answer, instead)));
    }

    fn open_watch(&mut self, process: usize, query: &Query, is_abroad: bool, back: Millis) -> Answer {
        self.publish();
        if !is_abroad && !query.selects_by("reconcilia.dev/cluster") {
            self.cluster.ledger.note_watch(self.cluster.now, process, query.kind);
        }
        let (stream, answer) = open_stream();
        let (latency, clear_at) =
            (latency(self.seed, (process, query.kind, self.messages % 4)), self.cluster.now + back);
        self.cluster
            .tell(Topic::Detail, format!("process {process}: watch {} from {}", query.kind.plural(), query.from));
        let watch = Watch { process, query: query.clone(), is_abroad, stream, latency, clear_at };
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
        let dependent = (address.kind.is_dependent() && !is_commons(address)).then(|| address.clone());
        let mut user = User { cluster, site, dependent };
        moves.iter().try_for_each(|action| user.make(action))
    }

    fn begin_delete(&mut self, site: &Address, span: Millis) {
        if let Some(read) = self.cluster.get(site).filter(|site| site.finalizers().next().is_none()).cloned() {
            self.after(span, Event::FinishDelete(read));
        }
    }

    pub(super) fn finish_delete(&mut self, read: &Object) {
        let text = format!("{}: a DELETE that read it before it had a finalizer removes it", read.address);
        match self.cluster.get(&read.address).filter(|site| site.uid() == read.uid()) {
            Some(site) if site.has_finalizer(FINALIZER) => self.cluster.count(Fault::FinalizerOvertaken, text),
            Some(_) => self.cluster.tell(Topic::Cause, text),
            None => {}
        }
        self.cluster.finish_delete(read);
    }
}
