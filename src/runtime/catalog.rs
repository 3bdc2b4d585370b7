//! What a runtime serves, for a host to list.

use super::routes::{Loaded, Routes};
use crate::{
    error::Error,
    tensor::{Name, Signature, TensorInfo},
};

pub struct Entry {
    pub name: Name,
    /// 0 for a service, and for a model that is not loaded.
    pub generation: u64,
    /// Or why it cannot answer.
    pub signature: Result<Signature, Error>,
}

/// Without user-defined ops.
pub fn models(routes: &Routes) -> Vec<Entry> {
    let entry = |Loaded { model, version }: &Loaded| Entry {
        name: model.spec.key.name.clone(),
        generation: version.as_ref().map_or(0, |version| version.generation),
        signature: version.as_ref().map(|version| version.signature().clone()).map_err(Clone::clone),
    };
    routes.models.values().filter(|loaded| loaded.model.spec.path().is_some()).map(entry).collect()
}

/// Tensors go by their aliases, as in requests and responses.
pub fn services(routes: &Routes) -> Vec<Entry> {
    let named = |alias: &Name, info: &TensorInfo| TensorInfo { name: alias.clone(), ..info.clone() };
    let entries = routes.spec.services.iter().zip(&routes.services).map(|(spec, service)| {
        let signature = service.as_ref().map_err(Clone::clone).map(|service| {
            let mut inputs: Vec<TensorInfo> = Vec::new();
            for intake in service.intakes() {
                if inputs.iter().all(|input| input.name != intake.alias) {
                    inputs.push(named(&intake.alias, &intake.info));
                }
            }
            let offers = service.sources().flat_map(|source| &source.offers);
            Signature { inputs, outputs: offers.map(|offer| named(&offer.alias, &offer.info)).collect() }
        });
        Entry { name: spec.name.clone(), generation: 0, signature }
    });
    entries.collect()
}
