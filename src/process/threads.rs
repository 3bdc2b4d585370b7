//! Starts threads that take none of the process's signals, and that log where their parent logs.

use std::{
    cell::Cell,
    mem::MaybeUninit,
    ptr,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use tracing::{Dispatch, dispatcher, subscriber::NoSubscriber};

use crate::error::{Result, error};

/// Signals that a thread causes itself, and the one that profilers need. Blocking a fault would end the process
/// without the host's crash handler.
const NEVER_BLOCKED: [libc::c_int; 8] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGABRT,
    libc::SIGPROF,
];

thread_local! {
    static OURS: Cell<bool> = const { Cell::new(false) };
}

/// The threads that the new one starts, an engine's among them, inherit its signal mask.
pub fn spawn<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    let (adopt, mut before) = (adopter(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        let mut blocked = MaybeUninit::uninit();
        libc::sigfillset(blocked.as_mut_ptr());
        NEVER_BLOCKED.iter().for_each(|&signal| _ = libc::sigdelset(blocked.as_mut_ptr(), signal));
        libc::pthread_sigmask(libc::SIG_SETMASK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        adopt();
        work()
    });
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread.map_err(|cause| error!(Config, "cannot start the thread {name}: {cause}; ask for fewer threads"))
}

/// A function for a new thread to call first. It then counts as ours, and logs where this thread does now.
pub fn adopter() -> impl Fn() + Send + Sync + 'static {
    let log = Some(dispatcher::get_default(Dispatch::clone)).filter(|log| !log.is::<NoSubscriber>());
    move || {
        OURS.set(true);
        // The setting lasts, and is freed, with the thread.
        std::mem::forget(log.as_ref().map(dispatcher::set_default));
    }
}

/// Whether some runtime started this thread, so that waiting for a runtime's end could be waiting for itself.
pub fn is_ours() -> bool {
    OURS.get()
}

/// The kernel's number for this thread.
pub fn id() -> libc::pid_t {
    // SAFETY: the call takes nothing and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as libc::pid_t }
}

/// For a thread of this process that cannot be joined.
pub fn wait_for_end(id: libc::pid_t, patience: Duration) {
    let started = Instant::now();
    // SAFETY: signal 0 is not sent; it only asks whether the thread is there.
    while unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), id, 0) } == 0 && started.elapsed() < patience {
        thread::sleep(Duration::from_micros(200));
    }
}
