//! The real server and the one in memory, side by side.

use std::collections::BTreeMap;

use http_body_util::BodyExt;
use kube::client::Body;
use serde_json::{Value, json};
use simulator::server::{Address, Kind, Query, Request, Server, Verb};

use super::{calls::Call, likeness::Likeness};

/// What has come from one server.
#[derive(Default)]
pub struct Side {
    likeness: Likeness,
    /// Each state that it has shown in an answer.
    states: BTreeMap<Address, Vec<Value>>,
    /// Its last answer.
    pub answer: Value,
    /// The token for the next page of the list that is being read.
    pub token: Option<String>,
    /// The versions that `mark` has noted, by kind.
    pub marks: BTreeMap<Kind, String>,
}

impl Side {
    pub fn states(&self, address: &Address) -> &[Value] {
        self.states.get(address).map_or(&[], Vec::as_slice)
    }

    fn take_in(&mut self, address: &Address, code: u16, body: &[u8]) -> Value {
        self.answer = serde_json::from_slice(body).unwrap();
        if self.answer["metadata"]["resourceVersion"].is_string() && self.answer["metadata"]["uid"].is_string() {
            self.states.entry(address.clone()).or_default().push(self.answer.clone());
        }
        json!([code, self.likeness.of_answer(&self.answer)])
    }

    fn take_in_event(&mut self, event: &Value) -> Value {
        json!([event["type"], self.likeness.of_answer(&event["object"])])
    }
}

pub struct Twins {
    client: kube::Client,
    pub server: Server,
    pub real: Side,
    pub model: Side,
    /// What has been sent, for the message of a failure.
    history: Vec<(Address, String)>,
}

fn parse(call: &Call) -> Request {
    let (head, body) = call.request().into_parts();
    Request::parse(&head, &body).unwrap()
}

impl Twins {
    pub fn new(client: kube::Client) -> Self {
        let (real, model) = Default::default();
        Self { client, server: Server::new("uid"), real, model, history: Vec::new() }
    }

    async fn open(&self, call: &Call) -> http::Response<Body> {
        self.client.send(call.request().map(Body::from)).await.unwrap()
    }

    /// Sends each server the request that `call` makes for it, and returns the likenesses of their answers. One
    /// that the model refuses to answer is not sent.
    pub async fn ask(&mut self, address: &Address, call: impl Fn(&Side) -> Call) -> Option<[Value; 2]> {
        let (for_real, for_model) = (call(&self.real), call(&self.model));
        let reply = self.server.handle(&parse(&for_model)).ok()?;
        let (head, body) = self.open(&for_real).await.into_parts();
        let (real, model) = (body.collect_bytes().await.unwrap(), reply.body.as_bytes());
        let request = for_model.request();
        let sent = format!("{} {} {}", request.method(), request.uri(), String::from_utf8_lossy(request.body()));
        self.history.push((address.clone(), format!("{sent} => {}", head.status)));
        Some([self.real.take_in(address, head.status.as_u16(), &real), self.model.take_in(address, reply.code, model)])
    }

    /// The same, and fails unless the answers are alike. It returns their status code.
    pub async fn compare(&mut self, address: &Address, call: impl Fn(&Side) -> Call) -> Option<u64> {
        let [real, model] = self.ask(address, call).await?;
        // The model follows Kubernetes 1.34. To a PUT with the uid of an object that is gone, 1.29 answers with a conflict.
        let is_put = self.history.last().is_some_and(|(_, line)| line.starts_with("PUT"));
        if is_put && real[0] == 409 && model[0] == 404 && self.client.apiserver_version().await.unwrap().minor == "29" {
            return Some(404);
        }
        let history = self.history.iter().filter(|(about, _)| about == address).map(|(_, line)| &**line);
        let (history, words) = (Vec::from_iter(history).join("\n"), &self.real.answer["message"]);
        assert!(real == model, "{history}\n real: {real} {words}\nmodel: {model}");
        real[0].as_u64()
    }

    pub async fn make_namespace(&mut self, name: &str) {
        let address = Address::new(Kind::Namespace, "", name);
        let [real, model] = self.ask(&address, |_| Call::create(&address, json!({}))).await.unwrap();
        assert_eq!([&real[0], &model[0]], [201, 201]);
    }

    /// Notes the version from which each server is to be watched.
    pub async fn mark(&mut self, kind: Kind, namespace: &str) {
        self.compare(&Address::new(kind, namespace, ""), |_| Call::list(kind, namespace, "")).await;
        for side in [&mut self.real, &mut self.model] {
            side.marks.insert(kind, side.answer["metadata"]["resourceVersion"].as_str().unwrap().into());
        }
    }

    /// Reads a watch of the real server up to the first event that `is_last`, or else to its end.
    pub async fn watch_real(&self, call: &Call, is_last: impl Fn(&Value) -> bool) -> Vec<Value> {
        let (mut body, mut text, mut events) = (self.open(call).await.into_body(), Vec::new(), Vec::new());
        while let Some(frame) = body.frame().await {
            text.extend(frame.unwrap().into_data().unwrap());
            while let Some(end) = text.iter().position(|byte| *byte == b'\n') {
                events.push(serde_json::from_slice(&Vec::from_iter(text.drain(..=end))).unwrap());
                if events.last().is_some_and(&is_last) {
                    return events;
                }
            }
        }
        events
    }

    pub fn query(call: &Call) -> Query {
        let Verb::Watch(query) = parse(call).verb else { panic!("{call:?} is no watch") };
        query
    }

    /// Fails unless two watches send alike up to the first event that `is_last`. It returns the events' types.
    pub async fn compare_watches(
        &mut self,
        call: impl Fn(&Side) -> Call,
        is_last: impl Fn(&Value) -> bool,
    ) -> Vec<String> {
        let (for_real, query) = (call(&self.real), Self::query(&call(&self.model)));
        let lines = match self.server.since(query.from) {
            Ok(commits) => commits.iter().filter_map(|commit| query.event(commit)).collect(),
            Err(expired) => vec![expired.as_event()],
        };
        let mut of_model = lines.iter().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let of_real = self.watch_real(&for_real, &is_last).await;
        assert!(of_real.last().is_some_and(is_last), "{for_real:?} has ended early");
        for event in &of_real {
            let (real, model) =
                (self.real.take_in_event(event), of_model.next().map(|it| self.model.take_in_event(&it)));
            assert!(Some(&real) == model.as_ref(), "{for_real:?}\n real: {real}\nmodel: {}", json!(model));
        }
        of_real.iter().map(|event| event["type"].as_str().unwrap().to_owned()).collect()
    }
}
