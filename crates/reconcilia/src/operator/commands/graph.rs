//! `graph`: the workflow as Mermaid or DOT.

use crate::{
    apply::{Names, NodeSpec, Sort},
    runtime::Blueprint,
};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(in crate::operator) enum Format {
    Mermaid,
    Dot,
}

impl Format {
    fn node(self, id: &str, lines: &[String]) -> String {
        let escape = |line: &String| match self {
            Self::Mermaid => line.replace('#', "#35;").replace('"', "#quot;").replace('<', "#lt;").replace('\n', " "),
            Self::Dot => line.replace('\\', "\\\\").replace('"', "\\\""),
        };
        let lines: Vec<_> = lines.iter().map(escape).collect();
        match self {
            Self::Mermaid => format!("    {id}[\"{}\"]\n", lines.join("<br>")),
            Self::Dot => format!("    {id} [shape=box, label=\"{}\"];\n", lines.join("\\n")),
        }
    }

    /// The edge into a conditional node is dashed, and so is one that holds back only a change.
    fn edge(self, from: &str, to: &str, conditional: bool) -> String {
        match self {
            Self::Mermaid => format!("    {from} {} {to}\n", if conditional { "-.->" } else { "-->" }),
            Self::Dot => format!("    {from} -> {to}{};\n", if conditional { " [style=dashed]" } else { "" }),
        }
    }
}

pub(super) fn describe(node: &NodeSpec) -> String {
    match &node.sort {
        Sort::Managed(managed) if managed.is_run() => format!("{} for each key", managed.kind),
        Sort::Managed(managed) => managed.kind.to_string(),
        Sort::Mixed(mixed) => mixed.allowance.to_string(),
        Sort::Held(_) => "held value".into(),
        Sort::Operation(operation) => {
            format!("steps: {}", Vec::from_iter(operation.steps.iter().map(|step| &*step.name)).join(", "))
        }
        Sort::Observed(observed) => match &observed.names {
            Names::OfKind { kind, .. } => format!("observed {kind}"),
            Names::Mixed { allowance, .. } => format!("observed {allowance}"),
        },
        Sort::External(_) => "external".into(),
    }
}

pub(in crate::operator) fn graph(blueprints: &[Blueprint], format: Format) -> String {
    let mut body = String::new();
    for (number, blueprint) in blueprints.iter().enumerate() {
        let (primary, id) = (format!("p{number}"), |node: usize| format!("p{number}n{node}"));
        let title = Vec::from_iter([blueprint.kind.to_string()].into_iter().chain(blueprint.settings.name.clone()));
        body += &format.node(&primary, &title);
        for (position, node) in blueprint.declared.nodes.iter().enumerate() {
            body += &format.node(&id(position), &[node.name.clone(), describe(node)]);
            let parents =
                node.parents.iter().map(|&parent| id(parent)).chain(node.parents.is_empty().then(|| primary.clone()));
            let is_conditional = !node.gates.is_empty() || node.optional_kind || node.active_when.is_some();
            body.extend(parents.map(|parent| format.edge(&parent, &id(position), is_conditional)));
            if let Sort::Held(held) = &node.sort {
                body.extend(held.until.iter().map(|&other| format.edge(&id(other), &id(position), true)));
            }
        }
    }
    match format {
        Format::Mermaid => format!("flowchart TD\n{body}"),
        Format::Dot => format!("digraph workflow {{\n{body}}}\n"),
    }
}
