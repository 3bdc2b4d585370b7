//! One service's figures, by request. They outlive reloads.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{Counter, Failed, Failures};
use crate::base::{error::Kind, request::epoch_micros};

/// How often something happened, and how long it took in all.
#[derive(Debug, Default)]
pub struct Timer {
    pub count: Counter,
    pub nanos: Counter,
}

impl Timer {
    pub fn record(&self, time: Duration) {
        self.count.add(1);
        self.nanos.add_time(time);
    }
}

/// Where the time of the requests that ran went.
#[derive(Debug, Default)]
pub struct Spent {
    pub queue_nanos: Counter,
    pub run_nanos: Counter,
}

#[derive(Debug)]
pub struct ServiceMetrics {
    pub success: Timer,
    pub failure: Timer,
    pub failed: Failures,
    /// Batch items of the requests that ran and succeeded.
    pub items: Counter,
    pub spent: Spent,
    pub cache_hit: Timer,
    pub cache_miss: Timer,
    born: (Instant, i64),
    /// Nanoseconds from `born` to the last success; 0 for none.
    last: AtomicU64,
}

impl Default for ServiceMetrics {
    fn default() -> Self {
        Self {
            success: Timer::default(),
            failure: Timer::default(),
            failed: Failures::default(),
            items: Counter::default(),
            spent: Spent::default(),
            cache_hit: Timer::default(),
            cache_miss: Timer::default(),
            born: (Instant::now(), epoch_micros()),
            last: AtomicU64::new(0),
        }
    }
}

impl ServiceMetrics {
    pub fn succeeded(&self, started: Instant, now: Instant) {
        self.success.record(now - started);
        self.last.store((now - self.born.0).as_nanos() as u64, Relaxed);
    }

    pub fn failed(&self, kind: Kind, time: Duration) {
        self.failure.record(time);
        self.failed.count(match kind {
            Kind::Overloaded | Kind::DeadlineExceeded => Failed::Rejected,
            Kind::Cancelled => Failed::Cancelled,
            Kind::Engine | Kind::EngineBroken | Kind::Op | Kind::Coded(_) => Failed::Backend,
            _ => Failed::Other,
        });
    }

    /// Milliseconds since 1970; 0 if nothing has succeeded.
    pub fn last_success(&self) -> u64 {
        let last = self.last.load(Relaxed);
        if last == 0 { 0 } else { (self.born.1 as u64 + last / 1000) / 1000 }
    }
}

const PAGE: usize = 256;

/// Engine runs by their batch size, up to 65,535. A page is made when a size in it first comes.
#[derive(Debug)]
pub struct RunsBySize(Box<[OnceLock<Box<[Timer]>>]>);

impl Default for RunsBySize {
    fn default() -> Self {
        Self((0..PAGE).map(|_| OnceLock::new()).collect())
    }
}

impl RunsBySize {
    pub fn record(&self, size: usize, time: Duration) {
        if let Some(page) = self.0.get(size / PAGE) {
            page.get_or_init(|| (0..PAGE).map(|_| Timer::default()).collect())[size % PAGE].record(time);
        }
    }

    pub fn read(&self) -> impl Iterator<Item = (usize, &Timer)> {
        let pages = self.0.iter().enumerate().filter_map(|(number, page)| Some((number * PAGE..).zip(page.get()?)));
        pages.flatten().filter(|(_, runs)| runs.count.get() > 0)
    }
}
