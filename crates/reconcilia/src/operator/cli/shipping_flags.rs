//! The flags of `crds`, `manifests` and `chart`. An author's own flags of these names win.

use std::path::PathBuf;

use clap::{ArgAction, ArgMatches, Command, value_parser};

use super::added_flags::{self, flag, get};

pub(super) fn add(command: Command) -> Command {
    let switch = |long, help| flag(long, help).action(ArgAction::SetTrue);
    let path = |long, name, help| flag(long, help).value_name(name).value_parser(value_parser!(PathBuf));
    let any_user = switch("no-fixed-user", "Leave the user and group ids to the cluster, as OpenShift demands");
    let flags = match command.get_name() {
        "crds" => vec![
            switch("check", "Fail if applying them to the cluster would break stored objects or clients"),
            path("against", "FILE", "Check them against the CRDs in this file instead; - is standard input"),
            switch("reference", "Print a page of Markdown that describes their fields"),
        ],
        "manifests" => vec![any_user],
        "chart" => vec![path("output", "DIR", "The chart's folder [default: chart]"), any_user],
        _ => Vec::new(),
    };
    added_flags::add(command, flags)
}

pub(super) struct ShippingFlags {
    pub check: bool,
    pub against: Option<PathBuf>,
    pub reference: bool,
    pub fixed_user: bool,
    pub output: PathBuf,
}

impl ShippingFlags {
    pub fn read(matches: &ArgMatches) -> Self {
        let (is_set, against) = (|long| get(matches, long).unwrap_or(false), get(matches, "against"));
        Self {
            check: is_set("check") || against.is_some(),
            against,
            reference: is_set("reference"),
            fixed_user: !is_set("no-fixed-user"),
            output: get(matches, "output").unwrap_or_else(|| "chart".into()),
        }
    }
}
