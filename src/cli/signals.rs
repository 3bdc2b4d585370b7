//! Receives SIGINT and SIGTERM through a `signalfd`.
//!
//! Tokio's own signal support is left out, since it would leave descriptors behind in every host of the library.

use std::{
    fs::File,
    io::{self, Read},
    mem::MaybeUninit,
    os::fd::FromRawFd,
    ptr,
};

use tokio::io::{Interest, unix::AsyncFd};

/// SIGINT and SIGTERM, blocked so that they wait to be read rather than end the process.
pub struct BlockedSignals(File);

impl BlockedSignals {
    /// Blocks the signals. Call it before starting any thread, since each thread inherits the signal mask.
    pub fn new() -> io::Result<Self> {
        let mut signals = MaybeUninit::uninit();
        // SAFETY: the set is filled before it is read, and a new descriptor is ours to close.
        unsafe {
            libc::sigemptyset(signals.as_mut_ptr());
            libc::sigaddset(signals.as_mut_ptr(), libc::SIGINT);
            libc::sigaddset(signals.as_mut_ptr(), libc::SIGTERM);
            libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), ptr::null_mut());
            match libc::signalfd(-1, signals.as_ptr(), libc::SFD_NONBLOCK | libc::SFD_CLOEXEC) {
                ..0 => Err(io::Error::last_os_error()),
                descriptor => Ok(Self(File::from_raw_fd(descriptor))),
            }
        }
    }
}

pub struct Signals(AsyncFd<File>);

impl Signals {
    /// Registers the descriptor with Tokio. It must be called inside a Tokio runtime.
    pub fn new(blocked: BlockedSignals) -> io::Result<Self> {
        // SAFETY: the file owns its descriptor, and is never replaced.
        Ok(Self(unsafe { AsyncFd::register_with_interest(blocked.0, Interest::READABLE) }?))
    }

    pub async fn next(&self) {
        let mut record = [0; size_of::<libc::signalfd_siginfo>()];
        _ = self.0.async_io(Interest::READABLE, |mut file| file.read(&mut record)).await;
    }
}
