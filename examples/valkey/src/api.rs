//! The Valkey kind, and the names of the nodes that handlers read.

use k8s_openapi::{
    api::{
        apps::v1::StatefulSet,
        core::v1::{PersistentVolumeClaim, Secret},
    },
    apimachinery::pkg::api::resource::Quantity,
};
use reconcilia::{Run, prelude::*};

/// A Valkey leader and its replicas. The Service of its name leads to the leader.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(group = "examples.reconcilia.dev", version = "v1", kind = "Valkey", namespaced, status = "ValkeyStatus")]
#[serde(rename_all = "camelCase")]
pub struct ValkeySpec {
    /// An image with `valkey-server`, `valkey-cli` and `sh`.
    pub image: String,
    /// How many members there are, the leader included.
    #[serde(default = "one")]
    #[schemars(range(min = 0, max = 100))]
    pub replicas: i32,
    /// The size of each member's claim. It can only grow. Without it, a member's data goes with its Pod.
    pub storage: Option<Quantity>,
    /// Whether the password, the data and the backups outlast this Valkey, for a namesake to take over.
    #[serde(default)]
    pub retain: bool,
    /// When to take a backup, as a cron schedule in UTC. The last seven are kept.
    pub backup_schedule: Option<String>,
}

pub fn one() -> i32 {
    1
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ValkeyStatus {
    /// The Pod that takes writes.
    pub leader: Option<String>,
    /// The file of the last backup that has succeeded, in the claim NAME-backups.
    pub last_backup: Option<String>,
}

pub type Cx = Context<Valkey>;

/// The password of the user `admin`, with which members replicate and the operator manages them. It stays the same while
/// the clients' password is rotated.
pub const ADMIN: NodeName<Secret> = NodeName::new("admin");
pub const MEMBERS: NodeName<StatefulSet> = NodeName::new("members");
pub const BACKUPS: NodeName<PersistentVolumeClaim> = NodeName::new("backups");
pub const BACKUP: NodeName<Run> = NodeName::new("backup");

pub const PORT: u16 = 6379;
/// The label that is `leader` on the leader's Pod.
pub const ROLE: &str = "examples.reconcilia.dev/role";
