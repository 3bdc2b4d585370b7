//! Provides the facade over models and workflows. It keeps no globals, so two runtimes can share a process.

mod catalog;
mod failures;
mod graphs;
mod lifecycle;
mod load_states;
pub mod model;
pub mod repository;
mod requests;
mod routes;
mod status;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::AtomicUsize},
};

use arc_swap::ArcSwap;
use futures_util::future::join_all;
use parking_lot::Mutex;

pub use self::{
    catalog::Entry,
    load_states::Failure,
    requests::Admission,
    routes::{DEFAULT_SERVICE, Routes, unqualified},
};
use self::{failures::FailureLog, load_states::LoadStates, routes::Loaded};
use crate::{
    base::{
        error::{Error, Kind, Report, Result, bail, list, quote},
        metrics::RequestMetrics,
        spec::{ModelKey, ModelSpec, Spec, ToolSpec},
        tensor::Name,
    },
    engine::user::OpTypes,
    os::libraries::Libraries,
    runtime::model::{FirstLoad, OnReload, ReloadEvent, Reloader, SharedResources},
    scheduler::Version,
};

pub struct Runtime {
    pub load_states: LoadStates,
    live_routes: Arc<LiveRoutes>,
    /// The reloader of each model that has files. The lock is held for the whole of [`apply`](Self::apply).
    reloaders: Mutex<BTreeMap<ModelKey, Reloader>>,
    /// The reloaders of replaced models. Each frees its model after the last request, so `apply` need not wait.
    ended: Mutex<Vec<Reloader>>,
    resources: SharedResources,
    metrics: RequestMetrics,
    failures: FailureLog,
    in_progress: Arc<AtomicUsize>,
}

/// The live routes. Requests only load them, and whoever replaces them must hold the `logged_notices` lock.
struct LiveRoutes {
    routes: ArcSwap<Routes>,
    /// The notices that have been logged, so that binding the workflows again does not repeat them.
    logged_notices: Mutex<BTreeSet<String>>,
}

impl Runtime {
    /// Creates a runtime that serves nothing and has no threads yet.
    pub fn new(tools: ToolSpec, op_types: OpTypes, on_reload: Option<Arc<OnReload>>) -> Self {
        Self {
            load_states: LoadStates::default(),
            live_routes: Arc::new(LiveRoutes {
                routes: ArcSwap::from_pointee(Routes::empty()),
                logged_notices: Mutex::default(),
            }),
            reloaders: Mutex::default(),
            ended: Mutex::default(),
            resources: SharedResources {
                libraries: Arc::new(Libraries::new(tools)),
                op_types: Arc::new(op_types),
                notifier: Arc::default(),
                on_reload,
            },
            metrics: RequestMetrics::default(),
            failures: FailureLog::default(),
            in_progress: Arc::default(),
        }
    }

    /// Switches to serving `spec`: loads the models that are new or changed, and frees those that are gone. If a model
    /// or a workflow is in error, nothing changes.
    pub fn apply(&self, spec: Spec) -> Result<(), Vec<Error>> {
        let mut reloaders = self.reloaders.lock();
        let is_live = |model: &ModelSpec| {
            self.live_routes.routes.load().models.get(&model.key).is_some_and(|known| *known.model.spec == *model)
        };
        let loads: Vec<FirstLoad> =
            spec.models.iter().filter(|model| !is_live(model)).map(|model| self.load(model)).collect();

        let mut logged_notices = self.live_routes.logged_notices.lock();
        let live = self.live_routes.routes.load_full();
        let mut models = live.models.clone();
        let kept: BTreeSet<ModelKey> = spec.models.iter().map(|model| model.key.clone()).collect();
        models.retain(|key, _| kept.contains(key));
        for FirstLoad { model, version, .. } in &loads {
            models.insert(model.spec.key.clone(), Loaded { model: model.clone(), version: version.clone() });
        }
        let mut report = Report::default();
        let routes = Routes::bind(Arc::new(spec), models, Some(&live), &mut report);
        let some_answer = routes.spec.may_lack_engines && routes.services.iter().any(Result::is_ok);
        for load in &loads {
            match &load.version {
                Ok(_) => {}
                Err(error) if error.kind == Kind::MissingLibrary && some_answer => {
                    tracing::error!("serving without {error}")
                }
                Err(error) => report.errors.push(load.model.spec.origin.locate(error.clone())),
            }
        }
        // A working ensemble may break only when a member is removed. That is logged, and it waits for the member.
        let is_removal = live.all().any(|(spec, _)| routes.versions(&spec.name).next().is_none());
        for (spec, service) in routes.all().filter(|(spec, _)| spec.ensemble.is_some()) {
            match (service, live.versions(&spec.name).find(|(old, _)| *old == spec)) {
                (Ok(_), _) | (_, Some((_, Err(_)))) => {}
                (Err(error), Some(_)) if is_removal => tracing::error!("{error}"),
                (Err(error), _) => report.errors.push(Error { kind: Kind::Config, ..error.clone() }),
            }
        }
        drop(live);
        loads.iter().for_each(|load| load.record(report.errors.first()));
        self.live_routes.publish(routes, report, &mut logged_notices)?;
        drop(logged_notices);
        loads.iter().flat_map(|load| &load.version).for_each(|version| version.log_live());

        let mut ended = self.ended.lock();
        ended.retain(|reloader| !reloader.has_ended());
        ended.extend(reloaders.extract_if(.., |key, _| !kept.contains(key)).map(|(_, reloader)| reloader));
        for load in loads {
            let live_routes = self.live_routes.clone();
            let key = load.model.spec.key.clone();
            let reloader = load.watch(self.resources.clone(), move |version| live_routes.swap(version));
            ended.extend(reloaders.remove(&key));
            reloaders.extend(reloader.map_err(|error| vec![error])?.map(|reloader| (key, reloader)));
        }
        ended.iter().for_each(Reloader::stop);
        Ok(())
    }

    /// Loads a model to replace the live one with the same key or, failing that, the highest version of its name.
    fn load(&self, spec: &ModelSpec) -> FirstLoad {
        // Only this model is held during the load, so that others can be freed meanwhile.
        let live = {
            let routes = self.routes();
            routes.models.get(&spec.key).or_else(|| routes.highest_model(&spec.key.name)).cloned()
        };
        let live = live.as_ref().and_then(|live| Some((&*live.model, &**live.version.as_ref().ok()?)));
        FirstLoad::run(spec.clone(), live, &self.resources)
    }

    /// Tells the host how an attempt to replace a model through [`apply`](Self::apply) ended.
    pub fn report_reload(&self, name: &Name, error: Option<Error>) {
        let generation = self.routes().highest_model(name).map_or(0, Loaded::generation);
        if let Some(on_reload) = &self.resources.on_reload {
            on_reload(ReloadEvent { model: name.clone(), generation, error });
        }
    }

    /// Loads the files of the model of this name, or of every model, whatever their markers say.
    pub async fn reload(&self, name: Option<&str>) -> Result<()> {
        let commands: Vec<_> = {
            let reloaders = self.reloaders.lock();
            if let Some(name) = name.filter(|name| reloaders.keys().all(|key| key.name != *name)) {
                let known = list(reloaders.keys().map(|key| &key.name));
                bail!(NotFound, "there is no model {}; the models are {known}", quote(name));
            }
            let chosen = reloaders.iter().filter(|(key, _)| name.is_none_or(|name| key.name == name));
            chosen.map(|(_, reloader)| reloader.submit(())).collect()
        };
        let errors: Vec<Error> = join_all(commands).await.into_iter().filter_map(Result::err).collect();
        if errors.is_empty() { Ok(()) } else { Err(Error::all(errors)) }
    }

    /// Returns an error for each model that is not loaded.
    pub fn unavailable(&self) -> Vec<Error> {
        let error = |loaded: &Loaded| Some(loaded.model.spec.origin.locate(loaded.version.clone().err()?));
        self.routes().models.values().filter_map(error).collect()
    }

    /// Returns the routes that serve at this moment. Holding them keeps replaced models from being freed.
    pub fn routes(&self) -> Arc<Routes> {
        self.live_routes.routes.load_full()
    }

    /// Counts and logs a failed request. A front end calls it for those that it refuses itself.
    pub fn record_failure(&self, error: &Error, log_id: u64) {
        self.metrics.count_failure(error.kind);
        self.failures.record(error, log_id);
    }

    /// Fails unless the service exists and can answer.
    pub fn check_service(&self, name: &str) -> Result<()> {
        self.service(&self.live_routes.routes.load(), name).map(|_| ())
    }

    /// Stops the worker processes, so that Python's exit handlers run even if the runtime is never dropped.
    pub fn stop_workers(&self) {
        self.routes().live_versions().filter_map(Version::workers).for_each(|workers| workers.stop());
    }

    pub fn readiness(&self) -> Result<()> {
        match self.load_states.failures().into_iter().find(|(_, failure)| failure.makes_unready) {
            Some((name, failure)) => bail!(Unavailable, "model {name:?} did not load: {}", failure.error),
            None => self.live_routes.routes.load().readiness(),
        }
    }
}

impl Drop for Runtime {
    /// Clears the routes first, because each reloader waits until nothing else holds its model.
    fn drop(&mut self) {
        let _replacing = self.live_routes.logged_notices.lock();
        self.live_routes.routes.store(Arc::new(Routes::empty()));
    }
}

impl LiveRoutes {
    /// Puts a reloaded version in service, if every workflow can use it.
    fn swap(&self, version: Arc<Version>) -> Result<()> {
        let mut logged_notices = self.logged_notices.lock();
        let live = self.routes.load_full();
        let mut models = live.models.clone();
        let mut report = Report::default();
        match models.get_mut(&version.spec.key) {
            Some(loaded) if Arc::ptr_eq(&loaded.model.spec, &version.spec) => loaded.version = Ok(version),
            _ => bail!(Unavailable, "the model was removed meanwhile"),
        }
        let routes = Routes::bind(live.spec.clone(), models, Some(&live), &mut report);
        self.publish(routes, report, &mut logged_notices).map_err(|mut errors| errors.swap_remove(0))
    }

    fn publish(&self, routes: Routes, mut report: Report, logged: &mut BTreeSet<String>) -> Result<(), Vec<Error>> {
        if !report.errors.is_empty() {
            return Err(report.errors);
        }
        report.notices.retain(|notice| logged.insert(notice.clone()));
        report.log_notices();
        self.routes.swap(Arc::new(routes)).cache.clear();
        Ok(())
    }
}
