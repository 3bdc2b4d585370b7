//! A bound on what is in progress, with a bounded line of requests that wait their turn.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::base::error::{Result, bail};

const MOST_WAITING: usize = 1024;

pub struct Limiter {
    room: Arc<Semaphore>,
    capacity: u32,
    waiting: AtomicUsize,
    /// The setting that makes it wider.
    setting: &'static str,
}

impl Limiter {
    pub fn new(capacity: usize, setting: &'static str) -> Self {
        let capacity = capacity.try_into().unwrap_or(u32::MAX);
        Self { room: Arc::new(Semaphore::new(capacity as usize)), capacity, waiting: AtomicUsize::new(0), setting }
    }

    /// Requests enter in their order. One that needs more than there is enters alone.
    pub async fn enter(&self, size: usize) -> Result<OwnedSemaphorePermit> {
        struct Waiting<'a>(&'a AtomicUsize);

        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }

        let others = self.waiting.fetch_add(1, Relaxed);
        let _waiting = Waiting(&self.waiting);
        if others >= MOST_WAITING {
            bail!(Overloaded, "{MOST_WAITING} requests wait for room in {}; retry shortly", self.setting);
        }
        let permit = self.room.clone().acquire_many_owned(size.min(self.capacity as usize) as u32).await;
        Ok(permit.expect("the semaphore is never closed"))
    }

    pub fn taken(&self) -> usize {
        self.capacity as usize - self.room.available_permits()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }
}
