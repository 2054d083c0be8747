//! The operator under test. It is written against the public API, and uses all that the guarantees are about.

mod broker;
mod commons;
mod kinds;
mod nodes;

use std::time::Duration;

use reconcilia::{Options, prelude::*};

use self::{broker::Broker, kinds::Site};
pub use self::{
    commons::{ABROAD, CLUSTER},
    kinds::{SiteSpec, crds},
    nodes::MADE_FOR,
};
use crate::{
    link::{Deed, Handler, Link, Message, Note},
    server::{Address, Kind},
};

pub const LEASE_NAMESPACE: &str = "operators";

// What the operator stores, as docs/ownership.md lists it.
pub const FINALIZER: &str = "reconcilia.dev/sites";
pub const HOLDER: &str = "holder.reconcilia.dev/sites";
pub const KINDS: &str = "kinds.reconcilia.dev/sites";
pub const MANAGED_BY: &str = "reconcilia.dev/managed-by";
pub const OWNER_UID: &str = "reconcilia.dev/owner-uid";
/// The broker keeps a queue's tag under this name too.
pub const MARKER: &str = "reconcilia.dev/marker";
pub const ON_DELETE: &str = "reconcilia.dev/on-delete";
pub const FORMER_OWNER: &str = "reconcilia.dev/former-owner";
pub const GENERATED: &str = "generated.reconcilia.dev/sites";
pub const ROTATED: &str = "reconcilia.dev/rotated";
pub const RUNS: &str = "keyed-runs.reconcilia.dev/sites";

// What users can ask for.
pub const ROTATE: &str = "rotate.reconcilia.dev/password";
pub const RERUN: &str = "rerun.reconcilia.dev/backup";

/// The label by which instances share the sites out.
pub const TEAM: &str = "team";

/// How the operator is deployed.
#[derive(Debug, Clone, Copy)]
pub struct Installation {
    /// The team whose sites it selects, which is its instance's name too. Without one it takes all.
    pub team: Option<&'static str>,
    pub coordination: Coordination,
    /// Whether sites also share dependents, and have some in a second cluster.
    pub has_commons: bool,
}

/// How its replicas keep out of each other's way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Coordination {
    /// There is only one.
    Alone,
    Election,
    Shards,
}

impl Installation {
    pub fn instance(self) -> &'static str {
        self.team.unwrap_or("default")
    }

    pub fn options(self) -> Options {
        let mut options = Options::default();
        options.selector = self.team.map(|team| format!("{TEAM}={team}")).unwrap_or_default();
        options.instance = self.instance().into();
        options.leader_elect = self.coordination == Coordination::Election;
        options.shard = self.coordination == Coordination::Shards;
        options.orphan_grace = Duration::from_secs(10);
        options
    }
}

pub fn operator(link: &Link, has_commons: bool) -> Operator {
    Operator::new("sites").crd::<Site>().reconcile(Sites { link: link.clone(), broker: Broker::new(link), has_commons })
}

struct Sites {
    link: Link,
    broker: Broker,
    has_commons: bool,
}

fn note(site: &Site, deed: Deed) -> Note {
    Note {
        site: Address::new(Kind::Site, &site.namespace().unwrap_or_default(), &site.name_any()),
        uid: site.uid().unwrap_or_default(),
        version: site.resource_version().unwrap_or_default(),
        is_terminating: site.metadata.deletion_timestamp.is_some(),
        deed,
    }
}

/// A handler's stay, which ends however its future does.
struct Stay<'a> {
    link: &'a Link,
    leave: Note,
}

impl Drop for Stay<'_> {
    fn drop(&mut self) {
        self.link.post(Message::Note(self.leave.clone()));
    }
}

impl Sites {
    fn enter(&self, site: &Site, handler: Handler) -> Stay<'_> {
        self.link.post(Message::Note(note(site, Deed::Enter(handler))));
        Stay { link: &self.link, leave: note(site, Deed::Leave(handler)) }
    }

    /// Each handler's work is one request, so that it takes time and fails as the faults will have it.
    async fn work(&self, site: &Site, handler: Handler) -> anyhow::Result<()> {
        let _stay = self.enter(site, handler);
        self.broker.ping().await?;
        self.link.post(Message::Note(note(site, Deed::Finish(handler))));
        Ok(())
    }

    async fn tick(&self, site: &Site, cx: &Context<Site>) -> anyhow::Result<Outcome<Site>> {
        self.work(site, Handler::Tick).await?;
        Ok(Outcome::done().update_status(cx, |status| status.ticked = Some(site.spec.revision)))
    }

    async fn follow(&self, site: &Site, daemon: &Daemon<Site>) -> anyhow::Result<()> {
        let _stay = self.enter(site, Handler::Daemon);
        while let Some(site) = daemon.changed().await {
            let Some(_section) = daemon.enter().await else { break };
            self.work(&site, Handler::Section).await?;
        }
        Ok(())
    }
}

impl Reconciler for Sites {
    type Primary = Site;

    fn dependents(&self, flow: &Workflow<Self>) {
        let link = self.link.clone();
        nodes::declare(flow, self.broker.clone(), move |site| link.post(Message::Note(note(site, Deed::Evaluate))));
        if self.has_commons {
            commons::declare(flow);
        }
    }

    fn setup(&self, setup: &mut Setup<Self>) {
        setup.backoff(Duration::from_millis(50), Duration::from_secs(15)).timeout(Duration::from_secs(40));
        setup.timer("tick", Period::every(Duration::from_secs(6)), Self::tick);
        setup.daemon("follow", Self::follow);
    }

    async fn reconcile(&self, site: &Site, cx: &Context<Site>) -> anyhow::Result<Outcome<Site>> {
        if self.has_commons {
            self.link.post(Message::Holds(note(site, Deed::Evaluate), commons::held(cx)));
        }
        self.work(site, Handler::Reconcile).await.map(|()| Outcome::done())
    }

    async fn before_teardown(&self, site: &Site, _: &Context<Site>) -> anyhow::Result<Cleanup> {
        self.work(site, Handler::BeforeTeardown).await.map(|()| Cleanup::done())
    }

    async fn cleanup(&self, site: &Site, _: &Context<Site>) -> anyhow::Result<Cleanup> {
        self.work(site, Handler::Cleanup).await.map(|()| Cleanup::done())
    }

    async fn gone(&self, site: &Site, _: Gone, _: &Context<Site>) -> anyhow::Result<()> {
        self.work(site, Handler::Gone).await
    }
}
