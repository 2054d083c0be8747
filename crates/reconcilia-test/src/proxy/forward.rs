//! Passes requests on, or does not.

use std::{
    io,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use bytes::{Bytes, BytesMut};
use futures::{FutureExt, StreamExt};
use http::{Response, header};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use kube::client::Body;
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    sync::{broadcast, mpsc, oneshot},
    time::{Instant, sleep, sleep_until},
};

use super::{Fault, Request, State};

type Answer = Response<UnsyncBoxBody<Bytes, io::Error>>;

impl State {
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(task));
    }
}

pub(super) async fn serve(state: Arc<State>, listener: TcpListener) {
    while let Ok((stream, _)) = listener.accept().await {
        let _ = stream.set_nodelay(true);
        let (shared, connected) = (state.clone(), Instant::now());
        let service = service_fn(move |request| {
            // In a task of its own, a request goes on when its client has gone, as it would on a real server.
            let (reply, answer) = oneshot::channel();
            let work = handle(shared.clone(), connected, request);
            shared.spawn(async { _ = reply.send(work.await) });
            async { answer.await? }
        });
        state.spawn(async { _ = http1::Builder::new().serve_connection(TokioIo::new(stream), service).await });
    }
}

async fn handle(state: Arc<State>, connected: Instant, incoming: http::Request<Incoming>) -> anyhow::Result<Answer> {
    let (mut parts, body) = incoming.into_parts();
    let mut request = Request::read(&parts, body.collect().await?.to_bytes());
    if parts.headers.remove(header::AUTHORIZATION).is_none_or(|given| given != format!("Bearer {}", state.token)) {
        return refusal(401, &request);
    }
    parts.headers.remove(header::HOST);
    let (ends, position) = (state.ends.subscribe(), {
        let mut log = state.log.lock();
        let is_counted = request.is_write() && !matches!(&*request.resource, "events" | "leases");
        request.write_number = is_counted.then(|| state.writes.fetch_add(1, SeqCst));
        log.push(request.clone());
        log.len() - 1
    });

    let rule = state.rule(&request, false);
    if let Some(rule) = rule.as_ref().filter(|rule| !matches!(rule.fault, Fault::LoseAnswer | Fault::HoldAnswer)) {
        rule.hits.fetch_add(1, SeqCst);
        match rule.fault {
            Fault::Refuse(code) => return refusal(code, &request),
            Fault::Delay(delay) => sleep(delay).await,
            Fault::Hold => rule.ended.cancelled().await,
            _ => std::future::pending().await,
        }
    }
    let send = state.upstream.send(http::Request::from_parts(parts, Body::from(request.body.clone())));
    let answer = if request.verb == "watch" {
        let answer = send.await?;
        if answer.status().is_success() {
            answer.map(|body| relay(&state, request, body, ends))
        } else {
            collect(answer).await?.map(whole)
        }
    } else {
        let exchange = async { collect(send.await?).await }.boxed();
        let answer = match &state.witness {
            Some(witness) => witness.attend(&request, connected.into_std(), exchange).await?,
            None => exchange.await?,
        };
        if request.verb == "create" && request.name.is_empty() {
            let made: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
            state.log.lock()[position].name = made["metadata"]["name"].as_str().unwrap_or_default().into();
        }
        answer.map(whole)
    };
    state.log.lock()[position].code = Some(answer.status().as_u16());
    if let Some(rule) = rule.filter(|rule| matches!(rule.fault, Fault::LoseAnswer | Fault::HoldAnswer)) {
        rule.hits.fetch_add(1, SeqCst);
        anyhow::ensure!(rule.fault == Fault::HoldAnswer, "the answer is lost");
        rule.ended.cancelled().await;
    }
    Ok(answer)
}

async fn collect(answer: Response<Body>) -> anyhow::Result<Response<Bytes>> {
    let (head, body) = answer.into_parts();
    Ok(Response::from_parts(head, body.collect_bytes().await?))
}

fn whole(body: Bytes) -> UnsyncBoxBody<Bytes, io::Error> {
    Full::new(body).map_err(io::Error::other).boxed_unsync()
}

fn status(code: u16, request: &Request) -> Value {
    let Request { verb, resource, .. } = request;
    let (reason, message) = match code {
        403 => ("Forbidden", format!(r#"{resource} is forbidden: User "proxy" cannot {verb} resource "{resource}""#)),
        409 => ("Conflict", "the object has been modified".into()),
        410 => ("Expired", "too old resource version".into()),
        _ => ("", format!("the proxy refuses with {code}")),
    };
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message})
}

fn refusal(code: u16, request: &Request) -> anyhow::Result<Answer> {
    let response = Response::builder().status(code).header(header::CONTENT_TYPE, "application/json");
    let response = if code == 429 { response.header(header::RETRY_AFTER, 1) } else { response };
    Ok(response.body(whole(status(code, request).to_string().into()))?)
}

/// Passes a watch's events on one by one, and then its end.
fn relay(
    state: &Arc<State>,
    request: Request,
    body: Body,
    mut ends: broadcast::Receiver<bool>,
) -> UnsyncBoxBody<Bytes, io::Error> {
    let (out, mut delivered) = mpsc::unbounded_channel::<io::Result<Bytes>>();
    let (arrive, mut arrived) = mpsc::unbounded_channel::<(Instant, Option<Bytes>)>();
    let read = async move {
        let (mut chunks, mut buffer) = (body.into_data_stream(), BytesMut::new());
        while let Some(Ok(chunk)) = chunks.next().await {
            buffer.extend_from_slice(&chunk);
            while let Some(end) = buffer.iter().position(|&byte| byte == b'\n') {
                let _ = arrive.send((Instant::now(), Some(buffer.split_to(end + 1).freeze())));
            }
        }
        let _ = arrive.send((Instant::now(), None));
    };
    let shared = state.clone();
    state.spawn(async move {
        let deliver = async {
            while let Some((at, event)) = arrived.recv().await {
                if let Some(rule) = shared.rule(&request, true) {
                    rule.hits.fetch_add(1, SeqCst);
                    match rule.fault {
                        Fault::Delay(delay) => sleep_until(at + delay).await,
                        Fault::Hold => rule.ended.cancelled().await,
                        _ => std::future::pending().await,
                    }
                }
                let _ = event.map(|event| out.send(Ok(event)));
            }
        };
        tokio::select! {
            biased;
            Ok(expired) = ends.recv() => {
                let last = format!("{}\n", json!({"type": "ERROR", "object": status(410, &request)}));
                let _ = out.send(if expired { Ok(last.into()) } else { Err(io::Error::other("the watch is cut")) });
            }
            () = out.closed() => {}
            _ = futures::future::join(read, deliver) => {}
        }
    });
    StreamBody::new(futures::stream::poll_fn(move |cx| delivered.poll_recv(cx)).map(|event| event.map(Frame::data)))
        .boxed_unsync()
}
