//! A schema and its role, as one external thing. The tag is the comment on both.

use std::time::Duration;

use anyhow::Context;
use postgres_protocol::{
    escape::{escape_identifier, escape_literal},
    password::scram_sha_256,
};
use reconcilia::{Claim, External, Found, prelude::*};
use tokio_postgres::{Client, Config, NoTls};

#[derive(Clone)]
pub struct Database(Config);

pub struct Login {
    pub password: Vec<u8>,
    /// The Secret's resourceVersion. The role remembers it, since a password cannot be read back.
    pub version: String,
}

#[derive(Deserialize, Serialize)]
pub struct State {
    has_role: bool,
    has_schema: bool,
    version: Option<String>,
}

impl Database {
    pub fn new(url: &str) -> anyhow::Result<Self> {
        // The parser's message may quote the password.
        let mut config: Config =
            url.parse().ok().context("DATABASE_URL is not like postgres://user:password@host/database")?;
        config.connect_timeout(Duration::from_secs(5));
        Ok(Self(config))
    }

    async fn connect(&self) -> anyhow::Result<Client> {
        let (client, connection) = self.0.connect(NoTls).await.context("cannot connect to the database")?;
        tokio::spawn(connection);
        Ok(client)
    }

    /// Statements that are sent together are one transaction, so nothing is ever left without its tag.
    async fn execute(&self, statements: &[String]) -> anyhow::Result<()> {
        Ok(self.connect().await?.batch_execute(&statements.join("; ")).await?)
    }

    async fn state(&self, claim: &Claim) -> anyhow::Result<(State, Option<String>)> {
        const QUERY: &str = "
            SELECT r.oid IS NOT NULL, n.oid IS NOT NULL,
                   shobj_description(r.oid, 'pg_authid'), obj_description(n.oid, 'pg_namespace'),
                   (SELECT split_part(s, '=', 2) FROM unnest(r.rolconfig) s WHERE s LIKE 'reconcilia.secret=%')
            FROM (SELECT $1::text AS name) wanted
            LEFT JOIN pg_roles r ON r.rolname = wanted.name
            LEFT JOIN pg_namespace n ON n.nspname = wanted.name";
        let row = self.connect().await?.query_one(QUERY, &[&claim.name()]).await?;
        let state = State { has_role: row.try_get(0)?, has_schema: row.try_get(1)?, version: row.try_get(4)? };
        let (role_tag, schema_tag): (Option<String>, Option<String>) = (row.try_get(2)?, row.try_get(3)?);
        // If either is a stranger's, both are left alone.
        let agree = role_tag == schema_tag || !state.has_role || !state.has_schema;
        Ok((state, role_tag.or(schema_tag).filter(|_| agree)))
    }

    /// Makes what `had` lacks. A plain CREATE fails on what somebody else has made meanwhile.
    async fn complete(&self, claim: &Claim, login: &Login, had: &State) -> anyhow::Result<State> {
        let name = escape_identifier(claim.name());
        let mut statements = Vec::from_iter((!had.has_role).then(|| format!("CREATE ROLE {name} LOGIN")));
        statements.extend((!had.has_schema).then(|| format!("CREATE SCHEMA {name} AUTHORIZATION {name}")));
        statements.push(format!("ALTER ROLE {name} PASSWORD {}", escape_literal(&scram_sha_256(&login.password))));
        statements.push(format!("ALTER ROLE {name} SET reconcilia.secret = {}", escape_literal(&login.version)));
        let state = State { has_role: true, has_schema: true, version: Some(login.version.clone()) };
        self.execute(&[statements, tagging(claim, &state)].concat()).await?;
        Ok(state)
    }
}

fn tagging(claim: &Claim, state: &State) -> Vec<String> {
    let (name, tag) = (escape_identifier(claim.name()), escape_literal(&claim.tag()));
    let parts = [("ROLE", state.has_role), ("SCHEMA", state.has_schema)].into_iter().filter(|(_, exists)| *exists);
    parts.map(|(part, _)| format!("COMMENT ON {part} {name} IS {tag}")).collect()
}

impl External for Database {
    type Spec = Login;
    type State = State;

    async fn observe(&self, claim: &Claim) -> anyhow::Result<Option<Found<State>>> {
        let (state, tag) = self.state(claim).await?;
        Ok((state.has_role || state.has_schema).then(|| Found::new(state).tag(tag)))
    }

    async fn create(&self, claim: &Claim, login: &Login) -> anyhow::Result<Found<State>> {
        Ok(Found::new(self.complete(claim, login, &State { has_role: false, has_schema: false, version: None }).await?))
    }

    fn differs(&self, login: &Login, state: &State) -> bool {
        !state.has_schema || state.version.as_ref() != Some(&login.version)
    }

    async fn update(&self, claim: &Claim, login: &Login, state: &State) -> anyhow::Result<State> {
        self.complete(claim, login, state).await
    }

    async fn retag(&self, claim: &Claim) -> anyhow::Result<()> {
        self.execute(&tagging(claim, &self.state(claim).await?.0)).await
    }

    async fn delete(&self, claim: &Claim) -> anyhow::Result<()> {
        let name = escape_identifier(claim.name());
        self.execute(&[format!("DROP SCHEMA IF EXISTS {name} CASCADE"), format!("DROP ROLE IF EXISTS {name}")]).await
    }
}
