//! What handlers have done, and switches that tests throw for them.

use std::collections::HashSet;

use parking_lot::Mutex;

use super::*;

#[derive(Clone, Default)]
pub struct Journal {
    lines: Arc<Mutex<Vec<String>>>,
    switches: Arc<Mutex<HashSet<String>>>,
}

impl Journal {
    pub fn note(&self, line: impl Into<String>) {
        self.lines.lock().push(line.into());
    }

    /// The lines that start with `start`.
    pub fn lines(&self, start: &str) -> Vec<String> {
        self.lines.lock().iter().filter(|line| line.starts_with(start)).cloned().collect()
    }

    pub fn count(&self, start: &str) -> usize {
        self.lines(start).len()
    }

    pub async fn reaches(&self, start: &str, count: usize) {
        let reached = reconcilia_test::eventually(start, async || Ok(self.count(start) >= count)).await;
        assert!(reached.is_ok(), "{start:?} came fewer than {count} times: {:?}", self.lines(""));
    }

    /// Waits for so many more than there are now.
    pub async fn gains(&self, start: &str, more: usize) {
        self.reaches(start, self.count(start) + more).await;
    }

    pub fn set(&self, switch: &str, on: bool) {
        let switches = &mut self.switches.lock();
        _ = if on { switches.insert(switch.into()) } else { switches.remove(switch) };
    }

    pub fn is(&self, switch: &str) -> bool {
        self.switches.lock().contains(switch)
    }

    /// Keeps a handler waiting while `switch` is on.
    pub async fn pause_while(&self, switch: &str) {
        until(&format!("{switch} is off"), async || !self.is(switch)).await;
    }
}
