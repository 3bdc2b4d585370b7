//! The one life cycle of models. A [`ModelSource`] says what should change, and a [`Manager`]'s thread lets each change
//! settle, has it loaded, and tries again after a failure.

mod policy;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender, SyncSender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use self::policy::Policy;
pub use self::policy::{Change, Due};
use crate::{
    base::error::{Result, catch_panic, error},
    os::threads,
};

/// The pause after a file event, which bounds the work that a busy folder can cause.
const EVENT_PAUSE: Duration = Duration::from_millis(10);

/// Says which versions of some models should serve, and puts them in service when it is told to.
pub trait ModelSource: Send + 'static {
    /// What tells its models apart.
    type Key: Ord + Clone;
    /// The state of one model's files.
    type Stamp: PartialEq + Clone;
    /// What a client may ask of it.
    type Order: Send + 'static;

    /// Whether all orders are alike, so that one load answers all that wait.
    const ORDERS_ARE_ALIKE: bool;

    /// Lists the models that do not serve as they should. A model is listed for as long as that is so.
    fn changes(&mut self) -> Result<Changes<Self>>;

    /// Loads changes, and returns whether each succeeded. One that must wait for a `settling` model is left out.
    fn load(
        &mut self,
        due: BTreeMap<Self::Key, Due<Self::Stamp>>,
        settling: BTreeSet<Self::Key>,
    ) -> Vec<(Self::Key, bool)>;

    fn obey(&mut self, order: Self::Order) -> Result<()>;

    /// Does any upkeep, and returns how long the next look for changes may wait.
    fn rest(&mut self, is_settling: bool) -> Duration;
}

pub type Changes<S> = Vec<(<S as ModelSource>::Key, Change<<S as ModelSource>::Stamp>)>;

type Reply = oneshot::Sender<Result<()>>;

/// The thread that keeps one source's models up to date. Dropping it waits for a load in progress, and drops the source.
pub struct Manager<O> {
    orders: Sender<(O, Reply)>,
    wake: SyncSender<()>,
    is_stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl<O> Manager<O> {
    /// `source` is called on the new thread, with a sender by which it may ask for an early look.
    pub fn start<S: ModelSource<Order = O>>(
        name: &str,
        source: impl FnOnce(SyncSender<()>) -> S + Send + 'static,
    ) -> Result<Self>
    where
        O: Send + 'static,
    {
        let (orders, inbox) = mpsc::channel();
        let (wake, woken) = mpsc::sync_channel(1);
        let is_stopping = Arc::new(AtomicBool::new(false));
        let waker = wake.clone();
        let stop = is_stopping.clone();
        let thread = threads::spawn(name, move || run(source(waker), inbox, &woken, &stop))?;
        Ok(Self { orders, wake, is_stopping, thread: Some(thread) })
    }

    /// Orders are carried out one at a time. One whose caller has left before its turn is skipped.
    pub fn order(&self, order: O) -> impl Future<Output = Result<()>> + use<O> {
        let (reply, outcome) = oneshot::channel();
        _ = self.orders.send((order, reply));
        _ = self.wake.try_send(());
        async { outcome.await.unwrap_or_else(|_| Err(error!(Unavailable, "the model was removed meanwhile"))) }
    }

    /// Asks the thread to end, without waiting for it.
    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        _ = self.wake.try_send(());
    }

    pub fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl<O> Drop for Manager<O> {
    fn drop(&mut self) {
        self.stop();
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// The inbox is dropped before the source, whose end may wait for requests, so that late orders fail at once.
fn run<S: ModelSource>(mut source: S, inbox: Receiver<(S::Order, Reply)>, woken: &Receiver<()>, stop: &AtomicBool) {
    let mut policy = Policy::new();
    let mut next = None;
    while !stop.load(Relaxed) {
        if let Some((order, reply)) = next.take().or_else(|| inbox.try_recv().ok()) {
            let mut replies = vec![reply];
            if S::ORDERS_ARE_ALIKE {
                replies.extend(inbox.try_iter().map(|(_, reply)| reply));
            }
            if !replies.iter().all(Reply::is_closed) {
                let outcome = catch_panic(|| source.obey(order));
                replies.into_iter().for_each(|reply| _ = reply.send(outcome.clone()));
            }
            next = inbox.try_recv().ok();
        }
        let now = Instant::now();
        let looked = catch_panic(|| look(&mut source, &mut policy, now));
        if let Err(error) = looked {
            tracing::error!("the models stay as they are, since their files could not be checked: {error}");
        }
        let longest = source.rest(!policy.settling(now).is_empty());
        let wait =
            policy.next_due(now).map_or(longest, |due| due.saturating_duration_since(Instant::now()).min(longest));
        if next.is_none() && woken.recv_timeout(wait).is_ok() {
            next = inbox.try_recv().ok();
            if next.is_none() && !stop.load(Relaxed) {
                thread::sleep(EVENT_PAUSE);
            }
        }
    }
}

/// Asks the source for its changes, and has it load those that are due.
fn look<S: ModelSource>(source: &mut S, policy: &mut Policy<S::Key, S::Stamp>, now: Instant) -> Result<()> {
    let due = policy.due(now, source.changes()?);
    if !due.is_empty() {
        for (key, succeeded) in source.load(due, policy.settling(now)) {
            policy.finished(&key, Instant::now(), succeeded);
        }
    }
    Ok(())
}
