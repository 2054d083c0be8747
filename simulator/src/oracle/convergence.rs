//! What must come to hold once the faults have stopped.

use std::collections::BTreeMap;

use super::{
    commons::{check_commons_converged, is_held_up_by_commons},
    ledger::{Ledger, is_marked_retained},
    safety::Verdict,
    verdict::{Excuse, Rule, Violation},
    wants::{backup_of, backup_record, is_as_wanted, is_backup, is_password, keeper_of, wanted_by},
};
use crate::{
    server::{Address, Kind, Object},
    workload::{GENERATED, HOLDER, Installation, RERUN, ROTATE, RUNS, TEAM},
};

type Objects<'a> = BTreeMap<&'a Address, &'a Object>;

/// Fails with one thing that is not yet as it should be.
pub fn check_converged<'a>(
    ledger: &Ledger,
    installations: &[Installation],
    objects: impl Iterator<Item = &'a Object>,
) -> Verdict {
    let objects: Objects = objects.map(|object| (&object.address, object)).collect();
    let is_selected = |site: &Object| installations.iter().any(|it| it.team.is_none() || it.team == site.label(TEAM));
    let mut excuses = Vec::new();
    if installations.iter().any(|installation| installation.has_commons) {
        check_commons_converged(&objects)?;
    }
    for site in objects.values().filter(|object| object.address.kind == Kind::Site) {
        if site.is_terminating() && !is_selected(site) && site.label(HOLDER).is_none() {
            excuses.push((Excuse::LostHolder, site.uid().into()));
        } else if site.is_terminating() {
            return Rule::NoStuckFinalizer.broken(Some(&site.address), format!("{} does not go", site.address));
        }
        if is_selected(site) {
            check_site(ledger, &objects, site)?;
        }
    }
    for object in objects.values().filter(|it| it.address.kind != Kind::Queue || !is_marked_retained(it)) {
        let Some(made) = ledger.made(object) else { continue };
        // A site that nobody selects keeps what it has, and so may one that is held up.
        let is_kept = objects.get(&made.owner).is_some_and(|site| {
            !is_selected(site) || wanted_by(site).contains(&object.address) || is_held_up(ledger, &objects, site)
        });
        if !is_kept {
            let is_its = |uid: &str| uid == made.owner_uid || Some(uid) == made.last_written_under.as_deref();
            let is_forgotten = object.address.kind == Kind::Queue
                && objects.get(&made.owner).is_some_and(|site| is_its(site.uid()))
                && (made.is_late || ledger.restored_at > Some(made.made_at));
            let Some(excuse) = ledger.excuse_for_losing(made).or(is_forgotten.then_some(Excuse::ForgottenThing)) else {
                let why = format!("{} of {} is left behind", object.address, made.owner);
                return Rule::NoOrphans.broken(Some(&made.owner), why);
            };
            excuses.push((excuse, object.uid().into()));
        }
    }
    Ok(excuses)
}

/// The objects that have a name which `site` desires, and that it has no right to.
pub fn obstacles<'a>(ledger: &Ledger, site: &Object, find: impl Fn(&Address) -> Option<&'a Object>) -> Vec<&'a Object> {
    let is_in_the_way = |object: &&Object| match ledger.made(object) {
        _ if keeper_of(&object.address).is_some() => false,
        Some(made) => made.owner != site.address || ledger.excuse_for_losing(made) == Some(Excuse::LostMarker),
        None => ledger.heir_of(object).is_none(),
    };
    wanted_by(site).iter().filter_map(find).filter(is_in_the_way).collect()
}

fn is_held_up(ledger: &Ledger, objects: &Objects, site: &Object) -> bool {
    let find = |address: &Address| objects.get(address).copied();
    !obstacles(ledger, site, find).is_empty()
        || awaited_request(ledger, site, find).is_some()
        || is_held_up_by_commons(objects, site)
}

/// The annotation by which a user has to ask, because a password is lost or a run has vanished.
pub fn awaited_request<'a>(
    ledger: &Ledger,
    site: &Object,
    find: impl Fn(&Address) -> Option<&'a Object>,
) -> Option<&'static str> {
    let says = |text: &str| site.condition("Ready").is_some_and(|ready| ready["message"].to_string().contains(text));
    let password = wanted_by(site).into_iter().find(is_password)?;
    let is_lost =
        site.annotation(GENERATED).is_some() && find(&password).is_none_or(|it| it.value["data"]["password"].is_null());
    let has_vanished = backup_of(site).is_some_and(|job| ledger.may_have_lost(&job));
    let is_met = |request: &str, record: &str| {
        site.annotation(request).is_none_or(|request| site.annotation(record).is_some_and(|it| it.contains(request)))
    };
    let awaited =
        [(ROTATE, is_lost && is_met(ROTATE, GENERATED)), (RERUN, has_vanished && is_met(RERUN, RUNS))].into_iter();
    awaited.filter(|(annotation, is_due)| *is_due && says(annotation)).map(|(annotation, _)| annotation).next()
}

fn check_site(ledger: &Ledger, objects: &Objects, site: &Object) -> Result<(), Violation> {
    let (name, ready) = (&site.address, site.condition("Ready"));
    let Some(ready) = ready.filter(|ready| ready["observedGeneration"] == site.meta()["generation"]) else {
        return Rule::Converges.broken(Some(name), format!("the status of {name} is not about its latest spec"));
    };
    let key = site.value["spec"]["migration"].to_string();
    if site.holds("Ready") && key != "0" && backup_record(site)["key"] != key {
        return Rule::ReadyIsTrue.broken(Some(name), format!("{name} is Ready, but has no backup for {key}"));
    }
    // A create that lands late can leave a Job of the backup's name, which never starts.
    let is_met = |address: &Address| match objects.get(address).filter(|_| !is_backup(address)) {
        Some(object) => {
            ledger.made(object).is_some_and(|made| made.owner == *name && made.unmarked_since.is_none())
                && is_as_wanted(object, site)
        }
        None => ledger.has_completed(address),
    };
    match (site.holds("Ready"), wanted_by(site).into_iter().find(|address| !is_met(address))) {
        (true, Some(unmet)) => {
            Rule::ReadyIsTrue.broken(Some(name), format!("{name} is Ready, but {unmet} is not as desired"))
        }
        (false, _) if !is_held_up(ledger, objects, site) => {
            Rule::Converges.broken(Some(name), format!("{name} stays unready: {}", ready["message"]))
        }
        _ => Ok(()),
    }
}
