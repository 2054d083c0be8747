//! The Leases of the members and the buckets, as one member sees and writes them.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};

use super::roster::{Names, SHARDS_OF};
use crate::{
    cluster::ApiError,
    object::{Key, Object},
    operator::{
        lease::{LeaseApi, LeaseTimes},
        options::Options,
    },
    runtime::Shared,
    signal::Signal,
};

pub(super) struct Leases {
    pub api: LeaseApi,
    pub changed: Signal,
    pub names: Names,
    pub times: LeaseTimes,
    /// This process, as the Leases name it.
    pub identity: String,
}

impl Leases {
    /// The watch runs on the tokio runtime that this is called in.
    pub fn new(client: kube::Client, shared: &Shared, options: &Options) -> Self {
        let (api, changed) = (LeaseApi::new(client, shared, None), Signal::default());
        let raised = changed.clone();
        api.cache.listen(move |_| raised.raise());
        let operator = shared.identity.operator.clone();
        Self {
            names: Names { installation: options.installation(&operator), operator },
            times: LeaseTimes(options.lease_duration),
            identity: api.new_identity(),
            api,
            changed,
        }
    }

    pub fn own_name(&self) -> String {
        self.names.member(&self.identity)
    }

    pub fn own_key(&self) -> Key {
        self.api.key(&self.own_name())
    }

    pub fn jitter(&self, most: Duration) -> Duration {
        self.api.clusters.settings.environment.jitter(most)
    }

    /// Patches this very `state`, or creates the Lease with our label if there is none.
    pub async fn write(
        &self,
        name: &str,
        state: Option<&Object>,
        mut body: Value,
    ) -> Result<Option<Arc<Object>>, ApiError> {
        if state.is_none() {
            body["metadata"]["labels"] = json!({SHARDS_OF: self.names.operator});
        }
        self.api.write(name, state, body).await
    }
}
