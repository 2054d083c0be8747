//! The rules. Each one gives a message for every violation.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::source::{Crate, Mention, Role};

const ENVIRONMENT: &str = "environment.rs";
const NONDETERMINISTIC: &[&str] = &["HashMap", "HashSet", "fastrand", "Timestamp::now", "sync::watch"];
/// It hands credentials over from a thread, and is not used with a client that is given.
const RENEWAL: &str = "cluster/connect/renewal.rs";

/// For each file, the other files that it depends on, each with the first mention that leads there.
type Edges<'a> = BTreeMap<&'a str, BTreeMap<&'a str, &'a Mention>>;

fn edges<'a>(source: &'a Crate, counts: impl Fn(&Mention) -> bool) -> Edges<'a> {
    let mut edges = Edges::new();
    for mention in source.mentions.iter().filter(|mention| counts(mention)) {
        let to = source.target(mention).file;
        if to != mention.file {
            edges.entry(&mention.file).or_default().entry(to).or_insert(mention);
        }
    }
    edges
}

/// `lib.rs` lies above all the layers, and a module that is in none of them is a violation too.
pub fn upward_imports(source: &Crate, layers: &[&str]) -> Vec<String> {
    let depth =
        |file: &str| ["lib"].iter().chain(layers).position(|&layer| file.split(['/', '.']).next() == Some(layer));
    let strays = source.modules.iter().filter(|(path, module)| path.len() == 1 && depth(&module.file).is_none());
    let mut messages: Vec<_> =
        strays.map(|(_, module)| format!("{} is in no layer; move it, or add it to LAYERS", module.file)).collect();
    for (from, outgoing) in edges(source, |_| true) {
        for (to, mention) in outgoing {
            if depth(to).zip(depth(from)).is_some_and(|(to, from)| to < from) {
                messages.push(format!("{mention} points up the layers, to {to}"));
            }
        }
    }
    messages
}

/// Shows a shortest circle through each file that is on one. A file does not depend on what it only re-exports.
pub fn circles(source: &Crate) -> Vec<String> {
    let edges = edges(source, |mention| mention.role != Role::Reexport);
    let circles: BTreeSet<_> = edges.keys().filter_map(|file| shortest_circle(&edges, file)).collect();
    let show = |files: &Vec<&str>| {
        let closed = [&files[..], &files[..1]].concat();
        let steps = closed.windows(2).map(|step| format!("\n    {}", edges[step[0]][step[1]]));
        closed.join(" -> ") + &steps.collect::<String>()
    };
    circles.iter().map(show).collect()
}

/// The circle starts at its first file by name, so that it reads the same whichever of its files it was found from.
fn shortest_circle<'a>(edges: &Edges<'a>, start: &'a str) -> Option<Vec<&'a str>> {
    let (mut routes, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(mut route) = routes.pop_front() {
        for &next in edges.get(route.last()?).into_iter().flat_map(BTreeMap::keys) {
            if next == start {
                let first = (0..route.len()).min_by_key(|&position| route[position])?;
                route.rotate_left(first);
                return Some(route);
            }
            if seen.insert(next) {
                routes.push_back([&route[..], &[next]].concat());
            }
        }
    }
    None
}

/// The other rules cannot follow a name through a glob from one of the crate's own modules.
pub fn globs(source: &Crate) -> Vec<String> {
    let globs = source.mentions.iter().filter(|mention| source.target(mention).rest == ["*"]);
    globs.map(|mention| format!("{mention} hides what this file depends on; name the items")).collect()
}

/// A caller of such a method depends on the file of the `impl` block, and no path shows that.
pub fn spread_impls(source: &Crate, allowed: &[&str]) -> Vec<String> {
    let mut messages = Vec::new();
    for mention in source.mentions.iter().filter(|mention| mention.role == Role::InherentImpl) {
        let target = source.target(mention);
        if target.file != mention.file && !allowed.iter().any(|&name| target.rest == [name]) {
            messages.push(format!("{mention} gets methods outside {}; move them there", target.file));
        }
    }
    messages
}

pub fn nondeterminism(source: &Crate) -> Vec<String> {
    let mut messages = Vec::new();
    for mention in source.mentions.iter().filter(|mention| ![ENVIRONMENT, RENEWAL].contains(&&*mention.file)) {
        let path = format!("::{}::", source.target(mention).rest.join("::"));
        if let Some(name) = NONDETERMINISTIC.iter().find(|name| path.contains(&format!("::{name}::"))) {
            messages.push(format!(
                "{mention} names {name}; use an ordered collection, a `Signal`, or what {ENVIRONMENT} offers"
            ));
        }
    }
    messages
}

pub fn unbiased_selects(source: &Crate) -> Vec<String> {
    let is_unbiased = |mention: &&Mention| {
        mention.role == Role::Macro { is_biased: false }
            && source.target(mention).rest.last().is_some_and(|name| name == "select")
    };
    let selects = source.mentions.iter().filter(is_unbiased);
    selects.map(|mention| format!("{mention} picks a branch at random; start it with `biased;`")).collect()
}
