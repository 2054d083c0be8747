//! The schemas of custom kinds, from the OpenAPI documents that every account may read.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

use super::{
    client::Client,
    discovery::document,
    error::{ApiError, Cause},
};
use crate::{
    json::items,
    object::{Kind, version_path},
    plan::Schema,
};

/// How long a change to a CRD may go unnoticed.
const LIFETIME: Duration = Duration::from_secs(300);

/// By kind and API version. No other lock is taken under this one.
#[derive(Default)]
pub(super) struct Schemas(Mutex<BTreeMap<String, Fetched>>);

struct Fetched {
    schema: Arc<Schema>,
    at: Instant,
}

impl Schemas {
    pub async fn of(&self, client: &Client, kind: &Kind) -> Result<Arc<Schema>, ApiError> {
        let name = format!("{kind} in {}", kind.api_version());
        if let Some(known) = self.0.lock().get(&name).filter(|known| known.at.elapsed() < LIFETIME) {
            return Ok(known.schema.clone());
        }
        let action = format!("read the schema of {name}, which tells where null is a value");
        let schema = Arc::new(fetch(client, kind).await.map_err(|cause| ApiError { action, cause })?);
        self.0.lock().insert(name, Fetched { schema: schema.clone(), at: Instant::now() });
        Ok(schema)
    }
}

async fn fetch(client: &Client, kind: &Kind) -> Result<Schema, Cause> {
    let document = match document::<Value>(client, format!("/openapi/v3{}", version_path(kind.api_version()))).await {
        // An operator that may not read it goes on as one that knows of no free-form JSON.
        Err(Cause::Refused(refusal)) if refusal.code == 403 => return Ok(Schema::default()),
        document => document?.unwrap_or_default(),
    };
    let is_it = |schema: &&Value| {
        let kinds = items(&schema["x-kubernetes-group-version-kind"]);
        kinds.iter().any(|it| it["group"] == kind.group() && it["kind"] == kind.name())
    };
    let mut schemas = document["components"]["schemas"].as_object().into_iter().flat_map(|schemas| schemas.values());
    let schema = schemas.find(is_it).ok_or_else(|| Cause::Unanswered("the server has not published it yet".into()))?;
    Schema::deserialize(schema).map_err(|error| Cause::garbled(&error))
}
