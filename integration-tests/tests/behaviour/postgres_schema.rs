//! The `postgres-schema` example, on a real PostgreSQL.

use std::{
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::PathBuf,
    process::Command,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use reconcilia_test::{Checker, Scenario, Subject};

use crate::{checker, support::*};

const SCHEMA: Type = ("examples.reconcilia.dev/v1", "Schema", "schemas");
const NOBODY: u32 = 65534;

struct Postgres {
    server: Option<Process>,
    programs: PathBuf,
    data: tempfile::TempDir,
    is_root: bool,
    port: u16,
    password: String,
}

impl Postgres {
    async fn new() -> Self {
        let data = tempfile::tempdir().unwrap();
        // PostgreSQL refuses to run as root.
        let is_root = data.path().metadata().unwrap().uid() == 0;
        let programs = tokio::task::spawn_blocking(tools::programs::postgresql).await.unwrap().unwrap();
        std::os::unix::fs::chown(data.path(), is_root.then_some(NOBODY), None).unwrap();
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut postgres =
            Self { server: None, programs, data, is_root, port, password: fastrand::u128(..).to_string() };
        std::fs::write(postgres.data.path().join("password"), &postgres.password).unwrap();
        let arguments = [
            "-D",
            "db",
            "-U",
            "admin",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--no-sync",
            "--no-locale",
            "-E",
            "UTF8",
        ];
        output(postgres.command("initdb").args(arguments), "").await.success();
        postgres.start().await;
        postgres
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.programs.join(program));
        command.current_dir(self.data.path());
        if self.is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    async fn start(&mut self) {
        let arguments = ["-D", "db", "-F", "-h", "127.0.0.1", "-k", "", "-p", &self.port.to_string()];
        self.server = Some(Process::start(self.command("postgres").args(arguments)).unwrap());
        until("PostgreSQL is up", async || self.login("admin", &self.password).await.is_ok()).await;
    }

    async fn stop(&mut self) {
        let server = self.server.take().unwrap();
        server.signal("INT").unwrap();
        server.exited().await.unwrap();
    }

    fn flag(&self) -> String {
        format!("--database-url=postgres://admin:{}@127.0.0.1:{}/postgres", self.password, self.port)
    }

    async fn login(&self, user: &str, password: &str) -> Result<tokio_postgres::Client, tokio_postgres::Error> {
        let mut config = tokio_postgres::Config::new();
        let (client, connection) = config
            .host("127.0.0.1")
            .port(self.port)
            .dbname("postgres")
            .user(user)
            .password(password)
            .connect(tokio_postgres::NoTls)
            .await?;
        tokio::spawn(connection);
        Ok(client)
    }

    async fn admin(&self) -> tokio_postgres::Client {
        self.login("admin", &self.password).await.unwrap()
    }

    /// The schemas and roles that did not come with the database.
    async fn made(&self) -> Vec<String> {
        let query = "SELECT 'role ' || rolname FROM pg_roles WHERE oid >= 16384 UNION SELECT 'schema ' || nspname FROM pg_namespace WHERE oid >= 16384 ORDER BY 1";
        self.admin().await.query(query, &[]).await.unwrap().iter().map(|row| row.get(0)).collect()
    }
}

fn password(secret: &Value) -> String {
    String::from_utf8(STANDARD.decode(secret["data"]["password"].as_str().unwrap()).unwrap()).unwrap()
}

#[tokio::test]
async fn a_schema_gets_a_lasting_password_and_outlives_an_outage() {
    let (t, mut postgres, name) = (World::new().await, Postgres::new().await, r#"a"; DROP SCHEMA public; --'\"#);
    let document = json!({"apiVersion": SCHEMA.0, "kind": "Schema", "metadata": {"name": "s", "namespace": t.home}, "spec": {"name": name}});
    let plan = output(&mut t.command("postgres-schema", &["plan", "-f", "-", &postgres.flag()]), &document.to_string())
        .await
        .success();
    assert_has(&plan, &["+ create Secret", "password: (masked)", "+ create schema a\""]);
    assert!(postgres.made().await.is_empty());

    let operator = t.spawn("postgres-schema", &[&postgres.flag()]).await;
    let (schema, secret) = (t.here(SCHEMA, "s").create(document).await, t.here(SECRET, "s"));
    schema.ready().await;
    let first = password(&secret.get().await);
    assert_eq!(postgres.made().await, [format!("role {name}"), format!("schema {name}")]);
    postgres.login(name, &first).await.unwrap().batch_execute("CREATE TABLE t (a int)").await.unwrap();
    assert!(postgres.login(name, "wrong").await.is_err());

    postgres.stop().await;
    schema.force_pass().await;
    schema.unready("cannot connect to the database").await;
    postgres.start().await;
    schema.ready().await;
    assert_eq!(password(&secret.get().await), first);

    secret.delete().await;
    let second = password(&secret.present().await);
    until("the new password works", async || postgres.login(name, &second).await.is_ok()).await;

    postgres.stop().await;
    schema.delete().await;
    schema.unready("cannot delete").await;
    assert!(secret.exists().await);
    postgres.start().await;
    schema.gone().await;
    assert!(postgres.made().await.is_empty() && !secret.exists().await);
    assert!(
        [first, second, postgres.password.clone()].iter().all(|secret| !operator.process.stderr().contains(secret))
    );
}

#[tokio::test]
async fn an_existing_schema_or_role_is_never_taken_over_or_dropped() {
    let (t, postgres) = (World::new().await, Postgres::new().await);
    postgres.admin().await.batch_execute("CREATE SCHEMA theirs; CREATE ROLE somebody").await.unwrap();
    let _operator = t.spawn("postgres-schema", &[&postgres.flag()]).await;
    t.here(SCHEMA, "first").create(json!({"spec": {"name": "taken"}})).await.ready().await;
    for (name, cause) in [
        ("theirs", "is not owned"),
        ("somebody", "is not owned"),
        ("taken", "is not owned"),
        (&"x".repeat(64), "1 to 63 bytes"),
    ] {
        let schema = t.here(SCHEMA, "s").create(json!({"spec": {"name": name}})).await;
        schema.unready(cause).await;
        schema.delete().await;
        schema.gone().await;
    }
    assert_eq!(postgres.made().await, ["role somebody", "role taken", "schema taken", "schema theirs"]);
}

#[tokio::test]
async fn it_survives_a_kill_at_every_write() {
    let (cluster, postgres) = (cluster().await, Postgres::new().await);
    let scenario = Scenario::of::<checker::Schema>().apply(|_| checker::schema(json!({})));
    let subject = Subject::program(example("postgres-schema"), &["run", &postgres.flag()]);
    checker::assert_survives_every_write(Checker::new(cluster, subject, scenario)).await;
    assert_eq!(postgres.made().await, [""; 0]);
}
