//! Timers and sockets that work from any thread, since a host's threads and the runtime threads have no Tokio.

use std::{sync::OnceLock, thread::JoinHandle, time::Instant};

use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
    time::Sleep,
};

use super::threads;
use crate::base::error::{Result, error};

/// A Tokio runtime for timers and sockets. It has no thread until it is [started](Self::start).
#[derive(Default)]
pub struct Reactor {
    handle: OnceLock<Handle>,
    /// The reactor's thread, and the sender that ends it when dropped.
    thread: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
}

impl Reactor {
    pub fn start(&self) -> Result<()> {
        let mut thread = self.thread.lock();
        if thread.is_none() {
            let mut builder = Builder::new_current_thread();
            builder.enable_all().max_blocking_threads(4).thread_name("resolver");
            let tokio = builder.build().map_err(|cause| error!(Config, "cannot start the timers: {cause}"))?;
            let (stop, stopped) = oneshot::channel();
            let handle = tokio.handle().clone();
            *thread = Some((stop, threads::spawn("reactor", move || _ = tokio.block_on(stopped))?));
            _ = self.handle.set(handle);
        }
        Ok(())
    }

    pub fn handle(&self) -> &Handle {
        self.handle.get().expect("whatever uses the reactor starts it as it is bound")
    }

    /// Awaits `work`, or returns `None` if it has not ended by `deadline`.
    pub async fn before<T>(&self, deadline: Instant, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            outcome = work => Some(outcome),
            () = self.sleep_until(deadline) => None,
        }
    }

    fn sleep_until(&self, time: Instant) -> Sleep {
        let _inside = self.handle().enter();
        tokio::time::sleep_until(time.into())
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.get_mut().take() {
            drop(stop);
            _ = thread.join();
        }
    }
}
