//! The flags of `run` that tune the reconcilers and check their rights. An author's own flags of these names win.

use clap::{ArgAction, ArgMatches, Command, value_parser};
use humantime::parse_duration;

use super::added_flags::{self, flag, get};
use crate::operator::Options;

pub(super) fn add(command: Command) -> Command {
    let flags = [
        flag("concurrency", "How many primaries each reconciler handles at once [default: the author's, or 16]")
            .value_name("N")
            .value_parser(value_parser!(usize)),
        flag("backoff-first", "The wait after a first failure [default: the author's, or 50ms]")
            .value_name("D")
            .value_parser(parse_duration),
        flag("backoff-max", "The longest wait after a failure [default: the author's, or 5m]")
            .value_name("D")
            .value_parser(parse_duration),
        flag("max-attempts", "After so many failed passes, wait for a change [default: the author's, or no limit]")
            .value_name("N")
            .value_parser(value_parser!(u32)),
        flag("check-permissions", "Exit at the start if a permission is missing that `manifests` would grant")
            .action(ArgAction::SetTrue),
    ];
    if command.get_name() == "run" { added_flags::add(command, flags) } else { command }
}

pub(super) fn laid_onto(matches: &ArgMatches, options: Options) -> Options {
    Options {
        concurrency: get(matches, "concurrency"),
        backoff_first: get(matches, "backoff-first"),
        backoff_max: get(matches, "backoff-max"),
        max_attempts: get(matches, "max-attempts"),
        check_permissions: get(matches, "check-permissions").unwrap_or_default(),
        ..options
    }
}
