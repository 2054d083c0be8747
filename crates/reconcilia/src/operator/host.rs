//! What an operator runs in.

use crate::{cluster::Server, environment::Environment, runtime::Isolation};

pub(super) enum Host {
    /// Its own program. The Lease has a client of its own, on the reserved thread.
    Program(Box<Server>),
    /// Another program. The Lease shares the author's client, whose connections the author's tokio runtime serves.
    Embedded,
    /// The simulator, where all runs on one thread, and time and chance are given.
    #[cfg(feature = "__simulator")]
    Simulator(Environment),
}

impl Host {
    pub fn environment(&self) -> Environment {
        match self {
            Self::Program(_) | Self::Embedded => Environment::system(),
            #[cfg(feature = "__simulator")]
            Self::Simulator(environment) => environment.clone(),
        }
    }

    pub fn isolation(&self, has_lease: bool) -> Isolation {
        if has_lease && matches!(self, Self::Embedded) { Isolation::BlockingThreads } else { Isolation::None }
    }
}
