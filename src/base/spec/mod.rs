//! What to serve, whichever config dialect said it.

mod access;
mod batching;
mod image;
mod interface;
mod pipeline;
mod server;
mod service;

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;

pub use self::{
    access::{CallerSpec, Identity, Secret, TlsSpec, TokenSpec},
    batching::{BatchSpec, LevelSpec, Levels},
    image::{
        ClassifySpec, Colours, DetectSpec, DirectionSpec, Filter, Fit, ImageInputSpec, ImageOpSpec, RecogniseSpec,
        RegionSpec, Resize, Size,
    },
    interface::{EnsembleSpec, InterfaceSpec, MadeInput, Measure, PortSpec, StepSpec, reshaped},
    pipeline::{CallSpec, Callee, PipelineSpec, PythonOpSpec, RemoteSpec, StageSpec},
    server::{PortPlan, ServerSpec, Speaks, ToolSpec},
    service::{Edge, Labels, NodeSpec, OpSpec, ServiceSpec, WorkflowSpec},
};
use crate::base::{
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
    pub image_pool: PoolSpec,
}

/// What the image ops may use between them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PoolSpec {
    pub threads: usize,
    pub bytes: usize,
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
    /// Labels and dictionaries, which are read with each version.
    pub label_files: Vec<PathBuf>,
    /// Whether an op must know which of its outputs are logits.
    pub needs_score_kinds: bool,
    /// The dialect's own config, opaque to everything but a status reader.
    pub config: Arc<serde_json::Value>,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// A model file, or a folder with one model.
    Files(PathBuf),
    Op(UserOpSpec),
    Python(PythonOpSpec),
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
    /// Libraries of custom operators. A bare name is left to the dynamic loader's search.
    pub op_libraries: Vec<PathBuf>,
}

impl SessionSpec {
    pub fn on_threads(intra_op_threads: usize) -> Self {
        let optimisation = Optimisation::All;
        Self {
            intra_op_threads,
            inter_op_threads: None,
            optimisation,
            has_arena: true,
            has_memory_pattern: true,
            op_libraries: Vec::new(),
        }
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
    /// For messages: the setting that chose a GPU, and the edit that would choose the CPU.
    pub asked_by: String,
    pub cpu_edit: &'static str,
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
    /// Calibrated from the samples in this folder, or else scaled row by row as it runs.
    Int8 {
        samples: Option<PathBuf>,
    },
}

impl Precision {
    /// Whether it makes a model's FP32 outputs less exact, for the probe. INT8 by row adds whole numbers,
    /// which give the same sum in any batch.
    pub fn is_rough(&self) -> bool {
        !matches!(self, Self::Own | Self::Int8 { samples: None })
    }
}

impl ModelSpec {
    /// Code that is served like a model.
    pub fn of_op(name: &str, source: Source, batching: BatchSpec, config: serde_json::Value, origin: Origin) -> Self {
        Self {
            key: ModelKey::unversioned(name),
            source,
            revision: 0,
            interface: None,
            backend: Backend::Cpu,
            precision: Precision::Own,
            session: SessionSpec::on_threads(1),
            batching,
            reload: ReloadSpec::never(Duration::MAX),
            feeds: Vec::new(),
            fetches: Vec::new(),
            warmups: Vec::new(),
            label_files: Vec::new(),
            needs_score_kinds: false,
            config: config.into(),
            origin,
        }
    }

    /// `None` for a model without files.
    pub fn path(&self) -> Option<&Path> {
        if let Source::Files(path) = &self.source { Some(path) } else { None }
    }

    pub fn is_op(&self) -> bool {
        matches!(self.source, Source::Op(_) | Source::Python(_))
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
