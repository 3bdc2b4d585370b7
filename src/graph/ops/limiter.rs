//! Bounds the work in progress, and the number of requests that wait to start.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::base::error::{Result, bail};

const MOST_WAITING: usize = 1024;

pub struct Limiter {
    semaphore: Arc<Semaphore>,
    capacity: u32,
    /// Each waiting request holds one of these `MOST_WAITING` permits.
    waiting: Semaphore,
    /// The name of the setting that raises the capacity, for error messages.
    setting: &'static str,
}

impl Limiter {
    pub fn new(capacity: usize, setting: &'static str) -> Self {
        let capacity = capacity.try_into().unwrap_or(u32::MAX);
        let semaphore = Arc::new(Semaphore::new(capacity as usize));
        Self { semaphore, capacity, waiting: Semaphore::new(MOST_WAITING), setting }
    }

    /// Waits for `size` units of capacity, in order of arrival, or fails if too many requests wait already. A request
    /// that needs more than the whole capacity runs alone.
    pub async fn enter(&self, size: usize) -> Result<OwnedSemaphorePermit> {
        let Ok(_waiting) = self.waiting.try_acquire() else {
            bail!(Overloaded, "{MOST_WAITING} requests wait for room in {}; retry shortly", self.setting);
        };
        let permit = self.semaphore.clone().acquire_many_owned(size.min(self.capacity as usize) as u32).await;
        Ok(permit.expect("the semaphore is never closed"))
    }

    pub fn taken(&self) -> usize {
        self.capacity as usize - self.semaphore.available_permits()
    }

    pub fn waiting(&self) -> usize {
        MOST_WAITING - self.waiting.available_permits()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::base::error::Kind;

    #[test]
    fn only_so_many_requests_wait_and_a_cancelled_one_frees_its_place() {
        let limiter = Limiter::new(1, "the test");
        let _running = limiter.enter(1).now_or_never().unwrap().unwrap();
        assert_eq!([limiter.taken(), limiter.waiting()], [1, 0]);
        let mut waiting: Vec<_> = (0..MOST_WAITING).map(|_| Box::pin(limiter.enter(1))).collect();
        assert!(waiting.iter_mut().all(|request| request.now_or_never().is_none()));
        assert_eq!(limiter.enter(1).now_or_never().unwrap().unwrap_err().kind, Kind::Overloaded);
        waiting.pop();
        assert_eq!(limiter.waiting(), MOST_WAITING - 1);
        assert!(limiter.enter(1).now_or_never().is_none());
    }
}
