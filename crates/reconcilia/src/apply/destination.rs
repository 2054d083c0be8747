//! Where, and with whose rights, a node writes for one primary.

use anyhow::anyhow;

use super::{
    declaration::NodeSpec,
    hook::{Env, Test},
};
use crate::{
    failure::{Retry, guarded},
    object::{Key, check_dns_subdomain},
};

pub(super) enum Destination {
    /// The primary's cluster, as the operator.
    Home,
    /// The same, as this ServiceAccount.
    Account(Key),
    /// The cluster that the Secret of this name registers, with its credentials.
    Cluster(String),
}

impl Destination {
    /// A node that is declared to write as an account never does as the operator.
    pub fn of(node: &NodeSpec, env: &Env, primary: &Key) -> anyhow::Result<Self> {
        let name = |what: &str, test: Option<&Test<Env, Option<String>>>| {
            let name = test.map_or(Ok(None), |test| guarded(|| test(env)))?;
            name.iter()
                .try_for_each(|name| check_dns_subdomain(what, name))
                .map_err(|why| Retry::never(anyhow!(why)))?;
            anyhow::Ok(name)
        };
        let refuse = |why: &str| Err(Retry::never(anyhow!("{why}, so nothing is written")));
        match (name("ServiceAccount", node.account.as_ref())?, name("cluster's Secret", node.cluster())?) {
            (Some(_), Some(_)) => refuse("it names both a ServiceAccount and a cluster"),
            (Some(account), None) => match primary.namespace() {
                Some(namespace) => Ok(Self::Account(Key::new(namespace, &account))),
                None => refuse("a primary without a namespace has no ServiceAccount"),
            },
            (None, Some(secret)) => Ok(Self::Cluster(secret)),
            (None, None) if node.account.is_none() => Ok(Self::Home),
            (None, None) if node.cluster().is_none() => refuse("it names no ServiceAccount"),
            (None, None) => refuse("it names neither a ServiceAccount nor a cluster"),
        }
    }
}
