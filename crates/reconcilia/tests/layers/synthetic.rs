//! Shows on small made-up crates that each rule can fail, and that what is allowed passes.

use crate::{rules, source::Crate};

/// Applies every rule to a crate whose layers are `top`, `low` and `environment`.
fn violations(files: &[(&str, &str)]) -> Vec<String> {
    let source = Crate::read(&|name| files.iter().find(|(file, _)| *file == name).map(|(_, text)| text.to_string()));
    [
        rules::upward_imports(&source, &["top", "low", "environment"]),
        rules::circles(&source),
        rules::globs(&source),
        rules::spread_impls(&source, &["Spread"]),
        rules::nondeterminism(&source),
        rules::unbiased_selects(&source),
    ]
    .concat()
}

/// Checks a crate in which `file` has `text`. There must be one violation, which starts with `file` and has `part`.
#[track_caller]
fn assert_caught(file: &str, text: &str, part: &str) {
    let found = with(file, text);
    let is_expected = |message: &str| message.starts_with(&format!("{file}:1: ")) && message.contains(part);
    assert!(matches!(&found[..], [only] if is_expected(only)), "{text} gives {found:#?}");
}

fn with(file: &str, text: &str) -> Vec<String> {
    violations(&[
        (file, text),
        ("lib.rs", "mod top; mod low; mod environment; pub use {anyhow, top::Thing as Public};"),
        ("top.rs", "pub mod make; mod other; pub use make::{Spread, Thing, make};"),
        ("top/make.rs", "pub struct Thing; pub struct Spread; pub trait Shape {} pub fn make() {}"),
        ("top/other.rs", ""),
        ("low.rs", ""),
        ("environment.rs", ""),
    ])
}

#[test]
fn an_upward_path_is_followed_to_its_definition_however_it_is_written() {
    for text in [
        "use crate::top::make::Thing;",
        "use crate::top::make;",
        "use crate::Public;",
        "pub use crate::Public;",
        "use super::top::{make::{Shape as _}};",
        "fn f() { use crate::top::{Thing, make}; }",
        "fn f(_: Vec<crate::top::Thing>) {}",
        "fn f() { vec![0..super::top::make()]; }",
        "mod nested { fn f() { super::super::top::make(); } }",
        "macro_rules! m { () => { $crate::top::make() } }",
        "struct S { #[arg(default_value_t = crate::top::make())] a: u8 }",
        "#[cfg(not(test))] use crate::top::Thing;",
    ] {
        assert_caught("low.rs", text, "points up the layers, to top/make.rs");
    }
    assert_caught("top/other.rs", "use crate::DefinedInTheRoot;", "points up the layers, to lib.rs");
}

#[test]
fn what_is_allowed_passes() {
    for (file, text) in [
        (
            "top/other.rs",
            "use super::make::Thing; use crate::{environment, low::Low}; pub struct S(environment::Clock);",
        ),
        ("top/other.rs", "impl super::Spread {} impl Clone for super::Thing {} struct Own; impl Own {}"),
        ("low.rs", "#[cfg(test)] mod tests; #[cfg(test)] use crate::top::*;"),
        ("low.rs", "struct S; impl S { #[cfg(test)] fn f(_: crate::Public, _: HashSet<u8>) {} }"),
        ("low.rs", "/// See [`crate::Public`].\npub(in crate::low) const TEXT: &str = \"HashMap\";"),
        ("low.rs", "use anyhow::anyhow; use std::io::prelude::*; fn f() -> anyhow::Error { anyhow!(1) }"),
        ("low.rs", "fn f(_: jiff::Timestamp) { tokio::select! { biased; () = a => {} } }"),
        ("environment.rs", "use std::collections::HashMap; fn f() { fastrand::u8(..); jiff::Timestamp::now(); }"),
    ] {
        assert_eq!(with(file, text), [""; 0], "{text}");
    }
}

#[test]
fn a_module_in_no_layer_is_caught() {
    let found = violations(&[("lib.rs", "mod stray;"), ("stray.rs", "")]);
    assert_eq!(found, ["stray.rs is in no layer; move it, or add it to LAYERS"]);
}

#[test]
fn a_circle_is_shown_once_with_the_line_that_makes_each_step() {
    let found = violations(&[
        ("lib.rs", "mod top;"),
        ("top.rs", "mod a; mod b; mod c; mod d; pub use self::c::C;"),
        ("top/a.rs", "use super::{\n\nb::B}; pub struct A;"),
        ("top/b.rs", "pub struct B(super::C);"),
        ("top/c.rs", "pub struct C;\nfn f() { dbg!(crate::top::a::A); }"),
        ("top/d.rs", "use super::a::A;"),
    ]);
    let expected = [
        "top/a.rs -> top/b.rs -> top/c.rs -> top/a.rs",
        "top/a.rs:3: `super::b::B`",
        "top/b.rs:1: `super::C`",
        "top/c.rs:2: `crate::top::a::A`",
    ];
    assert_eq!(found, [expected.join("\n    ")]);
}

#[test]
fn a_parent_is_on_a_circle_with_its_child_only_if_it_uses_the_child() {
    let with_parent = |parent: &str| {
        let parent = format!("mod child; pub use child::Child; {parent}");
        violations(&[("lib.rs", "mod top;"), ("top.rs", &parent), ("top/child.rs", "pub struct Child(super::Top);")])
    };
    assert_eq!(with_parent("struct Top { child: u8 }"), [""; 0]);
    assert!(with_parent("struct Top(Child);")[0].starts_with("top.rs -> top/child.rs -> top.rs"));
}

#[test]
fn a_glob_from_a_module_of_the_crate_is_caught() {
    for text in ["use super::*;", "pub use crate::low::*;"] {
        assert_caught("top/other.rs", text, "name the items");
    }
}

#[test]
fn methods_outside_the_file_of_their_type_are_caught() {
    for text in ["impl crate::Public {}", "use super::Thing as T; impl<A> T<A> {}", "impl dyn super::make::Shape {}"] {
        assert_caught("top/other.rs", text, "gets methods outside top/make.rs");
    }
}

#[test]
fn time_and_chance_outside_the_environment_are_caught() {
    for (text, part) in [
        ("use std::collections::{BTreeMap, HashMap as Map};", "names HashMap"),
        ("use std::collections::*; fn f(_: HashSet<u8>) {}", "names HashSet"),
        ("fn f() { dbg!(fastrand::u8(..)); }", "names fastrand"),
        ("use tokio::sync::watch::Sender;", "names sync::watch"),
        ("fn f() { ::jiff::Timestamp::now(); }", "names Timestamp::now"),
        ("use jiff::Timestamp as Time; fn f() { None.unwrap_or_else(Time::now); }", "names Timestamp::now"),
    ] {
        assert_caught("low.rs", text, part);
    }
}

#[test]
fn a_select_that_is_not_biased_is_caught() {
    for text in [
        "fn f() { tokio::select! { () = a => {} } }",
        "use tokio::select as race; fn f() { race! { () = a => {} } }",
        "fn f() { select! { biased; () = a => select! { () = b => {} } } }",
    ] {
        assert_caught("low.rs", text, "start it with `biased;`");
    }
}
