//! Loads a model's graph into ONNX Runtime, on the CPU or on each GPU that the spec names.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
};

use super::{Model, OnnxEngine};
use crate::{
    base::{
        error::{Error, Result},
        spec::{Backend, GpuSpec, ModelSpec},
    },
    engine::{
        Engine, Load, Loaded, Traits, cuda, lod_offsets,
        multi_gpu::MultiGpu,
        prepare::{
            Graph, Onnx,
            edits::{self, InMemory},
        },
    },
    os::libraries::Libraries,
};

/// Loads any model that has files and does not ask for TensorRT.
pub fn load(&Load { spec, ref contents, libraries, .. }: &Load) -> Result<Option<Loaded>> {
    let (contents, gpu) = match (contents, &spec.backend) {
        (Some(contents), Backend::Cpu) => (contents, None),
        (Some(contents), Backend::Cuda(gpu)) => (contents, Some(gpu)),
        _ => return Ok(None),
    };
    gpu.map_or(Ok(()), check_gpus)?;
    let graph = Graph::required(contents, spec, libraries)?;
    let engine = match gpu {
        None => {
            // An operator library may replace an operator that the analysis knows.
            let time_follows_shape = graph.cost_follows_shapes && spec.session.op_libraries.is_empty();
            open(&graph.onnx, spec, None, Traits { time_follows_shape, ..Traits::default() }, libraries)?
        }
        Some(gpu) => {
            let traits = Traits { is_on_gpu: true, ..Traits::default() };
            let mut sessions = BTreeMap::new();
            for &id in &gpu.ids {
                if let Entry::Vacant(entry) = sessions.entry(id) {
                    entry.insert(open(&graph.onnx, spec, Some(id), traits, libraries)?);
                }
            }
            Arc::new(MultiGpu(gpu.ids.iter().map(|id| sessions[id].clone()).collect()))
        }
    };
    Ok(Some(Loaded::Tensors(engine, Some(graph.into()))))
}

/// Opens a graph that is only to be compared with another.
pub fn open_on_cpu(onnx: &Onnx, spec: &ModelSpec, libraries: &Libraries) -> Result<Arc<dyn Engine>> {
    open(onnx, spec, None, Traits::default(), libraries)
}

fn check_gpus(gpu: &GpuSpec) -> Result<()> {
    gpu.ids.iter().try_for_each(|&id| cuda::check_id(id)).map_err(|cause| Error {
        message: format!("{} asks for a GPU, but {cause}; to run on the CPU instead, {}", gpu.asked_by, gpu.cpu_edit),
        ..cause
    })
}

fn open(
    onnx: &Onnx,
    spec: &ModelSpec,
    gpu: Option<u32>,
    traits: Traits,
    libraries: &Libraries,
) -> Result<Arc<dyn Engine>> {
    let session = |model: Model| lod_offsets::wrap(Arc::new(OnnxEngine::load(libraries, model, spec, gpu, traits)?));
    if onnx.summary.external.is_empty() {
        return session(if onnx.summary.is_ort_format { Model::OrtFile(&onnx.file) } else { Model::File(&onnx.file) });
    }
    // The engine maps external weights instead of reading them, so overwriting the user's files would change
    // live answers. It gets private copies, which stay mapped after their names are gone.
    let copy = tempfile::tempdir().or_else(|_| libraries.cache_folder("converted")?.scratch());
    match copy.and_then(|folder| Ok((onnx.copy_to(folder.path())?, folder))) {
        Ok((file, _folder)) => session(Model::File(&file)),
        Err(_) => {
            let InMemory { graph, weights } = edits::read_with_weights(onnx)?;
            tracing::info!("no copy of {} can be written, so its weights are held in memory", onnx.source.display());
            session(Model::Memory { graph: &graph, weights: &weights })
        }
    }
}
