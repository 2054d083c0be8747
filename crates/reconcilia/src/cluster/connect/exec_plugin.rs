//! Runs a kubeconfig's exec plugin.
//!
//! kube would run it several times for each client, on the caller's thread. It takes a failed run for "no certificate",
//! and puts the plugin's output into its errors.

use std::{
    io::{IsTerminal, read_to_string},
    process::{Command, Stdio},
    sync::mpsc,
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use jiff::Timestamp;
use kube::config::{ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;

/// A plugin that hangs would otherwise end all renewal.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct ExecCredential {
    status: Issued,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Issued {
    pub client_certificate_data: Option<String>,
    pub client_key_data: Option<String>,
    pub token: Option<String>,
    pub expiration_timestamp: Option<Timestamp>,
}

/// Blocks until the plugin has answered. `authorities` is the CA file's content, which may be newer than the kubeconfig's.
pub(super) fn run(plugin: &ExecConfig, authorities: Option<&[u8]>) -> anyhow::Result<Issued> {
    let is_interactive = plugin.interactive_mode != Some(ExecInteractiveMode::Never) && std::io::stdin().is_terminal();
    let mut spec = json!({"interactive": is_interactive});
    if let Some(mut cluster) = plugin.cluster.clone() {
        cluster.certificate_authority_data = authorities.map(Vec::from).or(cluster.certificate_authority_data);
        spec["cluster"] = json!(cluster);
    }
    let request = json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec});
    let variables = plugin.env.iter().flatten().filter_map(|entry| entry.get("name").zip(entry.get("value")));

    let mut command = Command::new(plugin.command.as_ref().context("it has no command")?);
    command.args(plugin.args.iter().flatten()).envs(variables).env("KUBERNETES_EXEC_INFO", request.to_string());
    command.stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() });
    // A person who is logging in may take any time.
    parse(&output_of(&mut command, if is_interactive { Duration::MAX } else { PATIENCE })?)
}

fn output_of(command: &mut Command, patience: Duration) -> anyhow::Result<String> {
    let mut child = command.stdout(Stdio::piped()).spawn().context("it does not start")?;
    let (stdout, (sender, receiver)) = (child.stdout.take().context("it has no output")?, mpsc::channel());
    // A pipe cannot be read with a timeout. If the thread does not start, the sender is dropped and the wait ends.
    let _ = std::thread::Builder::new().spawn(move || sender.send(read_to_string(stdout)));
    let Ok(output) = receiver.recv_timeout(patience) else {
        let _ = child.kill().and_then(|()| child.wait());
        bail!("it gave no answer within {}", humantime::format_duration(patience));
    };
    let status = child.wait()?;
    ensure!(status.success(), "it ended with {status}");
    Ok(output?)
}

/// kubectl accepts YAML from a plugin, as well as JSON.
fn parse(output: &str) -> anyhow::Result<Issued> {
    // The parser's message quotes the output.
    let ExecCredential { status: mut issued } =
        serde_saphyr::from_str(output).map_err(|_| anyhow!("its output is not an ExecCredential with a status"))?;
    for part in [&mut issued.client_certificate_data, &mut issued.client_key_data, &mut issued.token] {
        part.take_if(|text| text.is_empty());
    }
    let has_certificate = issued.client_certificate_data.is_some();
    ensure!(has_certificate == issued.client_key_data.is_some(), "it gave only one of a certificate and its key");
    ensure!(has_certificate || issued.token.is_some(), "it gave neither a token nor a certificate");
    Ok(issued)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> anyhow::Result<Issued> {
        let plugin = json!({
            "apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script],
            "env": [{"name": "WORD", "value": "hunter2"}], "interactiveMode": "Never",
        });
        let mut plugin: ExecConfig = serde_json::from_value(plugin).unwrap();
        plugin.cluster = Some(serde_json::from_value(json!({"server": "https://a"})).unwrap());
        run(&plugin, Some(b"new"))
    }

    #[test]
    fn a_plugin_gets_its_variables_and_the_newest_authorities() {
        let script =
            r#"echo "status: {token: '$WORD $KUBERNETES_EXEC_INFO', expirationTimestamp: 1970-01-01T00:00:07Z}""#;
        let issued = shell(script).unwrap();
        assert_eq!(issued.expiration_timestamp.unwrap().as_second(), 7);
        let cluster = json!({"server": "https://a", "certificate-authority-data": "bmV3"});
        let spec = json!({"interactive": false, "cluster": cluster});
        let request = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "spec": spec});
        assert_eq!(issued.token.unwrap(), format!("hunter2 {request}"));
    }

    #[test]
    fn a_failure_is_named_without_the_plugins_output() {
        let cases = [
            ("echo 'status: {token: hunter2}'; exit 3", "exit status: 3"),
            ("echo 'status: {token: hunter2'", "not an ExecCredential"),
            ("echo 'status: {token: a, expirationTimestamp: hunter2}'", "not an ExecCredential"),
            ("echo 'status: {clientKeyData: hunter2}'", "only one of"),
            (r#"echo 'status: {token: ""}'"#, "neither"),
        ];
        for (script, cause) in cases {
            let error = format!("{:#}", shell(script).err().unwrap());
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn a_plugin_that_hangs_is_given_up() {
        let error = output_of(Command::new("sleep").arg("600"), Duration::from_millis(10)).unwrap_err();
        assert_eq!(error.to_string(), "it gave no answer within 10ms");
    }
}
