//! What to serve, whichever config dialect said it.

use std::{
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;

use crate::{
    error::Origin,
    tensor::{DType, Lod, Name, Shape},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spec {
    pub models: Vec<ModelSpec>,
    /// The first is the default.
    pub services: Vec<ServiceSpec>,
    /// Requests in progress at once; `None` leaves the bound to the queues.
    pub max_concurrency: Option<usize>,
    /// The time limit of a request that brings none.
    pub default_timeout: Option<Duration>,
    /// Bytes of cached answers; 0 turns the cache off.
    pub cache_bytes: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModelKey {
    pub name: Name,
    pub version: u64,
}

impl ModelKey {
    /// The key of a model whose dialect does not number versions.
    pub fn unversioned(name: &str) -> Self {
        Self { name: name.into(), version: 1 }
    }
}

impl fmt::Display for ModelKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "model {:?}", self.name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub key: ModelKey,
    pub source: Source,
    pub backend: Backend,
    pub precision: Precision,
    pub intra_op_threads: usize,
    pub batching: BatchSpec,
    pub reload: ReloadSpec,
    /// What the config says of the model's tensors, which may be loose or nothing.
    pub feeds: Vec<Declared>,
    pub fetches: Vec<Declared>,
    pub warmups: Vec<Vec<WarmupInput>>,
    /// The dialect's own config, opaque to everything but a status reader.
    pub config: serde_json::Value,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// A model file, or a folder with one model.
    Files(PathBuf),
    Op(UserOpSpec),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Backend {
    #[default]
    Cpu,
    /// ONNX Runtime's CUDA provider.
    Cuda(GpuSpec),
    TensorRt(GpuSpec, PlanSpec),
}

#[derive(Clone, Debug, PartialEq)]
pub struct GpuSpec {
    /// At least one. They are dealt to the runtime threads in turn.
    pub ids: Vec<u32>,
    /// Whether the threads on one GPU run at the same time, rather than in turn.
    pub multi_stream: bool,
}

/// How to build a TensorRT plan.
#[derive(Clone, Debug, PartialEq)]
pub struct PlanSpec {
    /// As the config has them: maybe incomplete, and maybe of tensors that are no inputs.
    pub shapes: Vec<ShapeRange>,
    /// The most rows of an input that has no range.
    pub rows: usize,
    /// Bytes; `None` leaves it to TensorRT.
    pub workspace: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ShapeRange {
    pub name: Name,
    pub least: Vec<usize>,
    pub usual: Vec<usize>,
    pub most: Vec<usize>,
    pub origin: Origin,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Precision {
    /// Whatever the model is in.
    #[default]
    Own,
    Fp16,
    /// Calibrated from the samples in this folder, or else dynamic.
    Int8 {
        samples: Option<PathBuf>,
    },
}

impl ModelSpec {
    /// `None` for a user-defined op.
    pub fn path(&self) -> Option<&Path> {
        if let Source::Files(path) = &self.source { Some(path) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct UserOpSpec {
    pub kind: Name,
    pub node: Name,
    pub params: Vec<Param>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Param {
    pub key: String,
    pub value: String,
    pub origin: Origin,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BatchSpec {
    pub threads: usize,
    /// The most items in a batch; `None` runs each request whole and alone.
    pub max_items: Option<usize>,
    pub split: bool,
    pub overrun: bool,
    /// How long a batch that is not full waits for more.
    pub delay: Duration,
    /// The most requests that wait.
    pub max_queue: usize,
    /// Overrides the probe's finding on whether rows are independent.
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

#[derive(Clone, Debug, PartialEq)]
pub struct ReloadSpec {
    pub marker: PathBuf,
    pub trigger: Trigger,
    pub poll: Duration,
    /// How long the model's files must stay unchanged before they are loaded.
    pub settle: Duration,
}

/// The change of the marker that asks for a reload.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trigger {
    Never,
    TimeDiffers,
    TimeLater,
    Content,
    /// The text, without white space around it.
    Text,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Declared {
    pub name: Name,
    pub alias: Name,
    pub dtype: DType,
    pub shape: Vec<i64>,
    pub has_lod: bool,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WarmupInput {
    pub name: Name,
    pub shape: Shape,
    /// Repeated until the shape is full, as are `strings`.
    pub values: Vec<f64>,
    pub strings: Vec<Bytes>,
    pub lod: Lod,
}

/// Workflows that run in turn on one request; the reply holds the outputs of all.
#[derive(Clone, Debug, PartialEq)]
pub struct ServiceSpec {
    pub name: Name,
    pub workflows: Vec<WorkflowSpec>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkflowSpec {
    pub name: Name,
    /// Whether the nodes of one stage run at the same time.
    pub parallel: bool,
    /// Ordered by stage. The last is the only [`OpSpec::Response`].
    pub nodes: Vec<NodeSpec>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeSpec {
    pub name: Name,
    pub op: OpSpec,
    /// One more than the highest stage among its edges; 0 for readers, and only for them.
    pub stage: usize,
    pub edges: Vec<Edge>,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq)]
pub enum OpSpec {
    Reader,
    /// A model, or a user-defined op, which is served like one.
    Infer(ModelKey),
    Response,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Edge {
    /// The index of an earlier node.
    pub from: usize,
    /// Pairs of the name there and the name here.
    pub renames: Vec<(Name, Name)>,
}

impl ServiceSpec {
    pub fn models(&self) -> impl Iterator<Item = &ModelKey> {
        let nodes = self.workflows.iter().flat_map(|workflow| &workflow.nodes);
        nodes.filter_map(|node| if let OpSpec::Infer(key) = &node.op { Some(key) } else { None })
    }
}

/// Where engine libraries and tools come from.
#[derive(Clone, Debug, Default)]
pub struct ToolSpec {
    /// `None` when there is no home folder to put one in.
    pub cache_dir: Option<PathBuf>,
    /// Why a missing one may not be fetched, if it may not.
    pub no_fetch: Option<&'static str>,
    pub onnxruntime: Option<PathBuf>,
    pub paddle2onnx: Option<PathBuf>,
    pub paddle3: Option<PathBuf>,
    pub tensorrt: Option<PathBuf>,
    pub onnx_tools: Option<PathBuf>,
    pub python: Option<PathBuf>,
    /// Whether some model needs ONNX Runtime's build for GPUs, which then serves them all.
    pub needs_cuda: bool,
}

/// How to listen, and the bounds on what clients may send.
#[derive(Clone, Debug)]
pub struct ServerSpec {
    pub host: String,
    pub port: u16,
    pub prometheus: Option<(String, u16)>,
    pub io_threads: usize,
    pub max_body_size: usize,
    pub max_buffered_bytes: usize,
    pub max_connections: usize,
    pub idle_timeout: Option<Duration>,
    pub read_timeout: Duration,
    /// How long serving goes on, unready, after a stop is asked for.
    pub shutdown_grace: Duration,
    /// How long accepted requests then have to finish.
    pub shutdown_timeout: Duration,
}
