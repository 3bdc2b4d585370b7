//! Pipelines, Python workers and other servers.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use super::{CallerSpec, Declared, ModelKey};
use crate::base::{error::Origin, tensor::Name};

#[derive(Clone, Debug, PartialEq)]
pub struct PipelineSpec {
    /// Each comes after those that it reads. The reply has the results of those that none reads.
    pub stages: Vec<StageSpec>,
    /// The most requests inside at once. Others wait.
    pub width: usize,
    /// Of a request that runs into a stage's timeout.
    pub tries: usize,
    /// How often its figures are logged.
    pub summary_interval: Option<Duration>,
    /// Where a Chrome trace of every request goes.
    pub trace_file: Option<PathBuf>,
    /// Whether a request's `name` may be any.
    pub is_nameless: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StageSpec {
    pub name: Name,
    /// The positions of earlier stages, or `None` for the request.
    pub sources: Vec<Option<usize>>,
    /// Its workers, if it has Python code.
    pub code: Option<ModelKey>,
    pub call: Option<CallSpec>,
    pub origin: Origin,
}

/// How a stage calls its model.
#[derive(Clone, Debug, PartialEq)]
pub struct CallSpec {
    pub callee: Callee,
    /// Empty for all that the model gives.
    pub fetch_list: Vec<Name>,
    /// For an input, the name of its value, where that is another.
    pub feed_names: BTreeMap<Name, Name>,
    /// Of one try.
    pub timeout: Option<Duration>,
    pub tries: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Callee {
    Model(ModelKey),
    /// With what its client config says of its feeds.
    Remote(RemoteSpec, Vec<Declared>),
}

/// Servers that give the same answers.
#[derive(Clone, Debug, PartialEq)]
pub struct RemoteSpec {
    /// Each is `HOST:PORT`.
    pub addresses: Vec<String>,
    pub service: String,
    /// How long one of them has to answer.
    pub timeout: Duration,
    pub caller: Box<CallerSpec>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PythonOpSpec {
    pub name: Name,
    /// A script's command line and the folder to run it in; `None` for a class that `settings` name.
    pub script: Option<(Vec<String>, PathBuf)>,
    /// For `oarlock/_worker.py`.
    pub settings: serde_json::Value,
    /// The longest that a worker may take between two messages.
    pub timeout: Option<Duration>,
}

impl CallSpec {
    pub fn of(callee: Callee) -> Self {
        Self { callee, fetch_list: Vec::new(), feed_names: BTreeMap::new(), timeout: None, tries: 1 }
    }
}

impl StageSpec {
    pub fn remote_mut(&mut self) -> Option<&mut RemoteSpec> {
        if let Callee::Remote(remote, _) = &mut self.call.as_mut()?.callee { Some(remote) } else { None }
    }

    pub fn model(&self) -> Option<&ModelKey> {
        if let Callee::Model(key) = &self.call.as_ref()?.callee { Some(key) } else { None }
    }
}
