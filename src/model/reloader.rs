//! Carries out the reload policy. Each model has its own thread, so a slow or failing one holds up no other.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver, SyncSender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    marker::Mark,
    notifier::Notifier,
    policy::{Action, Policy},
    version::Version,
};
use crate::{
    error::{Error, Result, error},
    libraries::Libraries,
    metrics::{ModelMetrics, Reloaded},
    prepare::Fingerprint,
    request::epoch_micros,
    spec::{ModelSpec, Trigger},
    tensor::buffer,
};

/// The pause after a file event, which bounds the work that a busy folder can cause.
const EVENT_PAUSE: Duration = Duration::from_millis(10);
/// How often a replaced version is checked for its last request.
const RETIRE_POLL: Duration = Duration::from_millis(20);

/// What outlives a model's versions.
pub struct Model {
    pub spec: Arc<ModelSpec>,
    pub metrics: Arc<ModelMetrics>,
    pub last_reload: Mutex<Option<Attempt>>,
}

#[derive(Clone)]
pub struct Attempt {
    pub epoch_micros: i64,
    pub took: Duration,
    pub error: Option<Error>,
}

pub struct FirstLoad {
    pub model: Arc<Model>,
    pub version: Result<Arc<Version>>,
    /// Read before the files, so that a touch during the load is not missed.
    mark: Option<Mark>,
}

impl FirstLoad {
    pub fn run(spec: ModelSpec, libraries: &Libraries) -> Self {
        let model = Arc::new(Model { spec: Arc::new(spec), metrics: Arc::default(), last_reload: Mutex::default() });
        let Model { spec, metrics, .. } = &*model;
        let mark = Mark::read(&spec.reload);
        let version = Version::load(spec, &Fingerprint::of(&spec.path), None, libraries, metrics);
        return_memory();
        Self { version: version.map(Arc::new).map_err(|error| error.about(&spec.key)), model, mark }
    }
}

/// Dropping it waits for a load in progress and for the model's last request, then frees the model.
pub struct Reloader {
    wake: SyncSender<()>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Reloader {
    /// `publish` puts a version in service, or says why the workflows cannot use it.
    pub fn start(
        first: FirstLoad,
        libraries: Arc<Libraries>,
        notifier: Arc<Notifier>,
        publish: impl Fn(Arc<Version>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let ((wake, woken), stop) = (mpsc::sync_channel(1), Arc::new(AtomicBool::new(false)));
        let (reload, live) = (&first.model.spec.reload, first.version.ok());
        let policy = Policy::new(reload.trigger, reload.settle, live.is_some().then_some(first.mark));
        let work =
            Work { model: first.model, live, retired: Vec::new(), policy, libraries, publish: Box::new(publish) };
        let (own_wake, own_stop) = (wake.clone(), stop.clone());
        let thread = thread::Builder::new()
            .name("reloader".into())
            .spawn(move || work.run(&notifier, &own_wake, &woken, &own_stop));
        Ok(Self { wake, stop, thread: Some(thread.map_err(|cause| error!(Config, "cannot start a thread: {cause}"))?) })
    }
}

impl Drop for Reloader {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        _ = self.wake.try_send(());
        _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Work {
    model: Arc<Model>,
    live: Option<Arc<Version>>,
    /// Replaced versions, held until their last request is done, so that no request pays for freeing one.
    retired: Vec<Arc<Version>>,
    policy: Policy,
    libraries: Arc<Libraries>,
    publish: Box<dyn Fn(Arc<Version>) -> Result<()> + Send>,
}

impl Work {
    fn run(mut self, notifier: &Notifier, wake: &SyncSender<()>, woken: &Receiver<()>, stop: &AtomicBool) {
        let (spec, subscriber) = (self.model.spec.clone(), Arc::as_ptr(&self.model).addr());
        let mut had_marker = false;
        while !stop.load(Relaxed) {
            if spec.reload.trigger != Trigger::Never {
                notifier.follow(subscriber, &[&spec.reload.marker, &spec.path], wake);
            }
            let mark = Mark::read(&spec.reload);
            if std::mem::replace(&mut had_marker, mark.is_some()) && mark.is_none() {
                tracing::warn!(model = %spec.key.name, "the marker {} is gone; the loaded version stays", spec.reload.marker.display());
            }
            let wait = match self.policy.next(Instant::now(), mark, || Fingerprint::of(&spec.path)) {
                Action::Rest => spec.reload.poll,
                Action::LookAgainAt(time) => time.saturating_duration_since(Instant::now()).min(spec.reload.poll),
                Action::Load(files) => {
                    self.reload(&files);
                    Duration::ZERO
                }
            };
            self.free_retired();
            self.live.iter().for_each(|live| live.batcher.retry_if_broken());
            buffer::release_idle();
            if woken.recv_timeout(if self.retired.is_empty() { wait } else { wait.min(RETIRE_POLL) }).is_ok() {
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

    fn reload(&mut self, files: &Fingerprint) {
        let (Model { spec, metrics, last_reload }, started) = (&*self.model, Instant::now());
        let loaded = Version::load(spec, files, self.live.as_deref(), &self.libraries, metrics).map(Arc::new);
        let outcome = loaded.and_then(|version| (self.publish)(version.clone()).map(|()| version));
        let retry = self.policy.finished(Instant::now(), outcome.is_ok()).unwrap_or_default();
        *last_reload.lock() = Some(Attempt {
            epoch_micros: epoch_micros(),
            took: started.elapsed(),
            error: outcome.as_ref().err().cloned(),
        });
        metrics.reloads.count(if outcome.is_ok() { Reloaded::Success } else { Reloaded::Failure });
        match outcome {
            Ok(version) => {
                version.log_live();
                self.retired.extend(self.live.replace(version));
            }
            Err(error) => {
                let state =
                    if self.live.is_some() { "the old version keeps serving" } else { "the model stays unavailable" };
                tracing::error!(model = %spec.key.name, "reload failed; {state}, and the next try is in {} s: {error}", retry.as_secs());
                return_memory();
            }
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

/// glibc would keep what loading and a freed model leave behind, and the process would stay at its peak size.
fn return_memory() {
    // SAFETY: `malloc_trim` may be called at any time from any thread.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
