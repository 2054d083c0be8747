//! The `addon` example, and the commands on what it has in two clusters.

use crate::support::{abroad::*, texts::*, *};

const ADDON: Type = ("examples.reconcilia.dev/v1", "Addon", "addons");

fn addon(field: &str, name: &str, objects: &[Value]) -> Value {
    json!({"spec": {field: name, "manifests": spec(objects)["manifest"]}})
}

#[tokio::test]
async fn it_writes_as_an_account_or_into_a_cluster_and_the_commands_include_both() {
    let (t, east) = (World::new().await, Abroad::new().await);
    let (there, here) = (&east.t.home, ["--lease-namespace", &t.home]);
    let command = async |arguments: &[&str], input: &str| output(t.command("addon", arguments).args(here), input).await;
    let running = t.spawn("addon", &here).await;
    let secret = t.here(SECRET, "east").create(registration(&east.kubeconfig())).await;
    grant(&t, "deployer", &["configmaps"], &["get", "create", "patch", "delete"]).await;
    let local = t
        .here(ADDON, "local")
        .create(addon("cluster", "", &[map(&t.home, "a", "1"), plain(SECRET, &t.home, "a")]))
        .await;
    local.unready("names neither a ServiceAccount nor a cluster, so nothing is written").await;
    local.set_spec(json!({"serviceAccountName": "deployer", "cluster": "east"})).await;
    local.unready("names both").await;
    local.set_spec(json!({"cluster": null})).await;
    local.unready("cannot create resource \"secrets\"").await;
    local.has("/status/objects", json!(1)).await;
    running.readiness("200 OK").await;
    let mut remotes = Vec::new();
    for name in ["kept", "lost"] {
        let objects = [map(there, name, "1"), shared(map(there, "common", "1"))];
        remotes.push(t.here(ADDON, name).create(addon("cluster", "east", &objects)).await);
        remotes.last().unwrap().ready().await;
    }
    drop(running);

    let tree = command(&["tree", "kept", "-n", &t.home], "").await.success();
    assert_has(&tree, &[&format!("ConfigMap {there}/kept in cluster east  ready"), "shared among 2"]);
    assert_has(&command(&["tree", "local", "-n", &t.home], "").await.success(), &["/a  ready"]);
    let changed = document(ADDON, &t.home, "kept", addon("cluster", "east", &[map(there, "new", "1")]));
    let plan = command(&["plan", "-f", "-"], &changed.to_string()).await.success();
    let steps = [("+ create", "new"), ("- delete", "kept"), ("- release", "common")];
    steps
        .iter()
        .for_each(|(verb, name)| assert_has(&plan, &[&format!("{verb} ConfigMap {there}/{name} in cluster east")]));
    assert!(!east.t.here(CONFIG_MAP, "new").exists().await);

    remotes[1].wrench_out().await;
    east.wire.set(Some(Outage::Refusing));
    assert_has(&command(&["orphans"], "").await.success(), &["leaving", "cluster east: it is unreachable"]);
    assert_has(&command(&["orphans", "--delete"], "").await.failure(), &["not all removed"]);
    east.wire.set(None);
    let orphans = command(&["orphans", "--delete"], "").await.success();
    assert_has(
        &orphans,
        &[&format!("deleted ConfigMap {there}/lost in cluster east"), "common in cluster east to its other owners"],
    );
    assert!(!east.t.here(CONFIG_MAP, "lost").exists().await && east.t.here(CONFIG_MAP, "common").exists().await);

    let uninstall = ["uninstall", "--dependents=delete", "--yes"];
    assert_has(
        &output(&mut t.command("addon", &uninstall), "").await.failure(),
        &["addon.signing-key", "--lease-namespace"],
    );
    // The kubeconfig's namespace may be a tenant's.
    let planted =
        json!({"metadata": {"labels": {"reconcilia.dev/key-of": "addon"}}, "stringData": {"key": "k".repeat(32)}});
    let planted = t.at(SECRET, "default", "addon.signing-key").create(planted).await;
    assert_has(
        &output(&mut t.command("addon", &uninstall), "").await.failure(),
        &["has another key", "--lease-namespace"],
    );
    planted.delete().await;
    assert_has(&command(&uninstall, "").await.success(), &[&format!("delete ConfigMap {there}/kept in cluster east")]);
    assert!(east.t.here(CONFIG_MAP, "").siblings("").await.is_empty() && !t.here(CONFIG_MAP, "a").exists().await);
    assert!(secret.get().await["metadata"]["finalizers"].is_null());
}
