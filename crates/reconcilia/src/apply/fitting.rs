//! Completes a desired object with what depends on the live one: generated values, the revisions of a workload's inputs,
//! and the parts of a claim template that cannot change. Each write depends on the state that it was fitted to.

use std::sync::Arc;

use serde_json::Value;

use super::{declaration::Managed, generated, hook::Env, inputs, pass::Pass, records::Recorded, targets::marker_of};
use crate::{
    object::{Key, Kind, Object},
    ownership::ObjectId,
    plan::{Desired, Target, fit_templates, label_pods, primary_reference, restore_ignored},
};

#[derive(Clone, Copy)]
pub(super) struct Fitting<'a> {
    pub pass: &'a Pass,
    pub node: usize,
    pub managed: &'a Managed,
    pub env: &'a Env,
}

impl Fitting<'_> {
    pub fn is_needed(self) -> bool {
        let Managed { rolls, watches_pods, claims, .. } = self.managed;
        self.has_a_past() || *rolls || *watches_pods || claims.is_some()
    }

    /// Whether it is a Secret that has to keep its generated values, or its first uid for a workload that rolls.
    fn has_a_past(self) -> bool {
        let may_be_input =
            || self.managed.kind.is_secret() && self.pass.dependents().declared.managed().any(|it| it.rolls);
        !self.managed.generators.is_empty() || may_be_input()
    }

    /// `departed` is the last state of an object that somebody has deleted.
    pub async fn fit(
        self,
        target: &Target<'_>,
        live: Option<&Arc<Object>>,
        departed: Option<&Arc<Object>>,
    ) -> anyhow::Result<Desired> {
        let (Self { pass, node, managed, env }, mut desired) = (self, target.desired.clone());
        let (known, identity) = (live.or(departed), target.identity);
        if self.has_a_past() {
            generated::fill(pass, node, env, (&target.address, &mut desired), (known, live.is_some())).await?;
        }
        if managed.rolls {
            inputs::note(pass, node, &mut desired, &known.map_or(Value::Null, |known| known.value())).await?;
        }
        if managed.watches_pods {
            let primary = primary_reference(target.primary_kind, &pass.inbox().key);
            label_pods(&mut desired.body, &identity.operator, primary)?;
        }
        if let Some(claims) = managed.claims {
            let (set, retain) = (&target.address.key, pass.retains(claims)?);
            let marker = |template: &str| {
                let stem = Key::at(set.namespace(), &format!("{template}-{}", set.name()));
                marker_of(pass, claims, ObjectId::new(&Kind::claims(), &stem), retain).of_set(set.name())
            };
            if live.is_none()
                && let Some(values) = Recorded::read(pass, &set.to_string())?.value
            {
                restore_ignored(&mut desired.body, target.rules, values);
            }
            fit_templates(&mut desired.body, &live.map_or(Value::Null, |live| live.value()), identity, marker);
        }
        Ok(desired)
    }
}
