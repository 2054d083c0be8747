//! Has each program do its real work, in each of the ways in which it may meet today's library.

mod programs;

use std::fmt;

use anyhow::Context;
use futures::{FutureExt, future::LocalBoxFuture};
use kube::Client;
use reconcilia_test::Cluster;

use crate::{
    Release,
    installation::Installation,
    object::{Kind, Object},
    operator::Operator,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// The rebuilt program does everything, with the release's ClusterRole.
    ClusterWide,
    /// The rebuilt program does everything, with the release's Roles for two namespaces.
    Namespaced,
    /// The released program sets things up. The rebuilt one takes over with no write, and does the rest.
    Upgraded,
    /// The rebuilt program sets things up. The released one takes over with no write, and does the rest.
    RolledBack,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ClusterWide => "works under its cluster-wide RBAC",
            Self::Namespaced => "works under its namespaced RBAC",
            Self::Upgraded => "carries on after an upgrade",
            Self::RolledBack => "carries on after a rollback",
        })
    }
}

pub struct Scenario {
    pub program: &'static str,
    play: for<'a> fn(&'a Stage<'a>) -> LocalBoxFuture<'a, anyhow::Result<()>>,
}

impl Scenario {
    pub fn of(program: &str) -> anyhow::Result<Self> {
        let all = [
            Self { program: "addon", play: |stage| programs::addon(stage).boxed_local() },
            Self { program: "greeter", play: |stage| programs::greeter(stage).boxed_local() },
            Self { program: "mirror", play: |stage| programs::mirror(stage).boxed_local() },
            Self { program: "postgres-schema", play: |stage| programs::postgres_schema(stage).boxed_local() },
            Self { program: "reaper", play: |stage| programs::reaper(stage).boxed_local() },
            Self { program: "sidecar", play: |stage| programs::sidecar(stage).boxed_local() },
            Self { program: "valkey", play: |stage| programs::valkey(stage).boxed_local() },
            Self { program: "webpage", play: |stage| programs::webpage(stage).boxed_local() },
        ];
        let found = all.into_iter().find(|scenario| scenario.program == program);
        found.with_context(|| format!("the example {program} has no scenario; add one to {}", file!()))
    }

    pub async fn run(&self, cluster: &Cluster, release: &Release, mode: Mode) -> anyhow::Result<()> {
        let (client, home, away) = (cluster.client().await?, cluster.namespace().await?, cluster.namespace().await?);
        (self.play)(&Stage { cluster, release, program: self.program, mode, client, home, away }).await
    }
}

/// What one run of a scenario has to work with.
struct Stage<'a> {
    cluster: &'a Cluster,
    release: &'a Release,
    program: &'static str,
    mode: Mode,
    client: Client,
    /// The primaries' namespace.
    home: String,
    /// Another namespace, for dependents.
    away: String,
}

impl Stage<'_> {
    fn at_home(&self, kind: Kind, name: &str) -> Object {
        Object::new(&self.client, kind, &self.home, name)
    }

    fn away(&self, kind: Kind, name: &str) -> Object {
        Object::new(&self.client, kind, &self.away, name)
    }

    /// Installs the program with `flags`, and runs `set_up` and then `carry_on` against it.
    ///
    /// `set_up` must leave so many `primaries`, with nothing more to be done for them.
    async fn play<T>(
        &self,
        flags: &[&str],
        primaries: usize,
        set_up: impl AsyncFnOnce() -> anyhow::Result<T>,
        carry_on: impl AsyncFnOnce(T, &Operator) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let (released, rebuilt) = (self.release.released.join(self.program), self.release.rebuilt.join(self.program));
        let mut flags: Vec<String> = flags.iter().map(|&flag| flag.into()).collect();
        if self.mode == Mode::Namespaced {
            flags.extend([format!("--watch-namespace={}", self.home), format!("--target-namespace={}", self.away)]);
        }
        let installation = Installation::new(self.cluster, &released, &flags).await?;

        let (first, successor) = match self.mode {
            Mode::ClusterWide | Mode::Namespaced => (&rebuilt, None),
            Mode::Upgraded => (&released, Some(&rebuilt)),
            Mode::RolledBack => (&rebuilt, Some(&released)),
        };
        let mut operator = installation.start(first).await?;
        let made = operator.during(set_up()).await?;
        if let Some(successor) = successor {
            operator.stop().await?;
            operator = installation.start(successor).await?;
            operator.passes_without_writing(primaries).await?;
        }
        operator.during(carry_on(made, &operator)).await?;
        operator.stop().await
    }
}
