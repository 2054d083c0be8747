//! The record that the checks go by: who made each dependent, and every state that each site has had.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use serde_json::Value;

use super::{
    shards::{Purpose, Shards, bucket_of, process_in},
    verdict::Excuse,
    wants::{is_password, keeper_of},
};
use crate::{
    link::Note,
    server::{Address, Commit, Kind, Object, Request},
    time::{Millis, SECOND},
    workload::{
        FINALIZER, FORMER_OWNER, HOLDER, Installation, MADE_FOR, MANAGED_BY, MARKER, ON_DELETE, OWNER_UID, TEAM,
    },
};

/// How long a claim on the Lease allows writes: two thirds of its default duration.
const TERM: Millis = 10 * SECOND;

/// Who has sent a request.
#[derive(Clone, Copy)]
pub enum Actor {
    Operator(Sender),
    User,
    GarbageCollector,
    /// Any other built-in controller.
    Controller,
}

/// A process of the operator, at the moment when it sent a request.
#[derive(Clone, Copy)]
pub struct Sender {
    pub process: usize,
    pub installation: Installation,
    pub sent_at: Millis,
    /// How many messages had come from all processes by then.
    pub order: u64,
    /// It has listed since then, or knows that it must, so it has no reason to act on an older state.
    pub informed_since: Millis,
    /// Whether nobody is waiting for the answer any more when the request lands.
    pub has_given_up: bool,
}

/// A site from some moment on.
pub struct SiteState {
    pub at: Millis,
    pub site: Option<Rc<Object>>,
    /// Whether it asks for retention, or did so when it went.
    retains: bool,
    /// Whether it has been deleted with `--cascade=orphan`.
    pub orphans: bool,
    /// Whether its spec retains the password, or did so when it went.
    keeps: bool,
}

impl SiteState {
    pub fn retains(&self, dependent: &Address) -> bool {
        self.retains || self.keeps && is_password(dependent)
    }
}

/// A dependent that the operator has created or adopted, and has not released.
#[derive(Clone)]
pub struct Made {
    pub owner: Address,
    pub owner_uid: String,
    /// The uid that bore its owner's name at the operator's last write to it, which may have begun a takeover.
    pub last_written_under: Option<String>,
    pub made_at: Millis,
    /// Whether its create landed when its sender had given up on it, or no longer held the site. So is a
    /// queue whose sender has yet to hear of a restore, or whose pass began before one.
    pub is_late: bool,
    /// The process that may take it back, because admission stripped it at its creation.
    pub stripped_for: Option<usize>,
    /// Since when it has lacked the label by which it is watched.
    pub unlabelled_since: Option<Millis>,
    /// Whether it lacks its marker, and its site's holder has no way to know that it had one.
    pub was_unmarked_unseen: bool,
    /// Whether it has lost its marker in a write that got no answer, and no answer since has shown that.
    was_stripped_blindly: bool,
    /// Since when its marker has said that it is retained.
    pub retained_since: Option<Millis>,
    /// Whether the last marker that the operator has sent for it says so, even if admission has stripped that.
    pub was_sent_retained: bool,
    /// Since when it has lacked its marker.
    pub unmarked_since: Option<Millis>,
}

#[derive(Clone, Copy)]
struct Evaluation {
    order: u64,
    at: Millis,
    /// The position of the state in its site's history.
    state: usize,
}

#[derive(Default)]
pub struct Ledger {
    /// By uid. That tells the broker's from the cluster's.
    made: BTreeMap<String, Made>,
    sites: BTreeMap<Address, Vec<SiteState>>,
    /// When each uid first had the finalizer.
    held_since: BTreeMap<String, Millis>,
    /// For each process and site, when it evaluated which state.
    evaluated: BTreeMap<(usize, Address), Vec<Evaluation>>,
    /// The process whose claim on each instance's Lease the server accepted last.
    leaders: BTreeMap<&'static str, usize>,
    pub shards: Shards,
    /// When the server last accepted a claim of each process.
    claims: BTreeMap<usize, Millis>,
    /// The uids of the sites that have lost an ownerReference to something other than the operator.
    unreferenced: BTreeSet<String>,
    completed_jobs: BTreeSet<Address>,
    /// The Jobs that somebody has deleted before their TTL did.
    removed_jobs: BTreeSet<Address>,
    /// By uid, the site that each password was released from.
    former_owners: BTreeMap<String, Address>,
    /// When some process last lost what it knew, or the site passed to another.
    forgetting: BTreeMap<Option<Address>, Millis>,
    /// Which process has watched which kind since which restore.
    watched: BTreeSet<(usize, Kind, Option<Millis>)>,
    pub restored_at: Option<Millis>,
    pub dependents_made: u64,
    /// Each excuse, with the uid that it was used for.
    pub excused: BTreeSet<(Excuse, String)>,
}

pub struct LedgerBackup(BTreeMap<String, Made>);

/// The site and the uid that a body says it is for.
pub fn made_for(body: &Value) -> Option<(Address, String)> {
    let [namespace, name, uid] = body["metadata"]["annotations"][MADE_FOR].as_str()?.split('/').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    Some((Address::new(Kind::Site, namespace, name), uid.into()))
}

/// Whether a request takes the marker off, which is how an object is released.
pub fn is_release(request: &Request) -> bool {
    request.body["metadata"]["annotations"].get(MARKER).is_some_and(Value::is_null)
}

/// Whether retention has been written on a dependent. The checks ask this only about what the operator has promised.
pub fn is_marked_retained(object: &Object) -> bool {
    object.annotation(MARKER).is_some_and(says_retain)
}

fn says_retain(marker: &str) -> bool {
    marker.contains(r#""retain":true"#)
}

impl Ledger {
    pub fn made(&self, object: &Object) -> Option<&Made> {
        self.made.get(object.uid())
    }

    /// The site that a request or a commit at `address` concerns.
    pub fn site_of(&self, commit: &Commit) -> Option<Address> {
        let mut states = commit.after.iter().chain(&commit.before);
        let owner = states.find_map(|object| Some(made_for(&object.value)?.0));
        if commit.address.kind == Kind::Site { Some(commit.address.clone()) } else { owner }
    }

    pub fn history(&self, site: &Address) -> &[SiteState] {
        self.sites.get(site).map_or(&[], Vec::as_slice)
    }

    pub fn last_state_of_owner(&self, made: &Made) -> Option<&SiteState> {
        self.history(&made.owner).iter().rfind(|it| it.site.as_ref().is_some_and(|site| site.uid() == made.owner_uid))
    }

    pub fn current(&self, site: &Address) -> Option<&Rc<Object>> {
        self.history(site).last()?.site.as_ref()
    }

    /// The states of a dependent's owner on which `sender` may have acted: those since the last that it evaluated.
    pub fn window(&self, sender: &Sender, made: &Made) -> &[SiteState] {
        self.window_of(sender, &made.owner, &made.owner_uid)
    }

    pub fn window_of(&self, sender: &Sender, owner: &Address, uid: &str) -> &[SiteState] {
        let history = self.history(owner);
        let born = history.iter().position(|it| it.site.as_ref().is_some_and(|site| site.uid() == uid));
        let informed = history.iter().rposition(|state| state.at < sender.informed_since);
        let evaluated = self.last_evaluation(sender, owner).map(|it| it.state);
        &history[born.max(informed).max(evaluated).unwrap_or_default()..]
    }

    fn last_evaluation(&self, sender: &Sender, site: &Address) -> Option<Evaluation> {
        self.evaluated.get(&(sender.process, site.clone()))?.iter().rfind(|it| it.order < sender.order).copied()
    }

    /// Whether a site has passed from one instance to another.
    pub fn has_changed_hands(&self, site: &Address) -> bool {
        BTreeSet::from_iter(self.history(site).iter().filter_map(|it| it.site.as_ref()?.label(HOLDER))).len() > 1
    }

    /// Whether a dependent's owner has asked for retention ever since that was written on the dependent.
    pub fn is_retained_for_good(&self, made: &Made, address: &Address) -> bool {
        let history = self.history(&made.owner);
        let then = history.iter().rposition(|state| Some(state.at) < made.retained_since);
        then.is_some_and(|then| history[then..].iter().all(|state| state.retains(address) || state.orphans))
    }

    pub fn was_held_by(&self, uid: &str, time: Millis) -> bool {
        self.held_since.get(uid).is_some_and(|since| *since < time)
    }

    pub fn leads(&self, sender: &Sender) -> bool {
        self.leaders.get(sender.installation.instance()) == Some(&sender.process)
    }

    /// The site on whose behalf a write is sent, as far as that can be told.
    pub fn site_behind(&self, request: &Request) -> Option<Address> {
        let uid = request.body["metadata"]["uid"].as_str().or(request.body["preconditions"]["uid"].as_str());
        let owner = made_for(&request.body).map(|(site, _)| site).or_else(|| Some(self.made.get(uid?)?.owner.clone()));
        if request.address.kind == Kind::Site { Some(request.address.clone()) } else { owner }
    }

    /// Whether a restore has undone the last claim of a process, whose term is not over at `time`.
    pub fn has_undone_claim_of(&self, process: usize, time: Millis) -> bool {
        self.claims.get(&process).is_some_and(|at| self.restored_at >= Some(*at) && time < at + TERM)
    }

    pub fn has_lost_a_reference(&self, site: &Address) -> bool {
        self.history(site).iter().filter_map(|it| it.site.as_ref()).any(|it| self.unreferenced.contains(it.uid()))
    }

    /// The site that may take over an object which is nobody's.
    pub fn heir_of(&self, object: &Object) -> Option<Address> {
        let former = self.former_owners.get(object.uid()).filter(|_| object.annotation(FORMER_OWNER).is_some());
        keeper_of(&object.address).or(former.cloned())
    }

    /// Whether the result of a Job can have been lost.
    pub fn may_have_lost(&self, job: &Address) -> bool {
        self.removed_jobs.contains(job)
    }

    pub fn has_completed(&self, job: &Address) -> bool {
        self.completed_jobs.contains(job)
    }

    /// The limit, if any, by which the operator may have lost track of a dependent.
    pub fn excuse_for_losing(&self, made: &Made) -> Option<Excuse> {
        let forgot_at = [None, Some(made.owner.clone())].iter().filter_map(|key| self.forgetting.get(key)).max();
        let is_forgotten = |since: Option<Millis>| since.is_some_and(|since| made.is_late || forgot_at >= Some(&since));
        if made.was_unmarked_unseen || is_forgotten(made.unmarked_since) {
            Some(Excuse::LostMarker)
        } else {
            let is_ownerless = made.unlabelled_since.is_some_and(|since| self.was_gone_by(made, since));
            (is_ownerless || is_forgotten(made.unlabelled_since)).then_some(Excuse::LostLabels)
        }
    }

    fn was_gone_by(&self, made: &Made, time: Millis) -> bool {
        let then = self.history(&made.owner).iter().rfind(|state| state.at <= time);
        then.and_then(|state| state.site.as_ref()).is_none_or(|site| site.uid() != made.owner_uid)
    }

    /// Takes note that a process may not know what has happened to dependents until `now`.
    pub fn note_blind_spot(&mut self, until: Millis) {
        let latest = self.forgetting.entry(None).or_default();
        *latest = until.max(*latest);
    }

    /// A process is blind to a kind until it first watches that, and again after a restore.
    pub fn note_watch(&mut self, now: Millis, process: usize, kind: Kind) {
        if kind.is_dependent() && self.watched.insert((process, kind, self.restored_at)) {
            self.note_blind_spot(now);
        }
    }

    pub fn note_evaluation(&mut self, now: Millis, process: usize, order: u64, note: &Note) {
        let is_it =
            |it: &SiteState| it.site.as_ref().is_some_and(|it| it.uid() == note.uid && it.version() == note.version);
        // A restore can bring a version round again. The earliest allows the most.
        let state = self.history(&note.site).iter().position(is_it).unwrap_or_default();
        let evaluations = self.evaluated.entry((process, note.site.clone())).or_default();
        if evaluations.is_empty() {
            self.forgetting.insert(Some(note.site.clone()), now);
        }
        evaluations.push(Evaluation { order, at: now, state });
    }

    pub fn record(&mut self, now: Millis, actor: Actor, request: Option<&Request>, commit: &Commit) {
        let is_going = commit.after.as_ref().is_none_or(|after| after.is_terminating());
        let has_ttl = commit.before.as_ref().is_some_and(|job| !job.value["spec"]["ttlSecondsAfterFinished"].is_null());
        if commit.address.kind == Kind::Job && is_going && !has_ttl {
            self.removed_jobs.insert(commit.address.clone());
        }
        match (commit.address.kind, actor, &commit.after) {
            (Kind::Site, ..) => self.record_site(now, &commit.address, commit.after.clone()),
            (Kind::Lease, Actor::Operator(sender), Some(lease)) => {
                self.shards.record(&sender, commit.before.as_deref(), lease);
                self.record_lease(now, &sender, lease);
            }
            (kind, _, Some(after)) if kind.is_dependent() => {
                if let (Actor::Operator(sender), Some(request)) = (actor, request) {
                    self.record_operators_write(now, &sender, request, commit.before.is_none(), after);
                }
                self.record_losses(now, actor, commit.before.as_deref(), after);
            }
            _ => {}
        }
    }

    fn record_lease(&mut self, now: Millis, sender: &Sender, lease: &Object) {
        let (instance, process, is_claim) =
            (sender.installation.instance(), sender.process, process_in(lease).is_some());
        match Purpose::of(&lease.address) {
            Purpose::Election => {
                let earlier = self.leaders.remove(instance);
                if earlier != Some(process) && (is_claim || earlier.is_some()) {
                    self.note_blind_spot(now);
                }
                self.leaders.extend(is_claim.then_some((instance, process)));
                self.claims.extend(is_claim.then_some((process, now)));
            }
            Purpose::Member => self.claims.extend(is_claim.then_some((process, now))),
            Purpose::Bucket(bucket) => {
                let sites = Vec::from_iter(self.sites.keys().filter(|site| bucket_of(site) == bucket).cloned());
                // It is blind to them until it has listed and watches again.
                self.watched.retain(|(watcher, ..)| *watcher != process || !is_claim || sites.is_empty());
                self.forgetting.extend(sites.into_iter().map(|site| (Some(site), now)));
            }
        }
    }

    fn record_site(&mut self, now: Millis, address: &Address, site: Option<Rc<Object>>) {
        let history = self.sites.entry(address.clone()).or_default();
        let last = history.last();
        let (retains, orphans) = match &site {
            None => last.map_or((false, false), |last| (last.retains, last.orphans)),
            Some(site) => {
                let was_orphaning = last.is_some_and(|last| last.orphans && last.site.is_some());
                let orphans = site.is_terminating() && (was_orphaning || site.has_finalizer("orphan"));
                (site.annotation(ON_DELETE) == Some("retain"), orphans)
            }
        };
        let keeps =
            site.as_ref().map_or(last.is_some_and(|last| last.keeps), |site| site.value["spec"]["keep"] == true);
        let holder = |site: Option<&Rc<Object>>| Some(site?.label(HOLDER)?.to_owned());
        let holders = (history.iter().rev().find_map(|it| holder(it.site.as_ref())), holder(site.as_ref()));
        let last = history.last().and_then(|last| last.site.as_ref());
        let returns_unheld = last
            .zip(site.as_ref())
            .is_some_and(|(old, new)| !old.has_finalizer(FINALIZER) && old.label(TEAM) != new.label(TEAM));
        let selects = |site: &Object| [Some("default"), site.label(TEAM)].contains(&site.label(HOLDER));
        let vanishes_unseen = site.is_none() && last.is_some_and(|old| !old.has_finalizer(FINALIZER) && !selects(old));
        if returns_unheld || vanishes_unseen || matches!(holders, (Some(old), Some(new)) if old != new) {
            self.forgetting.insert(Some(address.clone()), now);
        }
        if let Some(site) = site.as_ref().filter(|site| site.has_finalizer(FINALIZER)) {
            self.held_since.entry(site.uid().into()).or_insert(now);
        }
        history.push(SiteState { at: now, site, retains, orphans, keeps });
    }

    fn record_operators_write(
        &mut self,
        now: Millis,
        sender: &Sender,
        request: &Request,
        is_new: bool,
        after: &Object,
    ) {
        if is_release(request) {
            let made = self.made.remove(after.uid()).filter(|_| is_password(&after.address));
            self.former_owners.extend(made.map(|made| (after.uid().into(), made.owner)));
            return;
        }
        let claimed = made_for(&request.body);
        if let Some(made) = self.made.get_mut(after.uid()) {
            made.owner_uid = claimed.map_or(made.owner_uid.clone(), |(_, uid)| uid);
            made.was_sent_retained =
                request.body["metadata"]["annotations"][MARKER].as_str().map_or(made.was_sent_retained, says_retain);
            return;
        }
        // An adoption begins with a patch of the marker alone.
        let adopter = keeper_of(&after.address).or_else(|| self.former_owners.get(after.uid()).cloned());
        // It may land when a namesake has taken its sender's place.
        let with_uid = |site: Address| {
            (site, request.body["metadata"]["labels"][OWNER_UID].as_str().unwrap_or_default().to_owned())
        };
        let Some((owner, owner_uid)) = claimed.or(adopter.map(with_uid)) else { return };
        let holder = self.current(&owner).and_then(|site| site.label(HOLDER));
        let pass_began = self.last_evaluation(sender, &owner).map_or(now, |it| it.at);
        let made = Made {
            is_late: sender.has_given_up
                || self.restored_at >= Some(sender.informed_since.min(pass_began)) && after.address.kind == Kind::Queue
                || holder != Some(sender.installation.instance()),
            owner,
            owner_uid,
            last_written_under: None,
            made_at: now,
            stripped_for: None,
            unlabelled_since: None,
            was_unmarked_unseen: false,
            was_stripped_blindly: false,
            retained_since: None,
            was_sent_retained: false,
            unmarked_since: None,
        };
        self.made.insert(after.uid().into(), made);
        self.dependents_made += u64::from(is_new);
    }

    /// Takes note that admission has stripped the object that `process` has just created.
    pub fn note_stripped_creation(&mut self, process: usize, created: &Object) {
        self.made.entry(created.uid().into()).and_modify(|made| made.stripped_for = Some(process));
    }

    /// From now on, no dry run can show that admission has taken a marker off.
    pub fn note_end_of_policy(&mut self) {
        self.made.values_mut().for_each(|made| made.was_unmarked_unseen |= made.was_stripped_blindly);
    }

    fn record_losses(&mut self, now: Millis, actor: Actor, before: Option<&Object>, after: &Object) {
        if after.holds("Complete") {
            self.completed_jobs.insert(after.address.clone());
        }
        let holder = self.made(after).and_then(|made| self.current(&made.owner)?.label(HOLDER));
        let is_holder =
            matches!(actor, Actor::Operator(it) if holder.is_none_or(|name| name == it.installation.instance()));
        let is_unanswered = matches!(actor, Actor::Operator(it) if it.has_given_up);
        let is_blind = is_unanswered && before.is_some_and(is_marked_retained);
        let bearer = self.made(after).and_then(|made| Some(self.current(&made.owner)?.uid().to_owned()));
        let Some(made) = self.made.get_mut(after.uid()) else { return };
        let is_operator = matches!(actor, Actor::Operator(_));
        if is_operator {
            made.last_written_under = bearer;
        }
        let is_unlabelled = after.address.kind != Kind::Queue && after.label(MANAGED_BY).is_none();
        let is_unmarked = after.annotation(MARKER).is_none();
        made.unlabelled_since = is_unlabelled.then(|| made.unlabelled_since.unwrap_or(now));
        made.was_unmarked_unseen = is_unmarked && (made.was_unmarked_unseen || !is_holder || is_blind);
        made.was_stripped_blindly = is_unmarked && if is_operator { is_unanswered } else { made.was_stripped_blindly };
        made.retained_since = is_marked_retained(after).then(|| made.retained_since.unwrap_or(now));
        made.unmarked_since = is_unmarked.then(|| made.unmarked_since.unwrap_or(now));
        let references = before.into_iter().flat_map(Object::owner_references).filter(|_| !is_operator);
        for lost in references.filter(|reference| !after.owner_references().contains(reference)) {
            self.unreferenced.extend(lost["uid"].as_str().map(str::to_owned));
        }
    }

    pub fn back_up(&self) -> LedgerBackup {
        LedgerBackup(self.made.clone())
    }

    /// Goes back with the cluster, whose sites are now `site`. What is known of the broker's queues stays.
    pub fn restore(&mut self, now: Millis, backup: &LedgerBackup, site: impl Fn(&Address) -> Option<Rc<Object>>) {
        self.made.retain(|uid, _| uid.starts_with("queue"));
        let of_cluster = backup.0.iter().filter(|(uid, _)| !uid.starts_with("queue"));
        self.made.extend(of_cluster.map(|(uid, made)| (uid.clone(), made.clone())));
        for address in Vec::from_iter(self.sites.keys().cloned()) {
            self.record_site(now, &address, site(&address));
        }
        self.restored_at = Some(now);
        self.note_blind_spot(now);
    }
}
