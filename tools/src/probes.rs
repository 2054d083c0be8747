//! Reads what an operator's process serves: its probes and its metrics.

use anyhow::{Context, ensure};
use reconcilia_test::Process;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

/// The answer to a GET of `path`, at the address that the process has logged. It fails unless that is a 200.
pub async fn fetch(process: &Process, path: &str) -> anyhow::Result<String> {
    let log = process.stderr();
    let address = log.split_once("listening on ").and_then(|(_, rest)| rest.split_once('\n'));
    let mut stream = TcpStream::connect(address.context("it has not said where it listens")?.0).await?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await?;
    ensure!(answer.split(' ').nth(1) == Some("200"), "{path} answers {answer}");
    Ok(answer)
}

/// Adds up the selected samples of the metric `name`. A metric that is absent is an error, and not zero.
pub fn sum(metrics: &str, name: &str, select: impl Fn(&str) -> bool) -> anyhow::Result<f64> {
    let samples = metrics.lines().filter(|line| line.split(['{', ' ']).next() == Some(name) && select(line));
    let values: Vec<f64> =
        samples.filter_map(|line| line.rsplit(' ').next()).map(str::parse).collect::<Result<_, _>>()?;
    ensure!(!values.is_empty(), "/metrics has no such sample of {name}");
    Ok(values.iter().sum())
}
