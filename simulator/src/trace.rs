//! All that has happened in a run, line by line.

use std::fmt;

use ring::digest::{Context, SHA256};

use crate::{
    server::Address,
    time::{Millis, seconds},
};

#[derive(Default)]
pub struct Trace {
    lines: Vec<Line>,
}

struct Line {
    at: Millis,
    topic: Topic,
    text: String,
}

/// What a line is about, which decides whether a story has it.
#[derive(Clone, PartialEq, Eq)]
pub enum Topic {
    /// A fault, or something that a user does.
    Cause,
    /// A change to this site, or to a dependent of it.
    Site(Address),
    Detail,
}

impl Trace {
    pub fn note(&mut self, at: Millis, topic: Topic, text: String) {
        tracing::info!("{} {text}", seconds(at));
        self.lines.push(Line { at, topic, text });
    }

    pub fn digest(&self) -> [u8; 32] {
        let mut hash = Context::new(&SHA256);
        for line in &self.lines {
            hash.update(&line.at.to_be_bytes());
            hash.update(line.text.as_bytes());
        }
        hash.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")
    }

    /// The causes, with the last of what became of `site`.
    pub fn story(&self, site: Option<&Address>) -> String {
        const MOST_EFFECTS: usize = 25;
        let is_effect = |line: &Line| matches!(&line.topic, Topic::Site(about) if Some(about) == site);
        let mut left_out = self.lines.iter().filter(|line| is_effect(line)).count().saturating_sub(MOST_EFFECTS);
        let mut story = if left_out > 0 { format!("(without the first {left_out} writes)\n") } else { String::new() };
        for line in &self.lines {
            if is_effect(line) && left_out > 0 {
                left_out -= 1;
            } else if is_effect(line) || line.topic == Topic::Cause {
                story += &line.to_string();
            }
        }
        story
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:>10}  {}", seconds(self.at), self.text)
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines.iter().try_for_each(|line| line.fmt(f))
    }
}
