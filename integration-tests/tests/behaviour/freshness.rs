//! What a replica does between an election or a move of buckets and the end of its lists.

use futures::future::join_all;
use reconcilia_test::Request;

use crate::{
    election::elected,
    sharding::{LONG, sharded, shares_become},
    support::*,
};

fn is_whole_list(request: &Request) -> bool {
    request.verb == "list" && request.resource != "leases" && !request.url.contains("fieldSelector")
}

/// An operator whose requests the proxy does not see.
fn predecessor(t: &World, script: Script, adjust: impl Fn(&mut Options)) -> Running {
    let mut options = t.options();
    adjust(&mut options);
    Running::start(operator(script), t.client.clone(), options)
}

fn unnoted_copier() -> Script {
    Script::new(&Journal::default()).flow(|flow| _ = flow.many("copies", copies))
}

#[tokio::test]
async fn buckets_are_served_while_the_lists_run_and_nothing_of_theirs_is_deleted_before_those_end() {
    let t = World::new().await;
    let leaver = predecessor(&t, unnoted_copier(), sharded(&t, LONG));
    shares_become(&t, &[64]).await;
    let names = Vec::from_iter((0..8).map(|number| format!("w{number}")));
    let widgets = join_all(names.iter().map(|name| t.copied(WIDGET, name))).await;

    // It takes no bucket until it may write a Lease, so it has passed over every copy by then.
    let waiting = t.proxy.inject(Fault::Refuse(403), |request| request.resource == "leases" && request.is_write());
    let _taker = t.start(operator(t.copier()), sharded(&t, LONG)).await;
    waiting.hit().await.unwrap();
    let lists = t.proxy.inject(Fault::Hold, is_whole_list);
    leaver.stop().await.unwrap();
    let [(deleted, its_copy), (pruned, its_former_copy), edited @ ..] = &widgets[..] else { panic!() };
    deleted.delete().await;
    pruned.set_spec(json!({"targets": []})).await;
    drop(waiting);

    for value in ["1", "2"] {
        for (widget, copy) in edited {
            widget.set_spec(json!({"data": {"k": value}})).await;
            widget.ready().await;
            assert_eq!(copy.get().await["data"]["k"], value);
        }
    }
    assert!(lists.hits() > 0 && deleted.exists().await && its_copy.exists().await && its_former_copy.exists().await);
    assert_eq!((t.count("create", "configmaps"), t.count("get", "configmaps")), (0, 0));
    let status = pruned.get().await;
    assert_ne!(status["status"]["observedGeneration"], status["metadata"]["generation"], "it is not ready yet");

    drop(lists);
    deleted.gone().await;
    pruned.ready().await;
    assert!(!its_copy.exists().await && !its_former_copy.exists().await);
    assert_eq!((t.count("watch", "configmaps"), t.count("watch", "widgets")), (1, 1), "no watch was to end");
}

#[tokio::test]
async fn a_taker_whose_watch_of_primaries_lags_undoes_nothing() {
    let t = World::new().await;
    let leaver = predecessor(&t, unnoted_copier(), sharded(&t, LONG));
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let waiting = t.proxy.inject(Fault::Refuse(403), |request| request.resource == "leases" && request.is_write());
    let _taker = t.start(operator(t.copier()), sharded(&t, LONG)).await;
    waiting.hit().await.unwrap();
    let _lag = t.proxy.inject(Fault::Hold, |it| it.resource == "widgets" && matches!(it.verb, "list" | "watch"));
    widget.set_spec(json!({"data": {"k": "new"}})).await;
    widget.ready().await;
    leaver.stop().await.unwrap();
    drop(waiting);

    t.journal.reaches("pass", 1).await;
    assert_eq!((t.count("patch", "configmaps"), &copy.get().await["data"]["k"]), (0, &json!("new")));
}

#[tokio::test]
async fn a_new_leaders_list_does_not_show_its_own_write_as_news() {
    let t = World::new().await;
    let leader = predecessor(&t, unnoted_copier(), elected(&t, 600));
    let (widget, _) = t.copied(WIDGET, "w").await;
    let _standby = t.start(operator(t.copier()), elected(&t, 600)).await;
    until("its caches are warm", async || t.count("watch", "configmaps") + t.count("watch", "widgets") == 2).await;
    let lists = t.proxy.inject(Fault::Hold, is_whole_list);
    leader.stop().await.unwrap();
    t.journal.reaches("pass", 1).await;
    widget.set_spec(json!({"data": {"k": "new"}})).await;
    widget.ready().await;

    drop(lists);
    widget.delete().await;
    widget.gone().await;
    assert_eq!(t.journal.count("pass"), 2);
}

#[tokio::test]
async fn a_new_leader_whose_watches_have_fallen_silent_starts_them_over() {
    let t = World::new().await;
    let leader = predecessor(&t, unnoted_copier(), elected(&t, 600));
    let (widget, _) = t.copied(WIDGET, "w").await;
    let _standby = t.start(operator(t.copier()), elected(&t, 600)).await;
    until("its caches are warm", async || t.count("watch", "configmaps") + t.count("watch", "widgets") == 2).await;
    let silence = t.proxy.inject(Fault::Silence, |request| request.verb == "watch" && request.resource != "leases");
    widget.set_spec(json!({"name": "unseen"})).await;
    widget.ready().await;
    until("both have lost an event", async || silence.hits() >= 2).await;
    drop(silence);

    leader.stop().await.unwrap();
    widget.delete().await;
    widget.gone().await;
    assert!(!t.copy("unseen").exists().await);
}
