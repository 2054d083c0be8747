//! What must hold after every write.

use super::{
    handlers::Handlers,
    ledger::{Actor, Ledger, Made, Sender, SiteState, is_marked_retained, is_release, made_for},
    verdict::{Excuse, Rule, Violation},
    wants::{is_password, keeper_of, wanted_by},
};
use crate::{
    server::{Commit, Kind, Object, Request},
    workload::{Coordination, FINALIZER, MARKER, OWNER_UID},
};

/// The limits that a check had to call on, each with the uid that it concerns.
pub type Verdict = Result<Vec<(Excuse, String)>, Violation>;

const FINE: Verdict = Ok(Vec::new());

fn excused(excuse: Excuse, object: &Object) -> Verdict {
    Ok(vec![(excuse, object.uid().into())])
}

/// Judges a request as it leaves its process. Nothing can fence off one that is under way when the Lease changes hands.
pub fn check_sending(ledger: &Ledger, sender: &Sender, request: &Request) -> Verdict {
    let (process, installation) = (sender.process, sender.installation);
    let (rule, site, is_permitted) = match installation.coordination {
        _ if !request.is_write() || request.address.kind == Kind::Lease => return FINE,
        Coordination::Alone => return FINE,
        Coordination::Election => (Rule::OneLeader, None, ledger.leads(sender)),
        Coordination::Shards => {
            let site = ledger.site_behind(request);
            (Rule::OneHolder, site.clone(), ledger.shards.permit(process, installation.instance(), site.as_ref()))
        }
    };
    if is_permitted {
        return FINE;
    }
    if ledger.has_undone_claim_of(process, sender.sent_at) {
        return Ok(vec![(Excuse::LeaseRestored, format!("process-{process}"))]);
    }
    rule.broken(site.as_ref(), format!("process {process} sends \"{request}\" without the Lease"))
}

/// Judges a request as it reaches its server.
pub fn check_landing(ledger: &Ledger, sender: &Sender, request: &Request) -> Result<(), Violation> {
    let site =
        ledger.site_behind(request).filter(|site| request.is_write() && ledger.shards.has_overtaken(sender, site));
    let Some(site) = site else { return Ok(()) };
    let why = format!("process {} has let go of the bucket while \"{request}\" was in flight", sender.process);
    Rule::OneHolder.broken(Some(&site), why)
}

/// Judges a commit before the ledger has it. `objects` are all that exist after it.
pub fn check_commit<'a>(
    (ledger, handlers): (&Ledger, &Handlers),
    objects: impl Iterator<Item = &'a Object>,
    (actor, request): (Actor, &Request),
    commit: &Commit,
) -> Verdict {
    let (kind, before, after) = (commit.address.kind, commit.before.as_deref(), commit.after.as_deref());
    match (actor, before) {
        (Actor::Operator(_), Some(site)) if kind == Kind::Site => {
            check_site_write(site, after, request)?;
            let finalizers = request.body["metadata"]["finalizers"].as_array();
            let releases = finalizers.is_some_and(|kept| !kept.contains(&FINALIZER.into()));
            if releases && site.has_finalizer(FINALIZER) {
                check_release(ledger, handlers, objects, site)
            } else {
                FINE
            }
        }
        _ if !kind.is_dependent() => FINE,
        (Actor::Operator(sender), None) => check_creation(ledger, &sender, request),
        (Actor::Operator(sender), Some(before)) => check_change(ledger, &sender, request, before, after),
        (Actor::GarbageCollector, Some(before)) if after.is_none() && !before.is_terminating() => {
            check_collection(ledger, before)
        }
        _ => FINE,
    }
}

fn check_site_write(before: &Object, after: Option<&Object>, request: &Request) -> Result<(), Violation> {
    let is_kept = |name: &str| name == FINALIZER || after.is_some_and(|after| after.has_finalizer(name));
    let is_spec_kept = after.map_or(before.is_terminating(), |after| after.value["spec"] == before.value["spec"]);
    if before.finalizers().all(is_kept) && is_spec_kept {
        return Ok(());
    }
    Rule::OnlyOurs.broken(Some(&before.address), format!("\"{request}\" undoes what a user wrote"))
}

fn check_release<'a>(
    ledger: &Ledger,
    handlers: &Handlers,
    objects: impl Iterator<Item = &'a Object>,
    site: &Object,
) -> Verdict {
    let broken = |why: String| {
        Rule::FinalizerLast.broken(Some(&site.address), format!("the finalizer of {} is released {why}", site.address))
    };
    if !site.is_terminating() || !handlers.has_cleaned_up(site.uid()) {
        return broken("before cleanup has finished".into());
    }
    let mut excuses = Vec::new();
    for object in objects.filter(|object| object.address.kind != Kind::Queue || !is_marked_retained(object)) {
        let Some(made) = ledger.made(object).filter(|made| made.owner_uid == site.uid()) else { continue };
        let is_forgotten = object.address.kind == Kind::Queue && ledger.restored_at > Some(made.made_at);
        let is_unfindable = object.address.kind != Kind::Queue
            && object.label(OWNER_UID).is_none()
            && ledger.has_changed_hands(&site.address);
        let excuse = (ledger.excuse_for_losing(made))
            .or(is_unfindable.then_some(Excuse::LostLabels))
            .or(made.is_late.then_some(Excuse::LateCreate))
            .or(is_forgotten.then_some(Excuse::ForgottenThing));
        let Some(excuse) = excuse else { return broken(format!("while it has {}", object.address)) };
        excuses.push((excuse, object.uid().into()));
    }
    Ok(excuses)
}

fn check_creation(ledger: &Ledger, sender: &Sender, request: &Request) -> Verdict {
    match made_for(&request.body) {
        Some((_, uid)) if ledger.was_held_by(&uid, sender.sent_at) => FINE,
        owner => Rule::FinalizerFirst.broken(
            owner.as_ref().map(|(site, _)| site),
            format!("\"{request}\" was sent before its owner had the finalizer"),
        ),
    }
}

fn check_change(
    ledger: &Ledger,
    sender: &Sender,
    request: &Request,
    before: &Object,
    after: Option<&Object>,
) -> Verdict {
    let is_delete = after.is_none_or(|after| after.is_terminating() && !before.is_terminating());
    let Some(made) = ledger.made(before) else {
        if ledger.heir_of(before).is_some() && !is_delete {
            return FINE;
        }
        return Rule::OnlyOurs.broken(None, format!("\"{request}\" hits an object that is not the operator's"));
    };
    if let Some((other, _)) = made_for(&request.body).filter(|(site, _)| *site != made.owner) {
        return Rule::OnlyOurs.broken(Some(&other), format!("\"{request}\" for {other} hits what {} owns", made.owner));
    }
    let window = ledger.window(sender, made);
    // A marker that admission has stripped is put back as it was, and only then brought up to date.
    let is_newly_marked = before.annotation(MARKER).is_some() && after.is_some_and(is_marked_retained);
    let begins_retention = !is_marked_retained(before) && (is_release(request) || is_newly_marked);
    let ends_retention = after.is_some_and(|after| after.annotation(MARKER).is_some() && !is_marked_retained(after));
    // The spec has ended the password's retention, and only an orphaning delete, which may go unseen, would keep it.
    let is_up_to_orphaning = is_password(&before.address)
        && window.iter().chain(ledger.last_state_of_owner(made)).any(|it| it.orphans && !it.retains(&before.address));
    match () {
        () if ends_retention && is_up_to_orphaning => excused(Excuse::RetentionUnseen, before),
        () if ends_retention && ledger.is_retained_for_good(made, &before.address) => {
            let why = format!("\"{request}\" undoes the retention that {} asks for", made.owner);
            Rule::RetainedStays.broken(Some(&made.owner), why)
        }
        () if is_delete && made.stripped_for == Some(sender.process) => FINE,
        () if is_delete => check_deletion(window, made, before),
        () if begins_retention => check_retention(ledger, window, made, before),
        () => FINE,
    }
}

/// A process may lag, so a delete is right if any state that it can have acted on calls for it.
fn check_deletion(window: &[SiteState], made: &Made, object: &Object) -> Verdict {
    let (address, owner) = (&object.address, Some(&made.owner));
    let is_there = |state: &SiteState| state.site.as_ref().is_some_and(|site| site.uid() == made.owner_uid);
    let desires = |state: &SiteState| state.site.as_ref().is_some_and(|site| wanted_by(site).contains(address));
    if window.iter().all(|state| is_there(state) && desires(state)) {
        return Rule::DesiredStays.broken(owner, format!("{address} is deleted although {} desires it", made.owner));
    }
    if keeper_of(address).is_some() || is_marked_retained(object) {
        return Rule::RetainedStays.broken(owner, format!("{address} is deleted although it is retained"));
    }
    if window.iter().any(|state| !state.retains(address) && !state.orphans) {
        return FINE;
    }
    if window.iter().all(|state| state.retains(address) && is_there(state)) {
        return Rule::RetainedStays.broken(owner, format!("{address} is deleted although {} retains it", made.owner));
    }
    excused(Excuse::RetentionUnseen, object)
}

fn check_collection(ledger: &Ledger, object: &Object) -> Verdict {
    let Some(made) = ledger.made(object) else { return FINE };
    if keeper_of(&object.address).is_some() || is_marked_retained(object) {
        let why = format!("the garbage collector deletes {}, which is retained", object.address);
        return Rule::RetainedStays.broken(Some(&made.owner), why);
    }
    let last = ledger.last_state_of_owner(made);
    if last.is_some_and(|last| last.retains(&object.address)) { excused(Excuse::RetentionUnseen, object) } else { FINE }
}

/// To retain what nobody has asked for is to leave an orphan.
fn check_retention(ledger: &Ledger, window: &[SiteState], made: &Made, object: &Object) -> Verdict {
    let mut states = window.iter().chain(ledger.last_state_of_owner(made));
    if keeper_of(&object.address).is_some() || states.any(|state| state.retains(&object.address) || state.orphans) {
        return FINE;
    }
    // Admission has kept the operator from writing that retention is over.
    if made.was_sent_retained && object.annotation(MARKER).is_none() {
        return excused(Excuse::RetentionUnseen, object);
    }
    if ledger.has_lost_a_reference(&made.owner) {
        return excused(Excuse::LooksOrphaned, object);
    }
    Rule::NoOrphans.broken(Some(&made.owner), format!("{} is retained although nobody asks for that", object.address))
}
