//! Lists the models and services that a runtime serves, for an embedding host.

use super::routes::{Loaded, Routes};
use crate::base::{
    error::Error,
    tensor::{Name, Signature},
};

pub struct Entry {
    pub name: Name,
    /// The live version's generation. It is 0 for a service, and for a model that is not loaded.
    pub generation: u64,
    /// The inputs and outputs, or the reason that the model or service cannot answer.
    pub signature: Result<Signature, Error>,
}

/// Lists the models, leaving out user-defined ops.
pub fn models(routes: &Routes) -> Vec<Entry> {
    let entry = |Loaded { model, version }: &Loaded| Entry {
        name: routes.title(&model.spec.key.name, model.spec.key.version),
        generation: version.as_ref().map_or(0, |version| version.generation),
        signature: version.as_ref().map(|version| version.signature().clone()).map_err(Clone::clone),
    };
    routes.models.values().filter(|loaded| !loaded.model.spec.is_op()).map(entry).collect()
}

pub fn rows(routes: &Routes) -> Vec<(Name, String)> {
    let live = routes.models.values().filter_map(|loaded| loaded.version.as_ref().ok());
    let models = live.filter(|version| !version.spec.is_op());
    models
        .filter_map(|version| Some((routes.title(&version.spec.key.name, version.spec.key.version), version.rows()?)))
        .collect()
}

pub fn services(routes: &Routes) -> Vec<Entry> {
    let entries = routes.all().filter(|(spec, _)| !spec.is_implied).map(|(spec, service)| Entry {
        name: routes.title(&spec.name, spec.version),
        generation: 0,
        signature: service.as_ref().map(|service| service.signature.clone()).map_err(Clone::clone),
    });
    entries.collect()
}
