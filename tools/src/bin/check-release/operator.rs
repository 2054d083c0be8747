//! An operator's process, and what it has asked of the API server.

use std::process::Command;

use anyhow::{anyhow, ensure};
use reconcilia_test::{Process, Proxy, Request, eventually};
use tools::probes::{fetch, sum};

pub struct Operator {
    pub process: Process,
    proxy: Proxy,
}

impl Operator {
    /// Returns once the operator is ready, as a leader or as a standby.
    pub async fn start(command: &mut Command, proxy: Proxy) -> anyhow::Result<Self> {
        let operator = Self { process: Process::start(command)?, proxy };
        operator
            .during(eventually("it is ready", async || fetch(&operator.process, "/readyz").await.map(|_| true)))
            .await?;
        Ok(operator)
    }

    /// Runs `work`, and gives up as soon as the operator ends or is denied something. A failure shows its log.
    pub async fn during<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        let is_broken = async || Ok(self.process.status().is_some() || self.check_permissions().is_err());
        let broken = async { while eventually("it breaks", is_broken).await.is_err() {} };
        let result = tokio::select! {
            biased;
            () = broken => Err(anyhow!("the operator ended")),
            result = work => result,
        };
        self.with_log(self.check_permissions().and(result))
    }

    /// Shuts it down as the kubelet would. After this, its record of requests is complete.
    pub async fn stop(&self) -> anyhow::Result<()> {
        self.process.signal("TERM")?;
        let status = self.with_log(self.process.exited().await)?;
        self.with_log(self.check_permissions())?;
        ensure!(status.success(), "the operator ended with {status}. Its log:\n{}", self.process.stderr());
        Ok(())
    }

    /// Waits until so many passes have succeeded and no work is left, and fails if they wrote anything.
    pub async fn passes_without_writing(&self, passes: usize) -> anyhow::Result<()> {
        let has_passed = async || {
            if self.check_no_writes().is_err() {
                return Ok(true);
            }
            let metrics = fetch(&self.process, "/metrics").await?;
            let has_succeeded = |sample: &str| sample.contains(r#""success""#) || sample.contains(r#""requeue_after""#);
            Ok(sum(&metrics, "controller_runtime_reconcile_total", has_succeeded)? >= passes as f64
                && sum(&metrics, "workqueue_depth", |_| true)? == 0.0
                && sum(&metrics, "controller_runtime_active_workers", |_| true)? == 0.0)
        };
        self.during(eventually(&format!("{passes} passes have succeeded"), has_passed)).await?;
        self.with_log(self.check_no_writes())
    }

    /// Only the Lease may be written. A write that was refused or that changed nothing counts too, and so does an Event.
    pub fn check_no_writes(&self) -> anyhow::Result<()> {
        let writes = self.requests(|request| request.is_write() && request.resource != "leases");
        ensure!(writes.is_empty(), "it should have written nothing, but sent {}", writes.join(", "));
        Ok(())
    }

    fn check_permissions(&self) -> anyhow::Result<()> {
        let denied = self.requests(|request| request.code == Some(403));
        ensure!(denied.is_empty(), "the release's RBAC does not allow {}", denied.join(", "));
        Ok(())
    }

    fn requests(&self, select: impl Fn(&Request) -> bool) -> Vec<String> {
        self.proxy.requests().into_iter().filter(select).map(|request| request.to_string()).collect()
    }

    fn with_log<T>(&self, result: anyhow::Result<T>) -> anyhow::Result<T> {
        result.map_err(|error| anyhow!("{error:#}. The operator's log:\n{}", self.process.stderr()))
    }
}
