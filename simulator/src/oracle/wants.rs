//! What a site asks for. This is written apart from the workload's graph, so that it can be held against that.

use serde::Deserialize;

use crate::{
    server::{Address, Kind, Object},
    workload::{RUNS, SiteSpec},
};

/// The dependents that a site desires. One that is being deleted desires none.
pub fn wanted_by(site: &Object) -> Vec<Address> {
    let spec = SiteSpec::deserialize(&site.value["spec"]).expect("users write only valid sites");
    let beside =
        |kind, suffix: &str| Address::new(kind, &site.address.namespace, &format!("{}-{suffix}", site.address.name));
    let mut wanted =
        vec![beside(Kind::ConfigMap, "data"), beside(Kind::ConfigMap, "config"), beside(Kind::Shard, "shard")];
    wanted.push(beside(Kind::Secret, "password"));
    if spec.migration > 0 {
        wanted.extend(backup_of(site));
        wanted.push(beside(Kind::Job, &format!("migration-{}", spec.migration)));
    }
    if spec.cache {
        wanted.extend([beside(Kind::ConfigMap, "cache"), beside(Kind::Secret, "token")]);
    }
    let copies = spec.copies.iter().filter_map(|copy| copy.split_once('/'));
    wanted.extend(copies.map(|(namespace, name)| Address::new(Kind::ConfigMap, namespace, name)));
    wanted.extend(spec.queues.iter().map(|name| Address::new(Kind::Queue, "", name)));
    if site.is_terminating() { Vec::new() } else { wanted }
}

/// What a site records of its backup. Only the name of the Job and the key are taken on its word.
pub fn backup_record(site: &Object) -> serde_json::Value {
    let mut all: serde_json::Value =
        site.annotation(RUNS).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    all["backup"].take()
}

pub fn backup_of(site: &Object) -> Option<Address> {
    Some(Address::new(Kind::Job, &site.address.namespace, backup_record(site)["name"].as_str()?))
}

pub fn is_backup(address: &Address) -> bool {
    address.kind == Kind::Job && address.name.contains("-backup-")
}

pub fn is_password(address: &Address) -> bool {
    address.kind == Kind::Secret && address.name.ends_with("-password")
}

/// The site whose node adopts and always retains this object, if there is one.
pub fn keeper_of(address: &Address) -> Option<Address> {
    let name = address.name.strip_suffix("-data").filter(|_| address.kind == Kind::ConfigMap)?;
    Some(Address::new(Kind::Site, &address.namespace, name))
}

/// Whether a dependent has the content that `site` asks for, and is ready.
pub fn is_as_wanted(dependent: &Object, site: &Object) -> bool {
    let (value, revision) = (&dependent.value, &site.value["spec"]["revision"]);
    let secret = || serde_json::json!(k8s_openapi::ByteString(revision.to_string().into()));
    !dependent.is_terminating()
        && match dependent.address.kind {
            Kind::Job => dependent.holds("Complete"),
            Kind::Shard => value["spec"]["revision"] == *revision && value["status"]["serving"] == *revision,
            Kind::Queue => value["spec"]["revision"] == *revision,
            Kind::Secret => {
                value["data"]["revision"] == secret()
                    && value["data"]["password"].is_string() == is_password(&dependent.address)
            }
            _ => value["data"]["revision"].as_str() == Some(&revision.to_string()),
        }
}
