//! What an operator runs in.

use crate::{
    cluster::{Dialer, Server},
    environment::Environment,
    runtime::Isolation,
};

pub(super) enum Host {
    /// Its own program. The Lease has a client of its own, on the reserved thread.
    Program(Box<Server>),
    /// Another program. The Lease shares the author's client, whose connections the author's tokio runtime serves.
    Embedded,
    /// The simulator, where all runs on one thread, and time and chance are given.
    #[cfg(feature = "__simulator")]
    Simulator(Environment, Dialer),
}

impl Host {
    pub fn environment(&self) -> Environment {
        match self {
            Self::Program(_) | Self::Embedded => Environment::system(),
            #[cfg(feature = "__simulator")]
            Self::Simulator(environment, _) => environment.clone(),
        }
    }

    /// How it connects to the clusters that Secrets register.
    pub fn dialer(&self, operator: &str) -> Dialer {
        match self {
            Self::Program(_) | Self::Embedded => Dialer::direct(operator),
            #[cfg(feature = "__simulator")]
            Self::Simulator(_, dialer) => dialer.clone(),
        }
    }

    pub fn isolation(&self, has_lease: bool) -> Isolation {
        if has_lease && matches!(self, Self::Embedded) { Isolation::BlockingThreads } else { Isolation::None }
    }
}
