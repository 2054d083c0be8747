//! A fresh control plane with an audit log, one contender, and the means to measure it.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{BufRead, BufReader},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::Context;
use futures::{
    AsyncBufReadExt, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Client, Config, config::Kubeconfig};
use reconcilia_test::{Cluster, Process};
use serde_json::{Value, json};

pub const MIRRORS: &str = "/apis/examples.reconcilia.dev/v1/namespaces/home/mirrors";
pub const TARGETS: [&str; 3] = ["a", "b", "c"];
const DRIVER: &str = "bench-driver";
/// How long a watch may show nothing.
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Arena {
    operator: Option<Process>,
    pub command: Vec<String>,
    client: Client,
    audit: BufReader<File>,
    pub cluster: Cluster,
    _folder: tempfile::TempDir,
}

impl Arena {
    pub async fn new(crds: &[CustomResourceDefinition], command: Vec<String>) -> anyhow::Result<Self> {
        let folder = tempfile::tempdir()?;
        let (policy, log) = (folder.path().join("policy.json"), folder.path().join("audit.log"));
        let rule = json!({"level": "Metadata", "users": ["admin"], "omitStages": ["RequestReceived"]});
        fs::write(&policy, json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}).to_string())?;
        let flags = [
            format!("--audit-policy-file={}", policy.display()),
            format!("--audit-log-path={}", log.display()),
            "--audit-log-maxsize=100000".into(),
        ];
        let cluster = Cluster::start(&flags).await?;
        cluster.install(crds).await?;
        let mut config =
            Config::from_custom_kubeconfig(Kubeconfig::read_from(cluster.kubeconfig())?, &Default::default()).await?;
        config.headers.push((http::header::USER_AGENT, DRIVER.parse()?));
        let audit = BufReader::new(File::open(log)?);
        let mut arena = Self { operator: None, command, client: config.try_into()?, audit, cluster, _folder: folder };
        for name in TARGETS.iter().chain(&["home"]) {
            arena.call("POST", "/api/v1/namespaces", json!({"metadata": {"name": name}})).await?;
        }
        arena.requests()?;
        Ok(arena)
    }

    pub async fn call(&self, method: &str, path: &str, body: Value) -> anyhow::Result<Value> {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        Ok(self
            .client
            .request(http::Request::builder().method(method).uri(path).header("content-type", content_type).body(body)?)
            .await?)
    }

    /// Makes `count` calls, `width` at a time.
    pub async fn each<T>(
        &self,
        count: usize,
        width: usize,
        call: impl AsyncFn(usize) -> anyhow::Result<T>,
    ) -> anyhow::Result<()> {
        stream::iter(0..count).map(|number| call(number)).buffer_unordered(width).try_for_each(async |_| Ok(())).await
    }

    /// Watches `path` from now on. The future ends with the time at which `count` different names have passed `test`.
    pub async fn watch<T: Fn(&str, &Value) -> bool>(
        &self,
        path: &str,
        count: usize,
        test: T,
    ) -> anyhow::Result<impl Future<Output = anyhow::Result<Instant>> + use<T>> {
        let separator = if path.contains('?') { '&' } else { '?' };
        let listed = self.call("GET", &format!("{path}{separator}limit=1"), Value::Null).await?;
        let mut version = version_of(&listed)?;
        let (client, url) = (self.client.clone(), format!("{path}{separator}watch=true&resourceVersion="));
        let mut lines = open_watch(&client, format!("{url}{version}")).await?;
        Ok(async move {
            let mut passed = BTreeSet::new();
            while passed.len() < count {
                let next = async {
                    loop {
                        match lines.next().await {
                            Some(line) => return anyhow::Ok(line),
                            // The server may end a watch at any time.
                            None => lines = open_watch(&client, format!("{url}{version}")).await?,
                        }
                    }
                };
                let line = tokio::time::timeout(PATIENCE, next).await;
                let line = line.with_context(|| format!("only {} of {count} objects got there", passed.len()))??;
                let event: Value = serde_json::from_str(&line?)?;
                let (change, object) = (event["type"].as_str().context("an event has no type")?, &event["object"]);
                let name = object["metadata"]["name"].as_str().with_context(|| format!("the watch failed: {event}"))?;
                version = version_of(object)?;
                if test(change, object) {
                    passed.insert(name.to_owned());
                }
            }
            Ok(Instant::now())
        })
    }

    /// Kills the contender if it runs, and starts it.
    pub fn start(&mut self) -> anyhow::Result<Instant> {
        self.operator = None;
        let began = Instant::now();
        self.operator = Some(Process::start(
            Command::new(&self.command[0]).args(&self.command[1..]).env("KUBECONFIG", self.cluster.kubeconfig()),
        )?);
        Ok(began)
    }

    /// The contender's requests since this was last asked. A watch is not counted.
    pub fn requests(&mut self) -> anyhow::Result<usize> {
        let lines = (&mut self.audit).lines().collect::<Result<Vec<_>, _>>()?;
        Ok(lines
            .iter()
            .filter(|line| {
                line.contains(r#""stage":"ResponseComplete""#)
                    && !line.contains(DRIVER)
                    && !line.contains(r#""verb":"watch""#)
            })
            .count())
    }

    /// Waits until the contender has neither sent a request nor been busy for a second, and returns its requests.
    pub async fn settle(&mut self) -> anyhow::Result<f64> {
        let mut total = self.requests()?;
        loop {
            let before = self.cpu()?;
            tokio::time::sleep(Duration::from_secs(1)).await;
            match self.requests()? {
                0 if self.cpu()? - before < 0.05 => return Ok(total as f64),
                more => total += more,
            }
        }
    }

    fn running(&self) -> anyhow::Result<&Process> {
        self.operator.as_ref().context("no contender runs")
    }

    /// User and system time, in seconds. The kernel counts them in hundredths.
    pub fn cpu(&self) -> anyhow::Result<f64> {
        let stat = proc(self.running()?, "stat")?;
        let fields = Vec::from_iter(stat.rsplit_once(')').context("stat names no program")?.1.split_whitespace());
        let times = fields.get(11..13).context("stat has no CPU times")?;
        times.iter().map(|ticks| Ok(ticks.parse::<f64>()? / 100.0)).sum()
    }

    pub fn memory(&self, field: &str) -> anyhow::Result<f64> {
        memory_of(self.running()?, field)
    }
}

async fn open_watch(client: &Client, url: String) -> anyhow::Result<BoxStream<'static, std::io::Result<String>>> {
    Ok(client.request_stream(http::Request::get(url).body(Vec::new())?).await?.lines().boxed())
}

fn version_of(object: &Value) -> anyhow::Result<String> {
    Ok(object["metadata"]["resourceVersion"].as_str().context("an answer has no version")?.into())
}

fn proc(process: &Process, file: &str) -> anyhow::Result<String> {
    anyhow::ensure!(process.status().is_none(), "the contender ended:\n{}", process.stderr());
    Ok(fs::read_to_string(format!("/proc/{}/{file}", process.id()))?)
}

/// `VmRSS`, its peak `VmHWM`, or `RssAnon`, the part that no file backs. In MiB.
pub fn memory_of(process: &Process, field: &str) -> anyhow::Result<f64> {
    let status = proc(process, "status")?;
    let line = status.lines().find(|line| line.starts_with(field)).context("no such field")?;
    Ok(line.split_whitespace().nth(1).context("the field has no value")?.parse::<f64>()? / 1024.0)
}
