//! Memory that is shared with another process, which may shrink it at any time.
//!
//! Touching a page that is gone raises SIGBUS. The handler here puts zeros in that mapping's place and marks it torn,
//! so the code that touched it goes on, and its owner fails the request. Any other SIGBUS goes where it went before.

use std::{
    ffi::{c_int, c_void},
    fs::File,
    io,
    os::fd::AsRawFd,
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

const MOST: usize = 2048;
/// A sparse file costs its maker nothing, and could take all our addresses.
const MOST_BYTES: usize = 1 << 40;
const LARGEST_PAGE: usize = 64 << 10;
const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// A signal handler may take no lock, so mappings are listed in atomics.
struct Entry {
    start: AtomicUsize,
    /// 0 until `start` is set.
    length: AtomicUsize,
    is_torn: AtomicBool,
}

static ENTRIES: [Entry; MOST] =
    [const { Entry { start: AtomicUsize::new(0), length: AtomicUsize::new(0), is_torn: AtomicBool::new(false) } };
        MOST];
static FORMER: OnceLock<libc::sigaction> = OnceLock::new();

/// With the bytes that are mapped before those that were asked for.
pub struct Mapping(&'static Entry, usize);

impl Mapping {
    pub fn new(file: &File, offset: usize, length: usize) -> io::Result<Self> {
        let skipped = offset % LARGEST_PAGE;
        let from = (offset - skipped) as libc::off_t;
        let length = (skipped + length).max(1);
        if ENTRIES.iter().map(|entry| entry.length.load(SeqCst)).sum::<usize>().saturating_add(length) > MOST_BYTES {
            return Err(io::Error::other("all regions together would be over 1 TiB"));
        }
        // SAFETY: the handler has the type that its flag says, and the new mapping overlaps nothing.
        unsafe {
            FORMER.get_or_init(|| {
                let (mut own, mut former): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
                own.sa_sigaction = on_fault as *const () as usize;
                own.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
                libc::sigaction(libc::SIGBUS, &own, &mut former);
                former
            });
            let start = libc::mmap(ptr::null_mut(), length, READ_WRITE, libc::MAP_SHARED, file.as_raw_fd(), from);
            if start == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            let is_ours = |entry: &&Entry| entry.start.compare_exchange(0, start as usize, SeqCst, SeqCst).is_ok();
            let Some(entry) = ENTRIES.iter().find(is_ours) else {
                libc::munmap(start, length);
                return Err(io::ErrorKind::OutOfMemory.into());
            };
            entry.is_torn.store(false, SeqCst);
            entry.length.store(length, SeqCst);
            Ok(Self(entry, skipped))
        }
    }

    pub fn start(&self) -> *mut u8 {
        (self.0.start.load(SeqCst) + self.1) as *mut u8
    }

    /// Whether it has lost its file's pages, for good.
    pub fn is_torn(&self) -> bool {
        self.0.is_torn.load(SeqCst)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is this one's own, and nothing borrows from it any more.
        unsafe { libc::munmap(self.0.start.load(SeqCst) as *mut c_void, self.0.length.swap(0, SeqCst)) };
        self.0.start.store(0, SeqCst);
    }
}

extern "C" fn on_fault(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`. A mapping that was touched is alive, so it is ours to replace.
    unsafe {
        let address = (*info).si_addr() as usize;
        for entry in &ENTRIES {
            let (length, start) = (entry.length.load(SeqCst), entry.start.load(SeqCst));
            if address.wrapping_sub(start) < length {
                entry.is_torn.store(true, SeqCst);
                let zeros = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
                if libc::mmap(start as *mut c_void, length, READ_WRITE, zeros, -1, 0) != libc::MAP_FAILED {
                    return;
                }
            }
        }
        // The fault comes again on return, and then meets the former handler.
        libc::sigaction(libc::SIGBUS, FORMER.get().unwrap_or(&std::mem::zeroed()), ptr::null_mut());
    }
}
