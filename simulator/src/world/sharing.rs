//! What must hold between the sharded processes of a world, and the steps that are only about them.

use super::{Checked, World};
use crate::{
    faults::Fault,
    oracle::{BUCKETS, Excuse, Purpose, Rule, bucket_of},
    scenario::Ending,
    server::{Address, Kind},
    time::{Millis, SECOND},
    users,
    workload::Coordination,
};

/// How long the daemons of a process that has lost its Lease get to stop.
const MARGIN: Millis = 3 * SECOND;

impl World {
    /// Fails if a process is in a handler for a site whose bucket is not its own.
    pub(super) fn check_no_overlap(&mut self) -> Checked {
        let busy = Vec::from_iter(self.cluster.handlers.busy().map(|(process, site)| (process, site.clone())));
        for (process, site) in busy {
            let (member, ledger) = (&self.fleet.members[process], &mut self.cluster.ledger);
            let (installation, now) = (member.installation, self.cluster.now);
            let is_sharded = installation.coordination == Coordination::Shards && member.process.is_some();
            if !is_sharded || ledger.shards.permit(process, installation.instance(), Some(&site)) {
                continue;
            }
            let excuse = match () {
                () if member.is_frozen || member.thawed_at > member.born && now <= member.thawed_at + MARGIN => {
                    Excuse::Suspended
                }
                () if ledger.has_undone_claim_of(process, now.saturating_sub(MARGIN)) => Excuse::LeaseRestored,
                () => {
                    let why = format!("process {process} is in a handler for {site}, and does not hold its bucket");
                    return Rule::OneHolder.broken(Some(&site), why);
                }
            };
            ledger.excused.insert((excuse, format!("process-{process}")));
        }
        Ok(())
    }

    /// Fails unless the sharded processes of each instance hold all its buckets, in equal numbers to within one.
    pub fn check_buckets_are_held(&self) -> Checked {
        for instance in self.installations().iter().map(|installation| installation.instance()) {
            let mut processes = self.fleet.alive();
            processes.retain(|process| {
                let installation = self.fleet.members[*process].installation;
                installation.instance() == instance && installation.coordination == Coordination::Shards
            });
            let Some(loads) = self.cluster.ledger.shards.loads(instance, &processes) else { continue };
            let is_even = loads.iter().all(|one| loads.iter().all(|other| one.abs_diff(*other) <= 1));
            if loads.iter().sum::<usize>() != BUCKETS || !is_even {
                return Rule::BucketsHeld.broken(None, format!("the processes {processes:?} hold {loads:?} buckets"));
            }
        }
        Ok(())
    }

    pub(super) fn replace(&mut self, replica: usize, ending: Ending, down: Millis, coordination: Coordination) {
        let replica = replica % self.installations().len();
        let Some(process) = self.fleet.redeploy(replica, coordination) else { return };
        match ending {
            Ending::Crash => {
                self.cluster.count(Fault::ProcessCrashed, format!("process {process} crashes"));
                self.end(process, down);
            }
            Ending::Terminate => {
                self.cluster.count(Fault::ProcessTerminated, format!("process {process} gets SIGTERM"));
                self.terminate(process, down);
            }
        }
    }

    /// Deletes the Lease of a member, or else that of a site's bucket.
    pub(super) fn delete_lease(&mut self, of_member: bool, pick: usize) -> Checked {
        let sites = users::SITES.map(|(namespace, name)| Address::new(Kind::Site, namespace, name));
        let is_wanted = |lease: &Address| match Purpose::of(lease) {
            Purpose::Election => false,
            Purpose::Member => of_member,
            Purpose::Bucket(bucket) => !of_member && sites.iter().any(|site| bucket_of(site) == bucket),
        };
        let leases = self.cluster.objects().map(|object| &object.address).filter(|it| it.kind == Kind::Lease);
        let leases = Vec::from_iter(leases.filter(|lease| is_wanted(lease)).cloned());
        let Some(lease) = pick.checked_rem(leases.len()).map(|pick| &leases[pick]) else { return Ok(()) };
        users::delete(&mut self.cluster, lease, "Background")
    }
}
