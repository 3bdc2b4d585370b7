//! Bounds the work in progress, and the number of requests that wait to start.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::base::error::{Result, bail};

const MOST_WAITING: usize = 1024;

pub struct Limiter {
    semaphore: Arc<Semaphore>,
    capacity: u32,
    waiting: AtomicUsize,
    /// The name of the setting that raises the capacity, for error messages.
    setting: &'static str,
}

impl Limiter {
    pub fn new(capacity: usize, setting: &'static str) -> Self {
        let capacity = capacity.try_into().unwrap_or(u32::MAX);
        Self { semaphore: Arc::new(Semaphore::new(capacity as usize)), capacity, waiting: AtomicUsize::new(0), setting }
    }

    /// Waits for `size` units of capacity, in order of arrival, or fails if too many requests wait already. A request
    /// that needs more than the whole capacity runs alone.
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
        let permit = self.semaphore.clone().acquire_many_owned(size.min(self.capacity as usize) as u32).await;
        Ok(permit.expect("the semaphore is never closed"))
    }

    pub fn taken(&self) -> usize {
        self.capacity as usize - self.semaphore.available_permits()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }
}
