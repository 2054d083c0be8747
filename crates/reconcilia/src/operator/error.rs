//! Why an operator could not start, or had to stop.

/// Why an operator could not start, or had to stop.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Its declaration or its options have a mistake.
    #[error("{0}")]
    Setup(String),
    /// The API server cannot be reached, or refuses the credentials.
    #[error("{0}")]
    Connect(String),
    /// It was asked to check its permissions, and lacks these.
    #[error("the operator may not {0}; apply the RBAC that `manifests` prints")]
    Forbidden(String),
    /// The address for probes and metrics, or for webhooks, cannot be listened on.
    #[error("{0}")]
    Listen(String),
    /// It could not renew its lease. It has stopped all work, and the process should exit.
    #[error("lost the lease {0}")]
    LostLease(String),
}

impl Error {
    /// Names the server in an error of the connection.
    pub(super) fn at(self, config: &kube::Config) -> Self {
        match self {
            Self::Connect(why) => Self::Connect(format!("{why} (the server is {})", config.cluster_url)),
            other => other,
        }
    }
}
