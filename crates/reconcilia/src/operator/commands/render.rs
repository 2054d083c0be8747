//! `render`: the desired objects of the primaries in a file, with no cluster. The file's objects stand for what is live.

use std::{io::Write, sync::Arc};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::{Value, json};

use super::{documents::Document, input};
use crate::{
    apply::{Given, NodeState, Rendering},
    json::{drop_nulls, items, map_at},
    object::{DecodeError, Kind, Object},
    operator::{crd, definition::Definition, manifests::yaml},
    runtime,
};

pub(in crate::operator) async fn render(
    operator: Definition,
    documents: Vec<Document>,
    namespace: &str,
) -> anyhow::Result<()> {
    let crds = operator.installed_crds(&operator.default_site());
    let schema_of = |kind: &Kind| {
        let versions = &crds.iter().find(|it| crd::qualified(it) == kind.qualified())?.spec.versions;
        let version = versions.iter().find(|it| kind.api_version() == format!("{}/{}", kind.group(), it.name))?;
        Some(json!(version.schema.as_ref()?.open_api_v3_schema))
    };
    let blueprints = Vec::from_iter(operator.blueprints.into_iter().map(Arc::new));
    let kinds = Vec::from_iter(blueprints.iter().map(|blueprint| &blueprint.kind));
    let schemas = Vec::from_iter(kinds.iter().map(|kind| schema_of(kind)));
    let mut given = Given::default();
    for document in documents.iter().filter(|document| input::position_of(document, &kinds).is_none()) {
        // What has no metadata, such as a Kustomization, cannot be asked for.
        if document.value["metadata"].is_object() {
            given.add(&document.value).with_context(|| document.place("metadata"))?;
        }
    }
    let mut primaries = Vec::new();
    for (position, document) in input::primaries(&documents, &kinds)? {
        let primary = as_stored(document, kinds[position], schemas[position].as_ref(), namespace)?;
        given.add(&primary).with_context(|| document.place("metadata"))?;
        primaries.push((position, document, Arc::new(Object::parse(&primary.to_string())?)));
    }

    let (given, mut is_whole) = (Arc::new(given), true);
    for (position, document, primary) in primaries {
        if !input::is_for(&kinds, position, &blueprints[position].settings.selector, &primary) {
            continue;
        }
        let rendering = runtime::render(&blueprints[position], &primary, &given).await.map_err(|error| {
            anyhow!("{}: {error}", document.place(error.downcast_ref().map_or("", |it: &DecodeError| &it.field)))
        });
        let Rendering { objects, report } = rendering?;
        std::io::stdout().write_all(yaml(objects)?.as_bytes())?;
        for (node, state) in report.nodes().filter(|(_, it)| !matches!(it, NodeState::Ready | NodeState::Skipped(_))) {
            eprintln!("{} {}: {node} {state}", kinds[position], primary.key);
        }
        is_whole &= report.is_ready();
    }
    ensure!(is_whole, "the output is not complete, since a node failed or needs an object that the input lacks");
    Ok(())
}

fn as_stored(document: &Document, kind: &Kind, schema: Option<&Value>, namespace: &str) -> anyhow::Result<Value> {
    let key = input::key_of(document, kind, namespace)?;
    key.check().map_err(|why| anyhow!("{}: {why}", document.place("metadata.name")))?;
    let mut primary = document.value.clone();
    map_at(&mut primary, "metadata")["namespace"] = json!(key.namespace());
    drop_nulls(&mut primary);
    let is_content = |name: &str| !matches!(name, "apiVersion" | "kind" | "metadata" | "status");
    let mut content = primary.as_object().into_iter().flatten().filter(|(name, _)| is_content(name));
    if let Some(field) = schema.and_then(|schema| content.find_map(|(name, value)| unknown_in(schema, name, value))) {
        bail!("{}: unknown field {field:?}", document.place(&field));
    }
    Ok(primary)
}

/// The path of a field, at or below `name`, that the schema of its map does not know.
fn unknown_in(map: &Value, name: &str, value: &Value) -> Option<String> {
    let values = Some(&map["additionalProperties"]).filter(|values| values.is_object());
    let Some(schema) = map["properties"].get(name).or(values) else {
        let takes_any = map["x-kubernetes-preserve-unknown-fields"] == true || map["additionalProperties"] == true;
        return (!takes_any && map["properties"].is_object()).then(|| name.into());
    };
    Some(format!("{name}{}", unknown_below(schema, value)?))
}

fn unknown_below(schema: &Value, value: &Value) -> Option<String> {
    let mut fields = value.as_object().into_iter().flatten();
    let mut list = items(value).iter().enumerate();
    let in_map = fields.find_map(|(name, value)| Some(format!(".{}", unknown_in(schema, name, value)?)));
    in_map.or_else(|| list.find_map(|(at, item)| Some(format!("[{at}]{}", unknown_below(&schema["items"], item)?))))
}
