use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use super::*;

/// Clusters hold this text. It must read the same in every release.
const VERSION_1: &str = concat!(
    r#"{"version":1,"operator":"mirror","#,
    r#""owner":{"group":"examples.reconcilia.dev","kind":"Mirror","namespace":"home","name":"m","uid":"u-1"},"#,
    r#""node":"copies","retain":false,"object":{"group":"","kind":"ConfigMap","namespace":"away","name":"c"}}"#
);

fn read(kind: Kind, namespace: &str, name: &str, text: &str) -> Reading {
    let meta = Meta { annotations: [(MARKER.into(), text.into())].into(), ..Meta::default() };
    Marker::read(&kind, &Key::new(namespace, name), &meta)
}

#[test]
fn version_1_is_read_and_written_as_documented() {
    let Reading::Marked(marker) = read(Kind::of::<ConfigMap>(), "away", "c", VERSION_1) else { panic!() };
    assert_eq!((marker.owner.id.key(), &*marker.owner.uid), (Key::new("home", "m"), "u-1"));
    assert_eq!(marker.text(), VERSION_1);
}

#[test]
fn a_marker_on_another_object_is_a_copy() {
    assert_eq!(read(Kind::of::<Secret>(), "away", "c", VERSION_1), Reading::Unmarked);
    assert_eq!(read(Kind::of::<ConfigMap>(), "other", "c", VERSION_1), Reading::Unmarked);
    assert_eq!(read(Kind::of::<ConfigMap>(), "away", "d", VERSION_1), Reading::Unmarked);
}

#[test]
fn a_template_marks_only_the_claims_that_its_set_would_make() {
    let template = VERSION_1
        .replace(r#""version":1"#, r#""version":2"#)
        .replace("ConfigMap", "PersistentVolumeClaim")
        .replace(r#""c"}"#, r#""data-db"},"statefulSet":"db""#);
    let is_marked = |kind: Kind, namespace: &str, name: &str| {
        let meta = Meta { annotations: [(CLAIM_TEMPLATE.into(), template.clone())].into(), ..Meta::default() };
        matches!(Marker::read(&kind, &Key::new(namespace, name), &meta), Reading::Marked(it) if it.object.name == name)
    };
    assert!(is_marked(Kind::claims(), "away", "data-db-0") && is_marked(Kind::claims(), "away", "data-db-12"));
    for name in ["data-db", "data-db-01", "data-db-+1", "data-db-copy", "data-db-1-0", "other-db-0"] {
        assert!(!is_marked(Kind::claims(), "away", name), "{name}");
    }
    assert!(!is_marked(Kind::claims(), "other", "data-db-0") && !is_marked(Kind::secrets(), "away", "data-db-0"));
}

#[test]
fn a_later_or_damaged_marker_is_never_read_as_ours() {
    let later = Marker::parse(&VERSION_1.replace(r#""version":1"#, r#""version":2"#));
    assert!(matches!(later, Reading::Unreadable(why) if why.contains("version 2")));
    let cut = (0..VERSION_1.len()).map(|end| VERSION_1[..end].to_owned());
    let edits = [(r#""retain":false,"#, ""), ("u-1", ""), (r#""m""#, r#""../m""#), (r#":1,"#, ":0,")];
    for text in cut.chain(edits.map(|(from, to)| VERSION_1.replace(from, to))) {
        assert_eq!(Marker::parse(&text), Reading::Unreadable("has a damaged marker".into()), "{text}");
    }
}

/// Clusters hold these texts too.
const SHARED: &str = concat!(
    r#"{"version":2,"operator":"mirror","owners":["#,
    r#"{"group":"x.io","kind":"Site","namespace":"a","name":"m","uid":"u-1","node":"ca","retain":false,"desires":"1"},"#,
    r#"{"group":"x.io","kind":"Site","namespace":"b","name":"m","uid":"u-2","node":"ca","retain":true,"desires":"2"}],"#,
    r#""content":"1","retain":false,"object":{"group":"","kind":"ConfigMap","namespace":"away","name":"c"}}"#
);

fn marked(text: &str) -> Marker {
    let Reading::Marked(marker) = Marker::parse(text) else { panic!("{text} is no marker") };
    *marker
}

#[test]
fn each_owner_of_a_shared_object_reads_its_own_part_and_writes_the_same_text() {
    let views = marked(SHARED).views();
    assert_eq!(Vec::from_iter(views.iter().map(|it| (&*it.owner.uid, it.retain))), [("u-1", false), ("u-2", true)]);
    assert!(views.iter().all(|view| view.text() == SHARED && view.has_others() && !view.wants_reference()));
    assert_eq!(marked(SHARED).view(&Key::new("c", "m")), None);

    let rest = views[1].without_owner(true).unwrap();
    assert!(rest.owner.uid == "u-1" && !rest.retain && rest.is_retained() && rest.without_owner(false).is_none());
    assert_eq!(marked(&views[0].without_owner(false).unwrap().text()).shared.unwrap().content, "2");
}

#[test]
fn a_marker_from_another_cluster_has_version_2_and_is_ours_only_for_its_home() {
    let (away, kind) =
        (marked(VERSION_1).away_from("id"), Kind::namespaced("examples.reconcilia.dev/v1", "Mirror", ""));
    let text = VERSION_1.replace(r#""version":1"#, r#""version":2"#).replace("}}", r#"},"home":"id"}"#);
    assert_eq!(away.text(), text);
    let is_ours = |text: &str, home| Marker::parse(text).ours("mirror", &kind, home).is_some();
    assert!(is_ours(&text, Some("id")) && !is_ours(&text, Some("other")) && !is_ours(&text, None));
    assert!(is_ours(VERSION_1, None) && !is_ours(VERSION_1, Some("id")));
}

#[test]
fn a_list_of_owners_that_is_damaged_is_never_read_as_ours() {
    let owners = &SHARED[SHARED.find('[').unwrap()..=SHARED.find(']').unwrap()];
    let edits =
        [(owners, "[]"), (r#""b""#, r#""a""#), ("u-2", ""), (r#"Site","namespace":"b"#, r#"Other","namespace":"b"#)];
    for text in edits.into_iter().chain([(":2,", ":1,"), (":2,", ":3,")]).map(|(from, to)| SHARED.replace(from, to)) {
        assert!(matches!(Marker::parse(&text), Reading::Unreadable(_)), "{text}");
    }
}
