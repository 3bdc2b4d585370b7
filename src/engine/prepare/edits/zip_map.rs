//! Removes the `ZipMap` with which scikit-learn and LightGBM classifiers turn their probabilities into a list of maps.
//! No protocol carries maps, so the output keeps its name and becomes a tensor with a column for each class.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{
    Message, input, is_operator, new_node, output,
    schema::{attribute, graph, node, tensor, value_info},
};
use crate::base::error::{Result, list};

/// Replaces each `ZipMap` with an `Identity`. Returns whether it changed the graph.
pub fn remove(graph: &mut Message) -> Result<bool> {
    let mut nodes = graph.messages(graph::NODE)?;
    // This holds the classes of each value that is a list of maps.
    let mut maps: BTreeMap<Bytes, Vec<String>> = BTreeMap::new();
    for node in &mut nodes {
        if is_operator(node, "ZipMap") {
            maps.insert(output(node), classes(node)?);
            *node = new_node("Identity", &[&input(node, 0)], &output(node));
        } else if let Some(classes) = node.all(node::INPUT).find_map(|name| maps.get(name)).cloned() {
            // Any operator but `Identity` needs the maps themselves, so the graph is left as it is.
            if !is_operator(node, "Identity") {
                return Ok(false);
            }
            maps.insert(output(node), classes);
        }
    }
    if maps.is_empty() {
        return Ok(false);
    }
    graph.set(graph::NODE, nodes.iter().map(Message::encode));
    for field in [graph::VALUE_INFO, graph::OUTPUT] {
        graph.edit(field, |info| {
            let name = info.text(value_info::NAME);
            let Some(classes) = maps.get(name) else { return Ok(false) };
            if field == graph::OUTPUT {
                let name = String::from_utf8_lossy(name);
                let shown = list(classes.iter().map(String::as_str).take(20).chain(classes.get(20).map(|_| "...")));
                tracing::info!("the ZipMap output {name:?} is served as a tensor, with a column for each of {shown}");
            }
            info.set(value_info::TYPE, [rows_of(classes.len()).encode()]);
            Ok(true)
        })?;
    }
    Ok(true)
}

fn classes(zip_map: &Message) -> Result<Vec<String>> {
    let mut classes = Vec::new();
    for attribute in zip_map.messages(node::ATTRIBUTE)? {
        classes.extend(attribute.integers(attribute::INTS).iter().map(i64::to_string));
        classes.extend(attribute.all(attribute::STRINGS).map(|name| format!("{:?}", String::from_utf8_lossy(name))));
    }
    Ok(classes)
}

/// Returns the type of FP32 tensors with any number of rows, each of this width.
fn rows_of(width: usize) -> Message {
    let empty = Message::default;
    let columns = empty().with_integer(value_info::DIM_VALUE, width as i64);
    let shape = empty().with_message(value_info::DIM, &empty()).with_message(value_info::DIM, &columns);
    let tensor = empty().with_integer(value_info::ELEMENT_TYPE, tensor::FLOAT).with_message(value_info::SHAPE, &shape);
    empty().with_message(value_info::TENSOR_TYPE, &tensor)
}
