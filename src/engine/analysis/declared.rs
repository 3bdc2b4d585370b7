//! Checks the shapes that a file declares for its tensors.
//!
//! The analysis never trusts these shapes, since converters and graph editors leave wrong ones behind. But an engine's
//! optimiser replaces a `Shape` node with the declared sizes, so those must be right for every batch.

use std::collections::{HashMap, HashSet};

use super::{
    onnx::{Dimension, Graph, Node, Port},
    size::Symbols,
    step::{Outcome, Stop},
    value::Value,
};

const STALE: Stop = Stop::Unknown("is declared with a shape that not every batch gives it, which the engine relies on");

/// The declared shape of each tensor, by name.
pub type Declared<'a> = HashMap<&'a str, &'a [Dimension]>;

pub fn of_ports<'a>(ports: impl IntoIterator<Item = &'a Port>) -> Declared<'a> {
    ports.into_iter().filter_map(|port| Some((port.name.as_str(), port.shape()?))).collect()
}

pub fn in_subgraph(graph: &Graph) -> Declared<'_> {
    of_ports(graph.declarations.iter().chain(&graph.inputs).chain(&graph.outputs))
}

/// Returns the shapes to check. It omits inputs, which requests must match anyway, and outputs that no node reads.
pub fn in_main_graph(graph: &Graph) -> Declared<'_> {
    let mut read = HashSet::new();
    add_read(&graph.nodes, &mut read);
    let mut declared = of_ports(graph.declarations.iter().chain(&graph.outputs));
    for port in graph.inputs.iter().chain(graph.outputs.iter().filter(|port| !read.contains(port.name.as_str()))) {
        declared.remove(port.name.as_str());
    }
    declared
}

fn add_read<'a>(nodes: &'a [Node], read: &mut HashSet<&'a str>) {
    for node in nodes {
        read.extend(node.inputs.iter().map(String::as_str));
        for graph in node.attributes.iter().filter_map(|attribute| attribute.0.graph.as_ref()) {
            read.extend(graph.outputs.iter().map(|port| port.name.as_str()));
            add_read(&graph.nodes, read);
        }
    }
}

/// Fails if `declared` contradicts `value`. An inner size that is declared fixed but may vary is marked as doubted.
pub fn check(declared: &[Dimension], value: &Value, fixed_rows: Option<i64>, symbols: &Symbols) -> Outcome<()> {
    let Some(dims) = &value.dims else { return Ok(()) };
    if dims.len() != declared.len() {
        return Err(STALE);
    }
    for (size, declared) in dims.iter().zip(declared) {
        let Some(declared) = declared.0.filter(|&declared| declared >= 0) else { continue };
        match size.resolved(fixed_rows) {
            Some(real) if real == declared => {}
            None if !size.has_rows || fixed_rows.is_some() => symbols.doubt(size),
            _ => return Err(STALE),
        }
    }
    Ok(())
}
