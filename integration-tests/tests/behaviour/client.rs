//! What the client relies on in the server, and how it meets a bad one.

use kube::api::{Patch, PatchParams};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
};
use tokio_util::sync::CancellationToken;

use crate::support::*;

#[tokio::test]
async fn an_apply_can_be_made_to_only_create_or_to_only_update() {
    let t = World::new().await;
    let role = ("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles");
    let service = json!({"spec": {"ports": [{"port": 80}]}});
    for (kind, mut body) in [
        (CONFIG_MAP, json!({})),
        (SERVICE, service),
        (DEPLOYMENT, workload(0)),
        (role, json!({})),
        (WIDGET, json!({"spec": {}})),
    ] {
        let object = t.at(kind, if kind == role { "" } else { &t.home }, &t.home);
        (body["apiVersion"], body["kind"]) = (json!(kind.0), json!(kind.1));
        let apply = async |metadata: Value| {
            let mut body = body.clone();
            body["metadata"] = metadata;
            body["metadata"]["name"] = json!(object.name);
            match object.api.patch(&object.name, &PatchParams::apply("test").force(), &Patch::Apply(body)).await {
                Err(kube::Error::Api(status)) => status.code,
                answer => answer.map(|_| 200).unwrap(),
            }
        };
        assert_eq!(
            apply(json!({"uid": "3c1f3f5e-0000-4000-8000-000000000000"})).await,
            409,
            "{kind:?} was resurrected"
        );
        assert_eq!(apply(json!({"resourceVersion": "1"})).await, 200, "{kind:?}");
        assert_eq!(apply(json!({"resourceVersion": "1"})).await, 409, "{kind:?} was overwritten");
    }
}

#[tokio::test]
async fn a_create_whose_answer_is_lost_is_settled_by_a_read() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    let _lag = t.proxy.inject(Fault::Hold, |request| request.is("watch", "configmaps"));
    let _loss = t.proxy.inject_times(1, Fault::LoseAnswer, |request| request.is("create", "configmaps"));
    t.copied(WIDGET, "w").await;
    assert_eq!((t.count("create", "configmaps"), t.count("get", "configmaps")), (1, 1));
}

#[tokio::test]
async fn a_429_is_repeated_only_after_its_retry_after() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    let _busy = t.proxy.inject_times(1, Fault::Refuse(429), |request| request.is("create", "configmaps"));
    let began = std::time::Instant::now();
    t.copied(WIDGET, "w").await;
    assert!(began.elapsed() >= Duration::from_secs(1));
    assert_eq!((t.journal.count("pass w"), t.count("create", "configmaps")), (1, 2));
}

#[tokio::test]
async fn a_call_that_is_never_answered_ends_at_its_deadline() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    let _silence = t.proxy.inject_times(1, Fault::Silence, |request| request.is("create", "configmaps"));
    t.copied(WIDGET, "w").await;
    t.warned("w", "no answer: nothing within 30s").await;
}

#[tokio::test]
async fn a_silent_watch_is_noticed_and_named() {
    let t = World::new().await;
    let operator = t.spawn("mirror", &["--watch-timeout=1s"]).await;
    let _silence = t.proxy.inject_times(1, Fault::Silence, |request| request.is("watch", "mirrors"));
    t.copied(MIRROR, "m").await;
    operator.logs("cannot watch mirrors.examples.reconcilia.dev").await;
    operator.readiness("200 OK").await;
}

#[tokio::test]
async fn an_expired_watch_leads_to_a_new_list_whichever_way_it_is_told() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    t.copied(WIDGET, "first").await;
    // A list that shows our own write before the watch has done so leads to a pass.
    t.flush().await;
    t.proxy.expire_watches();
    until("it lists again", async || t.count("list", "widgets") == 2 && t.count("watch", "widgets") == 2).await;
    let _gone = t.proxy.inject_times(1, Fault::Refuse(410), |request| request.is("watch", "widgets"));
    t.proxy.cut_watches();
    // One list follows the cut, and another the refusal.
    until("it watches again", async || t.count("watch", "widgets") == 4).await;
    t.copied(WIDGET, "second").await;
    assert_eq!((t.count("list", "widgets"), t.journal.count("pass first")), (4, 1));
}

#[tokio::test]
async fn writes_share_one_connection_and_a_dead_one_is_replaced() {
    let t = World::new().await;
    let config = t.kubectl(&["config", "view", "--raw", "--minify", "--flatten"], "").await.success();
    let mut config: Value = serde_saphyr::from_str(&config).unwrap();
    let cluster = &mut config["clusters"][0]["cluster"];
    let server = cluster["server"].as_str().unwrap().trim_start_matches("https://").to_owned();
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    cluster["server"] = json!(format!("https://{}", relay.local_addr().unwrap()));
    cluster["tls-server-name"] = json!(server.rsplit_once(':').unwrap().0);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();

    // A line that is cancelled stays open, and carries nothing more.
    let lines = Arc::new(parking_lot::Mutex::new(Vec::new()));
    let accepted = lines.clone();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = relay.accept().await {
            let (mut far, line) = (TcpStream::connect(&server).await.unwrap(), CancellationToken::new());
            accepted.lock().push(line.clone());
            tokio::spawn(async move {
                if line.run_until_cancelled(copy_bidirectional(&mut near, &mut far)).await.is_none() {
                    std::future::pending::<()>().await;
                }
            });
        }
    });

    let mut mirrors = Vec::new();
    for number in 0..20 {
        mirrors.push(t.here(MIRROR, &format!("m{number}")).create(json!({"spec": {"targets": [t.away]}})).await);
    }
    let mut command = t.command("mirror", &["run", "--watch-timeout=5s"]);
    let _operator = Binary::ready(command.env("KUBECONFIG", file.path())).await;
    for mirror in &mirrors {
        mirror.ready().await;
    }
    let opened = lines.lock().len();
    assert!(opened < 10, "16 workers opened {opened} connections");

    lines.lock().iter().for_each(CancellationToken::cancel);
    t.copied(MIRROR, "later").await;
}

#[tokio::test]
async fn a_request_that_a_goaway_turns_away_fails_no_pass() {
    let cluster = reconcilia_test::Cluster::start(&["--goaway-chance=0.02".into()]).await.unwrap();
    cluster.install(&tools::crds(&example("mirror")).unwrap()).await.unwrap();
    let (t, mut mirrors) = (World::in_cluster(&cluster).await, Vec::new());
    for number in 0..100 {
        let spec = json!({"spec": {"targets": [t.home, t.away]}});
        mirrors.push(t.here(MIRROR, &format!("m{number}")).create(spec).await);
    }
    let operator = Binary::ready(t.command("mirror", &["run"]).env("KUBECONFIG", cluster.kubeconfig())).await;
    for mirror in &mirrors {
        mirror.ready().await;
    }
    assert_eq!(operator.metric("controller_runtime_reconcile_errors_total", "").await, 0.0);
}

#[tokio::test]
async fn the_probe_port_closes_its_oldest_idle_connections() {
    let t = World::new().await;
    let operator = t.spawn("mirror", &[]).await;
    let mut idle = Vec::new();
    for _ in 0..100 {
        idle.push(TcpStream::connect(&operator.address).await.unwrap());
    }
    operator.readiness("200 OK").await;
    let is_closed = |stream: &&TcpStream| matches!(stream.try_read(&mut [0]), Ok(0));
    until("the oldest are closed", async || idle.iter().filter(is_closed).count() >= 36).await;
    assert!(!is_closed(&&idle[99]));
}

#[tokio::test]
async fn the_probes_answer_on_ipv6_and_an_ipv6_socket_takes_ipv4_too() {
    let t = World::new().await;
    // The second stands for `[::]`, which a test must not open: it too is an IPv6 address that IPv4 clients reach.
    for (listen, client) in [("[::1]", "[::1]"), ("[::ffff:127.0.0.1]", "127.0.0.1")] {
        let mut operator = Binary::start(&mut t.command("mirror", &["run", "--listen", &format!("{listen}:0")])).await;
        let port = operator.address.strip_prefix(listen).expect("it listens elsewhere");
        operator.address = format!("{client}{port}");
        operator.readiness("200 OK").await;
        assert_has(&operator.fetch("/healthz").await, &["200 OK"]);
        assert_has(&operator.fetch("/metrics").await, &["rest_client_requests_total"]);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_idle_connection_to_the_server_is_probed_within_five_seconds() {
    let t = World::new().await;
    let operator = t.spawn("mirror", &[]).await;
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", operator.process.id())).unwrap();
    let sockets = Vec::from_iter(descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok()));
    // The sixth column has the kind of timer, where 02 is keepalive, and its hundredths of a second. The tenth has the inode.
    let time_to_probe = |line: &str| {
        let columns = Vec::from_iter(line.split_whitespace());
        let is_operators = sockets.contains(&format!("socket:[{}]", columns[9]).into());
        u64::from_str_radix(columns[5].strip_prefix("02:").filter(|_| is_operators)?, 16).ok()
    };
    let times = Vec::from_iter(std::fs::read_to_string("/proc/net/tcp").unwrap().lines().filter_map(time_to_probe));
    assert!(!times.is_empty() && times.iter().all(|time| *time <= 500), "{times:?}");
}
