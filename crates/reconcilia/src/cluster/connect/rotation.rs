//! Sends each request with the newest credentials.
//!
//! New credentials get new connections, since a connection keeps the certificate that it was opened with. An answer that is
//! being read, as a watch is, keeps its old one.

use std::{error::Error, io, sync::Arc};

use http::{Request, Response, StatusCode};
use hyper_util::client::legacy;
use kube::{Config, client::Body};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tower::{BoxError, ServiceExt};

use super::{
    renewal::Renewal,
    transport::{Protocol, ResponseBody, Transport, transport},
};

pub(super) struct RotatingTransport {
    renewal: Renewal,
    protocol: Protocol,
    /// A transport's own tasks run here, whichever runtime the request that needs a new one comes from.
    runtime: Handle,
    latest: Mutex<Connections>,
}

#[derive(Clone)]
struct Connections {
    config: Arc<Config>,
    transport: Transport,
}

impl RotatingTransport {
    pub fn new(renewal: Renewal, protocol: Protocol) -> anyhow::Result<Arc<Self>> {
        let config = renewal.current();
        let latest = Mutex::new(Connections { transport: transport(&config, protocol)?, config });
        Ok(Arc::new(Self { renewal, protocol, runtime: Handle::current(), latest }))
    }

    /// A request that fails for its credentials is repeated once, if there are new ones and the server has not taken it up.
    pub async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<ResponseBody>, BoxError> {
        let (head, body) = request.into_parts();
        let copy = body.try_clone().map(|body| Request::from_parts(head.clone(), body));
        let Connections { config, transport } = self.connections()?;
        let answer = transport.oneshot(Request::from_parts(head, body)).await;
        let is_repeatable = match &answer {
            Ok(response) if response.status() == StatusCode::UNAUTHORIZED => true,
            Err(error) if causes(&**error).any(|cause| cause.is::<rustls::Error>()) => {
                causes(&**error).any(|cause| cause.downcast_ref().is_some_and(legacy::Error::is_connect))
            }
            _ => return answer,
        };
        let is_replaced = self.renewal.replace(&config).await;
        let Some(copy) = copy.filter(|_| is_replaced && is_repeatable) else { return answer };
        let transport = self.connections()?.transport;
        transport.oneshot(copy).await
    }

    fn connections(&self) -> anyhow::Result<Connections> {
        let mut latest = self.latest.lock();
        let config = self.renewal.current();
        if !Arc::ptr_eq(&config, &latest.config) {
            let _entered = self.runtime.enter();
            *latest = Connections { transport: transport(&config, self.protocol)?, config };
        }
        Ok(latest.clone())
    }
}

/// An error and its causes. The `source` of an `io::Error` passes over the error that it wraps.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(io) => io.get_ref().map(|wrapped| wrapped as &dyn Error),
        None => error.source(),
    })
}
