//! Checks the shape of `src`: imports point down the layers, no files form a circle, and nothing depends on chance.
//!
//! A file depends on the file that defines an item that it names, whatever re-exports lie between them. Items under
//! `#[cfg(test)]` are left out. The check reads paths and knows no types, so it does not see a method call on a value
//! whose type the file never names, a path inside a string, or a macro that is in scope without an import.

mod rules;
mod source;
mod synthetic;

use std::{fs, path::Path, sync::LazyLock};

use self::source::Crate;

/// The top-level modules, from top to bottom. Each may import only those after it.
const LAYERS: &[&str] = &[
    "opaque",
    "operator",
    "reconciler",
    "runtime",
    "apply",
    "cluster",
    "conversion",
    "plan",
    "ownership",
    "object",
    "metrics",
    "failure",
    "environment",
    "signal",
    "json",
];

/// The types that may have inherent `impl` blocks outside the file that defines them.
/// `Cleanup::with_status` takes an `Outcome`, which lies a layer above.
const SPREAD_TYPES: &[&str] = &["Workflow", "Setup", "Cleanup"];

static SOURCE: LazyLock<Crate> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    Crate::read(&|file| fs::read_to_string(folder.join(file)).ok())
});

#[track_caller]
fn check(rule: impl Fn(&Crate) -> Vec<String>) {
    let violations = rule(&SOURCE);
    assert!(violations.is_empty(), "in crates/reconcilia/src:\n{}\n", violations.join("\n"));
}

#[test]
fn imports_point_down_the_layers() {
    check(|source| rules::upward_imports(source, LAYERS));
}

#[test]
fn no_files_form_a_circle() {
    check(rules::circles);
}

#[test]
fn imports_name_their_items() {
    check(rules::globs);
}

#[test]
fn methods_are_in_the_file_of_their_type() {
    check(|source| rules::spread_impls(source, SPREAD_TYPES));
}

#[test]
fn time_and_chance_come_only_from_the_environment() {
    check(rules::nondeterminism);
}

#[test]
fn every_select_is_biased() {
    check(rules::unbiased_selects);
}
