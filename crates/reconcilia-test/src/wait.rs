//! Waiting on conditions.

use std::time::{Duration, Instant};

use anyhow::anyhow;
use serde_json::Value;

pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// Asks `condition` until it says `true`. An error counts as `false`, and the last one is shown after a minute.
pub async fn eventually<F: Future<Output = anyhow::Result<bool>>>(
    what: &str,
    condition: impl Fn() -> F,
) -> anyhow::Result<()> {
    let (began, mut pause) = (Instant::now(), Duration::from_millis(5));
    loop {
        match condition().await {
            Ok(true) => return Ok(()),
            last if began.elapsed() > PATIENCE => {
                return Err(last
                    .err()
                    .unwrap_or_else(|| anyhow!("it is not so"))
                    .context(format!("waited in vain until {what}")));
            }
            _ => tokio::time::sleep(pause).await,
        }
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

/// Whether an object's `Ready` condition is true for its current generation.
///
/// It takes JSON, since a typed status drops the runtime's conditions. [`Cluster::ready`](crate::Cluster::ready) waits for it.
pub fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| {
        it["type"] == "Ready" && it["status"] == "True" && it["observedGeneration"] == object["metadata"]["generation"]
    })
}
