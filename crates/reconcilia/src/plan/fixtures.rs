//! ConfigMaps of the Site `home/site`, for the tests of this layer.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use super::desired::Desired;
use crate::{
    object::{Address, ClusterId, Key, Kind, Object},
    ownership::{Identity, Marker, ObjectId, Owned, Owner},
};

pub fn identity() -> Identity {
    Identity::new("op", "default")
}

pub fn site_kind() -> Kind {
    Kind::namespaced("x.io/v1", "Site", "sites")
}

pub fn address(name: &str) -> Address {
    Address::new(ClusterId::HOME, &Kind::of::<ConfigMap>(), &Key::new("home", name))
}

pub fn desired(name: &str, value: &str) -> Desired {
    let body = json!({"metadata": {"name": name}, "data": {"k": value}});
    Desired::new(&Kind::of::<ConfigMap>(), &marker(name).owner, body, None).unwrap()
}

/// The marker that the node `maps` puts on the ConfigMap of this name.
pub fn marker(name: &str) -> Marker {
    let owner = Owner { id: ObjectId::new(&site_kind(), &Key::new("home", "site")), uid: "uid".into() };
    let address = address(name);
    Marker::new(&identity(), owner, "maps", false, ObjectId::new(&address.kind, &address.key))
}

pub fn object(body: &Value) -> Arc<Object> {
    Arc::new(Object::parse(&body.to_string()).unwrap())
}

pub fn owned(marker: Marker, metadata: Value) -> Owned {
    let mut body = json!({"metadata": metadata});
    marker.stamp(&identity(), &mut body);
    Owned { address: address(&marker.object.name), object: object(&body), marker }
}
