//! External things, in a cloud of the test's own that picks ids.

use std::collections::BTreeMap;

use anyhow::ensure;
use futures::future::join_all;
use parking_lot::Mutex;
use reconcilia::{Claim, External, Found, ListExternal};
use reconcilia_test::{Checker, Scenario, Subject};

use crate::{
    sharding::{LONG, sharded, shares_become},
    support::*,
};

const PARENT: NodeName<ConfigMap> = NodeName::new("parent");

#[derive(Clone, Debug, PartialEq)]
struct Thing {
    name: String,
    size: u8,
    tag: Option<String>,
}

#[derive(Clone, Default)]
struct Cloud(Arc<Mutex<BTreeMap<String, Thing>>>, Journal);

impl Cloud {
    fn names(&self) -> Vec<String> {
        self.0.lock().values().map(|thing| format!("{} {}", thing.name, thing.size)).collect()
    }

    async fn holds(&self, names: &[&str]) {
        until(&format!("the cloud holds {names:?}"), async || self.names() == names).await;
    }

    fn change(&self, claim: &Claim, change: impl FnOnce(&mut Thing)) {
        change(self.0.lock().get_mut(claim.id().unwrap()).unwrap());
    }

    fn all(&self) -> impl Iterator<Item = (String, Found<u8>)> {
        self.0.lock().clone().into_iter().map(|(id, thing)| (thing.name, Found::new(thing.size).id(id).tag(thing.tag)))
    }
}

impl External for Cloud {
    type Spec = u8;
    type State = u8;

    async fn observe(&self, claim: &Claim) -> anyhow::Result<Option<Found<u8>>> {
        ensure!(!self.1.is("down"), "no credentials");
        self.1.pause_while(&format!("slow to find {}", claim.name())).await;
        Ok(self.all().find(|(name, _)| name == claim.name()).map(|(_, found)| found))
    }

    async fn create(&self, claim: &Claim, size: &u8) -> anyhow::Result<Found<u8>> {
        self.1.note("create");
        if let Ok(parent) = claim.live(PARENT) {
            self.1.note(format!("parent {}", parent.name_any()));
        }
        let id = format!("id-{}", self.1.count("create"));
        self.0.lock().insert(id.clone(), Thing { name: claim.name().into(), size: *size, tag: Some(claim.tag()) });
        self.1.pause_while("slow").await;
        Ok(Found::new(*size).id(id))
    }

    fn differs(&self, desired: &u8, actual: &u8) -> bool {
        desired != actual
    }

    async fn update(&self, claim: &Claim, size: &u8, _: &u8) -> anyhow::Result<u8> {
        self.change(claim, |thing| thing.size = *size);
        Ok(*size)
    }

    async fn retag(&self, claim: &Claim) -> anyhow::Result<()> {
        self.change(claim, |thing| thing.tag = Some(claim.tag()));
        Ok(())
    }

    async fn delete(&self, claim: &Claim) -> anyhow::Result<()> {
        self.1.note("delete");
        self.1.pause_while("slow delete").await;
        self.0.lock().remove(claim.id().unwrap());
        Ok(())
    }
}

impl ListExternal for Cloud {
    async fn list(&self) -> anyhow::Result<Vec<Found<u8>>> {
        Ok(self.all().map(|(_, found)| found).collect())
    }
}

const RECORD: &str = "/metadata/annotations/external.reconcilia.dev~1widgets";

fn things(t: &World, cloud: &Cloud, listed: bool) -> Script {
    let cloud = cloud.clone();
    t.script().flow(move |flow| {
        let desired = async |_: &Script, widget: &Widget, _: &Cx| {
            Ok(widget.spec.targets.iter().map(|name| (name.clone(), widget.spec.count)).collect())
        };
        let node = flow.external("things", cloud.clone(), desired).poll(MS * 50);
        listed.then(|| node.sweep_every(MS * 50));
    })
}

#[tokio::test]
async fn things_are_made_repaired_pruned_and_deleted_and_a_strangers_is_not() {
    let (t, cloud) = (World::new().await, Cloud::default());
    let _operator = t.run(things(&t, &cloud, false)).await;
    let widget = t.widget("w", json!({"targets": ["a"], "count": 1})).await;
    widget.has(RECORD, json!(r#"[{"node":"things","name":"a","id":"id-1"}]"#)).await;
    cloud.0.lock().get_mut("id-1").unwrap().size = 9;
    cloud.holds(&["a 1"]).await;

    cloud.0.lock().insert("theirs".into(), Thing { name: "c".into(), size: 7, tag: None });
    widget.set_spec(json!({"targets": ["b", "c"], "count": 2})).await;
    widget.unready("c: it exists and is not owned by this Widget").await;
    cloud.holds(&["b 2", "c 7"]).await;
    // Whoever can edit the primary can edit the record, so that must not be enough.
    widget
        .annotate(
            "external.reconcilia.dev/widgets",
            r#"[{"node":"things","name":"b"},{"node":"things","name":"c","id":"theirs"}]"#,
        )
        .await;
    widget.delete().await;
    widget.gone().await;
    assert_eq!(cloud.names(), ["c 7"]);
}

#[tokio::test]
async fn a_crash_between_the_create_and_its_record_neither_leaks_nor_duplicates() {
    for deleted_meanwhile in [false, true] {
        let (t, cloud) = (World::new().await, Cloud::default());
        cloud.1.set("slow", true);
        let operator = t.run(things(&t, &cloud, false)).await;
        let widget = t.widget("w", json!({"targets": ["a"]})).await;
        cloud.holds(&["a 0"]).await;
        operator.kill().await;
        assert_eq!(widget.get().await.pointer(RECORD), Some(&json!(r#"[{"node":"things","name":"a"}]"#)));
        if deleted_meanwhile {
            widget.delete().await;
        }
        let _operator = t.run(things(&t, &cloud, false)).await;
        if !deleted_meanwhile {
            assert_has(widget.ready().await.pointer(RECORD).unwrap().as_str().unwrap(), &["id-1"]);
            widget.delete().await;
        }
        widget.gone().await;
        assert_eq!((cloud.names().len(), cloud.1.count("create")), (0, 1));
    }
}

#[tokio::test]
async fn a_delete_that_cannot_succeed_says_so_and_retain_is_the_way_out() {
    let (t, cloud) = (World::new().await, Cloud::default());
    let _operator = t.run(things(&t, &cloud, false)).await;
    let widget = t.widget("w", json!({"targets": ["a"]})).await;
    widget.ready().await;
    cloud.1.set("down", true);
    widget.delete().await;
    widget.unready("cannot delete a (set reconcilia.dev/on-delete: retain to leave it): no credentials").await;
    widget.annotate("reconcilia.dev/on-delete", "retain").await;
    widget.gone().await;
    assert_eq!(cloud.names(), ["a 0"]);
}

#[tokio::test]
async fn the_sweep_covers_listed_things_and_spares_the_retained() {
    let (t, cloud) = (World::new().await, Cloud::default());
    let operator = t.run(things(&t, &cloud, true)).await;
    for name in ["retained", "alive", "orphan"] {
        t.widget(name, json!({"targets": [name]})).await.ready().await;
    }
    t.here(WIDGET, "retained").annotate("reconcilia.dev/on-delete", "retain").await;
    t.here(WIDGET, "retained").delete().await;
    t.here(WIDGET, "retained").gone().await;
    operator.kill().await;
    t.here(WIDGET, "orphan").wrench_out().await;
    let _operator = t.run_sweeping(things(&t, &cloud, true)).await;
    cloud.holds(&["retained 0", "alive 0"]).await;
}

#[tokio::test]
async fn each_shard_sweeps_the_things_of_its_own_buckets() {
    let (t, cloud) = (World::new().await, Cloud::default());
    let earlier = t.run(things(&t, &cloud, true)).await;
    let names = Vec::from_iter((0..21).map(|number| format!("w{number:02}")));
    let widgets = join_all(names.iter().map(|name| t.widget(name, json!({"targets": [name]})))).await;
    join_all(widgets.iter().map(Obj::ready)).await;
    earlier.kill().await;
    join_all(widgets[1..].iter().map(Obj::wrench_out)).await;

    // Nothing can be removed until the buckets are shared out.
    let views = [(); 2].map(|()| Cloud(cloud.0.clone(), Journal::default()));
    views.iter().for_each(|view| view.1.set("down", true));
    let sweeping = |options: &mut Options| {
        sharded(&t, LONG)(options);
        options.orphan_grace = MS * 100;
    };
    let _replicas = join_all(views.iter().map(|view| t.start(operator(things(&t, view, true)), sweeping))).await;
    shares_become(&t, &[32, 32]).await;
    views.iter().for_each(|view| view.1.set("down", false));

    cloud.holds(&["w00 0"]).await;
    let deletes = views.map(|view| view.1.count("delete"));
    assert!(deletes.iter().sum::<usize>() == 20 && !deletes.contains(&0), "{deletes:?}");
}

#[tokio::test]
async fn a_dropped_external_node_keeps_the_finalizer_and_says_what_to_do() {
    let (t, cloud) = (World::new().await, Cloud::default());
    let operator = t.run(things(&t, &cloud, false)).await;
    let widget = t.widget("w", json!({"targets": ["a"]})).await;
    widget.ready().await;
    operator.kill().await;
    let _operator = t.run(t.script()).await;
    assert_eq!(
        widget.unready("declare that node with a false `when`").await["metadata"]["finalizers"],
        json!([FINALIZER])
    );
}

#[tokio::test]
async fn cascade_orphan_keeps_things_across_a_restart_and_in_the_sweep() {
    let (t, cloud) = (World::new().await, Cloud::default());
    let script = || {
        let cloud = cloud.clone();
        t.script().flow(move |flow| {
            let desired = async |_: &Script, widget: &Widget, _: &Cx| Ok(vec![(widget.name_any(), 0)]);
            flow.external("things", cloud.clone(), desired).sweep_every(MS * 50);
            flow.one("evidence", |_| ConfigMap::default());
        })
    };
    let operator = t.run(script()).await;
    let widgets = [t.copied(WIDGET, "restarted").await.0, t.copied(WIDGET, "swept").await.0];
    operator.kill().await;
    for widget in &widgets {
        widget.delete_with(&kube::api::DeleteParams::orphan()).await;
        widget.has("/metadata/finalizers", json!([FINALIZER])).await;
    }
    widgets[1].set_finalizers(&[]).await;
    cloud.1.set("down", true);
    let operator = t.run(script()).await;
    widgets[0].unready("no credentials").await;
    operator.kill().await;
    cloud.1.set("down", false);
    let _operator = t.run_sweeping(script()).await;
    widgets[0].gone().await;
    t.here(CONFIG_MAP, "swept").lacks("/metadata/labels").await;
    let is_retained = |thing: &Thing| thing.tag.as_ref().unwrap().contains(r#""retain":true"#);
    assert_eq!(cloud.0.lock().values().filter(|thing| is_retained(thing)).count(), 2);
}

#[tokio::test]
async fn retention_that_is_asked_for_during_a_delete_saves_the_things_after_it() {
    let (t, cloud) = (World::new().await, Cloud::default());
    let journal = t.journal.clone();
    let note = move |setup: &mut Setup<Script>| {
        let journal = journal.clone();
        setup.filter(move |_, widget| {
            journal.note(format!("seen {}", widget.annotations().contains_key("heard")));
            true
        });
    };
    let _operator = t.run(things(&t, &cloud, false).with(note)).await;
    let widget = t.widget("w", json!({"targets": ["a", "b"], "count": 1})).await;
    widget.ready().await;
    cloud.1.set("slow delete", true);
    widget.delete().await;
    cloud.1.reaches("delete", 1).await;
    widget.annotate("reconcilia.dev/on-delete", "retain").await;
    // Changes are handled in order, so once the filter sees this one, the one before is known.
    widget.annotate("heard", "yes").await;
    t.journal.reaches("seen true", 1).await;
    cloud.1.set("slow delete", false);
    widget.gone().await;
    assert_eq!(cloud.names(), ["b 1"]);
}

#[tokio::test]
async fn a_pass_that_has_met_an_earlier_namesake_spares_what_a_later_one_has_tagged() {
    let (t, cloud) = (World::new().await, Cloud::default());
    let operator = t.run(things(&t, &cloud, false)).await;
    let widget = t.widget("w", json!({"targets": ["a", "b"], "count": 1})).await;
    let uid = widget.ready().await["metadata"]["uid"].as_str().unwrap().to_owned();
    operator.kill().await;
    let give = |name: &str, to: &str| {
        let mut things = cloud.0.lock();
        let thing = things.values_mut().find(|thing| thing.name == name).unwrap();
        thing.tag = thing.tag.as_ref().map(|tag| tag.replace(&uid, to));
    };
    give("a", "earlier");
    widget.set_spec(json!({"targets": ["a"]})).await;
    cloud.1.set("slow to find b", true);
    let _operator = t.run(things(&t, &cloud, false)).await;
    let is_ours = |thing: &Thing| thing.tag.as_ref().is_some_and(|tag| tag.contains(&uid));
    until("it has taken the first thing over", async || cloud.0.lock().values().all(is_ours)).await;

    widget.delete().await;
    widget.set_finalizers(&[]).await;
    give("b", "later");
    cloud.1.set("slow to find b", false);
    until("the first thing is gone", async || !cloud.names().contains(&"a 1".into())).await;
    assert_eq!(cloud.names(), ["b 1"]);
}

#[tokio::test]
async fn a_pass_deletes_no_further_thing_once_its_spec_has_been_taken_back() {
    let (t, cloud) = (World::new().await, Cloud::default());
    let _operator = t.run(things(&t, &cloud, false)).await;
    let widget = t.widget("w", json!({"targets": ["a", "b"], "count": 1})).await;
    widget.ready().await;
    cloud.1.set("slow delete", true);
    widget.set_spec(json!({"targets": []})).await;
    cloud.1.reaches("delete", 1).await;
    widget.set_spec(json!({"targets": ["b"], "count": 2})).await;
    cloud.1.set("slow delete", false);
    cloud.holds(&["b 2"]).await;
    assert_eq!((cloud.1.count("create"), cloud.1.count("delete")), (2, 1));
}

/// One thing and one ConfigMap that the flag retains, and one thing that it does not.
fn choosy(cloud: &Cloud) -> Script {
    let cloud = cloud.clone();
    Script::new(&Journal::default()).flow(move |flow| {
        let named = |suffix: &'static str| {
            move |_: &Script, widget: &Widget, _: &Cx| {
                std::future::ready(anyhow::Ok(vec![(widget.namespace().unwrap() + suffix, 1)]))
            }
        };
        flow.external("chosen", cloud.clone(), named("-chosen")).retain_when(|widget| widget.spec.flag);
        flow.external("plain", cloud.clone(), named("-plain"));
        flow.one("map", map_named("kept")).retain_when(|widget| widget.spec.flag);
    })
}

#[tokio::test]
async fn the_choice_to_retain_a_thing_counts_when_it_arrives_with_the_deletion() {
    for retains in [true, false] {
        let (t, cloud) = (World::new().await, Cloud::default());
        let operator = t.run(choosy(&cloud)).await;
        let widget = t.widget("w", json!({"flag": !retains})).await;
        widget.ready().await;
        operator.kill().await;
        widget.set_spec(json!({"flag": retains})).await;
        widget.delete().await;
        let _operator = t.run(choosy(&cloud)).await;
        widget.gone().await;
        assert_eq!(cloud.names(), Vec::from_iter(retains.then(|| format!("{}-chosen 1", t.home))));
    }
}

#[tokio::test]
async fn the_checker_accepts_what_is_retained_and_finds_a_leaked_thing_and_a_broken_invariant() {
    let check = async |leaks: bool, most_maps: usize| {
        let cloud = Cloud::default();
        let listed = cloud.clone();
        let scenario = Scenario::of::<Widget>()
            .apply(|_| Widget::new("w", WidgetSpec { flag: true, ..WidgetSpec::default() }))
            .things(move |stage| {
                let all = listed.0.lock().clone().into_values().map(|it| (it.name, it.tag.unwrap()));
                let leaked = leaks.then(|| (stage.name("leaked"), String::new()));
                std::future::ready(Ok(all
                    .filter(|(name, _)| name.starts_with(&stage.namespace(0)))
                    .chain(leaked)
                    .collect()))
            })
            .invariant("few maps", move |history| {
                ensure!(history.of("configmaps").filter(|it| it.before.is_null()).count() <= most_maps, "one too many");
                Ok(())
            });
        let checker = Checker::new(cluster().await, Subject::operator(move || operator(choosy(&cloud))), scenario);
        let checker = if leaks { checker.patience(Duration::from_secs(10)) } else { checker };
        checker.every_write().await.map_err(|error| format!("{error:#}"))
    };
    let (sound, leaky, strict) = tokio::join!(check(false, 1), check(true, 1), check(false, 0));
    sound.unwrap();
    assert_has(&leaky.unwrap_err(), &["an orphan is left: the external thing *-leaked"]);
    assert_has(&strict.unwrap_err(), &[r#"the invariant "few maps" is broken by `create "#, "one too many"]);
}

#[tokio::test]
async fn a_create_can_read_the_nodes_that_its_own_comes_after_and_no_other() {
    let t = World::new().await;
    let cloud = Cloud(Arc::default(), t.journal.clone());
    let script = t.script().flow(move |flow| {
        let parent = flow.one(PARENT, map_named("settings"));
        let child =
            flow.external("child", cloud.clone(), async |_: &Script, _: &Widget, _: &Cx| Ok(vec![("a".into(), 1)]));
        let other =
            flow.external("other", cloud.clone(), async |_: &Script, _: &Widget, _: &Cx| Ok(vec![("b".into(), 1)]));
        other.after(child.after(parent));
    });
    let _running = t.run(script).await;
    t.widget("w", json!({})).await.ready().await;
    assert_eq!((t.journal.count("create"), t.journal.lines("parent")), (2, vec!["parent settings".to_owned()]));
}

#[tokio::test]
async fn a_primary_that_is_only_held_retains_a_namesakes_thing_that_a_list_shows_later() {
    let (t, cloud) = (World::new().await, Cloud::default());
    let script = things(&t, &cloud, true).with(|setup| _ = setup.filter(|_, widget| !widget.spec.flag));
    let _operator = t.run(script).await;
    let widget = t.widget("w", json!({"targets": ["a"]})).await;
    let own_uid = uid(&widget.ready().await).to_owned();
    let tag = cloud.0.lock()["id-1"].tag.clone().unwrap().replace(&own_uid, "earlier").replace(r#""a""#, r#""b""#);
    let is_retained = async |id: &str| cloud.0.lock()[id].tag.as_ref().unwrap().contains(r#""retain":true"#);
    widget.set_spec(json!({"flag": true})).await;
    widget.annotate("reconcilia.dev/on-delete", "retain").await;
    until("its own is retained", async || is_retained("id-1").await).await;

    cloud.0.lock().insert("left".into(), Thing { name: "b".into(), size: 0, tag: Some(tag) });
    until("the namesake's is retained", async || is_retained("left").await).await;
}
