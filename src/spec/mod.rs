//! What to serve, whichever config dialect said it.

mod interface;

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;

pub use self::interface::{EnsembleSpec, InterfaceSpec, MadeInput, Measure, PortSpec, StepSpec, reshaped};
use crate::{
    error::Origin,
    tensor::{DType, Data, Lod, Name, Shape},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spec {
    pub models: Vec<ModelSpec>,
    pub services: Vec<ServiceSpec>,
    /// For a request that names none.
    pub default_service: Option<Name>,
    /// Whether a model whose engine is not installed may be left out, while some service answers without it.
    pub may_lack_engines: bool,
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
        write!(f, "model {:?}", self.name)?;
        if self.version == 1 { Ok(()) } else { write!(f, " version {}", self.version) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub key: ModelKey,
    pub source: Source,
    /// Differs when the files do, for a model that is replaced rather than reloaded.
    pub revision: u64,
    /// `None` serves the engine's own tensors.
    pub interface: Option<InterfaceSpec>,
    pub backend: Backend,
    pub precision: Precision,
    pub session: SessionSpec,
    pub batching: BatchSpec,
    pub reload: ReloadSpec,
    /// What the config says of the model's tensors, which may be loose or nothing.
    pub feeds: Vec<Declared>,
    pub fetches: Vec<Declared>,
    pub warmups: Vec<Warmup>,
    /// The dialect's own config, opaque to everything but a status reader.
    pub config: Arc<serde_json::Value>,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// A model file, or a folder with one model.
    Files(PathBuf),
    Op(UserOpSpec),
    /// The inputs themselves, after this delay.
    Identity(Duration),
}

/// How ONNX Runtime runs a model.
#[derive(Clone, Debug, PartialEq)]
pub struct SessionSpec {
    pub intra_op_threads: usize,
    /// Set to run the branches of the graph at the same time; 0 leaves the count to the engine.
    pub inter_op_threads: Option<usize>,
    pub optimisation: Optimisation,
    pub has_arena: bool,
    pub has_memory_pattern: bool,
}

impl SessionSpec {
    pub fn on_threads(intra_op_threads: usize) -> Self {
        let optimisation = Optimisation::All;
        Self { intra_op_threads, inter_op_threads: None, optimisation, has_arena: true, has_memory_pattern: true }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Optimisation {
    None,
    Basic,
    Extended,
    All,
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
    /// The setting that chose a GPU, for messages.
    pub asked_by: &'static str,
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
    /// Whether the model's file is a plan, whatever its name.
    pub is_given: bool,
    /// How to state a range, where that is not with `min_input_shape`.
    pub range_advice: Option<&'static str>,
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
    /// `None` for a model without files.
    pub fn path(&self) -> Option<&Path> {
        if let Source::Files(path) = &self.source { Some(path) } else { None }
    }

    pub fn is_op(&self) -> bool {
        matches!(self.source, Source::Op(_))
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

    pub fn have_timeouts(&self) -> bool {
        self.special.values().chain([&self.usual]).any(|level| level.timeout.is_some() || level.takes_own_timeout)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ReloadSpec {
    pub marker: PathBuf,
    pub trigger: Trigger,
    pub poll: Duration,
    /// How long the model's files must stay unchanged before they are loaded.
    pub settle: Duration,
    /// Whether it may replace another model of its name only as a reload would, without breaking that one's clients.
    pub is_guarded: bool,
}

impl ReloadSpec {
    /// For a model that nothing watches.
    pub fn never(poll: Duration) -> Self {
        Self { marker: PathBuf::new(), trigger: Trigger::Never, poll, settle: Duration::ZERO, is_guarded: false }
    }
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
pub struct Warmup {
    pub inputs: Vec<WarmupInput>,
    /// For a model with a `max_batch`, the inputs are one item, which is repeated this often.
    pub rows: usize,
    /// How often it runs.
    pub count: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct WarmupInput {
    pub name: Name,
    /// `None` for the model's.
    pub dtype: Option<DType>,
    /// In place of `values` and `strings`.
    pub data: Option<Data>,
    pub shape: Shape,
    /// Repeated until the shape is full, as are `strings`.
    pub values: Vec<f64>,
    pub strings: Vec<Bytes>,
    pub lod: Lod,
}

/// The name of each index of an output.
pub type Labels = Arc<[String]>;

/// What a client can call.
#[derive(Clone, Debug, PartialEq)]
pub struct ServiceSpec {
    pub name: Name,
    pub version: u64,
    /// They run in turn on one request, and the reply holds the outputs of all. Empty for an ensemble.
    pub workflows: Vec<WorkflowSpec>,
    pub ensemble: Option<EnsembleSpec>,
    /// Whether it only makes another service's workflow callable by its own name.
    pub is_implied: bool,
    /// Whether it uses the request cache, if there is one.
    pub is_cached: bool,
    pub labels: Vec<(Name, Labels)>,
    /// More labels for its metrics.
    pub tags: Vec<(String, String)>,
    /// What KServe's config route shows; `None` leaves all of it to the signature.
    pub config: Option<Arc<serde_json::Value>>,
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

impl WorkflowSpec {
    /// A reader, then `models` in turn, then the response. `ends` are the names of the first and the last node.
    pub fn chain(name: &str, ends: [&str; 2], models: &[&ModelSpec]) -> Self {
        let inner = models.iter().map(|model| (&*model.key.name, OpSpec::Infer(model.key.clone())));
        let all = [(ends[0], OpSpec::Reader)].into_iter().chain(inner).chain([(ends[1], OpSpec::Response)]);
        let nodes = all.enumerate().map(|(stage, (name, op))| {
            let edges = stage.checked_sub(1).map(|from| Edge { from, renames: Vec::new() }).into_iter().collect();
            NodeSpec { name: name.into(), op, stage, edges, origin: Origin::CommandLine }
        });
        Self { name: name.into(), parallel: false, nodes: nodes.collect() }
    }
}

impl ServiceSpec {
    pub fn new(name: &str, workflows: Vec<WorkflowSpec>) -> Self {
        Self {
            name: name.into(),
            version: 1,
            workflows,
            ensemble: None,
            is_implied: false,
            is_cached: true,
            labels: Vec::new(),
            tags: Vec::new(),
            config: None,
        }
    }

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

/// A port to listen on, with the flags that chose it.
#[derive(Clone, Debug)]
pub struct PortPlan {
    pub host: String,
    pub port: u16,
    pub host_flag: &'static str,
    pub port_flag: &'static str,
    pub speaks: Speaks,
}

/// One that speaks HTTP or gRPC speaks brpc too, and one that speaks neither has the metrics.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speaks {
    pub http: bool,
    pub grpc: bool,
}

impl Speaks {
    pub const METRICS: Self = Self { http: false, grpc: false };
}

impl fmt::Display for Speaks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (self.http, self.grpc) {
            (true, true) => "brpc, HTTP and gRPC",
            (true, false) => "brpc and HTTP",
            (false, true) => "brpc and gRPC",
            (false, false) => "metrics",
        })
    }
}

/// How to listen, and the bounds on what clients may send.
#[derive(Clone, Debug)]
pub struct ServerSpec {
    /// What KServe's clients are told that the server is called.
    pub name: String,
    pub ports: Vec<PortPlan>,
    /// Whether clients may register shared memory.
    pub allows_shared_memory: bool,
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
