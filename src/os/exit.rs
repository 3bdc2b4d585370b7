//! Keeps threads out of a loaded library's code once `exit` starts to destroy its static objects.
//!
//! `exit` runs handlers newest first, and a C++ library registers one whenever it first uses a static object. This
//! module registers its own handler again each time that happens, so that its handler always runs first.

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

/// How long `exit` waits for threads that are inside a library.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

static EXITING: AtomicBool = AtomicBool::new(false);
static THREADS_INSIDE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// A guard that makes `exit` wait while this thread is inside a library. It cannot move to another thread.
pub struct ExitGuard(PhantomData<*const ()>);

/// Marks this thread as inside a library until the guard is dropped. Fails if the process has begun to exit.
pub fn enter() -> Result<ExitGuard> {
    let outermost = DEPTH.replace(DEPTH.get() + 1) == 0;
    let guard = ExitGuard(PhantomData);
    if outermost {
        THREADS_INSIDE.fetch_add(1, SeqCst);
        if EXITING.load(SeqCst) {
            bail!(Unavailable, "the process is exiting; finish with the runtime before calling exit");
        }
    }
    Ok(guard)
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            THREADS_INSIDE.fetch_sub(1, SeqCst);
        }
    }
}

/// Calls `release` to free a library's `object`. If the process has begun to exit, the object is leaked instead.
pub fn release(object: *mut c_void, release: impl FnOnce()) {
    /// The leaked objects. They are kept reachable, so that a leak checker does not blame the host.
    static ABANDONED: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    match enter() {
        Ok(_guard) => release(),
        Err(_) => _ = ABANDONED.try_lock().map(|mut abandoned| abandoned.push(object.addr())),
    }
}

/// Makes this module's exit handler run before the destructors of the library that is mapped at `address`.
///
/// # Safety
/// The library is never unloaded.
pub unsafe fn guard(address: *const c_void) {
    static GUARDED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    if GUARDED.lock().is_ok_and(|mut guarded| guarded.insert(address.addr())) {
        // SAFETY: the replacement has the type of the function that it stands for, and calls it.
        unsafe {
            imports::redirect(address, c"__cxa_atexit", add_handler as *const c_void);
            libc::atexit(wait_for_threads);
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
        libc::atexit(wait_for_threads);
        status
    }
}

extern "C" fn wait_for_threads() {
    if EXITING.swap(true, SeqCst) {
        return;
    }
    let started = Instant::now();
    while THREADS_INSIDE.load(SeqCst) > own_count() && started.elapsed() < LONGEST_WAIT {
        thread::sleep(Duration::from_millis(1));
    }
}

pub fn has_begun() -> bool {
    EXITING.load(SeqCst)
}

fn own_count() -> usize {
    usize::from(DEPTH.get() > 0)
}

/// Resets the count of threads in the child of a `fork`, where only the calling thread exists.
pub(super) fn forget_other_threads() {
    THREADS_INSIDE.store(own_count(), SeqCst);
}

/// Refuses all further entries without waiting. After a `fork`, threads that are gone may hold a library's locks.
pub(super) fn mark_exiting() {
    EXITING.store(true, SeqCst);
}
