//! The flags of an operator that has webhooks or versions. No other has them, and an author's flag of the same name wins.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::bail;
use clap::{Arg, ArgAction, ArgMatches, Command, parser::ValueSource, value_parser};
use humantime::parse_duration;

use super::added_flags;
use crate::operator::options::Options;

fn flags_of(command: &str) -> Vec<Arg> {
    let flag =
        |long: &'static str, value: &'static str, help: &'static str| added_flags::flag(long, help).value_name(value);
    let certs = flag(
        "webhook-certs",
        "DIR",
        "A folder with tls.crt, tls.key and perhaps ca.crt [default: a CA of the operator's own]",
    )
    .value_parser(value_parser!(PathBuf));
    match command {
        "run" => vec![
            flag("webhook-listen", "ADDR", "Where to serve webhooks [default: port 9443]")
                .value_parser(value_parser!(SocketAddr)),
            flag("webhook-url", "URL", "Outside a cluster: point the installed webhooks at this URL"),
            certs,
            flag("webhook-ca-lifetime", "D", "How long the operator's own CA lasts [default: 365d]")
                .value_parser(parse_duration),
            flag("webhook-drain", "D", "How long webhooks are served after SIGTERM [default: 5s]")
                .value_parser(parse_duration),
            flag("webhooks-only", "", "Serve webhooks, and reconcile nothing")
                .value_name(None)
                .action(ArgAction::SetTrue),
            flag("migration-rate", "N", "Objects a second that a migration rewrites [default: 50]")
                .value_parser(value_parser!(u32)),
        ],
        "manifests" | "chart" => vec![certs],
        "crds" => vec![
            flag("namespace", "NS", "Where the operator that converts is installed [default: default]"),
            flag("instance", "NAME", "Its instance [default: default]"),
        ],
        _ => Vec::new(),
    }
}

/// They are parsed even if they are not `shown`, since the author may yet add a webhook once their own flags are known.
pub(super) fn add(command: Command, shown: bool) -> Command {
    let flags = if cfg!(feature = "webhooks") { flags_of(command.get_name()) } else { Vec::new() };
    added_flags::add(command, flags.into_iter().map(|flag| flag.hide(!shown)))
}

#[derive(Default)]
pub(super) struct WebhookFlags(ArgMatches);

impl WebhookFlags {
    pub fn read(matches: &ArgMatches, has_webhooks: bool) -> anyhow::Result<Self> {
        let is_given = |id: &&clap::Id| matches.value_source(id.as_str()) == Some(ValueSource::CommandLine);
        let ours = Vec::from_iter(["run", "manifests", "crds"].into_iter().flat_map(flags_of));
        let is_ours = |long: &&str| ours.iter().any(|flag| flag.get_long() == Some(long));
        match matches.ids().filter(is_given).filter_map(added_flags::long_of).find(is_ours) {
            _ if has_webhooks => Ok(Self(matches.clone())),
            Some(long) => bail!("unexpected argument '--{long}': this operator has no webhooks"),
            None => Ok(Self::default()),
        }
    }

    pub fn get<T: Clone + Send + Sync + 'static>(&self, long: &str) -> Option<T> {
        added_flags::get(&self.0, long)
    }

    pub fn laid_onto(&self, options: Options) -> Options {
        Options {
            instance: self.get("instance").unwrap_or(options.instance),
            webhook_listen: self.get("webhook-listen"),
            webhook_url: self.get("webhook-url"),
            webhook_certs: self.get("webhook-certs"),
            webhook_ca_lifetime: self.get::<Duration>("webhook-ca-lifetime").unwrap_or(options.webhook_ca_lifetime),
            webhook_drain: self.get("webhook-drain").unwrap_or(options.webhook_drain),
            webhooks_only: self.get("webhooks-only").unwrap_or_default(),
            migration_rate: self.get("migration-rate").unwrap_or(options.migration_rate),
            ..options
        }
    }
}

#[cfg(feature = "webhooks")]
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_authors_flag_of_the_same_name_wins() {
        let own = [Arg::new("url").long("webhook-url"), Arg::new("rate").long("rate").alias("migration-rate")];
        let arguments = ["run", "--webhook-url=chat", "--migration-rate=fast", "--webhook-drain=1s"];
        let matches = add(Command::new("run").args(own), true).try_get_matches_from(arguments).unwrap();
        assert_eq!(["url", "rate"].map(|id| matches.get_one::<String>(id).unwrap()), ["chat", "fast"]);
        let options = WebhookFlags::read(&matches, true).unwrap().laid_onto(Options::default());
        assert_eq!((options.webhook_url, options.migration_rate, options.webhook_drain.as_secs()), (None, 50, 1));
    }
}
