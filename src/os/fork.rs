//! Notices a `fork`. The child of a process with an open runtime has its locks and queues, but none of its threads.

use std::sync::{
    Once,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use super::exit;
use crate::base::error::{Result, bail};

static RUNTIMES: AtomicUsize = AtomicUsize::new(0);
static FORKED: AtomicBool = AtomicBool::new(false);

/// Held for as long as a runtime has threads.
pub struct Presence(());

impl Presence {
    pub fn new() -> Result<Self> {
        static WATCHING: Once = Once::new();
        check()?;
        // SAFETY: the handler only touches atomics and a plain thread-local, which is sound in a new child.
        WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        RUNTIMES.fetch_add(1, Relaxed);
        Ok(Self(()))
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        RUNTIMES.fetch_sub(1, Relaxed);
    }
}

extern "C" fn in_child() {
    exit::forget_other_threads();
    if RUNTIMES.load(Relaxed) > 0 {
        FORKED.store(true, Relaxed);
        exit::shut_at_once();
    }
}

/// Whether this process must leave everything that it inherited alone.
pub fn has_happened() -> bool {
    FORKED.load(Relaxed)
}

pub fn check() -> Result<()> {
    if has_happened() {
        bail!(
            Forked,
            "this process was forked while a runtime was open, and has none of its threads; open runtimes only after the fork"
        );
    }
    Ok(())
}
