//! An operator inside the test's process.

use reconcilia::{Error, Operator, Options};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

/// An operator at work. Dropping this ends it as a crash would.
#[must_use = "the operator ends when this is dropped"]
pub struct Running {
    task: AbortOnDropHandle<Result<(), Error>>,
    shutdown: CancellationToken,
}

impl Running {
    /// Runs `operator` on the current runtime.
    pub fn start(operator: Operator, client: kube::Client, options: Options) -> Self {
        let shutdown = CancellationToken::new();
        let run = operator.run(client, options, shutdown.clone().cancelled_owned());
        let task = tokio::spawn(async { run.await.inspect_err(|error| eprintln!("the operator ended: {error}")) });
        Self { task: AbortOnDropHandle::new(task), shutdown }
    }

    /// Shuts it down as SIGTERM would, and returns how it ended.
    pub async fn stop(self) -> anyhow::Result<()> {
        self.shutdown.cancel();
        self.ended().await
    }

    /// Waits for it to end by itself.
    pub async fn ended(self) -> anyhow::Result<()> {
        Ok(self.task.await??)
    }

    /// Ends it at once, and waits until it has.
    pub async fn kill(self) {
        self.task.abort();
        let _ = self.task.await;
    }
}
