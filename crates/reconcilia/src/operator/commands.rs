//! The commands that show or change something once, beside `run`.

mod documents;
mod graph;
mod input;
mod inspection;
mod orphans;
mod plan;
mod render;
mod shards;
mod tree;
mod uninstall;

pub(super) use self::{
    documents::{Document, read_documents},
    graph::{Format, graph},
    inspection::Inspection,
    orphans::orphans,
    plan::plan,
    render::render,
    shards::shards,
    tree::tree,
    uninstall::{Fate, uninstall},
};
