//! Builds the spec of a Python op's workers, which are served like a model.

use std::{path::PathBuf, time::Duration};

use serde_json::{Value, json};

use crate::base::{
    error::Origin,
    spec::{BatchSpec, Declared, ModelSpec, PythonOpSpec, Source},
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
    /// The feeds and fetches that the prototxt of the op's model declares.
    pub declared: (&'a [Declared], &'a [Declared]),
    pub origin: Origin,
}

/// Builds the workers' spec. `own` holds further settings for `oarlock/_worker.py`, which override the defaults.
pub fn workers(key: &str, options: WorkerOptions, own: Value) -> ModelSpec {
    let WorkerOptions { name, script, concurrency, batch: (size, wait), timeout, declared, origin } = options;
    let aliases = |all: &[Declared]| all.iter().map(|each| each.alias.to_string()).collect::<Vec<_>>();
    let mut settings = json!({
        "op": name, "concurrency": concurrency, "feeds": aliases(declared.0), "fetches": aliases(declared.1),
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
    ModelSpec::of_op(
        key,
        Source::Python(PythonOpSpec { name: name.into(), script, settings, timeout }),
        batching,
        config,
        origin,
    )
}
