//! The operator's replicas, and the process that each has at the moment.

use crate::{
    oracle::Sender,
    process::Process,
    time::Millis,
    workload::{Coordination, Installation},
};

pub struct Fleet {
    seed: u64,
    installations: Vec<Installation>,
    /// Every process that there has been, by its number.
    pub members: Vec<Member>,
}

pub struct Member {
    replica: usize,
    pub installation: Installation,
    pub process: Option<Process>,
    pub born: Millis,
    pub is_frozen: bool,
    pub thawed_at: Millis,
    /// How long its replica stays down once it has exited.
    pub down: Millis,
    /// When etcd was last restored in its life, and when the last of its watches has told it of the outage.
    pub restore: Option<(Millis, Millis)>,
}

impl Fleet {
    pub fn new(seed: u64, installations: &[Installation]) -> Self {
        Self { seed, installations: installations.to_vec(), members: Vec::new() }
    }

    pub fn installations(&self) -> &[Installation] {
        &self.installations
    }

    /// Starts a process for a replica, and says what it is.
    pub fn start(&mut self, replica: usize, now: Millis) -> String {
        let (number, installation) = (self.members.len(), self.installations[replica]);
        let process = Process::start(&format!("process-{number}"), installation, self.seed << 16 ^ number as u64, now);
        let process = Some(process);
        self.members.push(Member {
            replica,
            installation,
            process,
            born: now,
            is_frozen: false,
            thawed_at: now,
            down: 1000,
            restore: None,
        });
        let role = match installation.coordination {
            Coordination::Alone => "",
            Coordination::Election => ", as a candidate for its Lease",
            Coordination::Shards => ", as a shard",
        };
        format!("process {number} of the instance {} starts{role}", installation.instance())
    }

    /// Says how a replica is to start from now on, and returns the process that it has.
    pub fn redeploy(&mut self, replica: usize, coordination: Coordination) -> Option<usize> {
        self.installations[replica].coordination = coordination;
        self.alive().into_iter().find(|number| self.members[*number].replica == replica)
    }

    /// Drops a process, and returns its replica unless it was gone already.
    pub fn end(&mut self, number: usize) -> Option<usize> {
        let member = &mut self.members[number];
        member.process.take().map(|_| member.replica)
    }

    pub fn alive(&self) -> Vec<usize> {
        (0..self.members.len()).filter(|number| self.members[*number].process.is_some()).collect()
    }

    pub fn sender(&self, number: usize, sent_at: Millis, order: u64) -> Sender {
        let member = &self.members[number];
        let restore = member.restore.filter(|(_, told_at)| sent_at > member.thawed_at.max(*told_at));
        Sender {
            process: number,
            installation: member.installation,
            sent_at,
            order,
            informed_since: restore.map_or(member.born, |(restored_at, _)| restored_at + 1),
            has_given_up: false,
        }
    }
}
