//! A runtime with what keeps it in step with its configs: nothing for a fixed spec, and a thread for a repository.

mod manager;
mod volumes;

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use self::manager::Manager;
pub use self::manager::NO_MODELS;
use crate::{
    base::{
        error::{Error, Report, Result, bail, catch_panic, error},
        spec::{Backend, ModelSpec, Spec, ToolSpec},
        tensor::Name,
    },
    config::triton::{Mode, Source, Upload},
    engine::{cuda, user::OpTypes},
    os::threads,
    runtime::{Runtime, model::OnReload},
};

#[derive(Clone)]
pub struct Serving {
    /// First, so that its thread lets go of the runtime before this does.
    pub repository: Option<Arc<Repository>>,
    pub runtime: Arc<Runtime>,
}

impl Serving {
    /// Returns when everything that loads at start has.
    pub fn start(
        (spec, source): (Spec, Option<Source>),
        mut tools: ToolSpec,
        op_types: OpTypes,
        on_reload: Option<Arc<OnReload>>,
    ) -> Result<Self, Vec<Error>> {
        // One build of ONNX Runtime serves all models, those that load later too.
        let models = source.iter().filter(|_| gpus() > 0).flat_map(|source| survey(source, &mut Report::default()));
        tools.needs_cuda |= models.into_iter().any(|model| matches!(model.backend, Backend::Cuda(_)));
        let runtime = Arc::new(Runtime::new(tools, op_types, on_reload));
        let Some(source) = source else { return runtime.apply(spec).map(|()| Self { repository: None, runtime }) };

        let source = Arc::new(source);
        let (orders, inbox) = mpsc::channel();
        let mut manager = Manager::new(source.clone(), runtime.clone(), spec, gpus());
        manager.start()?;
        let thread = threads::spawn("repository", move || obey(manager, &inbox)).map_err(|error| vec![error])?;
        Ok(Self {
            repository: Some(Arc::new(Repository { source, orders: Some(orders), thread: Some(thread) })),
            runtime,
        })
    }

    /// Loads the files of the model of this name, or of every model, whether or not they have changed.
    pub async fn reload(&self, name: Option<&str>) -> Result<()> {
        match &self.repository {
            Some(repository) => repository.order(Order::Reload(name.map(Into::into))).await,
            None => self.runtime.reload(name).await,
        }
    }
}

fn gpus() -> u32 {
    cuda::device_count().unwrap_or(0)
}

/// The models of every config that is sound, without loading any.
pub fn survey(source: &Source, report: &mut Report) -> Vec<ModelSpec> {
    let mut models = Vec::new();
    for name in report.keep(source.names()).unwrap_or_default() {
        let entry = source.read(&name, &Upload::default(), gpus(), &mut report.notices);
        models.extend(report.keep(entry).into_iter().flat_map(|entry| entry.models));
    }
    models
}

/// Dropping it waits for a load in progress.
pub struct Repository {
    source: Arc<Source>,
    orders: Option<Sender<(Order, oneshot::Sender<Result<()>>)>>,
    thread: Option<JoinHandle<()>>,
}

pub enum Order {
    Load(Name, Upload),
    /// With whether the members that were loaded for it go too.
    Unload(Name, bool),
    Reload(Option<Name>),
}

impl Repository {
    pub fn names(&self) -> Result<BTreeSet<Name>> {
        self.source.names()
    }

    pub fn check_explicit(&self) -> Result<()> {
        if self.source.mode != Mode::Explicit {
            bail!(Unavailable, "explicit model load / unload is not allowed; start with --model-control-mode=explicit");
        }
        Ok(())
    }

    /// Orders are carried out one at a time. One whose caller has left before its turn is skipped.
    pub async fn order(&self, order: Order) -> Result<()> {
        let (reply, outcome) = oneshot::channel();
        _ = self.orders.as_ref().map(|orders| orders.send((order, reply)));
        outcome.await.unwrap_or_else(|_| Err(error!(Unavailable, "the repository is closed")))
    }
}

impl Drop for Repository {
    fn drop(&mut self) {
        self.orders = None;
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn obey(mut manager: Manager, inbox: &Receiver<(Order, oneshot::Sender<Result<()>>)>) {
    let mut next_poll = manager.poll_interval().map(|interval| Instant::now() + interval);
    loop {
        match inbox.recv_timeout(next_poll.map_or(Duration::MAX, |time| time.saturating_duration_since(Instant::now())))
        {
            Ok((_, reply)) if reply.is_closed() => {}
            Ok((order, reply)) => drop(reply.send(catch_panic(|| manager.obey(order)))),
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                let wait = catch_panic(|| manager.poll()).unwrap_or_else(|error| {
                    tracing::error!("the repository was not polled, so its models stay as they are: {error}");
                    manager.poll_interval().unwrap_or_default()
                });
                next_poll = Some(Instant::now() + wait);
            }
        }
    }
}
