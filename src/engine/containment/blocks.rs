//! Allocates an engine's memory. The large blocks of a run must be granted, and are kept for the next run, since
//! faulting in fresh pages costs more than filling them. Unlike an engine's own arena, this can give each block back.

use std::{
    cell::Cell,
    ffi::c_void,
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// The alignment of every allocation. It is also the room for its header, and for kernels that read past its end.
const ALIGNMENT: usize = 64;
/// An allocation starts this far into its block. The kernel copies a reply's tensor to just past its head, early in a
/// page, and on AMD's Zen 3 that is several times slower if the source lies up to 64 bytes earlier in its own page.
const BLOCK_OFFSET: usize = 2048;
/// Smaller allocations come from the heap, and are not counted.
pub const SMALLEST_BLOCK: usize = 128 << 10;
/// A kept block that is longer than needed by more than this is cut down.
const MOST_SPARE: usize = 8 << 20;

/// The blocks that no run uses, each with the time at which it was freed. The latest is last.
static KEPT: Mutex<Vec<(Block, Instant)>> = Mutex::new(Vec::new());
static UNMAPPED: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static RUN: Cell<*const Run<'static>> = const { Cell::new(ptr::null()) };
}

/// The terms on which one run gets its blocks.
pub struct Run<'a> {
    /// The most bytes that the run may hold at once.
    most: usize,
    /// Whether its blocks are kept when it frees them.
    keeps: bool,
    /// It is given the bytes that the run would then hold, and those that are new to the process, and may refuse.
    grant: &'a dyn Fn(usize, usize) -> bool,
    held: Cell<usize>,
    /// Whether an allocation was refused because the run would have held more than `most`.
    pub is_too_large: Cell<bool>,
}

impl<'a> Run<'a> {
    /// `held` is what the run has taken already in other ways.
    pub fn new(most: usize, held: usize, keeps: bool, grant: &'a dyn Fn(usize, usize) -> bool) -> Self {
        Self { most, keeps, grant, held: held.into(), is_too_large: false.into() }
    }

    pub fn held(&self) -> usize {
        self.held.get()
    }

    /// Calls `work`, whose allocations on this thread belong to this run.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Leave;
        impl Drop for Leave {
            fn drop(&mut self) {
                RUN.set(ptr::null());
            }
        }
        RUN.set(ptr::from_ref(self).cast());
        let _leave = Leave;
        work()
    }

    fn take(&self, size: usize) -> Option<Block> {
        // Lengths come in steps of at most a sixteenth, so that a slightly longer request fits the same block.
        let length = size.checked_next_multiple_of((1 << (size.ilog2() - 4)).min(MOST_SPARE))?;
        if length > self.most.saturating_sub(self.held.get()) {
            self.is_too_large.set(true);
            return None;
        }
        let kept = take_kept(length);
        let more = length.saturating_sub(kept.as_ref().map_or(0, |block| block.length));
        if more > 0 && !(self.grant)(self.held.get() + length, more) {
            return None;
        }
        let block = match kept {
            Some(block) if more == 0 && block.length - length <= MOST_SPARE => Some(block),
            Some(block) => block.resized(length),
            None => Block::map(length),
        };
        match &block {
            Some(block) => self.held.set(self.held.get() + block.length),
            None => _ = UNMAPPED.fetch_add(more, Relaxed),
        }
        block
    }
}

/// A private mapping. Dropping it unmaps it.
struct Block {
    start: *mut c_void,
    length: usize,
}

// SAFETY: the block is the only owner of its mapping.
unsafe impl Send for Block {}

impl Block {
    fn map(length: usize) -> Option<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new anonymous mapping touches no other memory.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), length, access, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0) };
        (start != libc::MAP_FAILED).then(|| Self { start, length })
    }

    fn resized(mut self, length: usize) -> Option<Self> {
        // SAFETY: the range is this block's own mapping, and nothing points into it.
        let start = unsafe { libc::mremap(self.start, self.length, length, libc::MREMAP_MAYMOVE) };
        (start != libc::MAP_FAILED).then(|| {
            UNMAPPED.fetch_add(self.length.saturating_sub(length), Relaxed);
            self.start = start;
            self.length = length;
            self
        })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the range is this block's own mapping, and nothing points into it.
        unsafe { libc::munmap(self.start, self.length) };
        UNMAPPED.fetch_add(self.length, Relaxed);
    }
}

/// Takes the shortest kept block that holds `length`, or else the longest that does not, if it is within a factor of two.
fn take_kept(length: usize) -> Option<Block> {
    let mut kept = KEPT.lock();
    let lengths = kept.iter().map(|(block, _)| block.length).enumerate().rev();
    let near = lengths.filter(|&(_, own)| (length / 2..=length.saturating_mul(2)).contains(&own));
    let (index, _) = near.min_by_key(|&(_, own)| (own < length, own.abs_diff(length)))?;
    Some(kept.remove(index).0)
}

/// The record that stands just before each allocation.
enum Header {
    Heap(*mut c_void),
    Mapped { block: Block, keeps: bool },
}

const _: () = assert!(size_of::<Header>() <= ALIGNMENT);

/// Allocates `size` bytes. Returns null if there are none, or if this thread's run may not have them.
pub fn allocate(size: usize) -> *mut c_void {
    const SKIPPED: usize = BLOCK_OFFSET - ALIGNMENT;
    let Some(padded) = size.checked_add(3 * ALIGNMENT) else { return ptr::null_mut() };
    // SAFETY: the pointer is set only while `during` borrows the run.
    let (start, header) = match unsafe { RUN.get().as_ref() }.filter(|_| size >= SMALLEST_BLOCK) {
        Some(run) => match run.take(padded.saturating_add(SKIPPED)) {
            Some(block) => (block.start.wrapping_byte_add(SKIPPED), Header::Mapped { block, keeps: run.keeps }),
            None => return ptr::null_mut(),
        },
        // SAFETY: `malloc` takes only a number.
        None => match unsafe { libc::malloc(padded) } {
            start if start.is_null() => return start,
            start => (start, Header::Heap(start)),
        },
    };
    // SAFETY: the padding has room for the alignment and for the header, whose place is aligned too.
    unsafe {
        let memory = start.byte_add(start.cast::<u8>().align_offset(ALIGNMENT) + ALIGNMENT);
        memory.byte_sub(ALIGNMENT).cast::<Header>().write(header);
        memory
    }
}

/// # Safety
/// `memory` is null or came from [`allocate`], and is not used again.
pub unsafe fn free(memory: *mut c_void) {
    if memory.is_null() {
        return;
    }
    // SAFETY: `allocate` wrote the header there, and this is the only read of it.
    match unsafe { memory.byte_sub(ALIGNMENT).cast::<Header>().read() } {
        // SAFETY: the pointer came from `malloc`.
        Header::Heap(start) => unsafe { libc::free(start) },
        Header::Mapped { block, keeps } => {
            // SAFETY: the pointer is set only while `during` borrows the run.
            if let Some(run) = unsafe { RUN.get().as_ref() } {
                run.held.set(run.held.get().saturating_sub(block.length));
            }
            if keeps {
                KEPT.lock().push((block, Instant::now()));
            }
        }
    }
}

/// Unmaps the blocks that have been unused for `age`.
pub fn release_older_than(age: Duration) {
    let mut kept = KEPT.lock();
    let count = kept.partition_point(|(_, freed)| freed.elapsed() >= age);
    let _unmapped_after_unlock: Vec<_> = kept.drain(..count).collect();
    drop(kept);
}

/// Returns the granted bytes that this process has given back since the last call.
pub fn take_unmapped() -> usize {
    UNMAPPED.swap(0, Relaxed)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_run_gets_only_what_is_granted_and_within_its_limit() {
        let asked = Cell::new(0);
        let grant = |held, more| {
            asked.set(asked.get() + more);
            held < 500 * MIB
        };
        let run = Run::new(800 * MIB, 0, false, &grant);
        // SAFETY: each pointer came from `allocate`, is written within its size, and is freed once.
        run.during(|| unsafe {
            let [small, large] = [100, 300 * MIB].map(allocate);
            assert!([small, large].iter().all(|memory| !memory.is_null() && memory.addr().is_multiple_of(ALIGNMENT)));
            assert_eq!(large.addr() % 4096, BLOCK_OFFSET);
            large.cast::<u8>().add(300 * MIB - 1).write(1);
            assert!((300 * MIB..310 * MIB).contains(&asked.get()) && run.held() == asked.get());
            assert!(allocate(300 * MIB).is_null() && !run.is_too_large.get());
            assert!(allocate(600 * MIB).is_null() && run.is_too_large.get());
            assert!(allocate(usize::MAX - 1000).is_null());
            [small, large].into_iter().for_each(|memory| free(memory));
            assert_eq!(run.held(), 0);
        });
    }
}
