//! GeneralResponseOp: the outputs that a request asked for, grouped by the node that made them.

use crate::base::{
    request::{Fetched, NodeOutput},
    tensor::{Name, Tensor, TensorInfo},
};

/// What one predecessor of the response has to give.
pub struct Source {
    pub node: Name,
    pub outputs: Vec<OutputBinding>,
}

pub struct OutputBinding {
    pub alias: Name,
    pub slot: usize,
    pub info: TensorInfo,
    /// Whether a request that names no fetches gets it.
    pub by_default: bool,
    pub with_lod: bool,
}

impl Source {
    /// An alias wins over a name.
    pub fn output(&self, fetch: &str) -> Option<&OutputBinding> {
        self.outputs
            .iter()
            .find(|binding| binding.alias == fetch)
            .or_else(|| self.outputs.iter().find(|binding| binding.info.name == fetch))
    }

    /// Adds nothing to `outputs` if it has nothing that was asked for.
    pub fn respond(&self, fetches: &[Name], slots: &[Option<Tensor>], outputs: &mut Vec<NodeOutput>) {
        let mut tensors = Vec::with_capacity(if fetches.is_empty() { self.outputs.len() } else { fetches.len() });
        let defaults = self.outputs.iter().filter(|binding| fetches.is_empty() && binding.by_default);
        defaults.chain(fetches.iter().filter_map(|fetch| self.output(fetch))).for_each(|binding| {
            let mut tensor = slots[binding.slot].clone().expect("the response runs after its dependencies");
            if tensor.is_absent() {
                return;
            }
            if !binding.with_lod {
                tensor.take_lod();
            }
            tensors.push(Fetched { name: binding.info.name.clone(), alias: binding.alias.clone(), tensor });
        });
        if !tensors.is_empty() {
            outputs.push(NodeOutput { node: self.node.clone(), tensors });
        }
    }
}
