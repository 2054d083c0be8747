//! Listens on a port, and bounds its connections so that idle clients cannot use up the process's descriptors.

use std::{collections::BTreeMap, convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use futures::{
    FutureExt, StreamExt,
    future::{AbortHandle, abortable},
    stream::FuturesUnordered,
};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};

use super::error::Error;

/// A connection is not closed to make room while a clone of its token is held.
#[derive(Clone, Default)]
pub(super) struct Busy(Arc<()>);

/// The listener belongs to the tokio runtime that this is called in. `flag` is the one that gives the address.
pub(super) fn bind(address: SocketAddr, flag: &str) -> Result<(TcpListener, SocketAddr), Error> {
    let bind = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        // `[::]` is to cover IPv4 too, whatever the node's default is.
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(1024)?;
        socket.set_nonblocking(true)?;
        let listener = TcpListener::from_std(socket.into())?;
        listener.local_addr().map(|bound| (listener, bound))
    };
    bind().map_err(|error| Error::Listen(format!("cannot listen on {address}: {error}; choose another {flag}")))
}

/// Beyond the `most` connections, the oldest that is not busy is closed. If all are busy, the new one is.
pub(super) async fn accept<F: Future>(
    listener: TcpListener,
    most: usize,
    serve: impl Fn(TcpStream, Arc<Busy>) -> F,
) -> Infallible {
    let mut connections = FuturesUnordered::new();
    let mut open = BTreeMap::<u64, (AbortHandle, Arc<Busy>)>::new();
    let mut accepted_so_far = 0;
    loop {
        let accepted = tokio::select! {
            biased;
            Some(number) = connections.next() => {
                open.remove(&number);
                continue;
            }
            accepted = listener.accept() => accepted,
        };
        let Ok((stream, _)) = accepted else {
            // The process is most likely out of file descriptors.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        if open.len() >= most {
            let mut idle = open.extract_if(.., |_, (_, busy)| Arc::strong_count(&busy.0) == 1);
            let Some((_, (oldest, _))) = idle.next() else { continue };
            oldest.abort();
        }
        let (number, busy) = (accepted_so_far, Arc::<Busy>::default());
        accepted_so_far += 1;
        let (serving, handle) = abortable(serve(stream, busy.clone()));
        open.insert(number, (handle, busy));
        connections.push(serving.map(move |_| number));
    }
}
