//! Provides the facade over models and workflows. It keeps no globals, so two runtimes can share a process.

mod catalog;
mod failures;
mod graphs;
mod hosted;
mod lifecycle;
mod live_routes;
mod load_states;
mod loader;
pub mod model;
pub mod repository;
mod requests;
mod routes;
mod status;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock, atomic::AtomicUsize},
    thread,
};

use futures_util::future::join_all;
use parking_lot::Mutex;

pub use self::{
    catalog::Entry,
    failures::{Subject, loggable_reason},
    load_states::Failure,
    requests::Admission,
    routes::{Routes, unqualified},
};
use self::{
    failures::FailureLog, hosted::Hosted, live_routes::LiveRoutes, load_states::LoadStates, loader::Loader,
    routes::Loaded,
};
use crate::{
    base::{
        error::{Error, Kind, Report, Result, bail, error, list, quote},
        metrics::RequestMetrics,
        spec::{EngineSpec, ModelKey, ModelSpec, Source, Spec, ToolSpec},
        tensor::Name,
    },
    engine::{Resources, containment::NEVER, cuda::nvml::Monitor, user::OpTypes},
    os::{process::return_memory, thread_pool::ThreadPool},
    runtime::model::{FirstLoad, OnReload, RETIRE_POLL, ReloadEvent, Reloader, SharedResources},
    scheduler::{Version, keeps_clients},
};

pub struct Runtime {
    pub load_states: Arc<LoadStates>,
    live_routes: Arc<LiveRoutes>,
    /// The reloader of each model that has files. The lock is held for the whole of [`apply`](Self::apply).
    reloaders: Mutex<BTreeMap<ModelKey, Reloader>>,
    /// The reloaders of replaced models. Each frees its model after the last request, so `apply` need not wait.
    ended: Mutex<Vec<Reloader>>,
    /// The models that the host has loaded. The lock is held for the whole of a load or an unload.
    hosted: Mutex<Hosted>,
    resources: SharedResources,
    metrics: RequestMetrics,
    failures: FailureLog,
    in_progress: Arc<AtomicUsize>,
    /// The reader of the GPUs' metrics, from when the first model on a GPU is served.
    gpu_monitor: OnceLock<Option<Monitor>>,
    /// The threads of all models. They are declared last, since freeing the models needs them.
    threads: ThreadPool,
}

impl Runtime {
    /// Creates a runtime that serves nothing.
    pub fn new(
        threads: ThreadPool,
        tools: ToolSpec,
        engines: EngineSpec,
        op_types: OpTypes,
        on_reload: Option<Arc<OnReload>>,
    ) -> Self {
        threads.spawner.limit_runs(engines.max_threads);
        let engines = Arc::new(Resources::new(tools, engines, op_types, &threads.spawner));
        Self {
            hosted: Mutex::default(),
            load_states: Arc::default(),
            live_routes: Arc::new(LiveRoutes::empty()),
            reloaders: Mutex::default(),
            ended: Mutex::default(),
            resources: SharedResources { engines, notifier: Arc::default(), on_reload },
            metrics: RequestMetrics::default(),
            failures: FailureLog::default(),
            in_progress: Arc::default(),
            gpu_monitor: OnceLock::new(),
            threads,
        }
    }

    fn loader(&self) -> Loader {
        Loader { live_routes: self.live_routes.clone(), resources: self.resources.clone() }
    }

    /// Switches to serving `spec`: loads the models that are new or changed, unless they are among the `earlier` loads,
    /// and frees those that are gone. If a model or a workflow is in error, nothing changes.
    pub fn apply(&self, mut spec: Spec, earlier: &[FirstLoad]) -> Result<(), Vec<Error>> {
        let mut reloaders = self.reloaders.lock();
        let loads = self.loader().load(&spec.models, earlier, NEVER);
        spec.models.iter_mut().for_each(ModelSpec::release_bytes);
        return_memory();
        let engines = &self.resources.engines;
        if engines.libraries.gpu_options().has_metrics && spec.models.iter().any(ModelSpec::uses_gpu) {
            self.gpu_monitor.get_or_init(|| Monitor::start(&engines.spawner));
        }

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
        // A service that calls others may break only when one is removed. That is logged, and it waits for that member.
        let is_removal = live.all().any(|(spec, _)| routes.versions(&spec.name).next().is_none());
        for (spec, service) in routes.all().filter(|(spec, _)| spec.ensemble.is_some() || spec.calls().next().is_some())
        {
            match (service, live.versions(&spec.name).find(|(old, _)| *old == spec)) {
                (Ok(_), _) | (_, Some((_, Err(_)))) => {}
                (Err(error), Some(_)) if is_removal => tracing::error!("{error}"),
                (Err(error), _) => report.errors.push(Error { kind: Kind::Config, ..error.clone() }),
            }
        }
        // A model's own check does not see the ops around it, or its aliases.
        for (spec, service) in routes.all().filter(|(spec, _)| spec.is_hosted) {
            if let (Ok(new), Some((_, Ok(old)))) = (service, live.versions(&spec.name).next())
                && !keeps_clients(&new.signature, &old.signature)
            {
                let problem = format!("it is {}, but the live one is {}", new.signature, old.signature);
                let advice = "give it the same ops, or unload it first";
                report.errors.push(error!(Config, "model {:?} would break clients: {problem}; {advice}", spec.name));
            }
        }
        let without_reloaders = live.models.values().filter(|old| old.model.spec.path().is_none());
        let is_gone = |old: &&Loaded| {
            routes.models.get(&old.model.spec.key).is_none_or(|new| !Arc::ptr_eq(&new.model, &old.model))
        };
        let retired: Vec<_> = without_reloaders.filter(is_gone).flat_map(|old| old.version.clone()).collect();
        let is_unloaded = |old: &&Loaded| routes.highest_model(&old.model.spec.key.name).is_none();
        let unloaded: Vec<_> = live.models.values().filter(is_unloaded).flat_map(|old| old.version.clone()).collect();
        drop(live);
        loads.iter().for_each(|load| load.record(report.errors.first()));
        if !report.errors.is_empty() {
            // An op's `destroy` may call the runtime, so it must not run under these locks.
            let ops = loads.iter().filter(|load| matches!(load.model.spec.source, Source::Op(_)));
            ops.flat_map(|load| load.version.clone()).for_each(|version| self.retire(version));
        }
        self.live_routes.publish(routes, report, &mut logged_notices)?;
        drop(logged_notices);
        unloaded.into_iter().for_each(|version| version.drain());
        retired.into_iter().for_each(|version| self.retire(version));
        loads.iter().flat_map(|load| &load.version).for_each(|version| version.log_live());

        let mut ended = self.ended.lock();
        ended.retain(|reloader| !reloader.has_ended());
        ended.extend(reloaders.extract_if(.., |key, _| !kept.contains(key)).map(|(_, reloader)| reloader));
        for load in loads {
            let live_routes = self.live_routes.clone();
            let key = load.model.spec.key.clone();
            let reloader = load.watch(self.resources.clone(), move |version| live_routes.swap(version));
            ended.extend(reloaders.remove(&key));
            reloaders.extend(reloader.map(|reloader| (key, reloader)));
        }
        ended.iter().for_each(Reloader::stop);
        Ok(())
    }

    /// Frees a version that has no reloader once its last request is done, so that no request pays for that.
    fn retire(&self, version: Arc<Version>) {
        self.threads.spawner.spawn(move || {
            while Arc::strong_count(&version) > 1 {
                thread::sleep(RETIRE_POLL);
            }
        });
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
                if self
                    .routes()
                    .highest_model(name)
                    .is_some_and(|own| matches!(own.model.spec.source, Source::Memory(_)))
                {
                    bail!(
                        InvalidArgument,
                        "model {name:?} came from memory, so it has no files; load it again instead"
                    );
                }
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
    pub fn record_failure(&self, error: &Error, subject: Subject) {
        self.metrics.count_failure(error.kind);
        self.log_failure(error, subject);
    }

    /// Logs a failed request that has been counted already, or that is not to be.
    pub fn log_failure(&self, error: &Error, subject: Subject) {
        self.failures.record(error, subject);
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
        let last = self.live_routes.routes.swap(Arc::new(Routes::empty()));
        // A worker's call of its own model must not be the last to hold that, since freeing it waits for the call.
        let versions = last.models.values().flat_map(|loaded| loaded.version.clone());
        versions
            .filter(|version| matches!(version.spec.source, Source::PythonModel(_)))
            .for_each(|own| self.retire(own));
    }
}
