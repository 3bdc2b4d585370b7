//! Runs a model in TensorRT, with one deserialised plan for each GPU and a context for each runtime thread.

mod bridge;
mod executor;
mod library;
mod plan;
mod profile;
mod progress;

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use cxx::{UniquePtr, memory::UniquePtrTarget};
use parking_lot::Mutex;

pub use self::plan::{build_ahead, load, record_source};
use self::{
    bridge::ffi::{self, Port},
    executor::PlanExecutor,
    library::Library,
};
use super::{
    Engine, Executor, Traits,
    cuda::{Device, Stream},
};
use crate::base::{
    error::{Error, Result, bail, error, list},
    spec::{BatchSpec, GpuSpec},
    tensor::{DType, Signature, TensorInfo},
};

/// The element types by their `nvinfer1::DataType` number. The others are smaller than a byte, or fit no protocol.
const TYPES: [(i32, DType); 8] = [
    (0, DType::F32),
    (1, DType::F16),
    (2, DType::I8),
    (3, DType::I32),
    (4, DType::Bool),
    (5, DType::U8),
    (7, DType::BF16),
    (8, DType::I64),
];

/// An object of TensorRT's, freed with its device current.
struct OnDevice<T: UniquePtrTarget>(UniquePtr<T>, &'static Device);

impl<T: UniquePtrTarget> Drop for OnDevice<T> {
    fn drop(&mut self) {
        let object = std::mem::replace(&mut self.0, UniquePtr::null()).into_raw();
        // SAFETY: the pointer has just come from `UniquePtr::into_raw`.
        self.1.release(object.cast(), || drop(unsafe { UniquePtr::from_raw(object) }));
    }
}

/// A plan on one GPU, which holds its weights once.
pub struct Plan {
    raw: Mutex<OnDevice<ffi::Plan>>,
    /// The stream on which every context runs, unless each has a stream of its own.
    stream: Arc<Stream>,
    device: &'static Device,
    library: &'static Library,
    signature: Signature,
}

impl Plan {
    pub fn new(library: &'static Library, device: &'static Device, plan: &[u8]) -> Result<Self> {
        let _guard = device.enter()?;
        let plan = OnDevice(library.load(plan, device)?, device);
        plan.0.warnings().lines().for_each(|line| tracing::warn!("TensorRT: {line}"));
        if let count @ 2.. = plan.0.profile_count() {
            tracing::warn!("the plan has {count} optimisation profiles, and only the first is used");
        }
        let mut signature = Signature::default();
        for port in plan.0.ports().map_err(|cause| library.error_from(&cause))? {
            if port.is_input { &mut signature.inputs } else { &mut signature.outputs }.push(info(&port)?);
        }
        if signature.inputs.is_empty() || signature.outputs.is_empty() {
            bail!(Config, "the plan needs at least one input tensor and one output tensor, but has {signature}");
        }
        Ok(Self { raw: Mutex::new(plan), stream: Arc::new(Stream::new(device)?), device, library, signature })
    }
}

fn info(port: &Port) -> Result<TensorInfo> {
    let problem = match TYPES.iter().find(|entry| entry.0 == port.data_type) {
        None => "has a type that no protocol carries; cast it inside the model",
        Some(_) if !port.is_on_device => "is a shape tensor, whose values size other tensors; make it a constant",
        Some(_) if !port.is_linear => "has a vectorised format; build the plan with linear inputs and outputs",
        Some(&(_, dtype)) => {
            let dims: Vec<Option<usize>> = port.dims.iter().map(|&size| size.try_into().ok()).collect();
            let bounds = port.least.iter().zip(&port.most).map(|(&least, &most)| least as usize..=most as usize);
            let limits = if dims.contains(&None) && bounds.len() == dims.len() { bounds.collect() } else { Vec::new() };
            return Ok(TensorInfo { limits, ..TensorInfo::new(&port.name, dtype, Some(dims)) });
        }
    };
    Err(error!(Config, "the plan's tensor {:?} {problem}", port.name))
}

/// One runtime thread's context. The thread's executors take turns to give it work.
struct Worker {
    context: Mutex<OnDevice<ffi::Context>>,
    stream: Arc<Stream>,
    /// The plan is declared last, since a context must be dropped before its plan.
    plan: Arc<Plan>,
}

pub struct TensorRtEngine {
    /// The plan for each of the spec's GPU ids, which may repeat.
    gpus: Vec<Arc<Plan>>,
    workers: Mutex<BTreeMap<usize, Weak<Worker>>>,
    threads: usize,
    multi_stream: bool,
    batches_in_flight: usize,
}

impl TensorRtEngine {
    /// Creates the engine, and calls `load` once for each distinct GPU.
    pub fn new(
        gpu: &GpuSpec,
        batching: &BatchSpec,
        mut load: impl FnMut(&'static Device) -> Result<Plan>,
    ) -> Result<Self> {
        let mut gpus: Vec<Arc<Plan>> = Vec::new();
        for &id in &gpu.ids {
            let known = gpus.iter().find(|plan| plan.device.id == id).cloned();
            gpus.push(known.map_or_else(|| load(Device::open(id)?).map(Arc::new), Ok)?);
        }
        if let Some(other) = gpus.iter().find(|other| other.signature != gpus[0].signature) {
            let one = &gpus[0].signature;
            let another = &other.signature;
            bail!(
                Config,
                "one GPU's plan has {one}, but another's has {another}; remove the plan from the model's folder"
            );
        }
        // With two batches in flight, one is gathered and copied while the other runs.
        let batches_in_flight = if batching.max_items.is_some() { 2 } else { 1 };
        Ok(Self {
            gpus,
            workers: Mutex::default(),
            threads: batching.threads,
            multi_stream: gpu.multi_stream,
            batches_in_flight,
        })
    }

    fn worker(&self, thread: usize) -> Result<Arc<Worker>> {
        let mut workers = self.workers.lock();
        if let Some(worker) = workers.get(&thread).and_then(Weak::upgrade) {
            return Ok(worker);
        }
        let plan = self.gpus[thread % self.gpus.len()].clone();
        let _guard = plan.device.enter()?;
        // SAFETY: a worker drops its context before its share of the plan.
        let context = unsafe { plan.raw.lock().0.context() }.map_err(|cause| {
            let advice = "each thread has its own, so if memory ran out, use fewer or lower the largest shapes";
            plan.library.error_from(&cause).about(format_args!("no context on GPU {} ({advice})", plan.device.id))
        })?;
        let context = Mutex::new(OnDevice(context, plan.device));
        let stream = if self.multi_stream { Arc::new(Stream::new(plan.device)?) } else { plan.stream.clone() };
        let worker = Arc::new(Worker { context, stream, plan });
        workers.insert(thread, Arc::downgrade(&worker));
        Ok(worker)
    }
}

impl Engine for TensorRtEngine {
    fn describe(&self) -> String {
        let gpus = self.gpus.iter().map(|plan| format!("GPU {}, {}", plan.device.id, plan.device.name));
        format!("{} ({})", self.gpus[0].library.name, list(gpus))
    }

    fn signature(&self) -> &Signature {
        &self.gpus[0].signature
    }

    fn traits(&self) -> Traits {
        Traits { is_on_gpu: true, batches_in_flight: self.batches_in_flight, ..Traits::default() }
    }

    fn fault(&self) -> Option<Error> {
        self.gpus.iter().find_map(|plan| plan.device.fault().cloned())
    }

    fn executor(self: Arc<Self>, slot: usize) -> Result<Box<dyn Executor>> {
        Ok(Box::new(PlanExecutor::new(self.worker(slot % self.threads)?)?))
    }
}
