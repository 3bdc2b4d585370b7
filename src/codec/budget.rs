//! Bounds the bytes of one request, and of all requests and replies that are held at once.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::base::error::{Result, bail};

pub struct Budget {
    pub max_body: usize,
    max_total: usize,
    held: AtomicUsize,
}

/// The bytes that one request holds of the budget. Dropping it gives them back.
pub struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
    /// The bytes that `add` has counted but not yet taken from the budget, which saves atomic operations.
    unbooked: usize,
}

impl Budget {
    pub fn new(max_body: usize, max_total: usize) -> Arc<Self> {
        Arc::new(Self { max_body, max_total, held: AtomicUsize::new(0) })
    }

    pub fn charge(self: &Arc<Self>) -> Charge {
        Charge { budget: self.clone(), bytes: 0, unbooked: 0 }
    }

    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    pub fn is_half_spent(&self) -> bool {
        self.held() > self.max_total / 2
    }

    /// Refuses a body of over `max_body` bytes. `state` qualifies the size in the error, as "at least " does.
    pub fn check_body(&self, bytes: usize, state: &str) -> Result<()> {
        if bytes > self.max_body {
            bail!(
                TooLarge,
                "the request is {state}{bytes} bytes, over --max_body_size of {}; send less at once, or raise that flag",
                self.max_body
            );
        }
        Ok(())
    }
}

impl Charge {
    /// Returns a charge that no budget limits, for data that no client sent or that has been charged already.
    /// Its largest body is protobuf's limit of 2 GiB.
    pub fn free() -> Self {
        static UNBOUNDED: LazyLock<Arc<Budget>> = LazyLock::new(|| Budget::new(i32::MAX as usize, usize::MAX / 2));
        UNBOUNDED.charge()
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Raises the charge to `bytes`. Count only bytes that have arrived, never a length that a client declares.
    pub fn raise_to(&mut self, bytes: usize) -> Result<()> {
        let more = bytes.saturating_sub(self.bytes);
        let most = self.budget.max_total;
        if bytes > most {
            bail!(
                TooLarge,
                "decoded, the request takes more than --max_buffered_bytes of {most}; send less at once, or raise that flag"
            );
        }
        if self.budget.held.fetch_update(Relaxed, Relaxed, |held| (held + more <= most).then_some(held + more)).is_err()
        {
            bail!(Overloaded, "requests and unsent replies hold --max_buffered_bytes, {most}; retry shortly");
        }
        self.bytes += more;
        Ok(())
    }

    /// Adds the memory that decoding is about to take.
    pub fn add(&mut self, bytes: usize) -> Result<()> {
        self.unbooked += bytes;
        if self.unbooked < 64 << 10 {
            return Ok(());
        }
        let more = std::mem::take(&mut self.unbooked);
        self.raise_to(self.bytes + more)
    }

    /// Turns this into the charge for a reply of `bytes`. An answer is never thrown away, so it may overdraw the
    /// budget, which then refuses new requests.
    pub fn for_reply(mut self, bytes: usize) -> Self {
        self.budget.held.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
        self.bytes = bytes;
        self
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.held.fetch_sub(self.bytes, Relaxed);
    }
}
