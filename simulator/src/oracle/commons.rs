//! What must hold of shared dependents, and of those in the second cluster.
//!
//! No request says for which owner it is sent. So a site counts as an owner of an object once its handler has been shown that.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::{
    ledger::{Actor, Ledger, SiteState, is_release, made_for},
    verdict::{Rule, Violation},
};
use crate::{
    link::Note,
    server::{Address, Commit, Kind, Object, Request},
    time::{Millis, SECOND},
    workload::{ABROAD, CLUSTER, FINALIZER, LEASE_NAMESPACE, MARKER, SiteSpec},
};

/// No request lands later than this after the state that it was decided on.
const LONGEST_LAG: Millis = 90 * SECOND;

type Objects<'a> = BTreeMap<&'a Address, &'a Object>;

/// Whether an object is for these checks, and not for the others.
pub fn is_commons(address: &Address) -> bool {
    let is_operators = address.namespace == LEASE_NAMESPACE || address.name == CLUSTER;
    is_dependent(address) || is_operators && matches!(address.kind, Kind::Secret | Kind::ConfigMap)
}

fn is_dependent(address: &Address) -> bool {
    address.kind == Kind::ConfigMap && (address.namespace == ABROAD || address.name == "common")
}

/// The one at home that sites share, the one abroad, and the one that is this site's alone.
pub fn commons_of(site: &Address) -> [Address; 3] {
    let places = [("away-1", "common"), (ABROAD, "common"), (ABROAD, &format!("{}-export", site.name))];
    places.map(|(namespace, name)| Address::new(Kind::ConfigMap, namespace, name))
}

/// Each with the revision that it is to hold.
fn wanted_by(site: &Object) -> BTreeMap<Address, u32> {
    let spec = SiteSpec::deserialize(&site.value["spec"]).expect("users write only valid sites");
    let exports = spec.revision != 1;
    let revisions = [
        spec.cache.then_some(spec.revision / 2),
        (exports && !spec.queues.is_empty()).then_some(0),
        exports.then_some(spec.revision),
    ];
    let wanted = commons_of(&site.address).into_iter().zip(revisions).filter_map(|(address, it)| Some((address, it?)));
    wanted.filter(|_| !site.is_terminating()).collect()
}

fn desires(state: &SiteState, uid: &str, address: &Address) -> bool {
    state.site.as_ref().is_some_and(|site| site.uid() == uid && wanted_by(site).contains_key(address))
}

/// Whether a site of this name has ever given a reason to leave an object behind.
fn may_retain(ledger: &Ledger, site: &Address, address: &Address) -> bool {
    ledger.has_lost_a_reference(site) || ledger.history(site).iter().any(|it| it.retains(address) || it.orphans)
}

#[derive(Default)]
pub struct Commons {
    /// By the uid of an object and a site, that site's uid and its first state since which it has surely been an owner.
    owners: BTreeMap<(String, Address), (String, usize)>,
    /// The uids of the objects that a pass has seen.
    shown: BTreeSet<String>,
    /// By the uid of an export, that of the site which has gone and retained it.
    retained: BTreeMap<String, String>,
    sites: BTreeSet<Address>,
}

impl Commons {
    /// A write that takes a site out may be on its way from a time when it did not desire the object.
    pub fn note_holding(&mut self, now: Millis, ledger: &Ledger, note: &Note, object: &Object) {
        let history = ledger.history(&note.site);
        let born = history.iter().position(|it| it.site.as_ref().is_some_and(|site| site.uid() == note.uid));
        let recent = born.max(history.iter().rposition(|state| state.at + LONGEST_LAG < now)).unwrap_or_default();
        if history[recent..].iter().all(|state| desires(state, &note.uid, &object.address)) {
            self.owners.insert((object.uid().into(), note.site.clone()), (note.uid.clone(), recent));
        }
        self.shown.insert(object.uid().into());
    }

    /// Judges a commit before the ledger has it. `abroad` finds an object of the second cluster.
    pub fn check<'a>(
        &mut self,
        ledger: &Ledger,
        abroad: impl Fn(&Address) -> Option<&'a Object>,
        (actor, request): (Actor, &Request),
        commit: &Commit,
    ) -> Result<(), Violation> {
        let (address, after) = (&commit.address, commit.after.as_deref());
        self.sites.extend((address.kind == Kind::Site).then(|| address.clone()));
        let Actor::Operator(sender) = actor else { return Ok(()) };
        match commit.before.as_deref() {
            Some(site) if address.kind == Kind::Site => {
                let is_released = site.has_finalizer(FINALIZER) && after.is_none_or(|it| !it.has_finalizer(FINALIZER));
                abroad(&commons_of(address)[2])
                    .filter(|_| is_released)
                    .map_or(Ok(()), |it| self.check_release(ledger, site, it))
            }
            _ if !is_dependent(address) => Ok(()),
            None => match made_for(&request.body).filter(|(_, uid)| !ledger.was_held_by(uid, sender.sent_at)) {
                Some((site, _)) => {
                    Rule::FinalizerFirst.broken(Some(&site), format!("\"{request}\" comes before the finalizer"))
                }
                None => Ok(()),
            },
            Some(before) if after.is_none() => self.check_deletion(ledger, before),
            Some(_) if is_release(request) => {
                let mut users = self.sites.iter().filter(|site| commons_of(site).contains(address));
                let is_asked_for = users.any(|site| may_retain(ledger, site, address));
                if is_asked_for {
                    Ok(())
                } else {
                    Rule::NoOrphans.broken(None, format!("{address} is retained although nobody asks"))
                }
            }
            Some(_) => Ok(()),
        }
    }

    fn check_release(&mut self, ledger: &Ledger, site: &Object, export: &Object) -> Result<(), Violation> {
        let is_its = made_for(&export.value).is_some_and(|(_, uid)| uid == site.uid());
        if !is_its || !self.shown.contains(export.uid()) || export.annotation(MARKER).is_none() {
            return Ok(());
        }
        if !may_retain(ledger, &site.address, &export.address) {
            let why = format!("the finalizer of {} is released while it has {}", site.address, export.address);
            return Rule::FinalizerLast.broken(Some(&site.address), why);
        }
        // A delete may be on its way from before retention was asked for.
        let history = ledger.history(&site.address);
        let retained_from =
            history.iter().rposition(|state| !state.retains(&export.address)).map_or(0, |last| last + 1);
        let was_owner = self.owners.get(&(export.uid().into(), site.address.clone()));
        let is_kept = |from: usize| {
            history[from..retained_from.max(from)].iter().all(|it| desires(it, site.uid(), &export.address))
        };
        if retained_from < history.len() && was_owner.is_some_and(|(uid, from)| uid == site.uid() && is_kept(*from)) {
            self.retained.insert(export.uid().into(), site.uid().into());
        }
        Ok(())
    }

    fn check_deletion(&self, ledger: &Ledger, object: &Object) -> Result<(), Violation> {
        let address = &object.address;
        for ((_, site), (uid, from)) in self.owners.iter().filter(|((owned, _), _)| owned == object.uid()) {
            if ledger.history(site)[*from..].iter().all(|state| desires(state, uid, address)) {
                return Rule::DesiredStays
                    .broken(Some(site), format!("{address} is deleted although {site} owns and desires it"));
            }
        }
        // A namesake may have taken it over.
        let is_still_its =
            |uid: &&String| object.annotation(MARKER).is_some_and(|it| it.contains(&format!("\"{uid}\"")));
        match self.retained.get(object.uid()).filter(is_still_its) {
            Some(_) => {
                Rule::RetainedStays.broken(None, format!("{address} is deleted although its site has retained it"))
            }
            None => Ok(()),
        }
    }
}

fn sites<'a>(objects: &'a Objects) -> impl Iterator<Item = &'a Object> {
    objects.values().copied().filter(|object| object.address.kind == Kind::Site)
}

/// The objects that `site` desires and that are nobody's any more.
pub fn released_from<'a>(site: &Object, find: impl Fn(&Address) -> Option<&'a Object>) -> Vec<&'a Object> {
    wanted_by(site).keys().filter_map(find).filter(|object| object.annotation(MARKER).is_none()).collect()
}

/// Whether `site` is right to say that one of these objects keeps it from being ready.
pub(super) fn is_held_up_by_commons(objects: &Objects, site: &Object) -> bool {
    let says = |text: &str| site.condition("Ready").is_some_and(|ready| ready["message"].to_string().contains(text));
    let [common, ..] = commons_of(&site.address);
    let differs =
        |other: &Object| wanted_by(other).get(&common).is_some_and(|it| Some(it) != wanted_by(site).get(&common));
    says("common is in conflict") && sites(objects).any(differs)
        || released_from(site, |address| objects.get(address).copied()).iter().any(|it| says(&it.address.to_string()))
}

/// Fails with one thing that is not yet as it should be.
pub(super) fn check_commons_converged(objects: &Objects) -> Result<(), Violation> {
    for site in sites(objects).filter(|site| site.holds("Ready")) {
        for (address, revision) in wanted_by(site) {
            let is_as_wanted = |it: &&Object| {
                it.value["data"]["revision"].as_str() == Some(&revision.to_string()) && it.annotation(MARKER).is_some()
            };
            if !objects.get(&address).is_some_and(is_as_wanted) {
                let why = format!("{} is Ready, but {address} is not as desired", site.address);
                return Rule::ReadyIsTrue.broken(Some(&site.address), why);
            }
        }
    }
    // A site that is held up may keep what it has.
    if sites(objects).any(|site| !site.is_terminating() && !site.holds("Ready")) {
        return Ok(());
    }
    for (address, object) in objects {
        let is_wanted = || sites(objects).any(|site| wanted_by(site).contains_key(address));
        if is_dependent(address) && object.annotation(MARKER).is_some() && !is_wanted() {
            return Rule::NoOrphans.broken(None, format!("{address} is left behind"));
        }
        let exports = |site: &Object| wanted_by(site).keys().any(|it| it.namespace == ABROAD);
        let is_in_use = || sites(objects).any(|site| site.address.namespace == address.namespace && exports(site));
        if address.name == CLUSTER && object.finalizers().next().is_some() != is_in_use() {
            return Rule::NoStuckFinalizer.broken(None, format!("{address} is not held just while it is in use"));
        }
    }
    Ok(())
}
