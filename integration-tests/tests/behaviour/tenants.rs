//! A cluster-scoped operator, tested with the kit alone as an author would, under the RBAC that it declares.

use std::collections::BTreeMap;

use k8s_openapi::api::rbac::v1::RoleBinding;
use kube::{Api, api::Patch};
use reconcilia_test::{Checker, Cluster, Scenario, Subject};

use crate::support::*;

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "tests.reconcilia.dev", version = "v1", kind = "Tenant", status = "TenantStatus")]
struct TenantSpec {
    namespace: String,
    /// By member.
    roles: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
struct TenantStatus {
    bindings: Option<usize>,
    summary: String,
    ticks: u32,
}

const BINDINGS: NodeName<RoleBinding> = NodeName::new("bindings");

struct Tenants {
    recreates: bool,
}

impl Reconciler for Tenants {
    type Primary = Tenant;

    fn dependents(&self, flow: &Workflow<Self>) {
        let bindings = flow.many(BINDINGS, |tenant| {
            let binding = |(member, role): (&String, &String)| {
                let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role});
                let metadata = meta(&tenant.spec.namespace, member);
                serde_json::from_value(json!({"metadata": metadata, "roleRef": role})).unwrap()
            };
            tenant.spec.roles.iter().map(binding).collect()
        });
        if self.recreates {
            bindings.recreate_if_immutable();
        }
    }

    fn setup(&self, setup: &mut Setup<Self>) {
        setup.timer("tick", Period::every(MS * 300), async |_: &Self, _: &Tenant, cx: &Context<Tenant>| {
            Ok(Outcome::done().update_status(cx, |status| status.ticks += 1))
        });
    }

    async fn reconcile(&self, _: &Tenant, cx: &Context<Tenant>) -> anyhow::Result<Outcome<Tenant>> {
        let count = cx.live_all(BINDINGS)?.len();
        Ok(Outcome::done()
            .update_status(cx, |status| status.bindings = Some(count))
            .update_status(cx, |status| status.summary = format!("{:?}", status.bindings)))
    }
}

fn tenants(recreates: bool) -> Operator {
    Operator::new("tenants").crd::<Tenant>().reconcile(Tenants { recreates }).permit_binding(&["view", "edit"])
}

fn tenant(name: &str, namespace: &str, role: &str) -> Tenant {
    Tenant::new(name, TenantSpec { namespace: namespace.into(), roles: [("a".into(), role.into())].into() })
}

/// Runs the operator, and returns once a Tenant with the role `view` is ready.
async fn start(cluster: &Cluster, recreates: bool) -> anyhow::Result<(Running, Tenant, Obj)> {
    let (name, client) = (cluster.namespace().await?, cluster.client().await?);
    let running = cluster.run_labelled(tenants(recreates), &name).await?;
    let mut tenant = tenant(&name, &name, "view");
    tenant.labels_mut().insert("test".into(), name.clone());
    let made = Api::all(client.clone()).create(&Default::default(), &tenant).await?;
    let raw = Obj::new(&client, ("tests.reconcilia.dev/v1", "Tenant", "tenants"), "", &name);
    Ok((running, cluster.ready(&made).await?, raw))
}

#[tokio::test]
async fn a_timer_and_a_pass_each_keep_their_field_and_only_permitted_roles_are_bound() -> anyhow::Result<()> {
    let cluster = cluster().await;
    let (_running, tenant, raw) = start(cluster, true).await?;
    let ticked = raw.until("ticked twice", |tenant| tenant["status"]["ticks"].as_u64() >= Some(2)).await;
    assert_eq!(ticked["status"]["bindings"], 1);

    let change = Patch::Merge(json!({"spec": {"roles": {"a": "edit", "b": "view"}}}));
    let changed = Api::<Tenant>::all(cluster.client().await?).patch(&raw.name, &Default::default(), &change).await?;
    let status = cluster.ready(&changed).await?.status.unwrap();
    assert!(status.bindings == Some(2) && status.summary == "Some(2)" && status.ticks >= 2, "{status:?}");
    let bindings = Api::<RoleBinding>::namespaced(cluster.client().await?, &tenant.spec.namespace);
    assert_eq!(bindings.get("a").await?.role_ref.name, "edit");

    raw.set_spec(json!({"roles": {"c": "cluster-admin"}})).await;
    raw.unready("is attempting to grant RBAC permissions not currently held").await;
    raw.delete().await;
    raw.gone().await;
    assert!(bindings.get_opt("a").await?.is_none() && bindings.get_opt("b").await?.is_none());
    Ok(())
}

#[tokio::test]
async fn an_object_that_cannot_be_updated_still_counts_as_live_and_the_way_out_is_named() -> anyhow::Result<()> {
    let (_running, _, raw) = start(cluster().await, false).await?;
    raw.set_spec(json!({"roles": {"a": "edit"}})).await;
    assert_eq!(raw.unready("recreate_if_immutable").await["status"]["bindings"], 1);
    Ok(())
}

#[tokio::test]
async fn a_namespace_is_refused_as_the_scope_of_cluster_scoped_primaries() {
    let refusal = cluster().await.run(tenants(true), "default").await.err().unwrap();
    assert_has(&refusal.to_string(), &["Tenant is cluster-scoped", "run_labelled"]);
}

#[tokio::test]
async fn the_checker_can_allow_a_timers_writes() -> anyhow::Result<()> {
    let cluster = cluster().await;
    cluster.install(&tenants(true).crds()).await?;
    let scenario = Scenario::of::<Tenant>().apply(|stage| tenant(&stage.name("t"), &stage.namespace(0), "view"));
    let checker = Checker::new(cluster, Subject::operator(|| tenants(true)), scenario);
    let summary = checker.allow_writes(|write| write.subresource == "status").random(Duration::ZERO).await?;
    assert_eq!(summary.replays, 1);
    Ok(())
}
