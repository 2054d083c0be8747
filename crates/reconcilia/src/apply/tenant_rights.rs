//! Asks the server what a tenant's ServiceAccount may do itself.

use super::owned_objects::OwnedObjects;
use crate::{
    cluster::{ApiError, Sender, Write},
    object::{Address, Key},
    plan::Propagation,
};

pub(super) async fn check_may_get(owned: &OwnedObjects, account: &Key, address: &Address) -> Result<(), ApiError> {
    owned.clusters.get(address.cluster).check_may_get(account, &address.kind, &address.key).await
}

/// It is a dry run, so that admission has its say too.
pub(super) async fn check_may_delete(
    owned: &OwnedObjects,
    account: &Key,
    address: &Address,
    uid: &str,
) -> Result<(), ApiError> {
    let (manager, delete) =
        (owned.identity.manager(), Write::Delete { uid, version: None, propagation: Propagation::Background });
    let sender = Sender { manager: &manager, account: Some(account) };
    owned.clusters.get(address.cluster).dry_run(&address.kind, &address.key, sender, delete).await.map(drop)
}
