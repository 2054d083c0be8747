//! The conversions of one kind.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail, ensure};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use super::{
    conversion::Conversion,
    kept::{self, Difference, Kept},
    merge::{Unwrapped, carry_over_into, differences},
    schema::Schema,
    step::{Direction, Step},
};
use crate::{
    failure::guarded,
    json::{drop_nulls, map_at, remove_at},
};

pub(crate) struct Converter {
    group: String,
    kind: String,
    /// By version.
    schemas: BTreeMap<String, Value>,
    /// They form a tree over the versions.
    edges: Vec<Edge>,
}

struct Edge {
    old: String,
    new: String,
    steps: Vec<Step>,
}

/// An edge, in one direction.
#[derive(Clone, Copy)]
struct Hop<'a>(&'a Edge, Direction);

impl<'a> Hop<'a> {
    fn target(self) -> &'a str {
        match self.1 {
            Direction::Up => &self.0.new,
            Direction::Down => &self.0.old,
        }
    }

    fn back(self) -> Self {
        Self(self.0, self.1.reversed())
    }

    fn steps(self) -> Vec<&'a Step> {
        match self.1 {
            Direction::Up => self.0.steps.iter().collect(),
            Direction::Down => self.0.steps.iter().rev().collect(),
        }
    }
}

impl Converter {
    /// `crd` has all the versions, as they are installed. It fails unless there is one way from each to each other.
    pub fn new<'a>(
        crd: &CustomResourceDefinition,
        conversions: impl IntoIterator<Item = &'a Conversion>,
    ) -> anyhow::Result<Self> {
        let schemas = crd.spec.versions.iter().map(|version| {
            let mut schema = json!(version.schema)["openAPIV3Schema"].take();
            drop_nulls(&mut schema);
            (version.name.clone(), schema)
        });
        let (group, kind) = (crd.spec.group.clone(), crd.spec.names.kind.clone());
        let mut converter = Self { group, kind: kind.clone(), schemas: schemas.collect(), edges: Vec::new() };
        for conversion in conversions {
            let [old, new] = [&conversion.old, &conversion.new]
                .map(|crd| crd.spec.versions.first().map(|version| version.name.clone()).unwrap_or_default());
            ensure!(converter.route(&old, &new).is_none(), "{kind} can already get from {old} to {new}; keep one way");
            converter.edges.push(Edge { old, new, steps: conversion.steps.clone() });
        }
        for (one, next) in converter.schemas.keys().zip(converter.schemas.keys().skip(1)) {
            ensure!(converter.route(one, next).is_some(), "no conversion takes {kind} from {one} to {next}; add one");
        }
        Ok(converter)
    }

    pub fn is_needed(&self) -> bool {
        !self.edges.is_empty()
    }

    /// Whether an object is of its kind, at any version.
    pub fn is_for(&self, object: &Value) -> bool {
        object["kind"] == *self.kind && object["apiVersion"].as_str().is_some_and(|it| self.version_in(it).is_some())
    }

    fn version_in<'a>(&self, api_version: &'a str) -> Option<&'a str> {
        api_version.strip_prefix(&self.group)?.strip_prefix('/')
    }

    fn route(&self, from: &str, to: &str) -> Option<Vec<Hop<'_>>> {
        let mut routes = vec![Vec::<Hop>::new()];
        while let Some(route) = routes.pop() {
            let here = route.last().map_or(from, |hop| hop.target());
            if here == to {
                return Some(route);
            }
            let hops = self.edges.iter().flat_map(|edge| [Hop(edge, Direction::Up), Hop(edge, Direction::Down)]);
            let came_from = route.last().map(|hop| hop.back().target());
            let onward = hops.filter(|hop| hop.back().target() == here && Some(hop.target()) != came_from);
            routes.extend(onward.map(|hop| [&route[..], &[hop]].concat()));
        }
        None
    }

    fn route_between(&self, from: &str, to: &str) -> anyhow::Result<Vec<Hop<'_>>> {
        let route = self.version_in(from).zip(self.version_in(to)).and_then(|(from, to)| self.route(from, to));
        route.ok_or_else(|| anyhow!("this release cannot take {} from {from} to {to}", self.kind))
    }

    fn schema(&self, version: &str) -> Schema<'_> {
        Schema(self.schemas.get(version).unwrap_or(&Value::Null))
    }

    /// Fails only for a version that is not known, or if one of the author's functions panics.
    pub fn convert(&self, object: Value, api_version: &str) -> anyhow::Result<Value> {
        let route = self.route_between(object["apiVersion"].as_str().unwrap_or_default(), api_version)?;
        let (mut metadata, mut content) = split(object);
        let mut kept = kept::take_from(&mut metadata);
        kept.retain(|version, _| self.schemas.contains_key(version));
        for hop in route {
            content = guarded(|| self.take(hop, &content, &mut kept))
                .with_context(|| format!("cannot convert {} {} to {}", self.kind, metadata["name"], hop.target()))?;
        }
        kept::put_on(&mut metadata, kept);
        (content["apiVersion"], content["kind"], content["metadata"]) =
            (json!(api_version), json!(self.kind), metadata);
        Ok(content)
    }

    fn take(&self, hop: Hop, content: &Value, kept: &mut Kept) -> anyhow::Result<Value> {
        let mut converted = self.as_declared(hop, content);
        if let Some(Difference { was, became }) = kept.remove(hop.target()).filter(|it| it.was.is_object()) {
            let schema = self.schema(hop.target());
            let maps = Unwrapped(hop.steps().into_iter().flat_map(|step| step.wrappers(hop.1, schema)).collect());
            converted = carry_over_into(&maps, Some(&became), Some(&was), Some(&converted)).unwrap_or(converted);
            schema.prune(&mut converted);
        }
        ensure!(converted.is_object(), "the result is no JSON object");
        let origin = hop.back().target();
        match differences(content, &self.as_declared(hop.back(), &converted)) {
            Some((was, became)) => kept.insert(origin.into(), Difference { was, became }),
            None => kept.remove(origin),
        };
        Ok(converted)
    }

    fn as_declared(&self, hop: Hop, content: &Value) -> Value {
        let (mut content, schema) = (content.clone(), self.schema(hop.target()));
        hop.steps().iter().for_each(|step| step.take(hop.1, &mut content, schema));
        schema.prune(&mut content);
        content
    }

    /// Fails on a field that the object's own version lacks, or has with another type. The server prunes or refuses those.
    pub fn check_fits(&self, object: &Value) -> anyhow::Result<()> {
        let version = object["apiVersion"].as_str().and_then(|it| self.version_in(it)).unwrap_or_default();
        let (_, mut content) = split(object.clone());
        drop_nulls(&mut content);
        let mut pruned = content.clone();
        self.schema(version).prune(&mut pruned);
        let Some((misfit, _)) = differences(&content, &pruned) else { return Ok(()) };
        let fields = std::iter::successors(first_field(&misfit), |(_, inner)| first_field(inner));
        bail!("{} does not fit {version}", Vec::from_iter(fields.map(|(name, _)| &**name)).join("."))
    }

    /// Moves the claims in a manager's `fieldsV1` along with their fields. For a version that is not known, they stay.
    pub(super) fn convert_field_set(&self, fields: &mut Value, from: &str, to: &str) {
        for hop in self.route_between(from, to).unwrap_or_default() {
            hop.steps().iter().for_each(|step| step.take_in_field_set(hop.1, fields));
        }
    }
}

fn first_field(value: &Value) -> Option<(&String, &Value)> {
    value.as_object()?.iter().next()
}

/// The metadata and the content. The server wants metadata back even for a partial object that has none.
fn split(mut object: Value) -> (Value, Value) {
    let metadata = map_at(&mut object, "metadata").take();
    ["/apiVersion", "/kind", "/metadata"].iter().for_each(|pointer| remove_at(&mut object, pointer));
    (metadata, object)
}

#[cfg(test)]
mod tests;
