//! The webhooks of `valkey`, as its manifests install them.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{tls::*, *};

const VALKEY: Type = ("examples.reconcilia.dev/v1", "Valkey", "valkeys");
const OLD_VALKEY: Type = ("examples.reconcilia.dev/v1alpha1", "Valkey", "valkeys");
const VALIDATE: &str = "/validate-valkeys-examples-reconcilia-dev-v1";

#[tokio::test]
async fn a_valkey_has_two_versions_cannot_shrink_and_outlasts_its_webhooks() {
    let cluster = bare_cluster().await;
    let t = World::in_cluster(&cluster).await;
    let installed = Installed::valkey(&t).await;
    let operator = installed.serving(&[]).await;
    let (new, old) = (t.here(VALKEY, "db"), t.here(OLD_VALKEY, "db"));
    new.apply_once_accepted("a", json!({"spec": {"image": "a", "storage": "2Gi", "retain": true}})).await;
    for storage in [json!("2047Mi"), json!("2G"), Value::Null] {
        assert_has(
            &new.try_patch(json!({"spec": {"storage": storage}})).await.unwrap_err(),
            &["spec.storage: cannot be smaller"],
        );
    }
    new.set_spec(json!({"storage": "2048Mi"})).await;
    assert_eq!(old.patch(json!({"spec": {"size": 3}})).await["spec"], json!({"image": "a", "size": 3}));
    assert_eq!(new.get().await["spec"], json!({"image": "a", "replicas": 3, "storage": "2048Mi", "retain": true}));
    t.here(STATEFUL_SET, "db").has("/spec/replicas", json!(3)).await;
    assert!(operator.metric("controller_runtime_webhook_requests_total", r#"code="422""#).await >= 3.0);
    assert!(operator.metric("controller_runtime_webhook_latency_seconds_count", "/convert").await > 0.0);
    let served = operator.fetch("/metrics").await;
    for name in queried_metrics().iter().filter(|name| is_about_webhooks(name)) {
        assert_has(&served, &[&format!("\n{name}{{")]);
    }

    installed.apply(&[]).await;
    old.apply_once_accepted("b", json!({"metadata": {"labels": {"after": "applying-again"}}})).await;
    let doomed = t.here(VALKEY, "doomed");
    doomed.apply_once_accepted("a", json!({"spec": {"image": "a"}})).await;
    t.here(STATEFUL_SET, "doomed").present().await;

    drop(operator);
    assert!(old.api.get("db").await.is_err());
    assert_eq!(new.siblings("").await.len(), 2);
    doomed.label("a", "b").await;
    doomed.set_status(json!({"leader": "a"})).await;
    doomed.wrench_out().await;

    let mut uninstall = installed.command(&["uninstall", "--dependents=delete", "--yes"]);
    let said = output(uninstall.env("KUBECONFIG", cluster.kubeconfig()), "").await.success();
    let done = Vec::from_iter(said.lines().filter(|line| line.ends_with(": done") || line.ends_with(": released")));
    let order = ["remove Validating", "remove Mutating", "[1/1] Valkey", "turn conversion off"];
    assert!(done.len() == 4 && done.iter().zip(order).all(|(line, start)| line.starts_with(start)), "{said}");
    let is_free =
        async || new.try_patch(json!({"spec": {"replicas": 1}})).await.is_ok_and(|it| it["spec"]["retain"] == true);
    until("nothing waits for a webhook", is_free).await;
    until("the old version is not served", async || {
        old.api.get("db").await.is_err_and(|it| it.to_string().contains("404"))
    })
    .await;
    assert_has(&output(&mut uninstall, "").await.success(), &["nothing to do"]);

    installed.apply(&[]).await;
    let _operator = installed.serving(&[]).await;
    old.apply_once_accepted("b", json!({"metadata": {"labels": {"reinstalled": "yes"}}})).await;
}

#[tokio::test]
async fn an_oversized_a_malformed_and_a_slow_request_are_refused() {
    let cluster = bare_cluster().await;
    let t = World::in_cluster(&cluster).await;
    let operator = Installed::valkey(&t).await.serving(&[]).await;
    let (address, trusted) = (operator.webhook_address(), authorities(&t.at(VALIDATING, "", "valkey").get().await));
    let send = async |request: String| {
        let (mut stream, mut answer) = (connect(&address, trusted.clone()).await.unwrap(), Vec::new());
        // The server may close before it has been sent all.
        let _ = stream.write_all(request.as_bytes()).await;
        // While the socket is full, TLS holds the last bytes back.
        let _ = stream.flush().await;
        let _ = stream.read_to_end(&mut answer).await;
        String::from_utf8(answer).unwrap()
    };
    let head = |path: &str, length: usize| {
        format!("POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n")
    };
    let post = |path: &str, body: &str| head(path, body.len()) + body;
    let conversion = |object: Value| {
        post(
            "/convert",
            &json!({"request": {"uid": "u", "desiredAPIVersion": VALKEY.0, "objects": [object]}}).to_string(),
        )
    };
    let chunked =
        format!("POST {VALIDATE} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n700001\r\n{}", " ".repeat(0x70_0001));
    let cases = [
        (head(VALIDATE, 8 << 20), "413 Payload Too Large"),
        (head("/convert", 65 << 20), "a review may have 64 MiB"),
        (chunked, "a review may have 7 MiB"),
        (head(VALIDATE, 10) + "{", "408 Request Timeout"),
        (post(VALIDATE, "{\"request\": 7}"), "400 Bad Request"),
        (post("/convert", &"[".repeat(100_000)), "400 Bad Request"),
        (post(VALIDATE, r#"{"request": {"uid": "u"}}"#), "the review is malformed"),
        (post(VALIDATE, r#"{"request": {"uid": "u", "object": 7}}"#), r#""allowed":false"#),
        (
            post(VALIDATE, r#"{"request": {"uid": "u", "object": {"metadata": {}, "spec": {"image": 7}}}}"#),
            "spec.image",
        ),
        (conversion(json!(7)), "no conversion is for"),
        (conversion(json!({"apiVersion": "examples.reconcilia.dev/v9", "kind": "Valkey"})), "cannot take Valkey from"),
        (conversion(json!({"apiVersion": OLD_VALKEY.0, "kind": "Valkey", "metadata": 7, "spec": []})), "Success"),
        ("GET /convert HTTP/1.1\r\n\r\n".into(), "405"),
        (post("/other", ""), "404"),
    ];
    let refused = cases.map(async |(request, why)| assert_has(&send(request).await, &[why]));
    let (_, unfinished) = tokio::join!(futures::future::join_all(refused), send("POST /convert HTTP/1.1\r\nHo".into()));
    assert_eq!(unfinished, "");

    let mut idle = Vec::new();
    for _ in 0..600 {
        idle.push(tokio::net::TcpStream::connect(&address).await.unwrap());
    }
    t.here(OLD_VALKEY, "db").apply_once_accepted("a", json!({"spec": {"image": "a"}})).await;
    assert_eq!(idle[0].read(&mut [0]).await.unwrap(), 0);
    assert!(!operator.process.stderr().contains("panicked"));
}
