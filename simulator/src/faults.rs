//! The faults. Most lie in wait as traps, so that each hits work that is under way.

use crate::{
    server::{Kind, Request, Verb},
    time::Millis,
    users::Move,
};

/// A fault that has hit something, as it is counted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    RequestDelayed,
    /// It was delayed until a later request of its process had landed.
    RequestReordered,
    RequestRefused,
    RequestLost,
    AnswerDelayed,
    AnswerLost,
    WatchLagged,
    WatchStalled,
    WatchBroken,
    WatchExpired,
    ProcessCrashed,
    ProcessTerminated,
    ProcessFrozen,
    /// A DELETE removed a site in spite of a finalizer that was acknowledged meanwhile.
    FinalizerOvertaken,
    /// Admission took something off what the operator wrote.
    WriteStripped,
    /// etcd went back, and lost writes that a running process may have seen.
    EtcdRestored,
    /// The second cluster was cut off while it was watched, or a request did not get through to it.
    Partitioned,
}

/// What befalls the next request that `aim` fits, once `skip` such requests have passed.
#[derive(Debug, Clone)]
pub struct RequestTrap {
    pub aim: Aim,
    pub skip: u8,
    pub effect: Effect,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Aim {
    /// Any request to the cluster that is not about the Lease.
    Cluster,
    Write,
    Create,
    Delete,
    /// A write of a site's finalizers.
    Finalizers,
    Get,
    List,
    Lease,
    Broker,
}

impl Aim {
    pub fn fits(self, request: &Request) -> bool {
        match (self, request.address.kind) {
            (_, Kind::Lease) => self == Self::Lease,
            (Self::Broker, kind) => kind == Kind::Queue,
            (Self::Cluster, kind) => kind != Kind::Queue,
            (Self::Write, _) => request.is_write(),
            (Self::Create, kind) => kind.is_dependent() && matches!(request.verb, Verb::Create),
            (Self::Delete, _) => matches!(request.verb, Verb::Delete),
            (Self::Finalizers, kind) => kind == Kind::Site && !request.body["metadata"]["finalizers"].is_null(),
            (Self::Get, kind) => kind != Kind::Queue && matches!(request.verb, Verb::Get),
            (Self::List, _) => matches!(request.verb, Verb::List(_) | Verb::Watch(_)),
            (Self::Lease, _) => false,
        }
    }
}

#[derive(Debug, Clone)]
pub enum Effect {
    Delay(Millis),
    /// The server answers with this status, and does nothing.
    Refuse(u16),
    /// It never arrives.
    Lose(Silence),
    DelayAnswer(Millis),
    LoseAnswer(Silence),
    /// Its process dies as it leaves. It lands all the same, after `delay`.
    Crash {
        delay: Millis,
        down: Millis,
    },
    Terminate {
        down: Millis,
    },
    Freeze(Millis),
    /// A user's DELETE reads the site just before it lands, and removes that so much later.
    Overtake(Millis),
    /// A user does these things to its object, or to that object's site, just before it lands. This is no fault.
    Race(Vec<Move>),
    /// The same, between its landing and its answer.
    RaceAnswer(Vec<Move>),
}

/// How a client learns that there is no answer.
#[derive(Debug, Clone, Copy)]
pub enum Silence {
    Reset,
    GatewayTimeout,
    /// It does not, but for its own deadline.
    Hang,
}

/// What befalls the next watch of `kind` that has an event to send.
#[derive(Debug, Clone, Copy)]
pub struct WatchTrap {
    pub kind: Kind,
    pub skip: u8,
    pub effect: WatchEffect,
}

#[derive(Debug, Clone, Copy)]
pub enum WatchEffect {
    Lag(Millis),
    /// It stays open, and sends nothing more.
    Stall,
    Break,
    /// It ends with 410, and etcd is compacted.
    Expire,
}

/// The traps that are set, oldest first.
#[derive(Default)]
pub struct Traps {
    pub requests: Vec<RequestTrap>,
    pub watches: Vec<WatchTrap>,
}

impl Traps {
    pub fn spring_on_request(&mut self, request: &Request) -> Option<Effect> {
        let is_due = |trap: &mut RequestTrap| trap.aim.fits(request) && count_down(&mut trap.skip);
        self.requests.extract_if(.., is_due).next().map(|trap| trap.effect)
    }

    pub fn spring_on_event(&mut self, kind: Kind) -> Option<WatchEffect> {
        self.watches
            .extract_if(.., |trap| trap.kind == kind && count_down(&mut trap.skip))
            .next()
            .map(|trap| trap.effect)
    }
}

/// Says whether nothing was left to skip.
fn count_down(skip: &mut u8) -> bool {
    std::mem::replace(skip, skip.saturating_sub(1)) == 0
}
