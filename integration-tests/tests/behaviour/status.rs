//! How a handler's changes to the status meet those of other handlers and of other writers.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use crate::support::*;

#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(group = "status.tests.reconcilia.dev", version = "v1", kind = "Meter", namespaced, status = "Reading")]
#[serde(default)]
struct MeterSpec {
    alarms: Vec<String>,
}

/// `total` is required, so the status that the runtime writes first does not decode.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
struct Reading {
    total: u32,
    unit: Option<String>,
    shares: Option<Vec<f64>>,
    steps: Option<Vec<String>>,
    conditions: Option<Vec<Condition>>,
}

const METER: Type = ("status.tests.reconcilia.dev/v1", "Meter", "meters");

type Pass = fn(&Meter, &Context<Meter>) -> Outcome<Meter>;

/// With an `on_error`, a node fails in each pass.
struct Meters {
    journal: Journal,
    pass: Pass,
    on_error: Option<Pass>,
}

impl Reconciler for Meters {
    type Primary = Meter;

    fn dependents(&self, flow: &Workflow<Self>) {
        if self.on_error.is_some() {
            flow.one_with::<ConfigMap>("broken", async |_: &Self, _: &Meter, _: &Context<Meter>| {
                Err(Retry::never(anyhow::anyhow!("it is broken")))
            });
        }
    }

    async fn reconcile(&self, meter: &Meter, cx: &Context<Meter>) -> anyhow::Result<Outcome<Meter>> {
        self.journal.note("pass");
        Ok((self.pass)(meter, cx))
    }

    fn on_error(&self, meter: &Meter, _: &anyhow::Error, cx: &Context<Meter>) -> Outcome<Meter> {
        self.on_error.map_or_else(Outcome::done, |on_error| on_error(meter, cx))
    }
}

/// Installs the CRD and makes a Meter with this status, which the operator finds when it starts.
async fn start(t: &World<'_>, status: Value, pass: Pass, on_error: Option<Pass>) -> (Running, Obj) {
    let operator =
        Operator::new("meters").crd::<Meter>().reconcile(Meters { journal: t.journal.clone(), pass, on_error });
    t.cluster.install(&operator.crds()).await.unwrap();
    let meter = t.here(METER, "m").create(json!({"spec": {"alarms": ["Hot", "Loud"]}})).await;
    meter.set_status(status).await;
    (t.start(operator, |_| {}).await, meter)
}

fn alarm(name: &str) -> Condition {
    let time = "2026-01-01T00:00:00Z";
    let alarm = json!({"type": name, "status": "True", "reason": "Raised", "message": "", "lastTransitionTime": time});
    serde_json::from_value(alarm).unwrap()
}

fn condition_names(object: &Value) -> Vec<&str> {
    Vec::from_iter(object["status"]["conditions"].as_array().unwrap().iter().map(|it| it["type"].as_str().unwrap()))
}

#[tokio::test]
async fn an_update_is_laid_onto_the_status_that_won_a_conflict() {
    let t = World::new().await;
    let held = t.proxy.inject(Fault::Hold, |request| request.subresource == "status");
    let pass: Pass = |_, cx| Outcome::done().update_status(cx, |reading| reading.steps = Some(vec!["ours".into()]));
    let (_operator, meter) = start(&t, json!({"unit": "kWh", "shares": [0.5]}), pass, None).await;
    held.hit().await.unwrap();
    meter.set_status(json!({"total": 7, "shares": null})).await;
    drop(held);
    let status = meter.ready().await["status"].take();
    assert_eq!(
        json!([status["steps"], status["total"], status["unit"], status["shares"]]),
        json!([["ours"], 7, "kWh", null])
    );
}

#[tokio::test]
async fn on_error_goes_on_from_each_sort_of_change_that_reconcile_made() {
    let passes: [Pass; 3] = [
        |_, cx| Outcome::done().update_status(cx, |it| (it.total, it.steps) = (1, Some(vec!["pass".into()]))),
        |_, _| {
            Outcome::done().replace_status(Reading { total: 1, steps: Some(vec!["pass".into()]), ..Reading::default() })
        },
        |_, _| Outcome::done().status_fields(json!({"total": 1})).status_fields(json!({"steps": ["pass"]})),
    ];
    let on_error: Pass = |_, cx| {
        Outcome::done()
            .status_fields(json!({"unit": "kWh"}))
            .update_status(cx, |reading| reading.steps.get_or_insert_default().push("error".into()))
    };
    for pass in passes {
        let t = World::new().await;
        let (_operator, meter) = start(&t, json!({}), pass, Some(on_error)).await;
        let status = meter.unready("it is broken").await["status"].take();
        assert_eq!(json!([status["total"], status["steps"], status["unit"]]), json!([1, ["pass", "error"], "kWh"]));
    }
}

#[tokio::test]
async fn an_update_removes_only_the_conditions_that_its_closure_removed() {
    let t = World::new().await;
    let pass: Pass = |_, cx| {
        Outcome::done().update_status(cx, |it| it.conditions.get_or_insert_default().retain(|it| it.type_ != "Hot"))
    };
    let conditions = json!([alarm("Hot"), {"type": "Terse", "status": "True"}, alarm("Theirs")]);
    let (_operator, meter) = start(&t, json!({"conditions": conditions}), pass, None).await;
    assert_eq!(condition_names(&meter.ready().await), ["Terse", "Theirs", "Ready"]);
}

#[tokio::test]
async fn a_replacement_removes_its_own_former_conditions_and_does_not_fight_over_others() {
    let t = World::new().await;
    let pass: Pass = |meter, _| {
        let conditions = Some(meter.spec.alarms.iter().map(|name| alarm(name)).collect());
        Outcome::done().replace_status(Reading { conditions, ..Reading::default() })
    };
    let (_operator, meter) = start(&t, json!({"conditions": [alarm("FromLastRun")]}), pass, None).await;
    let mut ready = meter.ready().await;
    assert_eq!(condition_names(&ready), ["Hot", "Loud", "Ready"]);
    ready["status"]["conditions"].as_array_mut().unwrap().push(json!(alarm("Theirs")));
    meter.set_status(ready["status"].take()).await;
    meter.set_spec(json!({"alarms": ["Loud"]})).await;
    assert_eq!(condition_names(&meter.ready().await), ["Loud", "Ready", "Theirs"]);
}

#[tokio::test]
async fn floats_are_stored_unchanged_and_written_once() {
    const SHARES: [f64; 4] = [1.0, 1.0 / 11.0, 0.1 + 0.2, 1e18];
    let passes: [Pass; 2] = [
        |_, cx| Outcome::done().update_status(cx, |reading| reading.shares = Some(SHARES.into())),
        |_, _| Outcome::done().replace_status(Reading { shares: Some(SHARES.into()), ..Reading::default() }),
    ];
    for pass in passes {
        let t = World::new().await;
        let (_operator, meter) = start(&t, json!({}), pass, None).await;
        let stored = meter.ready().await["status"]["shares"].take();
        assert_eq!(serde_json::from_value::<Vec<f64>>(stored).unwrap(), SHARES);
        // The third pass shows that the second has ended.
        for passes in [2, 3] {
            meter.force_pass().await;
            t.journal.reaches("pass", passes).await;
        }
        assert_eq!((t.accepted().len(), t.count("create", "events")), (1, 0));
    }
}

#[tokio::test]
async fn a_report_that_a_dead_process_has_sent_is_corrected_when_it_lands() {
    let t = World::new().await;
    let failing = t.copier().pass(|journal, _, _| {
        Box::pin(async move { if journal.is("broken") { anyhow::bail!("broken") } else { Ok(Outcome::done()) } })
    });
    let dying = t.run(failing).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let late = t.proxy.inject_times(1, Fault::Hold, |request| request.subresource == "status");
    t.journal.set("broken", true);
    copy.delete().await;
    late.hit().await.unwrap();
    dying.kill().await;

    let _successor = t.run(t.copier()).await;
    t.flush().await;
    drop(late);
    let has_landed = async || t.accepted().iter().any(|write| write.json()["status"].to_string().contains("broken"));
    until("it has landed", has_landed).await;
    widget.ready().await;
}
