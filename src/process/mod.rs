//! What is process-wide, and how to share it with a host: threads, signals, `exit`, `fork` and resource limits.

pub mod exit;
pub mod fork;
pub mod imports;
pub mod threads;

use std::{
    ffi::{CStr, OsStr, c_void},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

static OURS: AtomicBool = AtomicBool::new(false);

/// Says that there is no host, so that the heap and the resource limits are ours to manage.
pub fn claim() {
    OURS.store(true, Relaxed);
}

/// glibc would keep what loading and a freed model leave behind, and the process would stay at its peak size.
/// A host's heap is left alone, since trimming a large one stalls its threads.
pub fn return_memory() {
    #[cfg(target_env = "gnu")]
    if OURS.load(Relaxed) {
        // SAFETY: `malloc_trim` may be called at any time from any thread.
        unsafe { libc::malloc_trim(0) };
    }
}

/// How many files may be open, after raising the limit towards `wanted` if it is ours to raise.
pub fn open_files_limit(wanted: usize) -> usize {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each call gets a valid `rlimit`.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        let raised = libc::rlimit { rlim_cur: limit.rlim_cur.max(wanted as u64).min(limit.rlim_max), ..limit };
        let is_raised = OURS.load(Relaxed) && libc::setrlimit(libc::RLIMIT_NOFILE, &raised) == 0;
        (if is_raised { raised } else { limit }).rlim_cur as usize
    }
}

/// The real path of the program or shared library that is mapped at `address`.
pub fn file_at(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: all zeros is a valid `Dl_info`. `dladdr` only looks the address up, and the name is copied at once.
    let path = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(address, &mut found) == 0 || found.dli_fname.is_null() {
            return None;
        }
        PathBuf::from(OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()))
    };
    path.canonicalize().ok()
}
