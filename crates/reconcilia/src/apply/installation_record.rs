//! Reads and adds to the lists that an installation keeps in its ConfigMap.

use std::collections::BTreeSet;

use anyhow::bail;

use super::{executor::Executor, owned_objects::OwnedObjects};
use crate::{
    cluster::{Query, Write},
    object::{Address, ClusterId, Key, Kind},
    ownership::InstallationRecord,
};

pub(super) async fn read(owned: &OwnedObjects, record: &InstallationRecord) -> anyhow::Result<BTreeSet<String>> {
    let live = owned.clusters.home().get(&Kind::config_maps(), &record.key).await?;
    Ok(live.map(|live| record.read(&live)).transpose()?.unwrap_or_default())
}

/// The same for a command, which may not know the operator's `namespace`.
pub(super) async fn read_from_afar(
    owned: &OwnedObjects,
    record: &InstallationRecord,
    namespace: Option<&str>,
) -> anyhow::Result<BTreeSet<String>> {
    let query = Query { labels: record.selector().to_string(), ..Query::new(&Kind::config_maps(), namespace) };
    let found = match owned.clusters.home().list(&query).await {
        // Then this is the operator's own account, whose namespace is known.
        Err(error) if error.code() == Some(403) => Vec::new(),
        found => found?,
    };
    found.iter().try_fold(BTreeSet::new(), |all, live| Ok(&all | &record.read(live)?))
}

/// Returns the whole list afterwards.
pub(super) async fn add(
    owned: &OwnedObjects,
    (executor, lane): (&dyn Executor, &Key),
    record: &InstallationRecord,
    lines: &BTreeSet<String>,
) -> anyhow::Result<BTreeSet<String>> {
    let address = Address::new(ClusterId::HOME, &Kind::config_maps(), &record.key);
    let manager = owned.identity.manager_for("kinds");
    // Each conflict means that another replica has had its turn.
    for _ in 0..32 {
        let live = owned.clusters.home().get(&address.kind, &address.key).await?;
        let mut stored = live.as_ref().map(|live| record.read(live)).transpose()?.unwrap_or_default();
        if !lines.is_subset(&stored) {
            let mut body = record.body(&(&stored | lines));
            live.iter().for_each(|live| live.guard(&mut body, &live.meta()));
            let write = if live.is_some() { Write::Merge(&body) } else { Write::Create(&body) };
            let written = match executor.write(lane, &address, (&manager).into(), write).await {
                Err(error) if error.is_outdated() => continue,
                answer => answer?.stored(),
            };
            stored = written.map(|written| record.read(&written)).transpose()?.unwrap_or_default();
        }
        if !lines.is_subset(&stored) {
            bail!("the server did not keep our data in {address}; does a webhook or a policy undo that?");
        }
        return Ok(stored);
    }
    bail!("cannot write {address}: it keeps changing")
}
