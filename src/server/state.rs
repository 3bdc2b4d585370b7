//! What every connection of one server shares.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use tokio::sync::watch;

use super::{
    guard::Guard,
    metrics::{ServerFigures, ServerMetrics},
    observe::Observer,
    shared_memory::Regions,
    sweeper::Sweeper,
};
use crate::{
    base::{
        error::{Error, Result, bail, error},
        request::epoch_micros,
        spec::ServerSpec,
        tensor::buffer,
    },
    codec::budget::{Budget, CONNECTION_COST, TLS_COST},
    os::process,
    runtime::{
        Runtime, Subject,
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
    pub observer: Arc<Observer>,
    metrics: ServerMetrics,
    pub budget: Arc<Budget>,
    pub sweeper: Sweeper,
    pub connections: AtomicUsize,
    /// When the server began to listen, and the same in microseconds since 1970.
    pub started: (Instant, i64),
    /// What each connection takes of the budget.
    pub connection_cost: usize,
    /// This is `max_connections`, or what the budget has room for if that is less.
    pub most_connections: usize,
    /// This is set from the moment that a stop is asked for.
    pub unready: AtomicBool,
    draining: AtomicBool,
    drain: watch::Sender<bool>,
}

impl ServerState {
    pub fn new(
        Serving { repository, runtime }: Serving,
        spec: ServerSpec,
        guard: Guard,
        observer: Arc<Observer>,
    ) -> Self {
        let budget = Budget::new(spec.max_body_size, spec.max_buffered_bytes);
        let has_tls = spec.ports.iter().any(|port| port.tls.is_some());
        let connection_cost = CONNECTION_COST + if has_tls { TLS_COST } else { 0 };
        if process::is_standalone() {
            buffer::limit_pool(spec.max_buffered_bytes / 4);
        }
        Self {
            has_pipeline: runtime.pipeline().is_some(),
            repository,
            runtime,
            regions: Regions::default(),
            sweeper: Sweeper::default(),
            connection_cost,
            most_connections: spec.max_connections.min(budget.most_connections(connection_cost)),
            budget,
            spec,
            guard,
            observer,
            metrics: ServerMetrics::default(),
            connections: AtomicUsize::new(0),
            started: (Instant::now(), epoch_micros()),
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

    pub async fn drain_started(&self) {
        _ = self.drain.subscribe().wait_for(|draining| *draining).await;
    }

    /// Waits until the server is draining, and then for [`DRAIN_GRACE`].
    pub async fn drain_grace_over(&self) {
        self.drain_started().await;
        tokio::time::sleep(DRAIN_GRACE).await;
    }

    /// Waits until a gRPC stream that opens now must take no more requests, and returns why. That is at a stop, or a
    /// grace time after its connection `ages_at`. A stream that opens later than that still gets the whole grace time.
    pub async fn end_of_stream(&self, ages_at: Option<Instant>) -> Error {
        let end = ages_at.zip(self.spec.grpc.age_grace).map(|(time, grace)| time.max(Instant::now()) + grace);
        match within(end, self.drain_grace_over().map(Ok)).await {
            Ok(()) => stopping(),
            Err(_) => error!(
                Unavailable,
                "the connection is past --grpc-max-connection-age and its grace; open the stream again"
            ),
        }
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
            let most = self.most_connections;
            let limit = if most < self.spec.max_connections {
                "all that --max_buffered_bytes allows"
            } else {
                "--max_connections"
            };
            bail!(Overloaded, "the open connections are at {most}, which is {limit}; retry shortly, or reuse one");
        }
        Ok(())
    }

    /// Returns the page of `/metrics`.
    pub fn prometheus(&self) -> String {
        let figures = ServerFigures {
            is_ready: self.readiness().is_ok(),
            connections: self.connections.load(Relaxed),
            max_connections: self.most_connections,
            buffered_bytes: self.budget.held(),
            max_buffered_bytes: self.spec.max_buffered_bytes,
            spans: self.observer.spans.as_ref().map(|spans| spans.counts()).unwrap_or_default(),
            has_cpu_metrics: self.spec.observe.has_cpu_metrics,
        };
        self.runtime.prometheus() + &self.metrics.render(&self.runtime, figures)
    }

    /// Counts and logs the failure of a connection, or of a request whose head has not been read, and returns it.
    pub fn refused(&self, error: Error) -> Error {
        self.runtime.record_failure(&error, Subject::default());
        error
    }
}

/// Does what `Box::pin(make())` does. It allocates first, so that a future of kilobytes is built in place and not copied.
#[inline(always)]
pub fn pin_in_place<F: Future>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), make()))
}

/// Awaits `work`, unless the deadline passes first.
pub async fn within<T>(deadline: Option<Instant>, work: impl Future<Output = Result<T>>) -> Result<T> {
    match deadline {
        Some(deadline) => tokio::time::timeout_at(deadline.into(), work).await.map_err(|_| late())?,
        None => work.await,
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
