//! Logs the progress of a plan's build, and saves the plan.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing::{Dispatch, dispatcher};

use crate::os::exit;

const PROGRESS_EVERY: Duration = Duration::from_secs(3);

/// A build in progress. TensorRT calls it from any of its threads.
pub struct Build {
    plan_file: PathBuf,
    log: Dispatch,
    started: Instant,
    next_line: Mutex<Duration>,
    pub written: Mutex<io::Result<()>>,
}

impl Build {
    pub fn new(plan_file: &Path) -> Self {
        Self {
            plan_file: plan_file.into(),
            log: dispatcher::get_default(Dispatch::clone),
            started: Instant::now(),
            next_line: Mutex::new(PROGRESS_EVERY),
            written: Mutex::new(Ok(())),
        }
    }

    /// Logs the progress now and then. Returns `false`, which cancels the build, once the process is exiting.
    pub(super) fn report_progress(&self, phase: String, step: i32) -> bool {
        let time = self.started.elapsed();
        let mut next_line = self.next_line.lock();
        if time >= *next_line {
            *next_line = time + PROGRESS_EVERY.max(time / 10);
            dispatcher::with_default(&self.log, || {
                tracing::info!("still building after {} s: {phase}, step {step}", time.as_secs())
            });
        }
        !exit::has_begun()
    }

    pub(super) fn finished(&self, plan: &[u8], warnings: String) {
        warnings.lines().for_each(|line| tracing::warn!("TensorRT: {line}"));
        *self.written.lock() = fs::write(&self.plan_file, plan);
    }
}
