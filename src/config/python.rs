//! Builds the spec of a Python op's workers, which are served like a model.

use std::{path::PathBuf, time::Duration};

use serde_json::{Value, json};

use crate::base::{
    error::Origin,
    spec::{BatchSpec, ModelSpec, PythonOpSpec, Source},
};

/// The batch size of a batch function whose `batch_size` is not set.
pub const DEFAULT_BATCH_SIZE: usize = 32;
const DEFAULT_QUEUE_SIZE: usize = 1024;

pub struct WorkerOptions<'a> {
    /// The op's name.
    pub name: &'a str,
    pub script: Option<(Vec<String>, PathBuf)>,
    pub concurrency: usize,
    /// The most requests in a batch, and how long a smaller batch waits for more.
    pub batch: (usize, Duration),
    pub timeout: Option<Duration>,
    pub origin: Origin,
}

/// Builds the workers' spec. `own` holds further settings for `oarlock/_worker.py`, which override the defaults.
pub fn workers(key: &str, options: WorkerOptions, own: Value) -> ModelSpec {
    let WorkerOptions { name, script, concurrency, batch: (size, wait), timeout, origin } = options;
    let mut settings = json!({
        "op": name, "concurrency": concurrency, "feeds": [], "fetches": [],
        "params": {}, "model_config": null, "fetch_list": [],
    });
    own.as_object().into_iter().flatten().for_each(|(key, value)| settings[key] = value.clone());
    let batching = BatchSpec {
        threads: concurrency,
        max_items: Some(size).filter(|&size| size > 1),
        delay: if size > 1 { wait } else { Duration::ZERO },
        max_queue: DEFAULT_QUEUE_SIZE,
        independent: Some(true),
        ..BatchSpec::default()
    };
    let config = json!({"concurrency": concurrency, "batch_size": size, "timeout": timeout.map(|time| time.as_secs_f64() * 1e3)});
    let source = Source::Python(PythonOpSpec { name: name.into(), script, settings, timeout });
    ModelSpec { batching, config: config.into(), origin, ..ModelSpec::new(key, source) }
}
