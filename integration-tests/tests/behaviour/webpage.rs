//! The `webpage` example, with the test in the Deployment controller's place.

use reconcilia_test::Cluster;

use crate::support::*;

#[tokio::test]
async fn the_ingress_waits_for_the_deployment_html_rolls_the_pods_and_teardown_is_in_reverse() {
    let cluster = Cluster::start(&[]).await.unwrap();
    cluster.install(&tools::crds(&example("webpage")).unwrap()).await.unwrap();
    let t = World::in_cluster(&cluster).await;
    let _operator = t.spawn("webpage", &[]).await;
    let page = t.here(WEB_PAGE, "p").create(json!({"spec": {"html": "one", "exposed": true, "cpu": "1000m"}})).await;
    let (deployment, ingress) =
        (t.here(DEPLOYMENT, "p"), t.here(("networking.k8s.io/v1", "Ingress", "ingresses"), "p"));
    let roll_out = async || {
        let generation = deployment.get().await["metadata"]["generation"].take();
        deployment.set_status(json!({"observedGeneration": generation, "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1, "availableReplicas": 1})).await;
        page.ready().await;
    };
    page.unready("ingress: comes after pods").await;
    assert!(t.here(SERVICE, "p").exists().await && !ingress.exists().await);
    roll_out().await;
    assert!(ingress.exists().await);

    let before = deployment.get().await;
    page.set_spec(json!({"html": "two"})).await;
    page.unready("pods: Deployment").await;
    assert_eq!(t.here(CONFIG_MAP, "p").get().await["data"]["index.html"], "two");
    assert_ne!(deployment.get().await["spec"]["template"], before["spec"]["template"]);
    assert!(ingress.exists().await);
    page.set_spec(json!({"exposed": false})).await;
    ingress.gone().await;
    page.set_spec(json!({"exposed": true})).await;
    roll_out().await;

    let known = t.accepted().len();
    page.delete().await;
    page.gone().await;
    let mut deleted: Vec<_> = t.accepted().split_off(known).into_iter().map(|write| write.resource).collect();
    deleted[1..3].sort();
    assert_eq!(deleted, ["ingresses", "deployments", "services", "configmaps", "webpages"]);
    let mut requests = t.proxy.requests().into_iter().filter(|request| !is_about_access(request));
    assert!(requests.all(|request| request.resource.is_empty() || request.namespace == t.home));
}
