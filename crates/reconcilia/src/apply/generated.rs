//! Gives a Secret its generated values, and records on the primary that it has them.

use std::sync::Arc;

use anyhow::Context;

use super::{declaration::Generator, hook::Env, pass::Pass, records::Recorded};
use crate::{
    failure::{Retry, guarded},
    object::{Address, ClusterId, Key, Kind, Object},
    ownership::{GeneratedKeys, Ledger, Request},
    plan::{Desired, Generation, ROTATED},
};

/// `known` is the Secret's live state if it `exists`, and otherwise its last one, if this process has seen that.
pub(super) async fn fill(
    pass: &Pass,
    node: usize,
    env: &Env,
    (address, desired): (&Address, &mut Desired),
    (known, exists): (Option<&Arc<Object>>, bool),
) -> anyhow::Result<()> {
    let (spec, secret) = (&pass.nodes()[node], address.key.to_string());
    let remembered = pass.inbox().histories.find(address, |history| history.generated.clone());
    let generators = spec.managed().map_or(&[][..], |managed| &managed.generators);
    let request =
        |primary: &Object| Request::Rotate.read(&primary.meta(), &spec.name).filter(|_| !generators.is_empty());
    let record = Recorded::<GeneratedKeys>::read(pass, &secret)?;
    let generation = Generation {
        states: known.into_iter().chain(&remembered).map(|state| state.value()).collect(),
        exists,
        record: record.value.clone().unwrap_or_default(),
        annotation: Request::Rotate.annotation(&spec.name),
        request: request(&pass.primary.at_start),
        is_shared: spec.shares(),
    };
    // A watch that lags may lack the record, or show an earlier request, which differs from the last one too.
    if !generators.iter().all(|generator| generation.keeps(&generator.keys)) {
        record.confirm().await?;
        if request(&pass.inbox().latest()) != generation.request {
            return Err(Retry::stale("the primary changed"));
        }
    }
    for Generator { keys, generate } in generators {
        let generate = || guarded(|| generate(env)).with_context(|| format!("cannot generate {}", keys.join(" and ")));
        generation.fill(desired, keys, generate)?;
    }
    generation.annotate(desired);
    pass.secrets.note(&address.kind, || desired.body.clone());
    Ok(())
}

/// This comes before the node's descendants run, so that nothing uses a value that is not on record.
pub(super) async fn record(
    pass: &Pass,
    node: usize,
    generators: &[Generator],
    address: &Address,
    live: &Arc<Object>,
) -> anyhow::Result<()> {
    pass.inbox().histories.edit(address, |history| history.generated = Some(live.clone()));
    let (spec, keys) = (&pass.nodes()[node], generators.iter().flat_map(|generator| generator.keys.clone()).collect());
    // A shared Secret may note another owner's request.
    let request = match spec.shares() {
        true => Request::Rotate.read(&pass.primary.at_start.meta(), &spec.name),
        false => live.meta().annotations.get(ROTATED).cloned(),
    };
    let generated = GeneratedKeys { keys, request };
    Recorded::read(pass, &address.key.to_string())?.write(generated).await
}

/// Forgets the Secrets that are no longer desired.
pub(super) async fn forget(pass: &Pass, is_dropped: impl Fn(&Address) -> bool) -> anyhow::Result<()> {
    if pass.dependents().declared.managed().all(|node| node.generators.is_empty()) {
        return Ok(());
    }
    let is_kept = |secret: &str| !is_dropped(&Address::new(ClusterId::HOME, &Kind::secrets(), &Key::parse(secret)));
    let identity = &pass.owned().identity;
    pass.primary.edit(|_, meta| Ledger::Generated.patch(identity, meta, |all| all.retain(|it, _| is_kept(it)))).await?;
    Ok(())
}
