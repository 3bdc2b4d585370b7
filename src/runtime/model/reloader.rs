//! Carries out the reload policy. Each model has its own thread, so a slow or failing one holds up no other.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver, SyncSender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    history::{Attempt, History},
    marker::Mark,
    notifier::Notifier,
    policy::{Action, Policy},
};
use crate::scheduler::Version;
use crate::{
    base::{
        error::{Error, Result, error},
        metrics::{ModelMetrics, Reloaded},
        spec::{ModelSpec, Source, Trigger},
        tensor::{Name, buffer},
    },
    engine::{
        identity::Identity,
        prepare::{Fingerprint, Stamp},
        python::op::PythonOp,
        user::OpTypes,
    },
    os::{libraries::Libraries, process::return_memory, threads},
};

/// The pause after a file event, which bounds the work that a busy folder can cause.
const EVENT_PAUSE: Duration = Duration::from_millis(10);
/// How often a replaced version is checked for its last request.
const RETIRE_POLL: Duration = Duration::from_millis(20);

/// What outlives a model's versions.
pub struct Model {
    pub spec: Arc<ModelSpec>,
    pub metrics: Arc<ModelMetrics>,
    /// Shared by all that have followed one another under its name.
    pub history: Arc<History>,
}

pub struct FirstLoad {
    pub model: Arc<Model>,
    pub version: Result<Arc<Version>>,
    /// Read before the files, so that a touch during the load is not missed.
    mark: Option<Mark>,
    /// `None` for a model without files.
    files: Option<Fingerprint>,
    took: Duration,
    replaces: bool,
}

impl FirstLoad {
    /// `live` is the version that it is to replace, with that one's model.
    pub fn run(spec: ModelSpec, live: Option<(&Model, &Version)>, libraries: &Libraries, op_types: &OpTypes) -> Self {
        let same = live.filter(|(model, _)| model.spec.key == spec.key);
        let metrics = same.map_or_else(Arc::default, |(model, _)| model.metrics.clone());
        let history = live.map_or_else(Arc::default, |(model, _)| model.history.clone());
        let started = Instant::now();
        let model = Arc::new(Model { spec: Arc::new(spec), metrics, history });
        let Model { spec, metrics, .. } = &*model;
        let live = live.map(|(_, version)| version);
        let mark = Mark::read(&spec.reload);
        let mut files = None;
        let version = match &spec.source {
            Source::Files(path) => {
                Version::load(spec, (path, files.insert(Fingerprint::of(path, spec))), live, libraries, metrics)
                    .map_err(|error| error.about(&spec.key))
            }
            Source::Identity(delay) => Identity::new(&spec.interface.clone().unwrap_or_default(), *delay)
                .and_then(|engine| Version::start(spec, Arc::new(engine), live, metrics))
                .map_err(|error| error.about(&spec.key)),
            Source::Python(op) => PythonOp::start(op, spec.batching.threads, libraries)
                .and_then(|engine| Version::start(spec, Arc::new(engine), None, metrics))
                .map_err(|error| error.about(format_args!("op {:?}", op.name))),
            Source::Op(op) => op_types
                .create(op)
                .and_then(|engine| Version::start(spec, engine, None, metrics))
                .map_err(|error| error.about(format_args!("op {} of node {:?}", op.kind, op.node))),
        };
        return_memory();
        Self { version: version.map(Arc::new), took: started.elapsed(), replaces: live.is_some(), model, mark, files }
    }

    /// Adds it to the model's history. `refusal` is why the spec that it belongs to was not applied.
    pub fn record(&self, refusal: Option<&Error>) {
        let outcome = self.version.as_ref().and_then(|version| refusal.map_or(Ok(version.generation), Err));
        self.model.history.add(Attempt::now(&self.model.spec, self.replaces, self.took, outcome));
    }
}

/// One try at a reload.
pub struct ReloadEvent {
    pub model: Name,
    /// Of the version that serves now; 0 if there is none.
    pub generation: u64,
    pub error: Option<Error>,
}

pub type OnReload = dyn Fn(ReloadEvent) + Send + Sync;

/// What the reloaders of one runtime share.
#[derive(Clone)]
pub struct SharedResources {
    pub libraries: Arc<Libraries>,
    pub notifier: Arc<Notifier>,
    /// Called on a reloader's thread, so it must not wait for a reload.
    pub on_reload: Option<Arc<OnReload>>,
}

/// Dropping it waits for a load in progress and for the model's last request, then frees the model.
pub struct Reloader {
    inbox: Arc<Inbox>,
    thread: Option<JoinHandle<()>>,
}

struct Inbox {
    wake: SyncSender<()>,
    stop: AtomicBool,
    /// Those who have asked for a reload, and wait to hear how it went.
    orders: Mutex<Vec<oneshot::Sender<Result<()>>>>,
}

impl Reloader {
    /// `publish` puts a version in service, or says why the workflows cannot use it. `None` without files to reload.
    pub fn start(
        first: FirstLoad,
        resources: SharedResources,
        publish: impl Fn(Arc<Version>) -> Result<()> + Send + 'static,
    ) -> Result<Option<Self>> {
        let Some(path) = first.model.spec.path().map(PathBuf::from) else { return Ok(None) };
        let (wake, woken) = mpsc::sync_channel(1);
        let inbox = Arc::new(Inbox { wake, stop: AtomicBool::new(false), orders: Mutex::default() });
        let reload = &first.model.spec.reload;
        let live = first.version.ok();
        let policy = Policy::new(reload.trigger, reload.settle, live.is_some().then_some(first.mark));
        let model = first.model;
        let publish = Box::new(publish);
        let own_inbox = inbox.clone();
        let mut work = Work { model, path, live, parts: Vec::new(), retired: Vec::new(), policy, resources, publish };
        if let Some(files) = first.files.filter(|_| work.live.is_some()) {
            work.follow(&files);
        }
        Ok(Some(Self { inbox, thread: Some(threads::spawn("reloader", move || work.run(&own_inbox, &woken))?) }))
    }

    /// Starts what dropping it waits for.
    pub fn stop(&self) {
        self.inbox.stop.store(true, Relaxed);
        _ = self.inbox.wake.try_send(());
    }

    pub fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Asks for one load of the files as they are from now on, whatever the marker says.
    pub fn order(&self) -> impl Future<Output = Result<()>> + use<> {
        let (reply, outcome) = oneshot::channel();
        self.inbox.orders.lock().push(reply);
        _ = self.inbox.wake.try_send(());
        async { outcome.await.unwrap_or_else(|_| Err(error!(Unavailable, "the model was removed meanwhile"))) }
    }
}

impl Drop for Reloader {
    fn drop(&mut self) {
        self.stop();
        _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Work {
    model: Arc<Model>,
    path: PathBuf,
    live: Option<Arc<Version>>,
    /// The live version's other files, where its marker is one of its own.
    parts: Vec<Stamp>,
    /// Replaced versions, held until their last request is done, so that no request pays for freeing one.
    retired: Vec<Arc<Version>>,
    policy: Policy,
    resources: SharedResources,
    publish: Box<dyn Fn(Arc<Version>) -> Result<()> + Send>,
}

impl Work {
    fn run(mut self, inbox: &Inbox, woken: &Receiver<()>) {
        let spec = self.model.spec.clone();
        let subscriber = Arc::as_ptr(&self.model).addr();
        let notifier = self.resources.notifier.clone();
        let mut had_marker = false;
        while !inbox.stop.load(Relaxed) {
            if spec.reload.trigger != Trigger::Never {
                let parts = self.parts.iter().map(|part| &*part.file);
                let paths: Vec<_> = [&*spec.reload.marker, &self.path].into_iter().chain(parts).collect();
                notifier.follow(subscriber, &paths, &inbox.wake);
            }
            let orders = std::mem::take(&mut *inbox.orders.lock());
            let mark = Mark::read(&spec.reload);
            if std::mem::replace(&mut had_marker, mark.is_some()) && mark.is_none() {
                tracing::warn!(model = %spec.key.name, "the marker {} is gone; the loaded version stays", spec.reload.marker.display());
            }
            let wait = if orders.is_empty() { self.follow_policy(mark) } else { self.obey(orders, mark) };
            self.free_retired();
            self.live.iter().for_each(|live| live.batcher.retry_if_broken());
            buffer::release_older_than(buffer::KEPT_IDLE);
            let was_woken =
                woken.recv_timeout(if self.retired.is_empty() { wait } else { wait.min(RETIRE_POLL) }).is_ok();
            if was_woken && !inbox.stop.load(Relaxed) {
                thread::sleep(EVENT_PAUSE);
            }
        }
        if spec.reload.trigger != Trigger::Never {
            notifier.forget(subscriber);
        }
        self.retired.extend(self.live.take());
        while self.free_retired() {
            thread::sleep(RETIRE_POLL);
        }
    }

    /// Returns how long until the next look.
    fn follow_policy(&mut self, mark: Option<Mark>) -> Duration {
        let poll = self.model.spec.reload.poll;
        // As with a marker, a file that is missing asks for nothing.
        let is_new = |part: &Stamp| Stamp::of(part.file.clone()).state.is_some_and(|now| Some(now) != part.state);
        let has_new_part = self.parts.iter().any(is_new);
        match self.policy.next(Instant::now(), mark, has_new_part, || Fingerprint::of(&self.path, &self.model.spec)) {
            Action::Rest => poll,
            Action::LookAgainAt(time) => time.saturating_duration_since(Instant::now()).min(poll),
            Action::Load(files) => {
                let outcome = self.reload(&files);
                let retry = self.policy.finished(Instant::now(), outcome.is_ok()).unwrap_or_default();
                self.announce(outcome, &format!(", and the next try is in {} s", retry.as_secs()));
                Duration::ZERO
            }
        }
    }

    /// A failure is for those who asked to act on, so it is not tried again.
    fn obey(&mut self, orders: Vec<oneshot::Sender<Result<()>>>, mark: Option<Mark>) -> Duration {
        let outcome = self.reload(&Fingerprint::of(&self.path, &self.model.spec));
        if outcome.is_ok() {
            self.policy.loaded(mark);
        }
        self.announce(outcome.clone(), "");
        let outcome = outcome.map_err(|error| error.about(&self.model.spec.key));
        orders.into_iter().for_each(|reply| _ = reply.send(outcome.clone()));
        Duration::ZERO
    }

    fn reload(&mut self, files: &Fingerprint) -> Result<()> {
        let Model { spec, metrics, history } = &*self.model;
        let started = Instant::now();
        let libraries = &self.resources.libraries;
        let loaded = Version::load(spec, (&self.path, files), self.live.as_deref(), libraries, metrics).map(Arc::new);
        let outcome = loaded.and_then(|version| (self.publish)(version.clone()).map(|()| version));
        history.add(Attempt::now(spec, true, started.elapsed(), outcome.as_ref().map(|version| version.generation)));
        metrics.reloads.count(if outcome.is_ok() { Reloaded::Success } else { Reloaded::Failure });
        let version = outcome.inspect_err(|_| return_memory())?;
        version.log_live();
        self.retired.extend(self.live.replace(version));
        self.follow(files);
        Ok(())
    }

    /// A marker that is one of the model's own `files` cannot say that the others are ready, so they are watched too.
    fn follow(&mut self, files: &Fingerprint) {
        let reload = &self.model.spec.reload;
        let marker = reload.marker.canonicalize().ok().filter(|_| reload.trigger != Trigger::Never);
        let is_marker = |part: &Stamp| marker.is_some() && part.file.canonicalize().ok() == marker;
        let (own, others): (Vec<Stamp>, Vec<Stamp>) = files.parts().iter().cloned().partition(is_marker);
        self.parts = if own.is_empty() { Vec::new() } else { others };
        self.policy.follow((!own.is_empty()).then(|| files.clone()));
    }

    fn announce(&self, outcome: Result<()>, retry: &str) {
        let model = self.model.spec.key.name.clone();
        let error = outcome.err();
        if let Some(error) = &error {
            let state =
                if self.live.is_some() { "the old version keeps serving" } else { "the model stays unavailable" };
            tracing::error!(%model, "reload failed; {state}{retry}: {error}");
        }
        if let Some(on_reload) = &self.resources.on_reload {
            on_reload(ReloadEvent { model, generation: self.live.as_ref().map_or(0, |live| live.generation), error });
        }
    }

    /// Returns whether any is still in use.
    fn free_retired(&mut self) -> bool {
        let before = self.retired.len();
        self.retired.retain(|version| Arc::strong_count(version) > 1);
        if self.retired.len() < before {
            return_memory();
        }
        !self.retired.is_empty()
    }
}
