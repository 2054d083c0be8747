//! Writes a Helm chart from the objects that `manifests` prints.
//!
//! The templates are the same for every operator. What is particular to one lies in `files/`, as data that Helm never
//! evaluates, so no text of an author's or a user's can become a template.

mod monitoring;
mod values;
mod variants;

use std::{fs, path::Path};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

pub(super) use self::variants::HOME;
use self::variants::Variants;
use super::{
    manifests::{Installation, yaml},
    options::Options,
    site::Site,
};
use crate::{json::map_at, plan::from_yaml};

/// The annotation in Chart.yaml that names the installation. Only its own chart is overwritten.
const GENERATED: &str = "reconcilia.dev/generated-for";

/// The installation, in the namespace [`HOME`], that gives the defaults of the values.
pub(super) struct Chart<'a>(pub Installation<'a>);

impl Chart<'_> {
    /// Other files in `folder`, such as templates of the author's own, stay.
    pub fn write(&self, folder: &Path) -> anyhow::Result<()> {
        let files = self.files()?;
        let earlier =
            fs::read_to_string(folder.join("Chart.yaml")).ok().and_then(|text| from_yaml::<Value>(&text).ok());
        let is_ours = earlier.is_some_and(|chart| chart["annotations"][GENERATED] == self.0.site.name());
        for path in files.iter().map(|(name, _)| folder.join(name)) {
            ensure!(
                is_ours || !path.exists(),
                "{} is not of the chart of {}; choose another folder",
                path.display(),
                self.0.site.name()
            );
        }
        for (name, text) in files {
            let path = folder.join(name);
            let write = || fs::create_dir_all(path.parent().unwrap_or(folder)).and_then(|()| fs::write(&path, text));
            write().with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    /// Its user is fixed, since the templates can take that out and cannot put it in.
    fn variant(&self, options: &Options) -> Installation<'_> {
        let site = Site { options: options.clone(), ..self.0.site.clone() };
        Installation { site, flags: self.0.flags.clone(), fixed_user: true, ..self.0 }
    }

    fn files(&self) -> anyhow::Result<Vec<(&'static str, String)>> {
        let usual = &self.0;
        let (mut crds, others): (Vec<_>, Vec<_>) =
            usual.objects()?.into_iter().partition(|object| object["kind"] == "CustomResourceDefinition");
        crds.iter_mut().for_each(keep);
        let deployment =
            others.iter().find(|object| object["kind"] == "Deployment").context("there is no Deployment")?;
        let values = values::values(deployment, &usual.site.options, usual.fixed_user)?;
        let variants = Variants::of(&usual.site.options, |options| {
            let installation = self.variant(options);
            installation.site.check()?;
            let mut objects = installation.objects_after(Vec::new())?;
            keep_what_releases_bindings(&installation.site, &mut objects);
            Ok(objects)
        });
        Ok(vec![
            ("Chart.yaml", yaml([self.description()])?),
            ("values.yaml", values::defaults(&values)?),
            ("values.schema.json", format!("{:#}\n", values::schema(&values))),
            ("files/crds.yaml", yaml(crds)?),
            ("files/operator.json", format!("{:#}\n", json!(variants))),
            ("files/monitoring.json", format!("{:#}\n", monitoring::objects(&usual.site)?)),
            ("templates/_helpers.tpl", include_str!("chart/templates/_helpers.tpl").into()),
            ("templates/crds.yaml", include_str!("chart/templates/crds.yaml").into()),
            ("templates/operator.yaml", include_str!("chart/templates/operator.yaml").into()),
            ("templates/monitoring.yaml", include_str!("chart/templates/monitoring.yaml").into()),
        ])
    }

    fn description(&self) -> Value {
        let (name, tag) = (&self.0.operator.name, values::Image::parse(self.0.image).tag);
        json!({
            "apiVersion": "v2", "type": "application", "name": name, "description": format!("The operator {name}"),
            "version": "0.1.0", "appVersion": (!tag.is_empty()).then_some(tag), "annotations": {GENERATED: self.0.site.name()},
        })
    }
}

/// Helm then never deletes it, at an upgrade or with the release.
fn keep(object: &mut Value) {
    map_at(&mut object["metadata"], "annotations")["helm.sh/resource-policy"] = json!("keep");
}

/// An upgrade that drops the last teardown binding would otherwise take away the rights to release its finalizer.
fn keep_what_releases_bindings(site: &Site, objects: &mut [Value]) {
    let is_named = |object: &Value, purpose| object["metadata"]["name"] == site.role_name(purpose);
    if objects.iter().any(|object| is_named(object, "teardown")) {
        objects.iter_mut().filter(|it| is_named(it, "teardown") || is_named(it, "namespaces")).for_each(keep);
    }
}
