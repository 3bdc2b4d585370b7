//! Detects a `fork`. The child inherits an open runtime's locks and queues, but none of its threads.

use std::sync::{
    Once,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use super::exit;
use crate::base::error::{Result, bail};

static RUNTIMES: AtomicUsize = AtomicUsize::new(0);
static FORKED: AtomicBool = AtomicBool::new(false);

/// A guard that counts a runtime as open. It must live for as long as the runtime has threads.
pub struct RuntimeGuard(());

impl RuntimeGuard {
    pub fn new() -> Result<Self> {
        static WATCHING: Once = Once::new();
        check()?;
        // SAFETY: the handler only touches atomics and a plain thread-local, which is sound in a new child.
        WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        RUNTIMES.fetch_add(1, Relaxed);
        Ok(Self(()))
    }
}

impl Drop for RuntimeGuard {
    fn drop(&mut self) {
        RUNTIMES.fetch_sub(1, Relaxed);
    }
}

extern "C" fn in_child() {
    exit::forget_other_threads();
    if RUNTIMES.load(Relaxed) > 0 {
        FORKED.store(true, Relaxed);
        exit::mark_exiting();
    }
}

/// Returns whether this process was forked while a runtime was open. If so, it must not touch what it inherited.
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
