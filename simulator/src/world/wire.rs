//! What travels between a process and the servers, and how long that takes when nothing is wrong.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io,
};

use bytes::Bytes;
use futures::channel::mpsc;
use http::{Response, header};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use tokio::sync::oneshot;

use crate::{
    faults::Effect,
    link::Answer,
    oracle::Sender,
    server::{Reply, Request},
    time::Millis,
};

/// A request on its way.
pub struct Flight {
    pub sender: Sender,
    pub request: Request,
    pub answer: oneshot::Sender<Answer>,
    pub effect: Option<Effect>,
}

/// The server's end of a watch. The watch ends when the last copy is dropped.
pub type Stream = mpsc::UnboundedSender<io::Result<Frame<Bytes>>>;

/// Something on its way back to a process.
pub enum Delivery {
    Answer(oneshot::Sender<Answer>, Answer),
    Line(Stream, io::Result<String>),
}

impl Delivery {
    /// A process that has gone, or has stopped listening, misses it.
    pub fn arrive(self) {
        match self {
            Self::Answer(to, answer) => drop(to.send(answer)),
            Self::Line(to, line) => drop(to.unbounded_send(line.map(|line| Frame::data(line.into())))),
        }
    }
}

pub fn response(reply: Reply) -> Answer {
    let body = Full::from(reply.body).map_err(|never| match never {}).boxed_unsync();
    let head = Response::builder().status(reply.code);
    let head = if reply.code == 429 { head.header(header::RETRY_AFTER, 1) } else { head };
    head.body(body).map_err(io::Error::other)
}

pub fn open_stream() -> (Stream, Answer) {
    let (stream, frames) = mpsc::unbounded();
    (stream, Ok(Response::new(StreamBody::new(frames).boxed_unsync())))
}

pub fn reset<T>() -> io::Result<T> {
    Err(io::ErrorKind::ConnectionReset.into())
}

/// It depends on the route and not on what came before, so that leaving out one step of a scenario changes little else.
pub fn latency(seed: u64, route: impl Hash) -> Millis {
    let mut hasher = DefaultHasher::new();
    (seed, route).hash(&mut hasher);
    1 + hasher.finish() % 12
}
