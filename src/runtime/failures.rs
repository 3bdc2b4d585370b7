//! Logs failed requests, at a bounded rate and without tensor data.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::{
    error::{Error, Kind},
    request::epoch_micros,
};

const LINES_A_SECOND: u64 = 10;

#[derive(Default)]
pub struct FailureLog {
    second: AtomicU64,
    lines: AtomicU64,
    unlogged: AtomicU64,
}

impl FailureLog {
    pub fn record(&self, error: &Error, log_id: u64) {
        let second = (epoch_micros() / 1_000_000) as u64;
        if self.second.swap(second, Relaxed) != second {
            self.lines.store(0, Relaxed);
        }
        if self.lines.fetch_add(1, Relaxed) >= LINES_A_SECOND {
            self.unlogged.fetch_add(1, Relaxed);
            return;
        }
        let reason = match error.kind {
            // A message from a parser or an engine may quote a request's values, so it is not logged.
            Kind::Malformed => "it cannot be parsed; the client was told why",
            Kind::Engine | Kind::EngineBroken => "the engine failed on it; the client was told why",
            _ => &error.message,
        };
        let unlogged = Some(self.unlogged.swap(0, Relaxed)).filter(|&count| count > 0);
        tracing::warn!(log_id, kind = ?error.kind, unlogged, "a request failed: {reason}");
    }
}
