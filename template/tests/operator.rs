use {{crate_name}}::{Greeting, GreetingSpec, operator};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use reconcilia_test::{Cluster, eventually};

#[tokio::test]
async fn the_text_comes_and_goes_with_its_greeting() -> anyhow::Result<()> {
    let cluster = Cluster::shared()?;
    let (home, away) = (cluster.namespace().await?, cluster.namespace().await?);
    let _running = cluster.run(operator(), &home).await?;
    let greetings = Api::<Greeting>::namespaced(cluster.client().await?, &home);
    let maps = Api::<ConfigMap>::namespaced(cluster.client().await?, &away);

    let greeting = Greeting::new("hello", GreetingSpec { text: "Hello".into(), namespace: away });
    cluster.ready(&greetings.create(&Default::default(), &greeting).await?).await?;
    let name = "hello";
    assert_eq!(maps.get(name).await?.data.unwrap_or_default()["text"], "Hello");

    greetings.delete(name, &Default::default()).await?;
    eventually("the Greeting is gone", async || Ok(greetings.get_opt(name).await?.is_none())).await?;
    assert!(maps.get_opt(name).await?.is_none());
    Ok(())
}
