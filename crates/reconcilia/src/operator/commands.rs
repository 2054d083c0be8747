//! The commands that show or change something once, beside `run`.

mod crd_check;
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
    crd_check::check_crds,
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
