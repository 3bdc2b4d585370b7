//! Keeps threads out of a loaded library's code once `exit` starts to destroy its static objects.
//!
//! `exit` runs handlers newest first, and a C++ library adds one whenever it first uses a static object. So the gate's
//! own handler is added again after each of those, which keeps it in front.

use std::{
    cell::Cell,
    collections::BTreeSet,
    ffi::{c_int, c_void},
    marker::PhantomData,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use super::imports;
use crate::base::error::{Result, bail};

/// How long `exit` waits for code that is running.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

static SHUT: AtomicBool = AtomicBool::new(false);
static THREADS_INSIDE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static PASSES: Cell<usize> = const { Cell::new(0) };
}

/// Holds up `exit` for as long as it lives. It belongs to one thread.
pub struct Pass(PhantomData<*const ()>);

pub fn enter() -> Result<Pass> {
    let outermost = PASSES.replace(PASSES.get() + 1) == 0;
    let pass = Pass(PhantomData);
    if outermost {
        THREADS_INSIDE.fetch_add(1, SeqCst);
        if SHUT.load(SeqCst) {
            bail!(Unavailable, "the process is exiting; finish with the runtime before calling exit");
        }
    }
    Ok(pass)
}

impl Drop for Pass {
    fn drop(&mut self) {
        if PASSES.replace(PASSES.get() - 1) == 1 {
            THREADS_INSIDE.fetch_sub(1, SeqCst);
        }
    }
}

/// Calls `release`, which frees a guarded library's `object`, unless it is too late for that.
pub fn release(object: *mut c_void, release: impl FnOnce()) {
    /// Keeps them reachable, so that a leak checker does not blame the host.
    static ABANDONED: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    match enter() {
        Ok(_pass) => release(),
        Err(_) => _ = ABANDONED.try_lock().map(|mut abandoned| abandoned.push(object.addr())),
    }
}

/// Puts the gate before the destructors of the library that is mapped at `address`.
///
/// # Safety
/// The library is never unloaded.
pub unsafe fn guard(address: *const c_void) {
    static GUARDED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    if GUARDED.lock().is_ok_and(|mut guarded| guarded.insert(address.addr())) {
        // SAFETY: the replacement has the type of the function that it stands for, and calls it.
        unsafe {
            imports::redirect(address, c"__cxa_atexit", add_handler as *const c_void);
            libc::atexit(shut);
        }
    }
}

unsafe extern "C" {
    fn __cxa_atexit(handler: *const c_void, argument: *mut c_void, library: *mut c_void) -> c_int;
}

unsafe extern "C" fn add_handler(handler: *const c_void, argument: *mut c_void, library: *mut c_void) -> c_int {
    // SAFETY: the arguments were meant for this function.
    unsafe {
        let status = __cxa_atexit(handler, argument, library);
        libc::atexit(shut);
        status
    }
}

extern "C" fn shut() {
    if SHUT.swap(true, SeqCst) {
        return;
    }
    let started = Instant::now();
    while THREADS_INSIDE.load(SeqCst) > own_share() && started.elapsed() < LONGEST_WAIT {
        thread::sleep(Duration::from_millis(1));
    }
}

pub fn has_begun() -> bool {
    SHUT.load(SeqCst)
}

fn own_share() -> usize {
    usize::from(PASSES.get() > 0)
}

/// For the child of a `fork`, where the other threads are gone.
pub(super) fn forget_other_threads() {
    THREADS_INSIDE.store(own_share(), SeqCst);
}

/// For a process whose libraries may be locked by threads that are gone.
pub(super) fn shut_at_once() {
    SHUT.store(true, SeqCst);
}
