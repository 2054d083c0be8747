//! Flags that an author may already have given a meaning of their own. Theirs wins.

use clap::{Arg, ArgAction, ArgMatches, Command};

/// It keeps their ids apart from those of the author's flags.
const PREFIX: &str = "reconcilia:";

pub(super) fn flag(long: &'static str, help: &'static str) -> Arg {
    Arg::new(format!("{PREFIX}{long}")).long(long).help(help)
}

/// Adds those of `flags` whose names are free.
pub(super) fn add(command: Command, flags: impl IntoIterator<Item = Arg>) -> Command {
    let is_free = |flag: &Arg| {
        let mut taken =
            command.get_arguments().flat_map(|own| own.get_all_aliases().into_iter().flatten().chain(own.get_long()));
        taken.all(|long| Some(long) != flag.get_long())
    };
    let flags = Vec::from_iter(flags.into_iter().filter(is_free));
    command.args(flags)
}

pub(super) fn get<T: Clone + Send + Sync + 'static>(matches: &ArgMatches, long: &str) -> Option<T> {
    matches.try_get_one(&format!("{PREFIX}{long}")).ok()?.cloned()
}

/// The name of the flag with this id, if it is one of these.
pub(super) fn long_of(id: &clap::Id) -> Option<&str> {
    id.as_str().strip_prefix(PREFIX)
}

pub(super) const SHARD: &str = "shard";

pub(super) fn add_shard(command: Command) -> Command {
    let help = "In place of --leader-elect: share the primaries with the other replicas";
    let takes_it = matches!(command.get_name(), "run" | "manifests" | "chart");
    add(command, takes_it.then(|| flag(SHARD, help).action(ArgAction::SetTrue)))
}

pub(super) const HOME_ID: &str = "home-id";
pub(super) const LEASE_NAMESPACE: &str = "lease-namespace";

/// The flags by which a command finds what an installation has in other clusters, and its signing key.
pub(super) fn add_whereabouts(command: Command) -> Command {
    let id = flag(HOME_ID, "What other clusters know this one by [default: the uid of kube-system]").value_name("ID");
    let namespace = flag(LEASE_NAMESPACE, "The operator's own namespace [default: the kubeconfig's]").value_name("NS");
    let flags = match command.get_name() {
        "run" | "manifests" | "chart" | "uninstall" => vec![id],
        "plan" | "tree" | "orphans" => vec![id, namespace],
        _ => Vec::new(),
    };
    add(command, flags)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_authors_shard_flag_wins() {
        let parse = |command: Command, flag: &str| add_shard(command).try_get_matches_from(["run", flag]).unwrap();
        let theirs = parse(Command::new("run").arg(Arg::new("shard").long("shard")), "--shard=3");
        assert_eq!((get::<bool>(&theirs, SHARD), theirs.get_one("shard")), (None, Some(&"3".to_owned())));
        assert_eq!(get(&parse(Command::new("run"), "--shard"), SHARD), Some(true));
    }
}
