//! What every connection of one server shares.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::sync::watch;

use super::{guard::Guard, shared_memory::Regions};
use crate::{
    base::{
        error::{Error, Result, bail, error},
        spec::ServerSpec,
    },
    codec::budget::Budget,
    runtime::{
        Runtime,
        repository::{Repository, Serving},
    },
};

/// The slowest pace at which a client may send a request. It may fall behind this pace by up to `read_timeout`.
const BYTES_A_SECOND: f64 = 65536.0;

/// A quiet connection stays open this long once the server is draining, for requests that are already on their way.
pub const DRAIN_GRACE: Duration = Duration::from_millis(100);

pub struct ServerState {
    pub repository: Option<Arc<Repository>>,
    pub runtime: Arc<Runtime>,
    pub has_pipeline: bool,
    pub regions: Regions,
    pub spec: ServerSpec,
    pub guard: Guard,
    pub budget: Arc<Budget>,
    pub connections: AtomicUsize,
    /// This is set from the moment that a stop is asked for.
    pub unready: AtomicBool,
    draining: AtomicBool,
    drain: watch::Sender<bool>,
}

impl ServerState {
    pub fn new(Serving { repository, runtime }: Serving, spec: ServerSpec, guard: Guard) -> Self {
        Self {
            has_pipeline: runtime.pipeline().is_some(),
            repository,
            runtime,
            regions: Regions::default(),
            budget: Budget::new(spec.max_body_size, spec.max_buffered_bytes),
            spec,
            guard,
            connections: AtomicUsize::new(0),
            unready: AtomicBool::new(false),
            draining: AtomicBool::new(false),
            drain: watch::Sender::new(false),
        }
    }

    pub fn start_draining(&self) {
        self.draining.store(true, Relaxed);
        self.drain.send_replace(true);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    /// Waits until the server is draining, and then for [`DRAIN_GRACE`].
    pub async fn drain_grace_over(&self) {
        _ = self.drain.subscribe().wait_for(|draining| *draining).await;
        tokio::time::sleep(DRAIN_GRACE).await;
    }

    pub fn is_stopping(&self) -> bool {
        self.unready.load(Relaxed)
    }

    pub fn readiness(&self) -> Result<()> {
        if self.is_stopping() {
            return Err(stopping());
        }
        self.runtime.readiness()
    }

    /// Returns how long the rest of a request may take, if it had `left` before these `bytes` came.
    /// That is never more than `read_timeout`, so that a fast start cannot pay for a long silence.
    pub fn time_left(&self, left: Duration, bytes: usize) -> Duration {
        (left + Duration::from_secs_f64(bytes as f64 / BYTES_A_SECOND)).min(self.spec.read_timeout)
    }

    /// How often a connection is checked for being idle or too slow.
    pub fn check_interval(&self) -> Duration {
        self.spec.read_timeout.min(self.spec.idle_timeout.unwrap_or(Duration::MAX)) / 4
    }

    pub fn too_slow(&self) -> Error {
        let seconds = self.spec.read_timeout.as_secs();
        error!(
            SlowClient,
            "the request fell {seconds} s (--read_timeout_s) behind a pace of 64 KiB a second; send it faster, and all of it"
        )
    }

    /// Refuses the requests of a connection that is past `max_connections`.
    pub fn check_connection(&self, over_limit: bool) -> Result<()> {
        if over_limit {
            bail!(
                Overloaded,
                "{} connections are open, which is --max_connections; retry shortly, or reuse one",
                self.spec.max_connections
            );
        }
        Ok(())
    }

    /// Counts and logs a failure that happened outside the runtime, and returns it.
    pub fn refused(&self, error: Error, log_id: u64) -> Error {
        self.runtime.record_failure(&error, log_id);
        error
    }
}

pub fn late() -> Error {
    error!(
        DeadlineExceeded,
        "the deadline passed while the request was being read or its reply written; allow more time"
    )
}

pub fn stopping() -> Error {
    error!(Unavailable, "the server is stopping; retry on another")
}
