//! A controller's run: its queue, and the tasks beside it.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::join_all};
use tracing::Instrument;

use super::{
    Controller,
    lane::{Done, Job},
    life::Life,
    queue::Work,
};
use crate::{dependent::Lister, object::Key};

impl Work<Arc<Life>> for Controller {
    fn may_start(&self, key: &Key) -> bool {
        let namespace = key.namespace();
        !self.primaries.covers(namespace) || self.caches_in_use().all(|cache| cache.is_filled_for(namespace))
    }

    fn run(self: Arc<Self>, key: Key, job: Job<Arc<Life>>, attempt: u32) -> impl Future<Output = Done> + Send {
        // In JSON logs, a field called `name` would collide with the span's own.
        macro_rules! span {
            ($name:literal, $uid:expr) => {
                tracing::info_span!(
                    $name,
                    object.kind = self.kind().name(),
                    object.namespace = key.namespace(),
                    object.name = key.name(),
                    object.uid = $uid,
                )
            };
        }
        let span = match &job {
            Job::Visit(life) => span!("pass", &*life.primary.uid),
            Job::Tick(life, _) => span!("tick", &*life.primary.uid),
            Job::End(life, _) => span!("end", &*life.primary.uid),
            Job::Section(_) => tracing::Span::none(),
            Job::Tend => span!("tend", tracing::field::Empty),
            Job::Sweep => span!("sweep", tracing::field::Empty),
        };
        let run = async move {
            match &job {
                Job::Visit(life) => {
                    let _handled = life.notes.lock().first_list.take();
                    self.pass(life, attempt).boxed().await
                }
                Job::Tick(life, timer) => self.tick(life, *timer, attempt).boxed().await,
                Job::Section(life) => self.section(life).await,
                Job::End(life, departure) => {
                    let _handled = life.notes.lock().first_list.take();
                    self.end(life, *departure, attempt).boxed().await
                }
                Job::Tend => self.tend(&key, attempt).boxed().await,
                Job::Sweep => self.sweep(&key).boxed().await,
            }
        };
        run.instrument(span)
    }
}

impl Controller {
    /// Reconciles until told to stop, and then lets running handlers and daemons finish.
    ///
    /// Dropping the future aborts the handlers.
    pub async fn run(self: &Arc<Self>) {
        self.listen();
        let outbox = self.outbox.lock().take();
        let beside = async {
            tokio::join!(
                self.read_feeders(),
                join_all(outbox.map(|events| self.publish_events(events))),
                join_all(self.dependents.listers().map(|(node, lister)| self.list_externals(node, lister))),
                self.announce_first_list(),
                self.follow_served_kinds(),
                self.look_for_orphans(),
            )
        };
        let queue = self.queue.run(self.clone(), self.settings.workers, self.caches().health_changes(), &self.stop);
        tokio::join!(queue, self.stop.run_until_cancelled(beside));
        self.wait_for_daemons().await;
    }

    /// Takes no more work, and tells the daemons to stop.
    pub fn stop(&self) {
        self.stop.cancel();
    }

    /// Aborts the daemons without waiting for their deadline.
    pub fn abort(&self) {
        self.stop.cancel();
        self.abort.cancel();
    }

    pub async fn wait_for_daemons(&self) {
        self.daemons.close();
        self.daemons.wait().await;
    }

    async fn read_feeders(&self) {
        let mut keys = futures::stream::select_all(std::mem::take(&mut *self.settings.feeders.lock()));
        while let Some(key) = keys.next().await {
            self.trigger(&key, true);
        }
    }

    async fn announce_first_list(&self) {
        self.caches()
            .until(|| {
                self.caches_in_use().all(|cache| cache.is_filled()) && self.is_fresh() && !self.primaries.is_unserved()
            })
            .await;
        self.first_list.close();
        self.first_list.wait().await;
        for failures in 1.. {
            let Err(error) = self.handlers.synced(&self.reader).await else { return };
            tracing::warn!("synced: {error:#}");
            tokio::time::sleep(self.settings.backoff.after(failures, self.environment())).await;
        }
    }

    /// Runs a pass for every primary when the CRD of a dependent's kind appears or goes.
    async fn follow_served_kinds(&self) {
        let unserved = || self.reader.caches().iter().map(|cache| cache.is_unserved()).collect::<Vec<_>>();
        loop {
            let before = unserved();
            self.caches().until(|| unserved() != before).await;
            self.queue.keys().iter().for_each(|key| self.trigger(key, false));
        }
    }

    /// The periodic part of the sweep. It reads the caches, so it costs no request while there are no orphans.
    async fn look_for_orphans(&self) {
        loop {
            tokio::time::sleep(self.shared.orphan_grace.max(Duration::from_secs(10))).await;
            for owner in self.estate().owners().into_iter().chain(self.dependents.listed.owners()) {
                self.suspect(&owner, false);
            }
        }
    }

    fn suspect(&self, owner: &Key, newcomer: bool) {
        if self.primaries.covers(owner.namespace()) {
            self.queue.update(owner, |lane, now| lane.suspect(self.shared.orphan_grace, newcomer, now));
        }
    }

    pub(super) fn lacks(&self, owner: &Key, uid: &str) -> bool {
        self.primaries.covers(owner.namespace()) && self.cached(owner).is_none_or(|primary| *primary.uid != *uid)
    }

    async fn list_externals(&self, node: usize, lister: &Lister) {
        self.caches().until(|| self.primaries.is_filled()).await;
        loop {
            let list = self.dependents.list(node, lister, |owner, uid| self.lacks(owner, uid));
            match tokio::time::timeout(self.settings.timeout, list).await.unwrap_or_else(|late| Err(late.into())) {
                Ok(owners) => owners.iter().for_each(|owner| {
                    self.suspect(owner, true);
                    self.trigger(owner, false);
                }),
                Err(error) => tracing::warn!("cannot list {}: {error:#}", self.dependents.declared.nodes[node].name),
            }
            tokio::time::sleep(lister.period).await;
        }
    }
}
