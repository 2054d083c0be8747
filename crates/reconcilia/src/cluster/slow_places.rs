//! Where requests are slow, as behind a webhook that serves one namespace.
//!
//! A job that sends a request there counts as slow at once, so that a backlog of such jobs does not hold each worker
//! for a second. Their workers then no longer bound the requests in flight, so each place has a bound of its own.

use std::{collections::BTreeMap, sync::Arc};

use http::Method;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::effort::SlowRequest;
use crate::object::Kind;

/// Each takes a seat of the server's priority and fairness, where all our other requests queue once those are taken.
const MOST_IN_FLIGHT: usize = 8;
const MOST_PLACES: usize = 1024;

/// One method on one kind in one namespace.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub method: &'a Method,
    pub kind: &'a Kind,
    pub namespace: Option<&'a str>,
}

impl Place<'_> {
    fn name(self) -> String {
        format!("{} {}", self.method, self.kind.path(self.namespace, None))
    }
}

/// No other lock is taken under this one.
#[derive(Default)]
pub(super) struct SlowPlaces(Mutex<BTreeMap<String, Arc<Semaphore>>>);

/// It is held for as long as a request to a slow place lasts.
pub(super) struct Turn {
    _slow: SlowRequest,
    _in_flight: Option<OwnedSemaphorePermit>,
}

impl SlowPlaces {
    /// Waits for a turn, if the place is slow.
    pub async fn turn(&self, place: Option<Place<'_>>) -> Option<Turn> {
        let gate = Some(self.0.lock()).filter(|places| !places.is_empty())?.get(&place?.name())?.clone();
        Some(Turn { _slow: SlowRequest::begin(), _in_flight: gate.acquire_owned().await.ok() })
    }

    pub fn note_slow(&self, place: Place) {
        let mut places = self.0.lock();
        if places.len() >= MOST_PLACES {
            places.pop_first();
        }
        places.entry(place.name()).or_insert_with(|| Arc::new(Semaphore::new(MOST_IN_FLIGHT)));
    }

    pub fn note_quick(&self, place: Place) {
        let mut places = self.0.lock();
        if !places.is_empty() {
            places.remove(&place.name());
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;

    /// With 64 in flight to a slow webhook, kube-apiserver keeps our requests to other namespaces waiting too.
    #[test]
    fn a_slow_place_leaves_the_server_seats_for_other_places() {
        let (places, kind) = (SlowPlaces::default(), Kind::of::<ConfigMap>());
        let place = |namespace| Place { method: &Method::POST, kind: &kind, namespace: Some(namespace) };
        places.note_slow(place("slow"));
        let mut turns = Vec::from_iter((0..100).map_while(|_| places.turn(Some(place("slow"))).now_or_never()));
        assert_eq!(turns.len(), 8);
        assert!(places.turn(Some(place("quick"))).now_or_never().is_some());
        turns.pop();
        assert!(places.turn(Some(place("slow"))).now_or_never().is_some());
    }
}
