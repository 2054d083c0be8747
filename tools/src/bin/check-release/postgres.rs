//! A PostgreSQL server on loopback, for the `postgres-schema` example.

use std::{
    net::TcpListener,
    os::unix::{fs::MetadataExt, process::CommandExt},
    process::Command,
};

use anyhow::ensure;
use reconcilia_test::{Process, eventually};
use tempfile::TempDir;
use tokio_postgres::{Client, Config, NoTls};

const NOBODY: u32 = 65534;

pub struct Postgres {
    _server: Process,
    _data: TempDir,
    port: u16,
    password: String,
}

impl Postgres {
    pub async fn start() -> anyhow::Result<Self> {
        let postgres = tokio::task::spawn_blocking(Self::spawn).await??;
        eventually("PostgreSQL is up", async || postgres.made().await.map(|_| true)).await?;
        Ok(postgres)
    }

    fn spawn() -> anyhow::Result<Self> {
        let data = tempfile::tempdir()?;
        // PostgreSQL refuses to run as root.
        let is_root = data.path().metadata()?.uid() == 0;
        let programs = tools::programs::postgresql()?;
        std::os::unix::fs::chown(data.path(), is_root.then_some(NOBODY), None)?;
        let command = |program: &str| {
            let mut command = Command::new(programs.join(program));
            command.current_dir(data.path()).args(["-D", "db"]);
            if is_root {
                command.uid(NOBODY).gid(NOBODY);
            }
            command
        };

        let password = fastrand::u128(..).to_string();
        std::fs::write(data.path().join("password"), &password)?;
        let flags = ["-U", "admin", "--pwfile=password", "--auth=scram-sha-256", "--no-sync", "--no-locale", "-EUTF8"];
        let made = command("initdb").args(flags).output()?;
        ensure!(made.status.success(), "initdb failed: {}", String::from_utf8_lossy(&made.stderr));
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let flags = ["-F", "-h", "127.0.0.1", "-k", "", "-p", &port.to_string()];
        Ok(Self { _server: Process::start(command("postgres").args(flags))?, _data: data, port, password })
    }

    pub fn url(&self) -> String {
        format!("postgres://admin:{}@127.0.0.1:{}/postgres", self.password, self.port)
    }

    pub async fn login(&self, user: &str, password: &[u8]) -> anyhow::Result<Client> {
        let mut config = Config::new();
        config.host("127.0.0.1").port(self.port).dbname("postgres").user(user).password(password);
        let (client, connection) = config.connect(NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    /// Lists the roles and schemas that did not come with the database.
    pub async fn made(&self) -> anyhow::Result<Vec<String>> {
        let query = "SELECT 'role ' || rolname FROM pg_roles WHERE oid >= 16384 \
                     UNION SELECT 'schema ' || nspname FROM pg_namespace WHERE oid >= 16384 ORDER BY 1";
        let rows = self.login("admin", self.password.as_bytes()).await?.query(query, &[]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }
}
