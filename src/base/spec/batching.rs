//! How a model queues and merges requests.

use std::{collections::BTreeMap, time::Duration};

use crate::base::tensor::Name;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BatchSpec {
    pub threads: usize,
    /// The most items in a batch; `None` runs each request whole and alone.
    pub max_items: Option<usize>,
    /// Whether requests stay apart even so, and `max_items` only splits long ones.
    pub alone: bool,
    /// Ascending sizes at which a batch runs without waiting; empty for only `max_items`.
    pub preferred: Vec<usize>,
    pub split: bool,
    pub overrun: bool,
    /// How long a batch that is not full waits for more.
    pub delay: Duration,
    /// The most requests that wait.
    pub max_queue: usize,
    pub levels: Levels,
    /// Whether merging, splitting or filling is only a default, so that it needs a proof and no probe will do.
    pub is_unasked: bool,
    /// Overrides what the analysis and the probe find of the rows.
    pub independent: Option<bool>,
    /// Inputs that are passed once for a batch, not once for a row.
    pub shared_inputs: Vec<Name>,
    /// Inputs whose variable dimensions may be padded, each with its value.
    pub pad: Vec<(Name, f64)>,
    /// Ascending upper lengths; padded requests merge only within one.
    pub buckets: Vec<usize>,
    /// Whether FP32 outputs are computed with less precision, so that they agree only as far as FP16 ones do.
    pub is_rough: bool,
}

/// The priority levels of a queue. Level 1 goes first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Levels {
    /// The last level and the default one. Without them every priority is a level, and a request with none goes last.
    pub last_and_default: Option<(u32, u32)>,
    pub usual: LevelSpec,
    pub special: BTreeMap<u32, LevelSpec>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LevelSpec {
    pub max_queue: Option<usize>,
    /// How long a request may wait.
    pub timeout: Option<Duration>,
    /// Whether a request may set a shorter one.
    pub takes_own_timeout: bool,
    /// Whether a request that has waited so long gives way to the others of its level, rather than fails.
    pub only_demotes: bool,
}

impl Levels {
    /// `priority` is 0 for none.
    pub fn of(&self, priority: u32) -> (u32, &LevelSpec) {
        let (last, default) = self.last_and_default.unwrap_or((u32::MAX, u32::MAX));
        let level = if (1..=last).contains(&priority) { priority } else { default };
        (level, self.special.get(&level).unwrap_or(&self.usual))
    }

    pub fn least_bound(&self) -> usize {
        self.special.values().chain([&self.usual]).filter_map(|level| level.max_queue).min().unwrap_or(usize::MAX)
    }

    pub fn have_timeouts(&self) -> bool {
        self.special.values().chain([&self.usual]).any(|level| level.timeout.is_some() || level.takes_own_timeout)
    }
}
