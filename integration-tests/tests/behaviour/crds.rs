//! The CRDs that an operator prints are accepted by the server, and the author's constraints hold in them.

use std::{borrow::Cow, cell::RefCell};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, CustomResourceExt, Resource,
    api::{ApiResource, Patch, PostParams},
    core::NamespaceResourceScope,
};

use crate::support::*;

thread_local! {
    /// A CRD comes from a type, and the tables below have too many for a type each. A test keeps to one thread.
    static DECLARED: RefCell<Value> = const { RefCell::new(Value::Null) };
}

/// A kind whose CRD is the one that this thread has last declared.
#[derive(Clone, Debug, Deserialize, Serialize)]
struct Sample {
    metadata: ObjectMeta,
}

impl Resource for Sample {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind(_: &()) -> Cow<'_, str> {
        "Sample".into()
    }

    fn group(_: &()) -> Cow<'_, str> {
        DECLARED.with_borrow(|crd| crd["spec"]["group"].as_str().unwrap().to_owned()).into()
    }

    fn version(_: &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural(_: &()) -> Cow<'_, str> {
        "samples".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl CustomResourceExt for Sample {
    fn crd() -> CustomResourceDefinition {
        serde_json::from_value(DECLARED.with_borrow(Value::clone)).unwrap()
    }

    fn crd_name() -> &'static str {
        "samples"
    }

    fn api_resource() -> ApiResource {
        ApiResource::erase::<Self>(&())
    }

    fn shortnames() -> &'static [&'static str] {
        &[]
    }
}

fn crd_with(root: Value) -> Value {
    let group = format!("g{:08x}.reconcilia.dev", fastrand::u32(..));
    let mut crd = loose_crd(&group, "Sample");
    crd["metadata"] = json!({"name": format!("samples.{group}")});
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] = root;
    crd
}

fn declare(crd: Value) -> Operator {
    DECLARED.set(crd);
    Operator::new("samples").crd::<Sample>().reconcile(Script::<Sample>::new(&Journal::default()))
}

fn printed(operator: &Operator) -> Result<Vec<CustomResourceDefinition>, String> {
    let objects = operator.manifests("none", "default", &Options::default()).map_err(|error| error.to_string())?;
    let crds = objects.into_iter().filter(|object| object["kind"] == "CustomResourceDefinition");
    Ok(crds.map(|crd| serde_json::from_value(crd).unwrap()).collect())
}

fn object(fields: Value) -> Value {
    json!({"type": "object", "properties": fields})
}

fn with(mut schema: Value, more: Value) -> Value {
    schema.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    schema
}

fn ruled(schema: Value, rules: &[&str]) -> Value {
    with(schema, json!({"x-kubernetes-validations": Vec::from_iter(rules.iter().map(|rule| json!({"rule": rule})))}))
}

fn root(status: Value) -> Value {
    object(json!({"spec": object(json!({"limit": {"type": "integer"}})), "status": status}))
}

fn counts() -> Value {
    let fields = json!({"done": {"type": "integer"}, "total": {"type": "integer"}});
    with(object(fields), json!({"required": ["done", "total"]}))
}

/// A primary of a kind of its own, which has become ready without any of the author's fields.
struct Installed {
    sample: Obj,
    _operator: Running,
}

impl Installed {
    async fn new(t: &World<'_>, root: Value) -> Self {
        let operator = declare(crd_with(root));
        t.cluster.install(&printed(&operator).unwrap()).await.unwrap();
        let running = t.start(operator, |_| {}).await;
        let sample = t.here((&Sample::api_version(&()), "Sample", "samples"), "s");
        let sample = sample.create(json!({"spec": {"limit": 10}})).await;
        sample.ready().await;
        Self { sample, _operator: running }
    }

    async fn accepts(&self, status: Value) {
        self.sample.set_status(status).await;
    }

    async fn refuses(&self, status: Value, reason: &str) {
        let patch = Patch::Merge(json!({"status": status}));
        let answer = self.sample.api.patch_status("s", &Default::default(), &patch).await;
        assert_has(&answer.expect_err(reason).to_string(), &[reason]);
    }
}

#[tokio::test]
async fn rules_on_the_status_wait_for_the_authors_fields_and_then_hold() {
    let t = World::new().await;
    let mut status = ruled(counts(), &["self.done <= self.total // at most all", "self.done >= oldSelf.done"]);
    let fixed = json!({"rule": "!oldSelf.hasValue() || self.total == oldSelf.value().total", "optionalOldSelf": true});
    // Servers before 1.30 do not know `optionalOldSelf`.
    if t.client.apiserver_version().await.unwrap().minor != "29" {
        status["x-kubernetes-validations"].as_array_mut().unwrap().push(fixed);
    }
    let it = Installed::new(&t, root(status)).await;
    it.refuses(json!({"done": 3, "total": 2}), "failed rule: self.done <= self.total").await;
    it.accepts(json!({"done": 1, "total": 2})).await;
    it.refuses(json!({"done": 0}), "failed rule: self.done >= oldSelf.done").await;
    it.accepts(json!({"done": 2})).await;
}

#[tokio::test]
async fn defaults_do_not_count_as_the_authors_fields_and_are_no_way_around_a_rule() {
    let t = World::new().await;
    let fields = json!({
        "size": {"type": "integer", "default": 0},
        "id": ruled(json!({"type": "string", "default": "", "maxLength": 20}), &["self == oldSelf"]),
        "namespace": {"type": "string", "nullable": true},
        "load-factor": {"type": "number", "default": 0},
        "since": {"type": "string", "format": "date-time", "default": "1970-01-01T00:00:00Z"},
        "names": {"type": "array", "items": {"type": "string"}, "default": []},
        "labels": {"type": "object", "additionalProperties": {"type": "string"}, "default": {}},
        "inner": with(object(json!({"on": {"type": "boolean"}})), json!({"default": {"on": false}})),
        "port": {"x-kubernetes-int-or-string": true, "default": 80},
        "free": {"x-kubernetes-preserve-unknown-fields": true},
    });
    let it = Installed::new(&t, root(ruled(object(fields), &["self.size > 0"]))).await;
    it.refuses(json!({"inner": {"on": true}}), "self.size > 0").await;
    it.accepts(json!({"size": 1})).await;
    it.refuses(json!({"size": 0}), "self.size > 0").await;
    it.accepts(json!({"id": "first"})).await;
    it.refuses(json!({"id": "second"}), "self == oldSelf").await;
}

#[tokio::test]
async fn root_rules_on_the_status_wait_too_and_those_on_the_spec_do_not() {
    let t = World::new().await;
    let rules = [
        "self.status.total <= self.spec.limit",
        "self.spec.limit > 0 && (!has(self.status) || self.status.done >= 0)",
        "self.status.done >= oldSelf.status.done",
    ];
    let it = Installed::new(&t, ruled(root(counts()), &rules)).await;
    it.refuses(json!({"done": 0, "total": 11}), rules[0]).await;
    it.accepts(json!({"done": 5, "total": 10})).await;
    it.refuses(json!({"done": 4}), rules[2]).await;
    let mut bad = json!({"kind": "Sample", "metadata": {"name": "bad"}, "spec": {"limit": 0}});
    bad["apiVersion"] = json!(Sample::api_version(&()));
    let refusal = it.sample.api.create(&Default::default(), &serde_json::from_value(bad).unwrap()).await.unwrap_err();
    assert_has(&refusal.to_string(), &["self.spec.limit > 0"]);
}

#[tokio::test]
async fn the_authors_conditions_can_be_a_map_with_rules() {
    let t = World::new().await;
    let text = json!({"type": "string", "maxLength": 20});
    let fields = json!({"type": {"type": "string", "enum": ["Hot"]}, "status": text, "reason": text, "severity": text});
    let item = with(object(fields), json!({"required": ["type", "status", "severity"]}));
    let keyed = json!({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]});
    let list = |item: Value| with(json!({"type": "array", "items": item}), keyed.clone());
    let hot = |severity: &str| json!({"type": "Hot", "status": "True", "reason": "Sun", "severity": severity});

    let it = Installed::new(&t, root(object(json!({"conditions": list(item.clone())})))).await;
    it.refuses(json!({"conditions": [hot("a"), hot("b")]}), "Duplicate").await;

    let list = with(list(ruled(item, &["self.severity != ''"])), json!({"maxItems": 50}));
    let list = ruled(list, &["self.all(a, self.exists_one(b, a.reason == b.reason))"]);
    let status = ruled(object(json!({"conditions": list})), &["self.conditions.exists(c, c.type == 'Hot')"]);
    let it = Installed::new(&t, root(status)).await;
    it.refuses(json!({"conditions": [hot("")]}), "self.severity").await;
    it.refuses(json!({"conditions": [with(hot("high"), json!({"type": "Cold"}))]}), "self.conditions.exists").await;
    it.accepts(json!({"conditions": [hot("high")]})).await;
}

#[tokio::test]
async fn a_status_can_be_a_map_an_enum_or_bounded_in_its_number_of_fields() {
    let t = World::new().await;
    let map =
        json!({"type": "object", "additionalProperties": {"type": "string"}, "minProperties": 2, "maxProperties": 2});
    let it = Installed::new(&t, root(map)).await;
    it.refuses(json!({"a": "1"}), "anyOf").await;
    it.accepts(json!({"a": "1", "b": "2"})).await;
    assert_eq!(it.sample.get().await["status"]["b"], "2");
    it.refuses(json!({"c": "3"}), "anyOf").await;

    let variants =
        object(json!({"idle": object(json!({})), "busy": counts(), "tries": {"type": "integer", "default": 0}}));
    let it =
        Installed::new(&t, root(with(variants, json!({"oneOf": [{"required": ["idle"]}, {"required": ["busy"]}]}))))
            .await;
    it.refuses(json!({"tries": 1}), "anyOf").await;
    it.accepts(json!({"idle": {}})).await;
    it.refuses(json!({"busy": {"done": 0, "total": 1}}), "anyOf").await;
}

/// Checks that `manifests` fails with `reason` just if the server refuses the CRD. No reason means that both accept it.
async fn assert_same_verdict(client: &kube::Client, crd: Value, reason: &str) {
    let operator = declare(crd.clone());
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let answer = Api::<CustomResourceDefinition>::all(client.clone()).create(&dry_run, &operator.crds()[0]).await;
    assert_eq!(answer.is_ok(), reason.is_empty(), "the server said {:?} to {crd}", answer.err());
    match printed(&operator) {
        Ok(_) => assert_eq!(reason, "", "{crd} was printed"),
        Err(error) => assert!(!reason.is_empty() && error.contains(reason), "{error}"),
    }
}

#[tokio::test]
async fn a_schema_is_refused_by_name_just_if_the_server_refuses_it() {
    let client = cluster().await.client().await.unwrap();
    let (text, either) = (json!({"type": "string"}), json!([{"type": "integer"}, {"type": "string"}]));
    let list = |item: &Value, more: Value| with(json!({"type": "array", "items": item}), more);
    let keyed = |key: &str| json!({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]});
    let named = object(json!({"name": text}));
    for (field, reason) in [
        (json!({}), "v1.spec.field has no type"),
        (json!({"type": "object", "additionalProperties": {}}), "field.* has no type"),
        (json!({"x-kubernetes-preserve-unknown-fields": true}), ""),
        (json!({"type": "null"}), "unsupported type"),
        (json!({"$ref": "#/definitions/Tree"}), "$ref"),
        (json!({"type": "object", "patternProperties": {"a": text}}), "patternProperties"),
        (json!({"type": "array"}), "without a schema for its items"),
        (json!({"type": "array", "items": [text]}), "tuple"),
        (list(&text, json!({"uniqueItems": true})), "uniqueItems"),
        (with(named.clone(), json!({"additionalProperties": text})), "properties beside additionalProperties"),
        (with(named.clone(), json!({"additionalProperties": true})), ""),
        (list(&named, keyed("name")), "the key \"name\""),
        (list(&counts(), keyed("absent")), "the key \"absent\""),
        (list(&counts(), keyed("done")), ""),
        (list(&counts(), json!({"x-kubernetes-list-type": "map"})), "needs both"),
        (list(&counts(), json!({"x-kubernetes-list-type": "set"})), "scalar or atomic"),
        (list(&text, json!({"x-kubernetes-list-type": "set"})), ""),
        (json!({"x-kubernetes-int-or-string": true, "anyOf": either}), ""),
        (json!({"x-kubernetes-int-or-string": true, "allOf": [{"anyOf": either}]}), ""),
        (with(named.clone(), json!({"oneOf": [text, {"required": ["name"]}]})), "type in a branch"),
        (json!({"type": "object", "x-kubernetes-embedded-resource": true}), "embedded"),
        (json!({"type": "integer", "minimum": 1, "default": 0}), "outside minimum"),
        (with(counts(), json!({"default": {"done": 0}})), "lacks the required field total"),
        (ruled(counts(), &["self.all_done"]), "self.all_done"),
        (ruled(counts(), &["self.done < 5 && 'self.other' != ''"]), ""),
        (list(&ruled(json!({"type": "integer"}), &["self == oldSelf"]), json!({"maxItems": 5})), "oldSelf"),
    ] {
        assert_same_verdict(&client, crd_with(object(json!({"spec": object(json!({"field": field}))}))), reason).await;
    }
    let phases = json!({"type": "string", "enum": ["Idle", "Busy"]});
    assert_same_verdict(&client, crd_with(root(phases)), "make it a field of a struct").await;
}

#[tokio::test]
async fn a_name_is_refused_just_if_the_server_refuses_it() {
    let client = cluster().await.client().await.unwrap();
    for (group, reason) in
        [("nodot", "with a dot"), ("Example.com", "lower case"), ("a.k8s.io", "belongs to"), ("a.x-k8s.io", "")]
    {
        let mut crd = crd_with(root(counts()));
        (crd["spec"]["group"], crd["metadata"]["name"]) = (json!(group), json!(format!("samples.{group}")));
        assert_same_verdict(&client, crd, reason).await;
    }
    let mut crds = [(); 3].map(|()| crd_with(root(counts())));
    crds[0]["spec"]["names"]["shortNames"] = json!(["Sa"]);
    crds[1]["spec"]["versions"][0]["name"] = json!("1");
    crds[2]["spec"]["versions"][0]["additionalPrinterColumns"] =
        json!([{"name": "A", "type": "int", "jsonPath": ".a"}]);
    for (crd, reason) in crds.into_iter().zip(["short name", "begin with a letter", "the column \"A\""]) {
        assert_same_verdict(&client, crd, reason).await;
    }
}

#[tokio::test]
async fn the_versions_of_a_kind_are_printed_as_one_crd_that_stores_the_reconciled_one() {
    let t = World::new().await;
    let first = crd_with(root(counts()));
    let mut second = first.clone();
    second["spec"]["versions"][0]["name"] = json!("v2");
    let both = |other: &Value| {
        DECLARED.set(other.clone());
        let operator = Operator::new("samples").crd::<Sample>();
        DECLARED.set(first.clone());
        operator.crd::<Sample>()
    };
    let reconciled = |other| both(other).reconcile(Script::<Sample>::new(&t.journal));
    let crds = printed(&reconciled(&second)).unwrap();
    let versions = Vec::from_iter(crds.iter().flat_map(|crd| &crd.spec.versions).map(|it| (&*it.name, it.storage)));
    assert_eq!((crds.len(), versions), (1, vec![("v2", false), ("v1", true)]));
    assert_eq!(reconciled(&second).crds().len(), 2);
    t.cluster.install(&crds).await.unwrap();
    let _operator = t.start(reconciled(&second), |_| {}).await;
    t.here((&format!("{}/v2", Sample::group(&())), "Sample", "samples"), "s").create(json!({})).await.ready().await;

    assert_eq!(printed(&both(&first)).unwrap().len(), 1);
    assert_has(&printed(&both(&second)).unwrap_err(), &["no version is reconciled"]);
    let (mut rescoped, mut reshaped) = (second.clone(), first.clone());
    rescoped["spec"]["scope"] = json!("Cluster");
    reshaped["spec"]["versions"][0]["served"] = json!(false);
    assert_has(&printed(&reconciled(&rescoped)).unwrap_err(), &["differ in kind, plural or scope"]);
    assert_has(&printed(&reconciled(&reshaped)).unwrap_err(), &["two different declarations of v1"]);
}
