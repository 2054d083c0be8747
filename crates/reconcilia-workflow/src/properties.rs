//! Random graphs, outcomes and finishing orders, against a recursive model of the rules.

use std::{
    pin::pin,
    sync::Mutex,
    task::{Context, Poll, Waker},
};

use crate::{Graph, Ran, Removal, State, Steps};

#[derive(Debug)]
struct Script {
    parents: Vec<usize>,
    early: Result<Option<String>, &'static str>,
    run: Result<Ran, &'static str>,
    remove: Result<Removal, &'static str>,
}

fn scripts(rng: &mut fastrand::Rng) -> Vec<Script> {
    let script = |node: usize| Script {
        parents: (0..node).filter(|_| rng.u8(..4) == 0).collect(),
        early: match rng.u8(..16) {
            0 => Err("condition"),
            1 => Ok(Some(format!("early {node}"))),
            _ => Ok(None),
        },
        run: match rng.u8(..10) {
            0 => Err("run"),
            1 => Ok(Ran::Waiting("slow".into())),
            2 => Ok(Ran::Excluded(format!("late {node}"))),
            _ => Ok(Ran::Ready),
        },
        remove: match rng.u8(..8) {
            0 => Err("remove"),
            1 => Ok(Removal::Waiting("held".into())),
            _ => Ok(Removal::Gone),
        },
    };
    (0..10).map(script).collect()
}

struct Model<'a> {
    nodes: &'a [Script],
    teardown: bool,
}

impl Model<'_> {
    fn children(&self, node: usize) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(move |&child| self.nodes[child].parents.contains(&node))
    }
    fn runs(&self, node: usize) -> bool {
        !self.teardown && self.nodes[node].early == Ok(None) && self.nodes[node].parents.iter().all(|&p| self.ready(p))
    }
    fn ready(&self, node: usize) -> bool {
        self.runs(node) && self.nodes[node].run == Ok(Ran::Ready)
    }
    fn excluded(&self, node: usize) -> Option<String> {
        match (&self.nodes[node].early, &self.nodes[node].run) {
            _ if self.teardown => Some(String::new()),
            (Ok(Some(reason)), _) => Some(reason.clone()),
            (_, Ok(Ran::Excluded(reason))) if self.runs(node) => Some(reason.clone()),
            _ => self.nodes[node].parents.iter().find_map(|&parent| self.excluded(parent)),
        }
    }
    fn removes(&self, node: usize) -> bool {
        self.excluded(node).is_some() && self.children(node).all(|child| self.gone(child))
    }
    fn gone(&self, node: usize) -> bool {
        self.removes(node) && self.nodes[node].remove == Ok(Removal::Gone)
    }
    fn state(&self, node: usize) -> State<&'static str> {
        let script = &self.nodes[node];
        if let Some(reason) = self.excluded(node) {
            return match (self.children(node).find(|&child| !self.gone(child)), script.remove.clone()) {
                (Some(child), _) => State::HeldByChild(child),
                (None, Ok(Removal::Gone)) => State::Gone(reason),
                (None, Ok(Removal::Waiting(why))) => State::Removing(why),
                (None, Err(error)) => State::Failed(error),
            };
        }
        match (&script.early, script.parents.iter().find(|&&parent| !self.ready(parent)), script.run.clone()) {
            (Err(error), ..) => State::Failed(error),
            (_, Some(&parent), _) => State::HeldByParent(parent),
            (_, None, Err(error)) => State::Failed(error),
            (_, None, Ok(Ran::Waiting(why))) => State::Waiting(why),
            (_, None, Ok(_)) => State::Ready,
        }
    }
}

#[derive(Default)]
struct Trace {
    ran: Vec<usize>,
    removed: Vec<usize>,
    running: usize,
    most: usize,
}

struct Player<'a> {
    model: &'a Model<'a>,
    delays: Vec<u8>,
    trace: Mutex<Trace>,
}

impl Player<'_> {
    async fn take_time(&self, node: usize) {
        {
            let mut trace = self.trace.lock().unwrap();
            trace.running += 1;
            trace.most = trace.most.max(trace.running);
        }
        let mut left = self.delays[node];
        std::future::poll_fn(|cx| {
            cx.waker().wake_by_ref();
            left -= 1;
            if left == 0 { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        self.trace.lock().unwrap().running -= 1;
    }
}

impl Steps for Player<'_> {
    type Error = &'static str;

    fn excluded(&self, node: usize) -> Result<Option<String>, Self::Error> {
        self.model.nodes[node].early.clone()
    }

    async fn run(&self, node: usize) -> Result<Ran, Self::Error> {
        assert!(self.model.nodes[node].parents.iter().all(|parent| self.trace.lock().unwrap().ran.contains(parent)));
        self.take_time(node).await;
        self.trace.lock().unwrap().ran.push(node);
        self.model.nodes[node].run.clone()
    }

    async fn remove(&self, node: usize, leaving: &[bool]) -> Result<Removal, Self::Error> {
        assert!(leaving.iter().enumerate().all(|(other, leaves)| self.model.excluded(other).is_some() == *leaves));
        assert!(self.model.children(node).all(|child| self.trace.lock().unwrap().removed.contains(&child)));
        self.take_time(node).await;
        self.trace.lock().unwrap().removed.push(node);
        self.model.nodes[node].remove.clone()
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return value;
        }
    }
}

fn check(teardown: bool) {
    let mut bound_reached = 0;
    for seed in 0..1500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let nodes = scripts(&mut rng);
        let model = Model { nodes: &nodes, teardown };
        let mut graph = Graph::default();
        for script in &nodes {
            graph.add(&script.parents);
        }
        let all = || 0..nodes.len();
        for limit in [1, 3, 16] {
            let player =
                Player { model: &model, delays: all().map(|_| rng.u8(1..9)).collect(), trace: Mutex::default() };
            let states =
                if teardown { block_on(graph.remove(&player, limit)) } else { block_on(graph.run(&player, limit)) };
            assert_eq!(states, all().map(|node| model.state(node)).collect::<Vec<_>>(), "seed {seed}: {nodes:?}");

            let mut trace = player.trace.into_inner().unwrap();
            trace.ran.sort_unstable();
            trace.removed.sort_unstable();
            assert_eq!(trace.ran, all().filter(|&node| model.runs(node)).collect::<Vec<_>>(), "seed {seed}");
            assert_eq!(trace.removed, all().filter(|&node| model.removes(node)).collect::<Vec<_>>(), "seed {seed}");
            assert!(trace.most <= limit, "seed {seed}");
            bound_reached += usize::from(limit == 3 && trace.most == 3);
        }
    }
    assert!(bound_reached > 100, "independent nodes must run side by side");
}

#[test]
fn a_run_follows_the_rules_in_any_finishing_order() {
    check(false);
}

#[test]
fn a_removal_follows_the_rules_in_any_finishing_order() {
    check(true);
}
