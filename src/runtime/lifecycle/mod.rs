//! Runs the life cycle of models. A [`ModelSource`] says what should change, and a [`Manager`]'s thread lets each
//! change settle, has it loaded, and tries again after a failure.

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

/// A source of models. It says which versions should serve, and puts them in service when its manager tells it to.
pub trait ModelSource: Send + 'static {
    /// The identifier of one of the source's models.
    type Key: Ord + Clone;
    /// The state of one model's files.
    type Stamp: PartialEq + Clone;
    /// A command that a client may send to the source.
    type Command: Send + 'static;

    /// Whether all commands are the same, so that executing one answers all that wait.
    const MERGES_COMMANDS: bool;

    /// Lists the models that do not serve as they should. A model must be listed on every call until it does.
    fn changes(&mut self) -> Result<Changes<Self>>;

    /// Loads the `due` changes, and returns whether each succeeded. A change that must wait for a `settling` model is
    /// not loaded, and is left out of the result.
    fn load(
        &mut self,
        due: BTreeMap<Self::Key, Due<Self::Stamp>>,
        settling: BTreeSet<Self::Key>,
    ) -> Vec<(Self::Key, bool)>;

    /// Carries out one command. Its result goes to the client that sent it.
    fn execute(&mut self, command: Self::Command) -> Result<()>;

    /// Does any upkeep, and returns the longest time to wait before the next check for changes.
    fn maintain(&mut self, is_settling: bool) -> Duration;
}

pub type Changes<S> = Vec<(<S as ModelSource>::Key, Change<<S as ModelSource>::Stamp>)>;

type Reply = oneshot::Sender<Result<()>>;

/// The thread that keeps one source's models up to date. Dropping it waits for any load, and drops the source.
pub struct Manager<O> {
    commands: Sender<(O, Reply)>,
    wake: SyncSender<()>,
    is_stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl<O> Manager<O> {
    /// Starts the thread. It calls `source` there, with a sender that wakes the thread for an early check.
    pub fn start<S: ModelSource<Command = O>>(
        name: &str,
        source: impl FnOnce(SyncSender<()>) -> S + Send + 'static,
    ) -> Result<Self>
    where
        O: Send + 'static,
    {
        let (commands, inbox) = mpsc::channel();
        let (wake, woken) = mpsc::sync_channel(1);
        let is_stopping = Arc::new(AtomicBool::new(false));
        let waker = wake.clone();
        let stop = is_stopping.clone();
        let thread = threads::spawn(name, move || run(source(waker), inbox, &woken, &stop))?;
        Ok(Self { commands, wake, is_stopping, thread: Some(thread) })
    }

    /// Queues a command. Commands run one at a time, and one whose caller has left before its turn is skipped.
    pub fn submit(&self, command: O) -> impl Future<Output = Result<()>> + use<O> {
        let (reply, outcome) = oneshot::channel();
        _ = self.commands.send((command, reply));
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

/// Runs the manager's thread. Keep the parameter `inbox` after `source`: it is then dropped first, so late commands
/// fail at once even while dropping `source` waits for requests.
fn run<S: ModelSource>(mut source: S, inbox: Receiver<(S::Command, Reply)>, woken: &Receiver<()>, stop: &AtomicBool) {
    let mut policy = Policy::new();
    let mut next = None;
    while !stop.load(Relaxed) {
        if let Some((command, reply)) = next.take().or_else(|| inbox.try_recv().ok()) {
            let mut replies = vec![reply];
            if S::MERGES_COMMANDS {
                replies.extend(inbox.try_iter().map(|(_, reply)| reply));
            }
            if !replies.iter().all(Reply::is_closed) {
                let outcome = catch_panic(|| source.execute(command));
                replies.into_iter().for_each(|reply| _ = reply.send(outcome.clone()));
            }
            next = inbox.try_recv().ok();
        }
        let now = Instant::now();
        let checked = catch_panic(|| check(&mut source, &mut policy, now));
        if let Err(error) = checked {
            tracing::error!("the models stay as they are, since their files could not be checked: {error}");
        }
        let longest = source.maintain(!policy.settling(now).is_empty());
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

/// Asks the source for its changes, and tells it to load those that are due.
fn check<S: ModelSource>(source: &mut S, policy: &mut Policy<S::Key, S::Stamp>, now: Instant) -> Result<()> {
    let due = policy.due(now, source.changes()?);
    if !due.is_empty() {
        for (key, succeeded) in source.load(due, policy.settling(now)) {
            policy.finished(&key, Instant::now(), succeeded);
        }
    }
    Ok(())
}
