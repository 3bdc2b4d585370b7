//! The workers of a Python op, which are served like a model.

use std::{path::PathBuf, time::Duration};

use serde_json::{Value, json};

use crate::base::{
    error::Origin,
    spec::{BatchSpec, Declared, ModelSpec, PythonOpSpec, Source},
};

/// Of a batch function whose `batch_size` is not set.
pub const USUAL_BATCH: usize = 32;
const USUAL_QUEUE: usize = 1024;

pub struct Role<'a> {
    /// The op's own.
    pub name: &'a str,
    pub script: Option<(Vec<String>, PathBuf)>,
    pub concurrency: usize,
    /// The most requests, and how long fewer wait for more.
    pub batch: (usize, Duration),
    pub timeout: Option<Duration>,
    /// The feeds and fetches of its model's prototxt.
    pub declared: (&'a [Declared], &'a [Declared]),
    pub origin: Origin,
}

/// `own` are the settings for `oarlock/_worker.py` that the role does not give.
pub fn workers(key: &str, role: Role, own: Value) -> ModelSpec {
    let Role { name, script, concurrency, batch: (size, wait), timeout, declared, origin } = role;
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
        max_queue: USUAL_QUEUE,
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
