//! Picks the primaries out of the documents that `plan` and `render` are given.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::{Context, ensure};
use serde_json::Value;

use super::documents::Document;
use crate::object::{Key, Kind, Object, Selector, group_of};

/// How many kinds the line about other objects names.
const MOST_KINDS: usize = 10;
/// An API server takes no larger request.
const MOST_PRIMARY_BYTES: usize = 3 << 20;

/// The position of a document's kind among `kinds`, at any version.
pub(super) fn position_of(document: &Document, kinds: &[&Kind]) -> Option<usize> {
    kinds.iter().position(|kind| kind.is(group_of(document.api_version()), document.kind()))
}

/// Each primary, with the position of each reconciler of its kind, at its version if any has that. There must be one.
pub(super) fn primaries<'a>(documents: &'a [Document], kinds: &[&Kind]) -> anyhow::Result<Vec<(usize, &'a Document)>> {
    let mut found = Vec::new();
    for document in documents {
        let Some(first) = position_of(document, kinds) else { continue };
        let reads_it = |&position: &usize| {
            kinds[position].is_same(kinds[first]) && kinds[position].api_version() == document.api_version()
        };
        let positions = Vec::from_iter((0..kinds.len()).filter(reads_it));
        found.extend(if positions.is_empty() { vec![first] } else { positions }.into_iter().map(|it| (it, document)));
    }
    ensure!(!found.is_empty(), "the input holds no {}", Vec::from_iter(kinds.iter().map(|it| it.name())).join(" or "));
    Ok(found)
}

/// Whether a reconciler is for a primary. Only where a kind has several do their selectors choose.
pub(super) fn is_for(kinds: &[&Kind], position: usize, selector: &Selector, primary: &Object) -> bool {
    let is_for_it = kinds.iter().filter(|kind| kind.is_same(kinds[position])).count() == 1 || selector.matches(primary);
    if !is_for_it {
        eprintln!("passing over the reconciler for {selector}, which does not select {}", primary.key);
    }
    is_for_it
}

/// Fails unless a primary can be read as `kind`, and returns where it would be.
pub(super) fn key_of(document: &Document, kind: &Kind, default_namespace: &str) -> anyhow::Result<Key> {
    let (ours, api_version) = (kind.api_version(), document.api_version());
    ensure!(api_version == ours, "{}: this operator reads {ours}, not {api_version}", document.place("apiVersion"));
    // This comes before any copy, which can take a hundred times the memory of its text.
    ensure!(
        document.value.to_string().len() <= MOST_PRIMARY_BYTES,
        "{}: this {kind} is more than 3 MiB as JSON, which no API server accepts",
        document.place("")
    );
    let metadata = &document.value["metadata"];
    let name = metadata["name"]
        .as_str()
        .with_context(|| format!("{}: this {kind} has no name", document.place("metadata.name")))?;
    let namespace = match &metadata["namespace"] {
        Value::Null => default_namespace,
        given => given
            .as_str()
            .with_context(|| format!("{}: the namespace must be a string", document.place("metadata.namespace")))?,
    };
    Ok(Key::at(kind.is_namespaced().then_some(namespace), name))
}

/// One bounded line that counts the documents of other kinds, as in `12 ConfigMap, 3 Deployment.apps`.
pub(super) fn others(documents: &[Document], kinds: &[&Kind]) -> Option<String> {
    let mut counts = BTreeMap::<_, usize>::new();
    for document in documents.iter().filter(|document| position_of(document, kinds).is_none()) {
        *counts.entry((document.kind(), group_of(document.api_version()))).or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|(_, count)| Reverse(*count));
    let left_out: usize = counts.iter().skip(MOST_KINDS).map(|(_, count)| count).sum();
    let show = |((kind, group), count): &((&str, &str), usize)| {
        let dot = if group.is_empty() { "" } else { "." };
        // The file may hold any text there.
        let name = [kind, dot, group].into_iter().flat_map(str::escape_debug).take(100);
        format!("{count} {}", String::from_iter(name))
    };
    let mut parts = Vec::from_iter(counts.iter().take(MOST_KINDS).map(show));
    parts.extend((left_out > 0).then(|| format!("and {left_out} of other kinds")));
    (!parts.is_empty()).then(|| parts.join(", "))
}
