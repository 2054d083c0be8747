//! Deletes labelled Pods once they are older than their annotation allows.

mod window;

use std::{io::Write, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context as _, anyhow};
use jiff::{Timestamp, Zoned};
use k8s_openapi::api::core::v1::Pod;
use reconcilia::prelude::*;

use self::window::Window;

const TTL: &str = "examples.reconcilia.dev/ttl";

#[derive(clap::Args, Default)]
struct Reaper {
    /// How often each Pod is looked at
    #[arg(long, value_name = "D", default_value = "10s", value_parser = humantime::parse_duration)]
    every: Duration,
    /// Delete only at these times of day, such as 22:00-06:00, in the time zone that TZ names
    #[arg(long, value_name = "FROM-TO")]
    window: Option<Window>,
    /// Delete nothing while this file exists
    #[arg(long, value_name = "PATH")]
    hold_file: Option<PathBuf>,
}

impl Reconciler for Reaper {
    type Primary = Pod;

    fn setup(&self, setup: &mut Setup<Self>) {
        setup.selector("examples.reconcilia.dev/reap=true").trigger_only_on([Trigger::Annotations]);
        setup.timer("reap", Period::every(self.every), Self::reap).guard(|reaper, _| reaper.may_reap());
    }

    /// Reports a bad ttl at once, also outside the window.
    async fn reconcile(&self, pod: &Pod, _: &Context<Pod>) -> anyhow::Result<Outcome<Pod>> {
        ttl(pod).map(|_| Outcome::done())
    }

    async fn cleanup(&self, pod: &Pod, _: &Context<Pod>) -> anyhow::Result<Cleanup> {
        writeln!(std::io::stdout(), "cleaned {}", pod.uid().unwrap_or_default())?;
        Ok(Cleanup::done())
    }
}

impl Reaper {
    /// A hold file that cannot be looked for holds too.
    fn may_reap(&self) -> bool {
        self.window.is_none_or(|window| window.contains(Zoned::now().time()))
            && self.hold_file.as_ref().is_none_or(|path| path.try_exists().is_ok_and(|exists| !exists))
    }

    async fn reap(&self, pod: &Pod, cx: &Context<Pod>) -> anyhow::Result<Outcome<Pod>> {
        let born = pod.creation_timestamp().context("the Pod has no creation time")?.0;
        let age = Duration::try_from(Timestamp::now().duration_since(born)).unwrap_or_default();
        if ttl(pod)?.is_some_and(|ttl| age > ttl) {
            cx.delete(pod).await?;
        }
        Ok(Outcome::done())
    }
}

fn ttl(pod: &Pod) -> anyhow::Result<Option<Duration>> {
    let parse = |text: &String| {
        humantime::parse_duration(text)
            .map_err(|_| Retry::never(anyhow!("{TTL} is {text:?}, not a duration such as 90s or 1h30m")))
    };
    pod.annotations().get(TTL).map(parse).transpose()
}

#[tokio::main]
async fn main() -> ExitCode {
    Operator::new("reaper")
        .permit::<Pod>(&["delete"])
        .env("TZ", "UTC")
        .main_with(|operator, reaper: Reaper| Ok(operator.reconcile(reaper)))
        .await
}
