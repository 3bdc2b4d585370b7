//! Everything that a request needs, as one immutable value that is swapped whole.

use std::{collections::BTreeMap, sync::Arc};

use super::cache::Cache;
use crate::{
    error::{Report, Result, error, list, quote},
    model::{Model, Version},
    spec::{ModelKey, ServiceSpec, Spec},
    workflow::Service,
};

/// The name by which Paddle's clients mean the default service.
pub const DEFAULT_SERVICE: &str = "GeneralModelService";

#[derive(Clone)]
pub struct Loaded {
    pub model: Arc<Model>,
    /// The live version, or why there is none.
    pub version: Result<Arc<Version>>,
}

pub struct Routes {
    pub spec: Arc<Spec>,
    pub models: BTreeMap<ModelKey, Loaded>,
    /// In the spec's order; an error for a service whose model is not loaded.
    pub services: Vec<Result<Service>>,
    /// It lives and dies with these versions, so it never holds an answer of another.
    pub cache: Cache,
}

impl Routes {
    /// With errors in `report`, the routes must not be published.
    pub fn bind(spec: Arc<Spec>, models: BTreeMap<ModelKey, Loaded>, report: &mut Report) -> Self {
        let mut bind = |service: &ServiceSpec| {
            let version = |key| {
                models
                    .get(key)
                    .map_or_else(|| Err(error!(Config, "there is no {key}")), |loaded| loaded.version.clone())
            };
            let versions = service.models().map(|key| Ok((key, version(key)?))).collect::<Result<BTreeMap<_, _>>>();
            let versions =
                versions.map_err(|cause| error!(Unavailable, "service {:?} cannot answer: {cause}", service.name))?;
            Ok(Service::bind(service, &|key| versions[key].clone(), report))
        };
        Self {
            services: spec.services.iter().map(&mut bind).collect(),
            cache: Cache::new(spec.cache_bytes),
            spec,
            models,
        }
    }

    pub fn empty() -> Self {
        Self::bind(Arc::default(), BTreeMap::new(), &mut Report::default())
    }

    /// The service of this name, which may be qualified by a package, with its position.
    pub fn service(&self, name: &str) -> Result<(usize, &Service)> {
        let all = &self.spec.services;
        let find = |name: &str| {
            let named = all.iter().position(|service| service.name == name);
            named.or((name == DEFAULT_SERVICE && !all.is_empty()).then_some(0))
        };
        let position = find(name).or_else(|| find(name.rsplit_once('.')?.1)).ok_or_else(|| {
            error!(
                NoService,
                "there is no service {}; the services are {}",
                quote(name),
                list(all.iter().map(|service| &service.name))
            )
        })?;
        Ok((position, self.services[position].as_ref().map_err(Clone::clone)?))
    }

    /// An error unless every service can answer.
    pub fn readiness(&self) -> Result<()> {
        self.services.iter().try_for_each(|service| service.as_ref().map(|_| ()).map_err(Clone::clone))?;
        let broken = self
            .models
            .iter()
            .find(|(_, loaded)| loaded.version.as_ref().is_ok_and(|version| version.batcher.is_broken()));
        broken.map_or(Ok(()), |(key, loaded)| {
            let fault = loaded.version.as_ref().ok().and_then(|version| version.batcher.fault());
            Err(fault
                .map_or(error!(EngineBroken, "the engine of {key} is broken; reload the model or restart"), |fault| {
                    fault.about(key)
                }))
        })
    }
}
