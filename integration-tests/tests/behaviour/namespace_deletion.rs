//! Namespaces that are deleted under an operator which has only the Roles that `manifests` prints.

use kube::config::Kubeconfig;
use reconcilia_test::Proxy;

use crate::{sharding::hold_all_buckets, support::*};

const ROLE: Type = ("rbac.authorization.k8s.io/v1", "Role", "roles");
const ROLE_BINDING: Type = ("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings");

/// An operator in a namespace of its own, which watches `home` and makes dependents in `away`.
struct Installation<'a> {
    t: &'a World<'a>,
    namespace: String,
    /// What its account, its Roles and their bindings are called.
    name: String,
    /// The operator goes through this, with the rights of its account.
    proxy: Proxy,
}

impl<'a> Installation<'a> {
    async fn new(t: &'a World<'a>, operator: &str) -> Self {
        let (namespace, name) = (t.namespace().await, format!("{operator}-{}", t.home));
        let kubeconfig = Kubeconfig::read_from(t.cluster.kubeconfig()).unwrap();
        let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
        config.default_retry = false;
        config.auth_info.impersonate = Some(format!("system:serviceaccount:{namespace}:{name}"));
        Self { t, namespace, name, proxy: Proxy::start(config.try_into().unwrap()).await.unwrap() }
    }

    async fn of_mirror(t: &'a World<'a>) -> Self {
        let installation = Self::new(t, "mirror").await;
        installation.apply(&installation.manifests(&[]).await).await;
        installation
    }

    fn command(&self, arguments: &[&str]) -> std::process::Command {
        let mut command = self.t.command("mirror", arguments);
        command.args(["--target-namespace", &self.t.away]).env("KUBECONFIG", self.proxy.kubeconfig());
        command
    }

    async fn manifests(&self, flags: &[&str]) -> Vec<Value> {
        let mut command = self.command(&["manifests", "--image=none", "--namespace", &self.namespace]);
        serde_saphyr::from_multiple(&output(command.args(flags), "").await.success()).unwrap()
    }

    /// Gives kubectl the RBAC among `manifests`. The CRDs belong to all tests.
    async fn kubectl(&self, arguments: &[&str], manifests: &[Value]) {
        let rbac = Vec::from_iter(manifests.iter().filter(|object| object["apiVersion"] == ROLE.0));
        let list = json!({"apiVersion": "v1", "kind": "List", "items": rbac});
        self.t.kubectl(&[arguments, &["-f", "-"]].concat(), &list.to_string()).await.success();
    }

    async fn apply(&self, manifests: &[Value]) {
        self.kubectl(&["apply", "--server-side"], manifests).await;
        until("the Roles are in force", async || {
            self.may("create", "events", &self.t.home).await && self.may("create", "configmaps", &self.t.away).await
        })
        .await;
    }

    /// An empty namespace stands for the whole cluster.
    async fn may(&self, verb: &str, resource: &str, namespace: &str) -> bool {
        let user = format!("--as=system:serviceaccount:{}:{}", self.namespace, self.name);
        let place = if namespace.is_empty() { "--all-namespaces".into() } else { format!("--namespace={namespace}") };
        let answer = self.t.kubectl(&["auth", "can-i", verb, resource, &place, &user], "").await;
        assert!(answer.out.starts_with("yes") || answer.out.starts_with("no"), "{}", answer.err);
        answer.ok
    }

    async fn start(&self, flags: &[&str]) -> Binary {
        Binary::ready(self.command(&["run"]).args(flags)).await
    }

    fn binding(&self, namespace: &str) -> Obj {
        self.t.at(ROLE_BINDING, namespace, &format!("{}:teardown", self.name))
    }

    /// Returns the namespace once our Role in it is gone.
    async fn delete_namespace(&self, name: &str) -> Obj {
        let namespace = self.t.at(NAMESPACE, "", name);
        namespace.delete().await;
        self.t.at(ROLE, name, &self.name).gone().await;
        namespace
    }

    fn count(&self, verb: &str, resource: &str) -> usize {
        self.proxy.requests().iter().filter(|request| request.is(verb, resource) && request.code.is_some()).count()
    }
}

async fn stop(operator: Binary) {
    operator.process.signal("TERM").unwrap();
    operator.process.exited().await.unwrap();
}

#[tokio::test]
async fn the_rights_in_a_deleted_namespace_last_until_every_reconciler_has_torn_down() {
    let t = World::new().await;
    let installation = Installation::new(&t, "widgets").await;
    let away = t.away.clone();
    let secrets = Script::<Secret>::new(&Journal::default()).flow(move |flow| {
        let away = away.clone();
        flow.one("copy", move |secret: &Secret| map_in(&away, &secret.name_any()));
    });
    let operator = Operator::new("widgets").crd::<Widget>().reconcile(secrets).reconcile(t.mourner(|_| {}));
    let mut options = t.options();
    options.target_namespaces = vec![t.away.clone()];
    installation.apply(&operator.manifests("none", &installation.namespace, &options).unwrap()).await;
    let _operator = Running::start(operator, installation.proxy.client().await.unwrap(), options);
    let (_, copy) = t.copied(WIDGET, "w").await;
    let secret = t.here(SECRET, "s").create(json!({})).await;
    t.copy("s").present().await;

    t.journal.set("busy", true);
    let namespace = installation.delete_namespace(&t.home).await;
    secret.gone().await;
    let looks = installation.count("get", "namespaces");
    until("it has looked at the namespace again", async || installation.count("get", "namespaces") >= looks + 2).await;
    assert!(installation.binding(&t.home).exists().await && copy.exists().await);
    t.journal.set("busy", false);
    installation.binding(&t.home).gone().await;
    assert!(!copy.exists().await && !t.copy("s").exists().await);
    assert_eq!(t.journal.count("cleanup"), 1);
    namespace.gone().await;
}

#[tokio::test]
async fn a_namespace_that_was_deleted_while_no_replica_ran_goes_and_leaves_no_orphan() {
    let t = World::new().await;
    let installation = Installation::of_mirror(&t).await;
    let operator = installation.start(&[]).await;
    let ((_, copy), (unseen, orphan)) = (t.copied(MIRROR, "held").await, t.copied(MIRROR, "unseen").await);
    stop(operator).await;
    unseen.wrench_out().await;
    copy.set_finalizers(&["example.com/slow"]).await;
    let namespace = installation.delete_namespace(&t.home).await;

    let flags = ["--leader-elect", "--lease-namespace", &installation.namespace, "--orphan-grace=1h"];
    let leader = installation.start(&flags).await;
    leader.metric_reaches("reconcilia_waiting_namespaces", "", 1.0).await;
    leader.logs("waits for the teardown of its mirrors").await;
    let _standby = installation.start(&flags).await;
    stop(leader).await;
    copy.terminating().await;
    copy.set_finalizers(&[]).await;
    installation.binding(&t.home).gone().await;
    assert!(!copy.exists().await && !orphan.exists().await);
    namespace.gone().await;
}

#[tokio::test]
async fn a_deleted_namespace_waits_until_every_shard_has_swept() {
    let t = World::new().await;
    let installation = Installation::new(&t, "mirror").await;
    installation.apply(&installation.manifests(&["--shard"]).await).await;
    until("it may keep the shards", async || installation.may("delete", "leases", &installation.namespace).await).await;
    let flags = ["--shard", "--lease-duration=2m", "--lease-namespace", &installation.namespace, "--orphan-grace=1h"];
    let (first, second) = (installation.start(&flags).await, installation.start(&flags).await);
    hold_all_buckets(&[&first, &second]).await;
    let mut mirrors = Vec::new();
    for number in 0..16 {
        mirrors.push(t.copied(MIRROR, &format!("m{number}")).await);
    }
    for replica in [first, second] {
        stop(replica).await;
    }
    for (mirror, _) in &mirrors {
        mirror.wrench_out().await;
    }

    let (first, second) = (installation.start(&flags).await, installation.start(&flags).await);
    hold_all_buckets(&[&first, &second]).await;
    second.process.signal("STOP").unwrap();
    let namespace = installation.delete_namespace(&t.home).await;
    first.logs("waits for the other shards").await;
    assert!(installation.binding(&t.home).exists().await);
    second.process.signal("CONT").unwrap();
    installation.binding(&t.home).gone().await;
    for (_, copy) in &mirrors {
        assert!(!copy.exists().await);
    }
    namespace.gone().await;
}

#[tokio::test]
async fn a_deleted_target_namespace_does_not_hold_up_a_takeover() {
    let t = World::new().await;
    let installation = Installation::of_mirror(&t).await;
    let _operator = installation.start(&[]).await;
    let mirror = t.here(MIRROR, "m").create(json!({"spec": {"targets": [t.home], "data": {}}})).await;
    mirror.ready().await;
    installation.delete_namespace(&t.away).await.gone().await;
    mirror.label("holder.reconcilia.dev/mirror", Value::Null).await;
    mirror.has("/metadata/labels/holder.reconcilia.dev~1mirror", json!(t.home)).await;
}

#[tokio::test]
async fn an_administrator_can_revoke_the_rights_in_a_namespace_that_stays() {
    let t = World::new().await;
    let (installation, dropped) = (Installation::new(&t, "mirror").await, t.namespace().await);
    let scope = ["--watch-namespace", &t.home, "--watch-namespace", &dropped];
    installation.apply(&installation.manifests(&scope).await).await;
    let _operator = installation.start(&[]).await;
    let (_, copy) = t.copied(MIRROR, "m").await;
    for namespace in [&t.home, &dropped] {
        t.at(ROLE_BINDING, namespace, &installation.name).delete().await;
        installation.binding(namespace).delete().await;
        installation.binding(namespace).gone().await;
        until("the rights are gone", async || !installation.may("list", "mirrors", namespace).await).await;
    }
    assert!(copy.exists().await);
}

#[tokio::test]
async fn under_roles_alone_nothing_is_denied_and_bindings_that_are_applied_later_are_released() {
    let t = World::new().await;
    let installation = Installation::new(&t, "mirror").await;
    let manifests = installation.manifests(&[]).await;
    let mut earlier = manifests.clone();
    earlier.retain(|object| object["metadata"]["name"] == *installation.name);
    installation.apply(&earlier).await;
    let operator = installation.start(&[]).await;
    let (mirror, _) = t.copied(MIRROR, "m").await;
    mirror.delete().await;
    mirror.gone().await;
    until("it has asked twice", async || installation.count("create", "selfsubjectaccessreviews") >= 2).await;
    assert_has(&operator.fetch("/readyz").await, &["200 OK"]);
    let denied = installation.proxy.requests().into_iter().filter(|request| request.code == Some(403));
    assert_eq!(denied.map(|request| request.to_string()).collect::<Vec<_>>(), [""; 0]);

    installation.apply(&manifests).await;
    installation.apply(&manifests).await;
    installation.kubectl(&["apply"], &manifests).await;
    installation.binding(&t.home).delete().await;
    installation.binding(&t.home).gone().await;
}

#[tokio::test]
async fn uninstall_releases_the_bindings_last_and_also_after_the_manifests_were_deleted() {
    let t = World::new().await;
    let installation = Installation::of_mirror(&t).await;
    let binding = installation.binding(&t.home);
    let uninstall = ["uninstall", "--dependents=delete", "--yes", "--target-namespace", &t.away];
    let uninstall = async || output(&mut t.command("mirror", &uninstall), "").await;
    let operator = installation.start(&[]).await;
    let (mirror, copy) = t.copied(MIRROR, "m").await;
    stop(operator).await;

    let refusal = t.proxy.inject(Fault::Refuse(500), |request| request.is("patch", "mirrors"));
    uninstall().await.failure();
    assert!(binding.get().await["metadata"]["finalizers"].is_array());
    drop(refusal);
    assert_has(&uninstall().await.success(), &[&format!("release RoleBinding {}/{}", t.home, binding.name)]);
    assert_eq!(binding.get().await["metadata"]["finalizers"], Value::Null);

    let operator = installation.start(&[]).await;
    binding.has("/metadata/finalizers", json!(["teardown.reconcilia.dev/mirror"])).await;
    copy.present().await;
    stop(operator).await;
    installation.kubectl(&["delete", "--wait=false"], &installation.manifests(&[]).await).await;
    binding.terminating().await;
    uninstall().await.success();
    assert!(!binding.exists().await && !copy.exists().await);
    assert_eq!(mirror.get().await["metadata"]["finalizers"], Value::Null);
}

#[tokio::test]
async fn the_bindings_grant_no_write_across_the_cluster_and_none_to_another_binding() {
    let t = World::new().await;
    let installation = Installation::of_mirror(&t).await;
    let own = format!("rolebindings/{}", installation.binding(&t.home).name);
    let target = format!("namespaces/{}", t.away);
    until("the ClusterRoles are in force", async || {
        installation.may("patch", &own, &t.home).await && installation.may("get", &target, "").await
    })
    .await;
    let plain = format!("rolebindings/{}", installation.name);
    let forbidden: [[&str; 3]; 9] = [
        ["patch", &own, &t.away],
        ["patch", &plain, &t.home],
        ["create", "rolebindings", &t.home],
        ["list", "rolebindings", &t.home],
        ["patch", "mirrors", &t.away],
        ["get", "configmaps", "default"],
        ["delete", "configmaps", ""],
        ["get", "namespaces/default", ""],
        ["patch", &target, ""],
    ];
    for [verb, resource, namespace] in forbidden {
        assert!(!installation.may(verb, resource, namespace).await, "it may {verb} {resource} in {namespace:?}");
    }
    assert!(!installation.binding(&t.away).exists().await);
}
