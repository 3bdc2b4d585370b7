//! Python child processes. Each has a keeper thread that starts it, waits for its end, and starts another.

use std::{
    io::{self, ErrorKind},
    net::Shutdown,
    os::{
        fd::AsRawFd,
        unix::{
            net::UnixStream,
            process::{CommandExt, ExitStatusExt},
        },
    },
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    sync::Arc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::channel::{Channel, VERSION};
use crate::{
    base::{
        error::{Error, Kind, Result, bail, error},
        record::Record,
        tensor::Name,
    },
    os::{libraries::child, threads},
};

/// For imports and `init_op`.
const TIME_TO_START: Duration = Duration::from_secs(600);
/// The pause before a start that follows a failed one doubles from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(10));
/// How long a worker that has closed its line gets to show its own exit status.
const TIME_TO_END: Duration = Duration::from_millis(500);

const TIME_TO_LEAVE: Duration = Duration::from_secs(2);
/// With no timeout, a worker that is silent for this long is logged, again and again.
const SUSPICIOUS: Duration = Duration::from_secs(30);

pub struct Launch {
    /// For the log.
    pub name: Name,
    pub command: Vec<String>,
    pub folder: Option<PathBuf>,
    pub settings: Value,
    pub timeout: Option<Duration>,
}

pub type Answer<T> = (T, Vec<Record>);

/// Python's word of a failure: a code, a message for the client, and a traceback for the log.
#[derive(Deserialize)]
pub struct Failure(pub i32, pub String, pub String);

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Greeting {
    Ready(Value),
    Failed(Failure),
}

/// Dropping it ends them.
pub struct Workers {
    shared: Arc<Shared>,
    keepers: Vec<JoinHandle<()>>,
    /// What the first said as it became ready.
    pub greeting: Value,
}

struct Shared {
    launch: Launch,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    places: Vec<Place>,
    idle: Vec<Worker>,
    greeting: Option<Value>,
    restarts: u64,
    is_closed: bool,
}

#[derive(Default)]
struct Place {
    /// Set only while the process has not been reaped, so that its number is still its own.
    process: Option<u32>,
    is_ready: bool,
    /// Why the last start failed, until one succeeds.
    failure: Option<Error>,
    /// The last process to end here, and how it did.
    ended: Option<(u32, String)>,
}

struct Worker {
    channel: Channel,
    place: usize,
    process: u32,
}

impl Workers {
    /// Returns when all are ready.
    pub fn start(launch: Launch, count: usize) -> Result<Self> {
        let state = Mutex::new(State { places: (0..count).map(|_| Place::default()).collect(), ..State::default() });
        let shared = Arc::new(Shared { launch, state, changed: Condvar::new() });
        let mut workers = Self { shared: shared.clone(), keepers: Vec::new(), greeting: Value::Null };
        for place in 0..count {
            let shared = shared.clone();
            workers.keepers.push(threads::spawn("worker-keeper", move || shared.keep(place))?);
        }
        let mut state = shared.state.lock();
        while !state.places.iter().all(|place| place.is_ready) {
            if let Some(failure) = state.places.iter().find_map(|place| place.failure.clone()) {
                drop(state);
                return Err(failure);
            }
            shared.changed.wait(&mut state);
        }
        workers.greeting = state.greeting.take().unwrap_or_default();
        drop(state);
        Ok(workers)
    }

    /// Sends a first message to a worker, waiting for one that is starting, and returns its first answer.
    /// If the worker ends with that message unread, which a reset of the line shows, another gets it.
    pub fn begin<'a, T: DeserializeOwned>(
        &self,
        head: &impl Serialize,
        records: impl Iterator<Item = &'a Record> + Clone,
    ) -> Result<(Session<'_>, Answer<T>)> {
        let mut spare_tries = self.keepers.len();
        loop {
            let mut session = Session { shared: &self.shared, worker: Some(self.take()?) };
            let channel = session.channel();
            let cause = match channel.send(head, records.clone()).and_then(|()| channel.receive()) {
                Ok(answer) => return Ok((session, answer)),
                Err(cause) => cause,
            };
            let error = session.lose(&cause);
            if spare_tries == 0 || !matches!(cause.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) {
                return Err(error);
            }
            spare_tries -= 1;
        }
    }

    fn take(&self) -> Result<Worker> {
        let mut state = self.shared.state.lock();
        loop {
            // The one that worked last has its memory in the caches.
            if let Some(worker) = state.idle.pop() {
                return Ok(worker);
            }
            if state.is_closed {
                bail!(Unavailable, "the server is stopping; retry on another");
            }
            state.fault().map_or(Ok(()), Err)?;
            self.shared.changed.wait(&mut state);
        }
    }

    /// An idle worker finds its line closed, and gets a moment to flush its files and run its exit handlers.
    pub fn dismiss(&self) {
        let Shared { state, changed, .. } = &*self.shared;
        let is_ready = |place: &Place| place.is_ready;
        let mut state = state.lock();
        state.is_closed = true;
        state.idle.drain(..).for_each(|worker| _ = worker.channel.socket.shutdown(Shutdown::Write));
        changed.notify_all();
        changed.wait_while_for(&mut state, |state| state.places.iter().any(is_ready), TIME_TO_LEAVE);
        state.places.iter().for_each(Place::kill);
    }

    /// Why there is no worker, if none can be started.
    pub fn fault(&self) -> Option<Error> {
        self.shared.state.lock().fault()
    }

    pub fn status(&self) -> Value {
        let state = self.shared.state.lock();
        let ready: Vec<u32> =
            state.places.iter().filter(|place| place.is_ready).filter_map(|place| place.process).collect();
        json!({"wanted": state.places.len(), "pids": ready, "restarts": state.restarts})
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.dismiss();
        self.keepers.drain(..).for_each(|keeper| _ = keeper.join());
    }
}

impl State {
    fn fault(&self) -> Option<Error> {
        let failure =
            self.places[0].failure.as_ref().filter(|_| self.places.iter().all(|place| place.failure.is_some()))?;
        let first_line = failure.message.lines().next().unwrap_or("");
        Some(error!(Unavailable, "its workers fail to start, and are being tried again: {first_line}"))
    }
}

impl Place {
    /// With whatever the worker has started.
    fn kill(&self) {
        if let Some(process) = self.process {
            // SAFETY: the call takes only numbers. The process leads its own group, and has not been reaped.
            unsafe { libc::killpg(process as libc::pid_t, libc::SIGKILL) };
        }
    }
}

impl Shared {
    fn keep(&self, place: usize) {
        let name = &self.launch.name;
        let mut pause = PAUSES.0;
        let mut has_served = false;
        loop {
            let outcome = self.run_one(place, &mut has_served);
            let mut state = self.state.lock();
            if state.is_closed {
                return;
            }
            state.restarts += 1;
            match outcome {
                Ok((process, ending)) => {
                    tracing::warn!(model = %name, "worker {process} {ending}; another is starting");
                    pause = PAUSES.0;
                }
                Err(error) => {
                    // A failure at the first start is told by whoever asked for that start.
                    if has_served {
                        tracing::error!(model = %name, "a worker did not start; the next try is in {pause:?}: {error}");
                    }
                    state.places[place].failure = Some(error);
                    self.changed.notify_all();
                    self.changed.wait_while_for(&mut state, |state| !state.is_closed, pause);
                    pause = PAUSES.1.min(pause * 2);
                }
            }
        }
    }

    /// One process, from its start to its end. The error is why it never became ready.
    fn run_one(&self, place: usize, has_served: &mut bool) -> Result<(u32, String)> {
        let (mut channel, line, mut child) = self.spawn(place).map_err(|cause| {
            error!(
                MissingLibrary,
                "cannot run {}: {cause}; install Python 3 with NumPy, or set --python", self.launch.command[0]
            )
        })?;
        let process = child.id();
        let mut settings = self.launch.settings.clone();
        let _kill_at_exit = child::kill_at_exit(process);
        settings["version"] = VERSION.into();
        settings["index"] = place.into();
        let greeting = channel.set_patience(TIME_TO_START).and_then(|()| {
            channel.send(&settings, [])?;
            let greeting = channel.receive()?.0;
            let Launch { name, timeout, .. } = &self.launch;
            channel.warning = timeout.is_none().then(|| {
                format!("worker {process} of {name} has been silent for another {SUSPICIOUS:?}; if it hangs, kill it, and set `timeout` to have that done")
            });
            channel.set_patience(timeout.unwrap_or(SUSPICIOUS)).map(|()| greeting)
        });
        let failure = match greeting {
            Ok(Greeting::Ready(greeting)) => {
                let mut state = self.state.lock();
                state.places[place].is_ready = true;
                state.places[place].failure = None;
                *has_served = true;
                state.greeting.get_or_insert(greeting);
                state.idle.push(Worker { channel, place, process });
                self.changed.notify_all();
                None
            }
            Ok(Greeting::Failed(Failure(code, message, log))) => {
                let log: String = log.lines().map(|line| format!("\n    {line}")).collect();
                Some(Some(Error { kind: Kind::Coded(code), message: format!("{message}{log}") }))
            }
            Err(cause) if is_timeout(&cause) => {
                Some(Some(error!(Config, "its worker was not ready after {TIME_TO_START:?}")))
            }
            Err(_) => Some(None),
        };
        if failure.is_some() {
            self.end(place, process);
        }
        let ending = self.reap(place, &mut child, &line);
        match failure {
            None => Ok((process, ending)),
            Some(error) => Err(error.unwrap_or_else(|| {
                error!(Config, "its worker {ending} before it was ready; what Python printed is above this in the log")
            })),
        }
    }

    fn spawn(&self, place: usize) -> io::Result<(Channel, UnixStream, Child)> {
        let (channel, ends) = Channel::open()?;
        let Launch { command: words, folder, .. } = &self.launch;
        let line = channel.socket.try_clone()?;
        let descriptors = ends.each_ref().map(AsRawFd::as_raw_fd);
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .stdin(Stdio::null())
            .env("OARLOCK_WORKER", format!("{},{}", descriptors[0], descriptors[1]));
        // In a group of its own, a terminal's Ctrl-C does not end it while the server drains.
        command.env("PYTHONUNBUFFERED", "1").process_group(0);
        folder.iter().for_each(|folder| _ = command.current_dir(folder));
        child::tie_to_this_thread(&mut command);
        // SAFETY: the closure makes only system calls, which are safe between fork and exec.
        unsafe {
            command.pre_exec(move || {
                descriptors.iter().for_each(|&descriptor| _ = libc::fcntl(descriptor, libc::F_SETFD, 0));
                // A group in the background that writes to the terminal could be stopped for it.
                libc::signal(libc::SIGTTOU, libc::SIG_IGN);
                Ok(())
            });
        }
        let child = command.spawn()?;
        let mut state = self.state.lock();
        state.places[place].process = Some(child.id());
        if state.is_closed {
            state.places[place].kill();
        }
        Ok((channel, line, child))
    }

    /// Kills the process, unless it ends by itself in a moment. For its keeper, which cannot wait to be told of that.
    fn end(&self, place: usize, process: u32) {
        let started = Instant::now();
        while !has_ended(process, libc::WNOHANG) && started.elapsed() < TIME_TO_END {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.state.lock().places[place].kill();
    }

    /// Waits for the process to end, and says how it did.
    fn reap(&self, place: usize, child: &mut Child, line: &UnixStream) -> String {
        while !has_ended(child.id(), 0) {}
        // A process that it forked may still hold its end of the line.
        _ = line.shutdown(Shutdown::Read);
        let mut state = self.state.lock();
        state.places[place].kill();
        let ending = describe(child.wait().ok());
        state.idle.retain(|worker| worker.place != place);
        let own = &mut state.places[place];
        own.process = None;
        own.is_ready = false;
        own.ended = Some((child.id(), ending.clone()));
        self.changed.notify_all();
        ending
    }
}

/// Leaves the process to be reaped. A host that ignores SIGCHLD has done that already.
fn has_ended(process: u32, options: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `siginfo_t`, and `waitid` fills in its process if there is one to report.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        match libc::waitid(libc::P_PID, process, &mut info, libc::WEXITED | libc::WNOWAIT | options) {
            0 => info.si_pid() != 0,
            _ => io::Error::last_os_error().kind() != ErrorKind::Interrupted,
        }
    }
}

fn describe(status: Option<ExitStatus>) -> String {
    match status.map(|status| (status.code(), status.signal())) {
        Some((Some(code), _)) => format!("exited with status {code}"),
        Some((_, Some(libc::SIGKILL))) => "was killed".into(),
        Some((_, Some(signal))) => format!("ended on signal {signal}"),
        _ => "ended".into(),
    }
}

fn is_timeout(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}

/// One worker at work. After an error, or unless it is [finished](Self::finish), the worker is replaced.
pub struct Session<'a> {
    shared: &'a Shared,
    worker: Option<Worker>,
}

impl Session<'_> {
    fn channel(&mut self) -> &mut Channel {
        &mut self.worker.as_mut().expect("nothing follows an error").channel
    }

    pub fn send<'a>(&mut self, head: &impl Serialize, records: impl IntoIterator<Item = &'a Record>) -> Result<()> {
        self.channel().send(head, records).map_err(|cause| self.lose(&cause))
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Answer<T>> {
        self.channel().receive().map_err(|cause| self.lose(&cause))
    }

    /// For an answer that does not fit its question.
    pub fn garbled(&mut self) -> Error {
        self.lose(&ErrorKind::InvalidData.into())
    }

    pub fn finish(mut self) {
        let worker = self.worker.take().expect("nothing follows an error");
        let mut state = self.shared.state.lock();
        if state.places[worker.place].process == Some(worker.process) {
            state.idle.push(worker);
            self.shared.changed.notify_all();
        }
    }

    fn lose(&mut self, cause: &io::Error) -> Error {
        let Worker { place, process, channel: _open_until_killed } =
            self.worker.take().expect("nothing follows an error");
        let (Shared { launch, state, changed }, lives) =
            (self.shared, |state: &mut State| state.places[place].process == Some(process));
        let mut state = state.lock();
        if matches!(cause.kind(), ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) {
            changed.wait_while_for(&mut state, lives, TIME_TO_END);
        }
        if lives(&mut state) {
            state.places[place].kill();
        }
        match (&state.places[place].ended, launch.timeout) {
            (_, Some(timeout)) if is_timeout(cause) => error!(
                DeadlineExceeded,
                "its Python code took over its `timeout` of {} ms, so its worker is replaced; mend the code, or raise that",
                timeout.as_millis()
            ),
            (Some((ended, ending)), _) if *ended == process => {
                error!(Op, "its worker {ending} while it held this request, and is replaced; retry, or see the log")
            }
            _ => {
                error!(Op, "the line to its worker failed ({cause}), so the worker is replaced; retry, or see the log")
            }
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if self.worker.is_some() {
            self.garbled();
        }
    }
}
