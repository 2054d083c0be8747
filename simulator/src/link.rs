//! All that passes from an operator's process to the world: its requests, and notes on what its handlers do.

use std::{io, sync::Arc};

use bytes::Bytes;
use http::{Response, request::Parts};
use http_body_util::combinators::UnsyncBoxBody;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::server::{Address, ToSecondCluster};

pub type Body = UnsyncBoxBody<Bytes, io::Error>;
pub type Answer = io::Result<Response<Body>>;

pub enum Message {
    Request {
        head: Box<Parts>,
        body: Bytes,
        answer: oneshot::Sender<Answer>,
    },
    Note(Note),
    /// The uids of the shared and the exported objects that a pass has been shown for its site.
    Holds(Note, Vec<String>),
    Exit(Result<(), reconcilia::Error>),
}

/// Something that the workload does for one state of a site.
#[derive(Debug, Clone)]
pub struct Note {
    pub site: Address,
    pub uid: String,
    pub version: String,
    pub is_terminating: bool,
    pub deed: Deed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Deed {
    /// It has worked out what is desired.
    Evaluate,
    Enter(Handler),
    /// The handler has succeeded, and is about to leave.
    Finish(Handler),
    Leave(Handler),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Handler {
    Reconcile,
    Tick,
    /// A daemon's whole life.
    Daemon,
    Section,
    BeforeTeardown,
    Cleanup,
    Gone,
}

#[derive(Clone, Default)]
pub struct Link(Arc<Outbox>);

#[derive(Default)]
struct Outbox {
    messages: Mutex<Vec<Message>>,
    posted: Notify,
}

impl Link {
    pub fn post(&self, message: Message) {
        self.0.messages.lock().push(message);
        self.0.posted.notify_waiters();
    }

    /// Ends once there is a message to take.
    pub async fn has_mail(&self) {
        let posted = self.0.posted.notified();
        if self.0.messages.lock().is_empty() {
            posted.await;
        }
    }

    pub fn take(&self) -> Vec<Message> {
        std::mem::take(&mut self.0.messages.lock())
    }

    /// A client whose requests become messages. It must be made within the process's tokio runtime.
    pub fn client(&self, namespace: &str, route: Option<ToSecondCluster>) -> kube::Client {
        let link = self.clone();
        let send = move |mut request: http::Request<kube::client::Body>| {
            route.into_iter().for_each(|route| _ = request.extensions_mut().insert(route));
            let link = link.clone();
            async move {
                let ((head, body), (answer, answered)) = (request.into_parts(), oneshot::channel());
                link.post(Message::Request { head: Box::new(head), body: body.collect_bytes().await?, answer });
                Ok::<_, tower::BoxError>(answered.await??)
            }
        };
        kube::Client::new(tower::service_fn(send), namespace)
    }
}
