//! GeneralResponseOp: the outputs that a request asked for, grouped by the node that made them.

use crate::base::{
    request::{Fetched, NodeOutput},
    tensor::{Name, Tensor, TensorInfo},
};

/// What one predecessor of the response has to give.
pub struct Source {
    pub node: Name,
    pub offers: Vec<Offer>,
}

pub struct Offer {
    pub alias: Name,
    pub slot: usize,
    pub info: TensorInfo,
    /// Whether a request that names no fetches gets it.
    pub by_default: bool,
    pub with_lod: bool,
}

impl Source {
    /// An alias wins over a name.
    pub fn offer(&self, fetch: &str) -> Option<&Offer> {
        self.offers
            .iter()
            .find(|offer| offer.alias == fetch)
            .or_else(|| self.offers.iter().find(|offer| offer.info.name == fetch))
    }

    /// Adds nothing to `outputs` if it has nothing that was asked for.
    pub fn respond(&self, fetches: &[Name], slots: &[Option<Tensor>], outputs: &mut Vec<NodeOutput>) {
        let mut tensors = Vec::with_capacity(if fetches.is_empty() { self.offers.len() } else { fetches.len() });
        let defaults = self.offers.iter().filter(|offer| fetches.is_empty() && offer.by_default);
        defaults.chain(fetches.iter().filter_map(|fetch| self.offer(fetch))).for_each(|offer| {
            let mut tensor = slots[offer.slot].clone().expect("the response runs after its dependencies");
            if tensor.is_absent() {
                return;
            }
            if !offer.with_lod {
                tensor.take_lod();
            }
            tensors.push(Fetched { name: offer.info.name.clone(), alias: offer.alias.clone(), tensor });
        });
        if !tensors.is_empty() {
            outputs.push(NodeOutput { node: self.node.clone(), tensors });
        }
    }
}
