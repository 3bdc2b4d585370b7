//! Records a model's latest loads.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;

use crate::base::{error::Error, request::epoch_micros, spec::ModelSpec};

const KEPT: usize = 20;

#[derive(Default)]
pub struct History(Mutex<VecDeque<Attempt>>);

#[derive(Clone)]
pub struct Attempt {
    pub epoch_micros: i64,
    pub took: Duration,
    pub version: u64,
    pub is_reload: bool,
    /// The generation of the loaded version, or the reason that the load failed.
    pub outcome: Result<u64, Error>,
}

impl Attempt {
    pub fn now(spec: &ModelSpec, is_reload: bool, took: Duration, outcome: Result<u64, &Error>) -> Self {
        let outcome = outcome.map_err(Clone::clone);
        Self { epoch_micros: epoch_micros(), took, version: spec.key.version, is_reload, outcome }
    }
}

impl History {
    /// Records a load. A failure that repeats the last one replaces it, so that retries do not push out the rest.
    pub fn add(&self, attempt: Attempt) {
        let mut all = self.0.lock();
        if all.back().is_some_and(|last| last.outcome.is_err() && last.outcome == attempt.outcome) {
            all.pop_back();
        } else if all.len() == KEPT {
            all.pop_front();
        }
        all.push_back(attempt);
    }

    /// Returns the recorded loads, oldest first.
    pub fn read(&self) -> Vec<Attempt> {
        self.0.lock().iter().cloned().collect()
    }
}
