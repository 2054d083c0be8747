//! What a pass or a teardown came to.

use std::{fmt, time::Duration};

use crate::{
    failure::{Failure, When, abridge},
    plan::Progress,
};

/// Where one node stands.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum NodeState {
    /// It is as desired, and ready.
    Ready,
    /// It waits, for this.
    Waiting(String),
    /// It failed, for this reason.
    Failed(String),
    /// It is not wanted, for this reason, and nothing of it is left. Or it is not active, and is left alone.
    Skipped(String),
    /// It, or something that it no longer desires, is being removed and waits for this.
    Removing(String),
}

impl NodeState {
    pub(crate) fn label(&self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Waiting(_) => "waiting",
            Self::Failed(_) => "failed",
            Self::Skipped(_) => "skipped",
            Self::Removing(_) => "removing",
        }
    }
}

impl fmt::Display for NodeState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready => f.write_str(self.label()),
            Self::Waiting(why) | Self::Failed(why) | Self::Skipped(why) | Self::Removing(why) => {
                write!(f, "{}: {why}", self.label())
            }
        }
    }
}

/// The state of every node after the workflow has run.
#[derive(Debug, Clone, Default)]
pub struct Report {
    nodes: Vec<(String, NodeState)>,
    failures: Vec<Failure>,
    /// The errors of the nodes that `may_fail`.
    tolerated: Vec<String>,
    /// When to look again at what no watch reports.
    pub(crate) poll: Option<Duration>,
}

impl Report {
    /// Whether nothing is failed, waiting or being removed.
    pub fn is_ready(&self) -> bool {
        self.nodes().all(|(_, state)| matches!(state, NodeState::Ready | NodeState::Skipped(_)))
    }

    /// Each node's name and state, in the order of declaration, and then what is left of nodes that were dropped.
    pub fn nodes(&self) -> impl Iterator<Item = (&str, &NodeState)> {
        self.nodes.iter().map(|(name, state)| (&**name, state))
    }

    /// The state of one node. It takes a name or a [`NodeName`](crate::NodeName).
    pub fn node(&self, name: impl AsRef<str>) -> Option<&NodeState> {
        self.nodes().find_map(|(node, state)| (node == name.as_ref()).then_some(state))
    }

    /// Every error, each starting with its node's name.
    pub fn errors(&self) -> impl Iterator<Item = &str> {
        self.failures.iter().map(|failure| &*failure.message).chain(self.tolerated.iter().map(String::as_str))
    }

    /// Records a state, unless the node already has one that matters more.
    pub(crate) fn set(&mut self, node: &str, state: NodeState) {
        match self.nodes.iter_mut().find(|(name, _)| name == node) {
            None => self.nodes.push((node.into(), state)),
            Some((_, old)) => match (old, state) {
                (NodeState::Failed(all), NodeState::Failed(more)) => all.extend(["; ", &more]),
                (old, state @ NodeState::Failed(_)) | (old @ (NodeState::Ready | NodeState::Skipped(_)), state) => {
                    *old = state;
                }
                _ => {}
            },
        }
    }

    pub(crate) fn fail(&mut self, node: &str, failure: Failure) {
        self.set(node, NodeState::Failed(failure.message.clone()));
        self.failures.push(Failure { message: format!("{node}: {}", failure.message), ..failure });
    }

    /// Records a failure that keeps the primary from being ready, and does not fail the pass.
    pub(crate) fn tolerate(&mut self, node: &str, why: &str) {
        self.set(node, NodeState::Failed(why.into()));
        self.tolerated.push(format!("{node}: {why}"));
    }

    pub(crate) fn failure(&self) -> Option<Failure> {
        let when = self.failures.iter().map(|failure| failure.when).min()?;
        Some(Failure { message: summary(&Vec::from_iter(self.errors())), when })
    }

    /// Whether what the pass knew was out of date.
    pub(crate) fn is_stale(&self) -> bool {
        self.failures.iter().any(|failure| failure.when == When::Stale)
    }

    /// What is being waited for, if anything is.
    pub(crate) fn progress(&self) -> Progress {
        let reasons = self.nodes().filter_map(|(name, state)| match state {
            NodeState::Waiting(why) | NodeState::Removing(why) => Some(format!("{name}: {why}")),
            _ => None,
        });
        let reasons: Vec<_> = reasons.chain(self.tolerated.iter().cloned()).collect();
        if reasons.is_empty() { Progress::Done } else { Progress::Waiting(summary(&reasons)) }
    }
}

/// What each node has to say, in a text that fits a condition. The end of each part, which may be a count, is kept.
fn summary(parts: &[impl AsRef<str>]) -> String {
    const ROOM: usize = 3600;
    const MOST_PARTS: usize = 20;
    let shown = &parts[..parts.len().min(MOST_PARTS)];
    let fits = shown.iter().map(|part| part.as_ref().len()).sum::<usize>() <= ROOM;
    let share = if fits { ROOM } else { ROOM / shown.len() };
    let mut texts = Vec::from_iter(shown.iter().map(|part| abridge(part.as_ref(), share)));
    texts.extend((parts.len() > shown.len()).then(|| format!("and {} more nodes", parts.len() - shown.len())));
    texts.join("; ")
}
