//! Where Leases are written, so that no handler can hold them up.

use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use tracing::instrument::WithSubscriber;

use super::{error::Error, host::Host, reserved_thread::ReservedThread};
use crate::cluster::{Protocol, connect};

/// A tokio runtime, and a client whose connections it serves.
pub(super) struct LeaseRuntime {
    runtime: Handle,
    client: kube::Client,
}

impl LeaseRuntime {
    pub fn new(shared: &kube::Client, host: &Host, reserved: Option<&ReservedThread>) -> Result<Self, Error> {
        let (Host::Program(server), Some(reserved)) = (host, reserved) else {
            return Ok(Self { runtime: Handle::current(), client: shared.clone() });
        };
        let _entered = reserved.runtime.enter();
        // A Lease cannot wait for HTTP/2's pings to find a dead connection.
        let client = connect(server, Protocol::Http1).map_err(|error| Error::Connect(format!("{error:#}")))?;
        Ok(Self { runtime: reserved.runtime.clone(), client })
    }

    /// The watches that `make` starts run there.
    pub fn with_client<T>(&self, make: impl FnOnce(kube::Client) -> T) -> T {
        let _entered = self.runtime.enter();
        make(self.client.clone())
    }

    pub fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> AbortOnDropHandle<T> {
        AbortOnDropHandle::new(self.runtime.spawn(task.with_current_subscriber()))
    }
}
