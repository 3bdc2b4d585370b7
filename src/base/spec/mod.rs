//! The spec: a description of what to serve that does not depend on the config dialect.

mod access;
mod batching;
mod engines;
mod framework;
mod gpu;
mod image;
mod interface;
mod observe;
mod pipeline;
mod python_model;
mod sequences;
mod server;
mod service;
mod task;

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::{
    access::{AccessSpec, AllowList, CallerSpec, Identity, Secret, TlsSpec, TokenSpec},
    batching::{BatchSpec, LevelSpec, Levels},
    engines::{Accelerator, EngineSpec, Isolation, OpenVinoSpec, PredictorSpec, RankSpec},
    framework::{Device, Format, FrameworkSpec},
    gpu::{CudaNeed, GpuOptions, GpuSpec, PlanSpec, ShapeRange},
    image::{
        ClassifySpec, Colours, DetectSpec, DirectionSpec, Filter, Fit, ImageInputSpec, ImageOpSpec, KitSpec,
        RecogniseSpec, RegionSpec, Resize, Size,
    },
    interface::{EnsembleSpec, InterfaceSpec, MadeInput, Measure, PortSpec, StepSpec, reshaped},
    observe::{AccessLogSpec, ExportSpec, ObserveSpec, Sampling},
    pipeline::{CallSpec, Callee, PipelineSpec, PythonOpSpec, RemoteSpec, StageSpec, Takes},
    python_model::{InstanceSpec, PythonModelSpec},
    sequences::{Control, SequenceSpec, StateSpec, Strategy},
    server::{GrpcSpec, PortPlan, Protocols, ServerSpec, ToolSpec},
    service::{DEFAULT_SERVICE, Edge, Labels, NodeSpec, OpSpec, ServiceSpec, WorkflowSpec},
    task::{
        Activation, BoxLayout, Head, LabelSource, ObjectSpec, Param, Pooling, Task, TaskInput, TaskSettings, TaskSpec,
        TextInputSpec,
    },
};
use crate::base::{
    error::Origin,
    tensor::{DType, Data, Lod, Name, Shape},
};

/// The default of [`ModelSpec::least_cosine`]. It tells a ruined model from a rounded one, and is no bar for accuracy.
pub const LEAST_COSINE: f64 = 0.9;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spec {
    pub models: Vec<ModelSpec>,
    pub services: Vec<ServiceSpec>,
    /// The service for a request that names none.
    pub default_service: Option<Name>,
    /// The task that answers such a request on the plain route, unless the request is one for the default service.
    pub default_task: Option<Name>,
    /// Whether a model whose engine is not installed may be left out, provided that some service can still answer.
    pub may_lack_engines: bool,
    /// The most requests in progress at once. With `None`, only the queues limit them.
    pub max_concurrency: Option<usize>,
    /// The time limit of a request that sets none itself.
    pub default_timeout: Option<Duration>,
    /// The size of the response cache in bytes. 0 turns the cache off.
    pub cache_bytes: usize,
    pub image_pool: PoolSpec,
    pub engines: EngineSpec,
}

/// The threads and the memory that all image and text ops share.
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
    /// Returns the key of a model whose dialect does not number versions.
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
    /// A value that changes when the model's files do, for a model that is replaced rather than reloaded.
    pub revision: u64,
    /// The interface that clients see. With `None`, they see the engine's own tensors.
    pub interface: Option<InterfaceSpec>,
    pub backend: Backend,
    pub precision: Precision,
    /// The least cosine between an answer in a lower precision and the original's, below which the model is refused.
    pub least_cosine: f64,
    pub session: SessionSpec,
    pub predictor: PredictorSpec,
    /// The settings of a model that PyTorch or TensorFlow runs. It has its own devices, so `backend` is then the CPU.
    pub framework: Option<FrameworkSpec>,
    pub batching: BatchSpec,
    pub sequences: Option<SequenceSpec>,
    pub reload: ReloadSpec,
    /// The inputs as the config declares them. These declarations, and those in `fetches`, may be imprecise or missing.
    pub feeds: Vec<Declared>,
    pub fetches: Vec<Declared>,
    pub warmups: Vec<Warmup>,
    /// The files of labels and dictionaries, which are read with each version.
    pub label_files: Vec<PathBuf>,
    /// The task ops that run the model. What they need from the files beside it is read with each version.
    pub tasks: Vec<TaskSpec>,
    /// Whether an op must know which of the model's outputs are logits.
    pub needs_score_kinds: bool,
    /// The model's config in its own dialect. It is only there to be shown to clients.
    pub config: Arc<serde_json::Value>,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// A model file, or a folder with one model.
    Files(PathBuf),
    Memory(ModelBytes),
    Op(UserOpSpec),
    Python(PythonOpSpec),
    PythonModel(PythonModelSpec),
    /// No model: the inputs are returned as the outputs, after this delay.
    Identity(Duration),
}

/// A model that is given as bytes, which never reach a disk. Two are equal only if they are the same memory.
#[derive(Clone)]
pub struct ModelBytes {
    /// An ONNX model, or a Paddle program.
    pub model: Bytes,
    /// A Paddle program's combined parameters, which may be empty. It is `None` for ONNX.
    pub parameters: Option<Bytes>,
}

impl PartialEq for ModelBytes {
    fn eq(&self, other: &Self) -> bool {
        self.model.as_ptr_range() == other.model.as_ptr_range()
    }
}

impl fmt::Debug for ModelBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.model.len())
    }
}

/// The options of an ONNX Runtime session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SessionSpec {
    /// The threads inside one run. With `None`, a small model has one, and any other the cores that are idle.
    pub intra_op_threads: Option<usize>,
    /// The threads that run branches of the graph at once. `None` runs them in turn, and 0 lets the engine choose.
    pub inter_op_threads: Option<usize>,
    pub optimisation: Optimisation,
    pub has_arena: bool,
    pub has_memory_pattern: bool,
    /// Libraries of custom operators. A bare name is left to the dynamic loader's search.
    #[serde(skip)]
    pub op_libraries: Vec<PathBuf>,
}

impl SessionSpec {
    pub fn on_threads(intra_op_threads: Option<usize>) -> Self {
        Self {
            intra_op_threads,
            inter_op_threads: None,
            optimisation: Optimisation::All,
            has_arena: true,
            has_memory_pattern: true,
            op_libraries: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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
    OpenVino(OpenVinoSpec),
    /// ONNX Runtime's CUDA provider.
    Cuda(GpuSpec),
    TensorRt(GpuSpec, PlanSpec),
}

impl Backend {
    pub fn is_gpu(&self) -> bool {
        matches!(self, Self::Cuda(_) | Self::TensorRt(..))
    }

    pub fn cuda_need(&self) -> CudaNeed {
        match self {
            Self::Cpu | Self::OpenVino(_) => CudaNeed::None,
            Self::Cuda(_) => CudaNeed::Required,
            Self::TensorRt(..) => CudaNeed::Fallback,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Precision {
    /// The precision that the model already has.
    #[default]
    Own,
    /// FP16, but for what would overflow on the samples in this folder, or on made-up input.
    Fp16 {
        samples: Option<PathBuf>,
    },
    Bf16,
    /// INT8, calibrated from the samples in this folder. Without samples, each row is scaled as it runs.
    Int8 {
        samples: Option<PathBuf>,
    },
}

impl Precision {
    /// Returns whether the probe needs a wider tolerance for FP32 outputs in this precision. Row-scaled INT8 needs
    /// none: it adds whole numbers, which give the same sum in any batch.
    pub fn is_low_precision(&self) -> bool {
        !matches!(self, Self::Own | Self::Int8 { samples: None })
    }
}

impl ModelSpec {
    /// Returns the spec of a model on the CPU that is never reloaded. The caller must still set its `batching`.
    pub fn new(name: &str, source: Source) -> Self {
        Self {
            key: ModelKey::unversioned(name),
            source,
            revision: 0,
            interface: None,
            backend: Backend::Cpu,
            precision: Precision::Own,
            least_cosine: LEAST_COSINE,
            session: SessionSpec::on_threads(Some(1)),
            predictor: PredictorSpec::default(),
            framework: None,
            batching: BatchSpec::default(),
            sequences: None,
            reload: ReloadSpec::never(Duration::MAX),
            feeds: Vec::new(),
            fetches: Vec::new(),
            warmups: Vec::new(),
            label_files: Vec::new(),
            tasks: Vec::new(),
            needs_score_kinds: false,
            config: Arc::default(),
            origin: Origin::CommandLine,
        }
    }

    pub fn uses_gpu(&self) -> bool {
        self.backend.is_gpu() || self.framework.as_ref().is_some_and(FrameworkSpec::uses_gpu)
    }

    /// Returns the model's file or folder, or `None` for a model without files.
    pub fn path(&self) -> Option<&Path> {
        if let Source::Files(path) = &self.source { Some(path) } else { None }
    }

    /// Lets go of a model's bytes, which a loaded version no longer needs. Only `revision` then tells it from another.
    pub fn release_bytes(&mut self) {
        if let Source::Memory(bytes) = &mut self.source {
            *bytes = ModelBytes { model: Bytes::new(), parameters: None };
        }
    }

    /// Returns the spec to load if this one fails, which there is for a model that can do without OpenVINO.
    pub fn fallback(&self) -> Option<Self> {
        let Backend::OpenVino(OpenVinoSpec { is_optional: true, .. }) = self.backend else { return None };
        let batching = BatchSpec { is_low_precision: false, ..self.batching.clone() };
        Some(Self { backend: Backend::Cpu, precision: Precision::Own, batching, ..self.clone() })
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
pub struct ReloadSpec {
    pub marker: PathBuf,
    pub trigger: Trigger,
    pub poll: Duration,
    /// How long the model's files must stay unchanged before they are loaded.
    pub settle: Duration,
    /// Whether this model may replace a live one of its name only if it passes a reload's trial and signature checks.
    pub is_guarded: bool,
}

impl ReloadSpec {
    /// Returns the spec for a model that has no marker to watch.
    pub fn never(poll: Duration) -> Self {
        Self { marker: PathBuf::new(), trigger: Trigger::Never, poll, settle: Duration::ZERO, is_guarded: false }
    }
}

/// The kind of change to the marker file that triggers a reload.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trigger {
    Never,
    TimeDiffers,
    TimeLater,
    Content,
    /// The marker's text changes, ignoring the white space around it.
    Text,
}

/// A tensor as a Paddle config declares it.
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
    /// The rows in the request. For a model with a `max_batch`, the inputs hold one item, which is repeated this often.
    pub rows: usize,
    /// The number of times that the request runs.
    pub count: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct WarmupInput {
    pub name: Name,
    /// The element type, or `None` for the type that the model has.
    pub dtype: Option<DType>,
    /// The exact elements. If they are set, `values` and `strings` are not used.
    pub data: Option<Data>,
    pub shape: Shape,
    /// The numbers to fill the shape with. They are repeated until it is full, and so are `strings`.
    pub values: Vec<f64>,
    pub strings: Vec<Bytes>,
    pub lod: Lod,
}
