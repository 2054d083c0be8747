//! The API server trusts every replica at all times, whatever becomes of the CA.

use std::cell::Cell;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::support::{tls::*, *};

/// Runs `work` while a client writes through both webhooks, and makes a new connection to each replica. None may fail.
async fn under_load(t: &World<'_>, balancer: &Balancer, work: impl Future<Output = ()>) {
    let (pool, configuration, is_over) = (t.here(OLD_POOL, "p"), t.at(VALIDATING, "", "pools"), Cell::new(false));
    pool.apply_once_accepted("client", json!({"spec": {"size": 1}})).await;
    let load = async {
        for size in (2..).take_while(|_| !is_over.get()) {
            assert_eq!(pool.try_patch(json!({"spec": {"size": size}})).await.unwrap()["spec"]["size"], size);
            let (trusted, endpoints) = (authorities(&configuration.get().await), balancer.endpoints.lock().clone());
            for endpoint in endpoints {
                connect(&endpoint, trusted.clone()).await.unwrap();
            }
            tokio::time::sleep(MS * 50).await;
        }
    };
    tokio::join!(load, async { (work.await, is_over.set(true)) });
}

async fn join(balancer: &Balancer, replica: &Binary) {
    replica.is_serving().await;
    balancer.endpoints.lock().push(replica.webhook_address());
}

/// Waits until one CA is trusted, which is none of those that are now.
async fn after_rotation(t: &World<'_>, cause: impl Future<Output = ()>) {
    let configuration = t.at(VALIDATING, "", "pools");
    let before = authorities(&configuration.get().await);
    cause.await;
    configuration.until("rotated", |now| matches!(&authorities(now)[..], [only] if !before.contains(only))).await;
}

#[tokio::test]
async fn no_request_fails_while_the_ca_expires_its_secret_is_deleted_and_a_replica_is_replaced() {
    let cluster = bare_cluster().await;
    let t = World::in_cluster(&cluster).await;
    let (installed, balancer) = (Installed::pools(&t, 3, &[]).await, Balancer::start().await);
    let secret = t.at(SECRET, &t.away, "pools-webhooks");
    secret.delete().await;
    let flags = [&*balancer.flag, "--leader-elect", "--webhook-ca-lifetime=40s", "--webhook-drain=3s"];
    let (first, second) = tokio::join!(installed.start(&flags), installed.start(&flags));
    tokio::join!(join(&balancer, &first), join(&balancer, &second));
    let logs = first.process.stderr() + &second.process.stderr();
    assert_eq!(logs.matches("has a new CA").count(), 1);

    let mut third = None;
    under_load(&t, &balancer, async {
        after_rotation(&t, async {}).await;
        let third = third.insert(installed.start(&flags).await);
        after_rotation(&t, async { _ = tokio::join!(secret.delete(), join(&balancer, third)) }).await;
        // A Pod leaves its Service only after it has been told to end.
        first.process.signal("TERM").unwrap();
        until("it drains", async || first.fetch("/readyz/webhooks").await.contains("shutting down")).await;
        connect(&first.webhook_address(), authorities(&t.at(VALIDATING, "", "pools").get().await)).await.unwrap();
        balancer.endpoints.lock().retain(|endpoint| *endpoint != first.webhook_address());
        assert!(first.process.exited().await.unwrap().success());
    })
    .await;
}

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap()
}

#[tokio::test]
async fn certificates_from_a_folder_are_reloaded_and_a_broken_pair_is_passed_over() {
    let cluster = bare_cluster().await;
    let t = World::in_cluster(&cluster).await;
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: String| std::fs::write(folder.path().join(name), text).unwrap();
    let issue = |authority: &CertifiedIssuer<KeyPair>| {
        let key = KeyPair::generate().unwrap();
        let leaf = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, authority).unwrap();
        write("ca.crt", authority.pem());
        write("tls.crt", leaf.pem());
        key.serialize_pem()
    };
    write("tls.key", issue(&authority("first")));
    let certs = format!("--webhook-certs={}", folder.path().display());
    let (installed, balancer) = (Installed::pools(&t, 3, &[&certs]).await, Balancer::start().await);
    let replica = installed.start(&[&balancer.flag, &certs, "--webhook-ca-lifetime=20s"]).await;
    join(&balancer, &replica).await;
    let renew = async {
        let key = issue(&authority("second"));
        replica.logs("cannot use tls.crt and tls.key").await;
        write("tls.key", key);
    };
    under_load(&t, &balancer, after_rotation(&t, renew)).await;
    assert!(!t.at(SECRET, &t.away, "pools-webhooks").exists().await);
}

#[tokio::test]
async fn a_strangers_secret_and_another_installations_webhooks_are_left_alone() {
    let cluster = bare_cluster().await;
    let t = World::in_cluster(&cluster).await;
    let (installed, secret) = (Installed::pools(&t, 3, &[]).await, t.at(SECRET, &t.away, "pools-webhooks"));
    let (crd, configuration) = (t.at(CRD, "", POOLS), t.at(VALIDATING, "", "pools"));
    let theirs = json!({"clientConfig": {"service": {"namespace": "other"}}});
    let crd_before = crd.patch(json!({"spec": {"conversion": {"webhook": theirs}}})).await;
    let stranger = secret.patch(json!({"metadata": {"labels": null}, "data": {"ca.crt": "AAAA"}})).await;
    let replica =
        Binary::start(&mut installed.command(&["run", "--listen=127.0.0.1:0", "--webhook-listen=127.0.0.1:0"])).await;
    replica.logs("is not this operator's").await;
    assert_eq!(secret.get().await, stranger);
    let labels = json!({"app.kubernetes.io/name": "pools"});
    let issued = secret.patch(json!({"metadata": {"labels": labels}, "data": {"tls.crt": "AAAA"}})).await;
    replica.logs("holds somebody else's certificate").await;
    assert_eq!(secret.get().await, issued);

    secret.delete().await;
    replica.is_serving().await;
    replica.logs(&format!("CustomResourceDefinition {POOLS} does not lead to this installation")).await;
    assert_eq!(crd.get().await["spec"], crd_before["spec"]);
    assert_eq!(replica.metric("reconcilia_webhook_problems", "").await, 1.0);

    // An apply keeps the CA, and a replace loses it for a moment.
    let (trusted, data) = (authorities(&configuration.get().await), secret.get().await["data"].take());
    crd.edit("kubectl", |it| {
        it["spec"]["conversion"]["webhook"]["clientConfig"]["service"]["namespace"] = json!(t.away)
    })
    .await;
    installed.apply(&[]).await;
    assert_eq!((authorities(&configuration.get().await), secret.get().await["data"].take()), (trusted.clone(), data));
    configuration.edit("replacer", |it| it["webhooks"][0]["clientConfig"]["caBundle"] = Value::Null).await;
    configuration.until("trusting again", |it| authorities(it) == trusted).await;
}

#[tokio::test]
async fn neither_a_url_nor_uninstall_takes_the_conversion_of_another_instance() {
    let cluster = bare_cluster().await;
    let t = World::in_cluster(&cluster).await;
    let (installed, crd) = (Installed::pools(&t, 3, &[]).await, t.at(CRD, "", POOLS));
    installed.apply(&["--instance=other"]).await;
    for theirs in [json!({}), json!({"service": null, "url": "https://127.0.0.1:1/convert"})] {
        let before = crd.patch(json!({"spec": {"conversion": {"webhook": {"clientConfig": theirs}}}})).await;
        let replica = installed.serving(&["--webhooks-only"]).await;
        replica.logs(&format!("CustomResourceDefinition {POOLS} does not lead to this installation")).await;
        drop(replica);
        let mut uninstall = installed.command(&["uninstall", "--dependents=retain", "--yes"]);
        output(uninstall.env("KUBECONFIG", cluster.kubeconfig()), "").await.success();
        assert_eq!(crd.get().await["spec"], before["spec"]);
    }
    assert!(!t.at(VALIDATING, "", "pools").exists().await && t.at(VALIDATING, "", "pools-other").exists().await);
}
