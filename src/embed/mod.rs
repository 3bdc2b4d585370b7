//! A runtime inside a host's process: what the C interface and the Rust one share.

pub mod abi;
pub mod api;
mod call;
mod callbacks;
mod ffi;
mod keeper;
mod loans;
mod log;

use std::{cell::Cell, net::SocketAddr, path::PathBuf, sync::Arc, thread::JoinHandle};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tracing::{Dispatch, dispatcher};

pub use self::{call::Call, loans::Loans, log::Log};
use self::{
    callbacks::{CallbackThread, Callbacks},
    keeper::Keeper,
};
pub use crate::os::waiting::Flag;
use crate::{
    base::{
        error::{Error, Report, Result, error},
        request::Response,
        spec::Speaks,
    },
    config::flags::Flags,
    engine::user::OpTypes,
    os::{
        fork, process,
        threads::{self, ThreadGroup},
        waiting::block_on,
    },
    runtime::{Runtime, model::OnReload, repository::Serving},
};

/// What a port is for. Several may share one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// Inference over HTTP, and the health and status pages.
    Http,
    /// Inference over gRPC.
    Grpc,
    /// Inference over brpc.
    Brpc,
    /// Prometheus's `/metrics`.
    Metrics,
}

pub enum Arguments {
    List(Vec<String>),
    FlagFile(PathBuf),
}

/// `log`, `on_reload` and `release` are called one at a time, on the runtime's callback thread.
#[derive(Default)]
pub struct Options {
    pub op_types: OpTypes,
    pub listen: bool,
    /// `None` leaves log lines to the process's `tracing` subscriber.
    pub log: Option<Arc<Log>>,
    pub on_reload: Option<Arc<OnReload>>,
    /// The last call of a runtime that opened.
    pub release: Option<Box<dyn FnOnce() + Send>>,
}

/// Dropping it closes it.
pub struct Embedded {
    open: ArcSwapOption<Open>,
    stop: Arc<Flag>,
    family: ThreadGroup,
    keeper: Mutex<Option<JoinHandle<Result<()>>>>,
}

/// Each call in progress holds this, and the keeper takes nothing down until the last has let go.
struct Open {
    serving: Serving,
    tokio: tokio::runtime::Handle,
    callbacks: Callbacks,
    log: Option<Dispatch>,
    /// Set when a drain has run out of time.
    cut_off: Arc<Flag>,
    addresses: Vec<(SocketAddr, Speaks)>,
    /// Last, so that the keeper is the one to drop the runtime.
    _drained: oneshot::Sender<()>,
}

impl Embedded {
    /// Returns when the runtime serves and the log has been delivered. After an error, no callback comes.
    pub fn open(arguments: Arguments, options: Options) -> Result<Self> {
        let presence = fork::Presence::new()?;
        process::keep_loaded(Self::open as *const _);
        let mut report = Report::default();
        let flags = match arguments {
            Arguments::List(arguments) => Flags::embedded(&arguments, None, &mut report),
            Arguments::FlagFile(path) => Flags::embedded(&[], Some(&path), &mut report),
        };
        let stop = Arc::new(Flag::default());
        let (opened, outcome) = oneshot::channel();
        let (family, thread) = ThreadGroup::found(|| {
            let callback_thread = CallbackThread::start()?;
            let log = options.log.clone().map(|log| log::dispatch(log, &flags, callback_thread.callbacks()));
            let keeper =
                Keeper { flags, report, options, log: log.clone(), stop: stop.clone(), callback_thread, presence };
            logging_to(&log, || threads::spawn("keeper", move || keeper.run(opened)))
        });
        let thread = thread?;
        match block_on(outcome) {
            Ok(open) => {
                Ok(Self { open: ArcSwapOption::from_pointee(open), stop, family, keeper: Mutex::new(Some(thread)) })
            }
            Err(_) => Err(join(thread).err().unwrap_or_else(closed)),
        }
    }

    fn enter(&self) -> Result<Arc<Open>> {
        fork::check()?;
        self.open.load_full().ok_or_else(closed)
    }

    /// Returns when the answer is known and every loan is back.
    pub fn infer(&self, call: &mut Call) -> Result<Response> {
        let open = self.enter()?;
        let _calling = Calling::new();
        logging_to(&open.log, || call.run_here(&open))
    }

    /// If this succeeds, `done` is called once, on the callback thread, after every loan is back.
    pub fn submit(&self, mut call: Call, done: impl FnOnce(Result<Response>) + Send + 'static) -> Result<()> {
        let open = self.enter()?;
        let mut admission = call.admit(&open)?;
        open.tokio.clone().spawn(async move {
            let outcome = call.run_as_task(&open, &admission).await;
            let permit = admission.permit.take();
            drop(admission);
            // The permit is kept until now, so that --max_concurrency also bounds the answers that wait for their turn.
            open.callbacks.post(move || {
                drop(permit);
                done(outcome);
            });
        });
        Ok(())
    }

    /// For a call without loans. Dropping the future cancels it.
    pub fn spawn(&self, mut call: Call) -> impl Future<Output = Result<Response>> + use<> {
        let (mut reply, answer) = oneshot::channel();
        let started = self.enter().and_then(|open| {
            let admission = call.admit(&open)?;
            open.tokio.clone().spawn(async move {
                tokio::select! {
                    biased;
                    () = reply.closed() => {}
                    outcome = call.run_as_task(&open, &admission) => drop(reply.send(outcome)),
                }
            });
            Ok(())
        });
        async move {
            started?;
            answer.await.unwrap_or_else(|_| Err(closed()))
        }
    }

    /// Loads the files of one model, or of all, whatever their markers say.
    pub fn reload(&self, model: Option<&str>) -> Result<()> {
        let open = self.enter()?;
        let _calling = Calling::new();
        block_on(open.serving.reload(model))
    }

    pub fn inspect<T>(&self, read: impl FnOnce(&Runtime) -> T) -> Result<T> {
        Ok(read(&self.enter()?.serving.runtime))
    }

    pub fn port(&self, protocol: Protocol) -> Result<Option<u16>> {
        let has_it = |speaks: Speaks| match protocol {
            Protocol::Http => speaks.http,
            Protocol::Grpc => speaks.grpc,
            Protocol::Brpc => speaks != Speaks::METRICS,
            Protocol::Metrics => speaks == Speaks::METRICS,
        };
        Ok(self.enter()?.addresses.iter().find(|each| has_it(each.1)).map(|each| each.0.port()))
    }

    /// Refuses new calls, drains, and waits until nothing is left, except on a thread that it may be waiting for.
    pub fn close(&self) -> Result<()> {
        fork::check()?;
        self.open.store(None);
        self.stop.set();
        // The lock makes a second caller wait as well.
        let wait = || self.keeper.lock().take().map_or(Ok(()), join);
        if CALLING.get() { Ok(()) } else { self.family.unless_circular(wait).unwrap_or(Ok(())) }
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        if fork::has_happened() {
            std::mem::forget((std::mem::take(&mut self.open), self.keeper.get_mut().take()));
        }
        _ = self.close();
    }
}

thread_local! {
    static CALLING: Cell<bool> = const { Cell::new(false) };
}

/// Marks a thread that is in a blocking call. It can still close, when a signal handler calls `exit`.
struct Calling(bool);

impl Calling {
    fn new() -> Self {
        Self(CALLING.replace(true))
    }
}

impl Drop for Calling {
    fn drop(&mut self) {
        CALLING.set(self.0);
    }
}

fn join(keeper: JoinHandle<Result<()>>) -> Result<()> {
    keeper.join().unwrap_or_else(|panic| Err(Error::from_panic(panic)))
}

fn closed() -> Error {
    error!(Unavailable, "the runtime is closed; open another")
}

fn logging_to<T>(log: &Option<Dispatch>, work: impl FnOnce() -> T) -> T {
    let _until_done = log.as_ref().map(dispatcher::set_default);
    work()
}
