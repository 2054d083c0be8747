//! Keeps a schema and a role in PostgreSQL for each Schema, and the role's password in a Secret.

mod database;

use std::{process::ExitCode, time::Duration};

use anyhow::{Context as _, anyhow};
use k8s_openapi::api::core::v1::Secret;
use reconcilia::prelude::*;
use ring::digest::{SHA256, digest};

use self::database::{Database, Login};

/// A schema in the shared database, and a role that owns it.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "examples.reconcilia.dev", version = "v1", kind = "Schema", namespaced)]
struct SchemaSpec {
    /// The name of the schema and the role. By default, namespace_name. Changing it drops the old schema.
    name: Option<String>,
}

/// PostgreSQL cuts a longer name short without an error, so that two names could become one.
const LONGEST_NAME: usize = 63;
const CREDENTIALS: NodeName<Secret> = NodeName::new("credentials");

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Schema {
    fn name_in_database(&self) -> anyhow::Result<String> {
        let default = format!("{}_{}", self.namespace().unwrap_or_default(), self.name_any());
        match &self.spec.name {
            None if default.len() <= LONGEST_NAME => Ok(default),
            None => Ok(format!("{}_{}", &default[..46], hex(&digest(&SHA256, default.as_bytes()).as_ref()[..8]))),
            Some(name) if (1..=LONGEST_NAME).contains(&name.len()) && !name.contains('\0') => Ok(name.clone()),
            Some(name) => Err(Retry::never(anyhow!("spec.name {name:?} must be 1 to {LONGEST_NAME} bytes of text"))),
        }
    }
}

struct Schemas(Database);

impl Reconciler for Schemas {
    type Primary = Schema;

    fn dependents(&self, flow: &Workflow<Self>) {
        let credentials = flow.one_with(CREDENTIALS, Self::credentials).ignore("/data/password");
        flow.external("schema", self.0.clone(), Self::schema).after(credentials).poll(Duration::from_secs(60));
    }

    fn setup(&self, setup: &mut Setup<Self>) {
        // Nothing tells us when the database is back.
        setup.backoff(Duration::from_millis(100), Duration::from_secs(10));
    }
}

impl Schemas {
    async fn credentials(&self, schema: &Schema, _: &Context<Schema>) -> anyhow::Result<Secret> {
        let random: [u8; 24] =
            ring::rand::generate(&ring::rand::SystemRandom::new()).map_err(|_| anyhow!("no randomness"))?.expose();
        let name = schema.name_in_database()?;
        let data = [("username", name.clone()), ("schema", name), ("password", hex(&random))];
        Ok(Secret { string_data: Some(data.map(|(key, value)| (key.into(), value)).into()), ..Secret::default() })
    }

    async fn schema(&self, schema: &Schema, cx: &Context<Schema>) -> anyhow::Result<Vec<(String, Login)>> {
        let secret = cx.live(CREDENTIALS)?;
        let version = secret.resource_version().unwrap_or_default();
        let password = secret.data.and_then(|mut data| data.remove("password"));
        let password = password.context("the Secret has no password; delete it to get a new one")?.0;
        Ok(vec![(schema.name_in_database()?, Login { password, version })])
    }
}

#[derive(clap::Args, Default)]
struct Flags {
    /// The database, as a superuser
    #[arg(long, env = "DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: String,
}

#[tokio::main]
async fn main() -> ExitCode {
    let operator = Operator::new("postgres-schema").crd::<Schema>().local_dependents().deployment(|deployment| {
        let url = serde_json::json!([{"name": "DATABASE_URL", "valueFrom": {"secretKeyRef": {"name": "database", "key": "url"}}}]);
        for container in deployment.spec.template.spec.iter_mut().flat_map(|pod| &mut pod.containers) {
            container.env = serde_json::from_value(url.clone()).ok();
        }
    });
    operator
        .main_with(|operator, flags: Flags| Ok(operator.reconcile(Schemas(Database::new(&flags.database_url)?))))
        .await
}
