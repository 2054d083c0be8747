//! What a seed stands for: how the operator is deployed, and a list of steps. Any subset of the steps can be run too.
//!
//! Each seed leaves out some kinds of step at random, since a rare order needs room to happen in.

use fastrand::Rng;

use crate::{
    faults::{Aim, Effect, RequestTrap, Silence, WatchEffect, WatchTrap},
    server::{Kind, Policy, Stripped},
    time::{Millis, SECOND},
    users::{Move, SITES, Shape},
    workload::{Coordination, FINALIZER, HOLDER, Installation, KINDS, MANAGED_BY, MARKER, OWNER_UID},
};

/// How long users and faults go on.
pub const STORM: Millis = 120 * SECOND;

const TEAMS: [&str; 2] = ["red", "blue"];
const DEPENDENT_KINDS: [Kind; 6] =
    [Kind::ConfigMap, Kind::ConfigMap, Kind::ConfigMap, Kind::Secret, Kind::Job, Kind::Shard];

/// What a seed deploys beyond the usual.
#[derive(Debug, Clone, Copy, Default, clap::Args)]
pub struct Variant {
    /// Run the replicas as shards, which also join and leave
    #[arg(long)]
    pub shard: bool,
    /// Add shared dependents, and a second cluster that gets cut off
    #[arg(long)]
    pub clusters: bool,
}

/// All that a run depends on.
#[derive(Debug, Clone)]
pub struct Scenario {
    pub(crate) seed: u64,
    /// One for each replica.
    pub(crate) installations: Vec<Installation>,
    pub(crate) longest_page: usize,
    pub(crate) steps: Vec<Timed>,
    /// What happens at one moment, once all has come right after the storm.
    pub(crate) aftershock: Vec<Step>,
}

#[derive(Debug, Clone)]
pub struct Timed {
    /// Its place among all the steps of its seed.
    pub number: usize,
    pub at: Millis,
    pub step: Step,
}

#[derive(Debug, Clone)]
pub enum Step {
    /// A user works on the site of this number, and on the one of its dependents that `pick` comes to.
    User {
        site: usize,
        pick: usize,
        moves: Vec<Move>,
    },
    TrapRequest(RequestTrap),
    TrapWatch(WatchTrap),
    Admit {
        policy: Policy,
        span: Millis,
    },
    /// Cuts the second cluster off.
    Partition {
        span: Millis,
        silence: Silence,
    },
    BackUp,
    /// Goes back to the last backup, and keeps the server away for a while.
    Restore {
        bump: bool,
        outage: Millis,
    },
    /// Ends the process of a replica, which comes back after a while, perhaps in another role.
    Replace {
        replica: usize,
        ending: Ending,
        down: Millis,
        coordination: Coordination,
    },
    DeleteLease {
        of_member: bool,
        pick: usize,
    },
}

#[derive(Debug, Clone, Copy)]
pub enum Ending {
    Crash,
    Terminate,
}

/// One way to draw a value, and how often it is taken.
type Choice<T> = (u32, fn(&mut Rng) -> T);

/// The choices that one seed keeps.
struct Menu<T>(Vec<Choice<T>>);

impl<T> Menu<T> {
    /// The first choice is always kept.
    fn new(rng: &mut Rng, choices: &[Choice<T>]) -> Self {
        Self(choices.iter().enumerate().filter(|(at, _)| *at == 0 || rng.u8(..3) > 0).map(|(_, it)| *it).collect())
    }

    fn draw(&self, rng: &mut Rng) -> T {
        let mut lot = rng.u32(..self.0.iter().map(|(weight, _)| weight).sum::<u32>());
        let is_drawn = |(weight, _): &&Choice<T>| lot.checked_sub(*weight).map(|rest| lot = rest).is_none();
        self.0.iter().find(is_drawn).expect("the lot is below the sum").1(rng)
    }
}

fn one_of<T: Copy>(rng: &mut Rng, values: &[T]) -> T {
    values[rng.usize(..values.len())]
}

/// A span from a millisecond to `most`, which is as likely to have one number of binary digits as another.
fn span(rng: &mut Rng, most: Millis) -> Millis {
    let digits = rng.u32(0..=most.ilog2());
    rng.u64(1 << digits..=(2 << digits).min(most))
}

fn team(rng: &mut Rng) -> &'static str {
    one_of(rng, &[TEAMS[0], TEAMS[0], TEAMS[0], TEAMS[1], TEAMS[1], "nobody"])
}

fn put_site(rng: &mut Rng) -> Move {
    let contested = |rng: &mut Rng| u8::from(rng.u8(..6) == 0);
    let shape = Shape {
        revision: rng.u32(..3),
        migration: rng.u32(..3),
        keep: rng.u8(..3) == 0,
        cache: rng.bool(),
        copies: rng.u8(..8) | contested(rng) << 3,
        queues: rng.u8(..4) | contested(rng) << 2,
    };
    Move::PutSite { shape, team: team(rng) }
}

const MOVES: &[Choice<Vec<Move>>] = &[
    (30, |rng| vec![Move::CreateNamespaces, put_site(rng)]),
    (10, |_| vec![Move::DeleteSite("Background")]),
    (2, |rng| vec![Move::DeleteSite(one_of(rng, &["Foreground", "Orphan"]))]),
    (4, |_| vec![Move::DeleteSite("Background"), Move::StripFinalizer]),
    (4, |rng| vec![Move::StripFinalizer, Move::DeleteSite("Background"), put_site(rng)]),
    (3, |_| vec![Move::StripFinalizer]),
    (6, |rng| vec![Move::Relabel(team(rng))]),
    (4, |rng| vec![Move::Retain(rng.bool())]),
    (3, |rng| vec![Move::Keep(rng.bool()), Move::DeleteSite("Background")]),
    (3, |_| vec![Move::Rotate]),
    (3, |_| vec![Move::Rerun]),
    (2, |rng| vec![Move::HoldSite(rng.bool())]),
    (6, |_| vec![Move::Edit]),
    (2, |_| vec![Move::Replace]),
    (2, |_| vec![Move::StripLabels]),
    (6, |_| vec![Move::Delete]),
    (2, |rng| vec![Move::Hold(rng.bool())]),
    (4, |_| vec![Move::Supplant]),
    (2, |rng| vec![Move::Plant(rng.u8(..7))]),
    (3, |rng| vec![Move::CopyMarker(rng.u8(..7))]),
    (1, |_| vec![Move::DeleteNamespace]),
];

fn silence(rng: &mut Rng) -> Silence {
    one_of(
        rng,
        &[
            Silence::Reset,
            Silence::Reset,
            Silence::Reset,
            Silence::GatewayTimeout,
            Silence::GatewayTimeout,
            Silence::Hang,
        ],
    )
}

const EFFECTS: &[Choice<Effect>] = &[
    (30, |rng| Effect::Delay(10 + span(rng, 2 * SECOND))),
    (2, |rng| Effect::Delay(rng.u64(2 * SECOND..45 * SECOND))),
    (20, |rng| Effect::Refuse(one_of(rng, &[403, 429, 500, 503]))),
    (6, |rng| Effect::Lose(silence(rng))),
    (12, |rng| Effect::DelayAnswer(10 + span(rng, 8 * SECOND))),
    (14, |rng| Effect::LoseAnswer(silence(rng))),
    (3, |rng| Effect::Crash { delay: span(rng, 20 * SECOND), down: span(rng, 20 * SECOND) }),
    (1, |rng| Effect::Terminate { down: span(rng, 10 * SECOND) }),
    (2, |rng| Effect::Freeze(rng.u64(SECOND..35 * SECOND))),
];

const WATCH_EFFECTS: &[Choice<WatchEffect>] = &[
    (20, |rng| WatchEffect::Lag(10 + span(rng, 20 * SECOND))),
    (1, |_| WatchEffect::Stall),
    (10, |_| WatchEffect::Break),
    (6, |_| WatchEffect::Expire),
];

fn aim(rng: &mut Rng) -> Aim {
    use Aim::*;
    one_of(
        rng,
        &[Cluster, Cluster, Cluster, Write, Write, Write, Create, Create, Delete, Finalizers, Get, List, Broker, Lease],
    )
}

fn policy(rng: &mut Rng) -> Policy {
    use Stripped::*;
    if rng.u8(..4) == 0 {
        Policy { kind: Kind::Site, strips: one_of(rng, &[Label(HOLDER), Annotation(KINDS), Finalizer(FINALIZER)]) }
    } else {
        let strips = one_of(rng, &[Label(MANAGED_BY), Label(OWNER_UID), Annotation(MARKER)]);
        Policy { kind: one_of(rng, &DEPENDENT_KINDS), strips }
    }
}

fn installations(rng: &mut Rng, variant: Variant) -> Vec<Installation> {
    let teams = one_of(rng, &[&[None][..], &[None], &[Some(TEAMS[0])], &TEAMS.map(Some)]).to_vec();
    // Only the primaries of one instance can share.
    let (teams, has_commons) = (if variant.clusters { vec![None] } else { teams }, variant.clusters);
    let (coordination, count) = match (variant.shard, rng.bool()) {
        (true, is_large) => (Coordination::Shards, if is_large && teams.len() == 1 { 3 } else { 2 }),
        (false, true) => (Coordination::Election, 2),
        (false, false) => (Coordination::Alone, 1),
    };
    teams.into_iter().flat_map(|team| vec![Installation { team, coordination, has_commons }; count]).collect()
}

/// Members leave and join, rollouts go to election and back, and faults aim at the Leases.
fn steps_for_shards(rng: &mut Rng) -> Vec<(Millis, Step)> {
    let (effects, watch_effects, has_rollouts) =
        (Menu::new(rng, EFFECTS), Menu::new(rng, WATCH_EFFECTS), rng.u8(..4) == 0);
    let mut steps = Vec::new();
    let mut add = |rng: &mut Rng, counts: &[usize], step: &dyn Fn(&mut Rng) -> Step| {
        steps.extend((0..one_of(rng, counts)).map(|_| (rng.u64(1..STORM), step(rng))));
    };
    add(rng, &[2, 5, 10], &|rng| Step::Replace {
        replica: rng.usize(..12),
        ending: if rng.u8(..4) == 0 { Ending::Crash } else { Ending::Terminate },
        down: span(rng, 20 * SECOND),
        coordination: if has_rollouts && rng.bool() { Coordination::Election } else { Coordination::Shards },
    });
    add(rng, &[20, 60, 150], &|rng| {
        Step::TrapRequest(RequestTrap { aim: Aim::Lease, skip: span(rng, 32) as u8 - 1, effect: effects.draw(rng) })
    });
    add(rng, &[0, 5, 20], &|rng| {
        Step::TrapWatch(WatchTrap { kind: Kind::Lease, skip: rng.u8(..40), effect: watch_effects.draw(rng) })
    });
    add(rng, &[0, 0, 1], &|rng| Step::DeleteLease { of_member: rng.bool(), pick: rng.usize(..64) });
    steps
}

fn steps_for_commons(rng: &mut Rng) -> Vec<(Millis, Step)> {
    let mut steps = Vec::new();
    let mut add = |rng: &mut Rng, counts: &[usize], step: &dyn Fn(&mut Rng) -> Step| {
        steps.extend((0..one_of(rng, counts)).map(|_| (rng.u64(1..STORM), step(rng))));
    };
    add(rng, &[1, 4, 10], &|rng| Step::Partition { span: 100 + span(rng, 60 * SECOND), silence: silence(rng) });
    add(rng, &[0, 5, 20], &|rng| {
        let moves = [Move::EditCommons(rng.usize(..3)), Move::DeleteCommons(rng.usize(..3)), Move::RotateCredentials];
        Step::User { site: rng.usize(..SITES.len()), pick: 0, moves: vec![moves[rng.usize(..3)].clone()] }
    });
    steps
}

fn steps(rng: &mut Rng) -> Vec<(Millis, Step)> {
    let (moves, effects, watch_effects) =
        (Menu::new(rng, MOVES), Menu::new(rng, EFFECTS), Menu::new(rng, WATCH_EFFECTS));
    let trap =
        |rng: &mut Rng, aim, effect| Step::TrapRequest(RequestTrap { aim, skip: span(rng, 8) as u8 - 1, effect });
    let mut steps = Vec::new();
    let mut add = |rng: &mut Rng, counts: &[usize], step: &dyn Fn(&mut Rng) -> Step| {
        steps.extend((0..one_of(rng, counts)).map(|_| (rng.u64(1..STORM), step(rng))));
    };
    add(rng, &[30, 60, 120], &|rng| Step::User {
        site: rng.usize(..SITES.len()),
        pick: rng.usize(..64),
        moves: moves.draw(rng),
    });
    add(rng, &[20, 100, 200, 300], &|rng| {
        let (aim, effect) = (aim(rng), effects.draw(rng));
        trap(rng, aim, effect)
    });
    add(rng, &[0, 15, 40], &|rng| {
        let aim = one_of(rng, &[Aim::Write, Aim::Create, Aim::Delete, Aim::Delete, Aim::Finalizers, Aim::Get]);
        let effect = if rng.bool() { Effect::Race(moves.draw(rng)) } else { Effect::RaceAnswer(moves.draw(rng)) };
        trap(rng, aim, effect)
    });
    add(rng, &[0, 3, 8], &|rng| {
        let effect = Effect::Overtake(span(rng, 200));
        trap(rng, Aim::Finalizers, effect)
    });
    add(rng, &[0, 20, 60], &|rng| {
        let kind = if rng.bool() { Kind::Site } else { one_of(rng, &DEPENDENT_KINDS) };
        Step::TrapWatch(WatchTrap { kind, skip: rng.u8(..4), effect: watch_effects.draw(rng) })
    });
    add(rng, &[0, 0, 2, 4], &|rng| Step::Admit { policy: policy(rng), span: rng.u64(SECOND..20 * SECOND) });
    add(rng, &[4], &|_| Step::BackUp);
    add(rng, &[0, 0, 1, 2], &|rng| Step::Restore { bump: rng.bool(), outage: rng.u64(SECOND..8 * SECOND) });
    steps
}

/// A user edits dependents, and the watches end in place of reporting it. In the storm some later trigger would make up
/// for one that is lost so.
fn aftershock(rng: &mut Rng, replicas: usize) -> Vec<Step> {
    let effect = one_of(rng, &[WatchEffect::Break, WatchEffect::Expire]);
    let trap = Step::TrapWatch(WatchTrap { kind: Kind::ConfigMap, skip: 0, effect });
    let edit = |site| Step::User { site, pick: rng.usize(..64), moves: vec![Move::Edit] };
    std::iter::repeat_n(trap, replicas).chain((0..SITES.len()).map(edit)).collect()
}

impl Scenario {
    /// The scenario of a seed.
    pub fn new(seed: u64, variant: Variant) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let (installations, mut longest_page) = (installations(rng, variant), one_of(rng, &[2, 5, 500]));
        let mut steps = steps(rng);
        if variant.clusters {
            // The checks of what sites have in common know no excuse for these.
            steps.retain(|(_, step)| !matches!(step, Step::Admit { .. } | Step::Restore { .. }));
            steps.extend(steps_for_commons(rng));
        }
        if variant.shard {
            steps.extend(steps_for_shards(rng));
            // The Leases alone would take dozens of pages.
            longest_page = longest_page.max(5) * 4;
        }
        steps.sort_by_key(|(at, _)| *at);
        let steps = steps.into_iter().enumerate().map(|(number, (at, step))| Timed { number, at, step }).collect();
        Self { seed, aftershock: aftershock(rng, installations.len()), installations, longest_page, steps }
    }

    /// The numbers of its steps.
    pub fn step_numbers(&self) -> Vec<usize> {
        self.steps.iter().map(|step| step.number).collect()
    }

    /// The same with only these steps.
    #[must_use]
    pub fn keeping(&self, numbers: &[usize]) -> Self {
        let steps = self.steps.iter().filter(|step| numbers.contains(&step.number)).cloned().collect();
        Self { steps, installations: self.installations.clone(), aftershock: self.aftershock.clone(), ..*self }
    }
}
