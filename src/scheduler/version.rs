//! One loaded, tried and warmed version of a model.

use std::{path::Path, sync::Arc, time::Instant};

use super::{
    batcher::Batcher,
    drift,
    examine::TrialPlan,
    proof::{Graph, Independence},
    warmup,
};
use crate::{
    base::{
        error::{Result, bail, catch_panic},
        metrics::ModelMetrics,
        spec::{BatchSpec, InterfaceSpec, Labels, ModelSpec},
        tensor::{Signature, TensorInfo},
    },
    engine::{
        Engine, analysis, interface,
        prepare::{
            self, Fingerprint, labels,
            scores::{self, ScoreKinds},
        },
    },
    os::libraries::Libraries,
};

pub struct Version {
    pub spec: Arc<ModelSpec>,
    /// 1 for the model's first version, and one more with each reload.
    pub generation: u64,
    pub engine: String,
    /// What a change of precision does to the answers, if there was one.
    pub drift: Option<String>,
    /// The spec's, as the model completed it.
    pub interface: Option<InterfaceSpec>,
    /// One for each of the spec's.
    label_files: Vec<Labels>,
    /// Empty unless the spec needs them.
    pub score_kinds: ScoreKinds,
    batch_spec: BatchSpec,
    pub batcher: Batcher,
}

impl Version {
    /// Fails unless the files were the same from start to end, and the result can take over from `live`.
    pub fn load(
        spec: &Arc<ModelSpec>,
        (path, files): (&Path, &Fingerprint),
        live: Option<&Self>,
        libraries: &Libraries,
        metrics: &Arc<ModelMetrics>,
    ) -> Result<Self> {
        catch_panic(|| {
            let (engine, graph) = prepare::load(path, spec, libraries)?;
            let started = Instant::now();
            // A model in ONNX Runtime's own format does not parse, and so has no graph to analyse.
            let model = graph.as_ref().and_then(|graph| analysis::Model::read(&graph.onnx.file).ok());
            tracing::debug!(model = %spec.key.name, "read the graph in {:.6} s", started.elapsed().as_secs_f64());
            let label_files = read_labels(spec)?;
            let score_kinds = scores::read(graph.as_ref().filter(|_| spec.needs_score_kinds));
            if Fingerprint::of(path, spec) != *files {
                bail!(Config, "its files changed while they were loaded; finish copying them first");
            }
            let original = graph.and_then(|graph| graph.original).map(|original| original.load(spec, None, libraries));
            let drift = original.map(|original| describe_drift(spec, original, Ok(engine.clone())));
            Ok(Self { drift, label_files, score_kinds, ..Self::start_scheduler(spec, engine, model, live, metrics)? })
        })
    }

    /// For an engine that has no files.
    pub fn start(
        spec: &Arc<ModelSpec>,
        engine: Arc<dyn Engine>,
        live: Option<&Self>,
        metrics: &Arc<ModelMetrics>,
    ) -> Result<Self> {
        Ok(Self { label_files: read_labels(spec)?, ..Self::start_scheduler(spec, engine, None, live, metrics)? })
    }

    fn start_scheduler(
        spec: &Arc<ModelSpec>,
        engine: Arc<dyn Engine>,
        model: Option<analysis::Model>,
        live: Option<&Self>,
        metrics: &Arc<ModelMetrics>,
    ) -> Result<Self> {
        let real = engine.signature().clone();
        let (engine, interface) = fronted(engine, spec)?;
        let batch_spec = batch_spec(spec, interface.as_ref());
        let alike = live.filter(|live| live.signature().inputs.len() == engine.signature().inputs.len());
        let trial_plan = TrialPlan {
            warmups: warmup::requests(&spec.warmups, engine.signature(), interface.as_ref())?,
            recent: alike.map_or(Vec::new(), |live| live.batcher.recent_shapes()),
            graph: model.and_then(|model| graph(model, &real, engine.signature(), interface.as_ref())),
        };
        let version = Self {
            spec: spec.clone(),
            generation: live.map_or(1, |live| live.generation + 1),
            engine: engine.describe(),
            drift: None,
            batcher: Batcher::start(&spec.key.name, engine, &batch_spec, trial_plan, metrics.clone())?,
            interface,
            label_files: Vec::new(),
            score_kinds: ScoreKinds::new(),
            batch_spec,
        };
        version.interface.iter().try_for_each(|interface| version.check_honours(interface))?;
        if let Some(live) = live.filter(|live| Arc::ptr_eq(spec, &live.spec) || spec.reload.is_guarded) {
            version.check_trial(live)?;
            // A config that states other tensors than before means the change.
            let stated = |version: &Self| version.spec.interface.as_ref().and_then(InterfaceSpec::stated_tensors);
            if stated(&version).is_none() || stated(&version) == stated(live) {
                version.check_replaces(live)?;
            }
        }
        Ok(version)
    }

    /// What the config asks for, which only the loaded model can show to be possible.
    fn check_honours(&self, interface: &InterfaceSpec) -> Result<()> {
        let spec = &self.batch_spec;
        let unmerged = self.batcher.unmerged();
        let most = interface.max_batch;
        let unmerged = if most == 0 && !interface.fills { Some("the model has no batch dimension") } else { unmerged };
        if interface.fills && self.batcher.fixed_batch().is_none() {
            let reason = unmerged.filter(|_| self.signature().inputs[0].fixed_rows().is_some());
            let reason = reason.unwrap_or("the model has no fixed batch size");
            bail!(Config, "short requests cannot be filled, because {reason}; remove `fill_fixed_batch`");
        }
        if let Some(reason) = unmerged.filter(|_| spec.split || !spec.pad.is_empty()) {
            let key = if spec.split { "allow_split_request" } else { "pad" };
            bail!(Config, "the parameter `{key}` cannot hold, because {reason}; remove it");
        }
        if let Some(size) = spec.preferred.last().filter(|&&size| most > 0 && size > most) {
            bail!(Config, "`preferred_batch_size` has {size}, but `max_batch_size` was completed as {most}; set that");
        }
        Ok(())
    }

    pub fn signature(&self) -> &Signature {
        &self.batcher.signature
    }

    /// `path` is one of the spec's word lists.
    pub fn labels(&self, path: &Path) -> Labels {
        let position = self.spec.label_files.iter().position(|each| each == path);
        self.label_files[position.expect("the config attaches an op's words to its model")].clone()
    }

    /// An error if its engine is broken.
    pub fn readiness(&self) -> Result<()> {
        match (self.batcher.fault(), &self.spec.key) {
            (Some(fault), key) => Err(fault.about(key)),
            (None, key) if self.batcher.is_broken() => {
                bail!(EngineBroken, "the engine of {key} is broken; reload the model or restart")
            }
            _ => Ok(()),
        }
    }

    fn check_trial(&self, live: &Self) -> Result<()> {
        if let Some(error) = self.batcher.untried.as_ref().filter(|_| live.batcher.untried.is_none()) {
            let setting = if self.interface.is_some() { "model_warmup" } else { "warmup" };
            bail!(
                Config,
                "its trial run failed, though the live version's passed; if it needs special input, add a `{setting}`: {error}"
            );
        }
        Ok(())
    }

    /// Every request that `live` accepts must still be accepted, and get the outputs that it asks for.
    fn check_replaces(&self, live: &Self) -> Result<()> {
        let (new, old) = (self.signature(), live.signature());
        let like =
            |a: &TensorInfo, b: &TensorInfo| (&a.name, a.dtype, a.lod_levels) == (&b.name, b.dtype, b.lod_levels);
        let as_wide = |new: &TensorInfo, old: &TensorInfo| match (&new.dims, &old.dims) {
            (Some(new), Some(old)) => {
                new.len() == old.len() && new.iter().zip(old).all(|(new, old)| new.is_none() || new == old)
            }
            (new, _) => new.is_none(),
        };
        let reaches = |new: &TensorInfo, old: &TensorInfo| {
            let bounds = |axis: usize| match old.dims.as_ref().and_then(|dims| dims[axis]) {
                Some(size) => [size; 2],
                None => [old.clamp(axis, 0), old.clamp(axis, usize::MAX)],
            };
            new.limits.iter().enumerate().all(|(axis, limit)| bounds(axis).iter().all(|size| limit.contains(size)))
        };
        let takes =
            |old: &TensorInfo| new.inputs.iter().any(|new| like(new, old) && as_wide(new, old) && reaches(new, old));
        let gives = |old: &TensorInfo| new.outputs.iter().any(|new| like(new, old) && new.may_match(old));
        if new.inputs.len() != old.inputs.len() || !old.inputs.iter().all(takes) || !old.outputs.iter().all(gives) {
            let other = if self.interface.is_some() { ", or list its inputs and outputs in its config" } else { "" };
            bail!(
                Config,
                "its signature would break clients: it is {new}, but the live one is {old}; restart the server to change a signature{other}"
            );
        }
        Ok(())
    }

    /// Whether a row's answer depends on the rows beside it, and how that is known, in a sentence.
    pub fn rows(&self) -> String {
        let independence = &self.batcher.independence;
        let is_in_doubt = matches!(independence, Independence::Mixed(_) | Independence::Unknown(_));
        match self.batcher.unmerged() {
            None if self.batcher.audits().is_some() => {
                format!("{independence}; the probe passed, and live batches are audited")
            }
            None if is_in_doubt => format!("{independence}; they are declared independent"),
            _ => independence.to_string(),
        }
    }

    /// How requests reach the engine, in a sentence.
    pub fn batching(&self) -> String {
        let (spec, threads) = (&self.batch_spec, self.batch_spec.threads);
        let text = match (self.batcher.unmerged(), self.batcher.fixed_batch(), spec.max_items) {
            (None, Some(size), None) => {
                format!("alone, filled or split to the model's fixed batch of {size}, {threads} at a time")
            }
            (None, Some(size), Some(_)) => {
                format!("merged, filled or split to the model's fixed batch of {size}, on {threads} thread(s)")
            }
            (None, None, Some(_)) if spec.alone => {
                format!("alone, split to {} rows, on {threads} thread(s)", self.batcher.max_items())
            }
            (None, None, Some(_)) => format!("merged, up to {} rows, on {threads} thread(s)", self.batcher.max_items()),
            (Some(reason), _, Some(_)) => format!("unmerged, on {threads} thread(s), because {reason}"),
            (_, _, None) => format!("whole, {threads} at a time"),
        };
        match self.batcher.padding_deviation {
            Some(deviation) => {
                format!("{text}; padding moved the probe's answer by {deviation:.1e} of its largest value")
            }
            None => text,
        }
    }

    pub fn log_live(&self) {
        let model = &self.spec.key.name;
        let generation = self.generation;
        let files = self.spec.path().map(|path| format!("{} on ", path.display())).unwrap_or_default();
        match self.batcher.engine().desk() {
            Some(_) => return tracing::info!(%model, "{} Python worker(s) are ready", self.batch_spec.threads),
            None => tracing::info!(%model, generation, "loaded {files}{}: {}", self.engine, self.signature()),
        }
        if !self.spec.is_op() {
            tracing::info!(%model, "{}", self.rows());
        }
        let BatchSpec { is_unasked, independent, .. } = self.batch_spec;
        if self.batcher.unmerged().is_some() && !is_unasked && independent != Some(false) {
            let advice = if independent.is_none() { "; `row_independence` overrides this finding" } else { "" };
            tracing::warn!(%model, "requests run {}{advice}", self.batching());
        } else {
            tracing::info!(%model, "requests run {}", self.batching());
        }
        self.drift.iter().for_each(|drift| tracing::info!(%model, "in this precision, {drift}"));
        if let Some(error) = &self.batcher.untried {
            tracing::warn!(%model, "there was no trial run; add a `warmup`, since made-up input was refused: {error}");
        }
    }
}

fn read_labels(spec: &ModelSpec) -> Result<Vec<Labels>> {
    spec.label_files.iter().map(|path| labels::read(path)).collect()
}

fn fronted(engine: Arc<dyn Engine>, spec: &ModelSpec) -> Result<(Arc<dyn Engine>, Option<InterfaceSpec>)> {
    let Some(declared) = &spec.interface else { return Ok((engine, None)) };
    interface::wrap(engine, declared).map(|(engine, completed)| (engine, Some(completed)))
}

/// The graph, with the sizes that requests are held to. `None` if its rows need not be those that clients send.
fn graph(
    model: analysis::Model,
    real: &Signature,
    visible: &Signature,
    interface: Option<&InterfaceSpec>,
) -> Option<Graph> {
    let is_reshaped = |own: &InterfaceSpec| own.inputs.iter().chain(&own.outputs).any(|port| port.reshape.is_some());
    if interface.is_some_and(|own| own.fills && own.max_batch == 0 && is_reshaped(own)) {
        return None;
    }
    let dims = |input: &TensorInfo| {
        let declared = real.inputs.iter().find(|info| info.name == input.name)?.dims.clone();
        let stated = interface.and_then(|own| {
            let port = own.inputs.iter().find(|port| port.name == input.name)?;
            port.info_with(port.engine_dims(), own.max_batch > 0).dims
        });
        match (declared, stated) {
            (Some(declared), Some(stated)) if declared.len() == stated.len() => {
                Some(declared.into_iter().zip(stated).map(|(declared, stated)| declared.or(stated)).collect())
            }
            (declared, stated) => declared.or(stated),
        }
    };
    let reshaped = interface.iter().flat_map(|own| &own.outputs).filter(|port| port.reshape.is_some());
    let reshaped = reshaped.map(|port| port.name.clone()).collect();
    Some(Graph { dims: visible.inputs.iter().map(dims).collect(), reshaped, model })
}

/// Fills in what a config leaves open about batches until its interface is `complete`.
fn batch_spec(spec: &ModelSpec, complete: Option<&InterfaceSpec>) -> BatchSpec {
    let stated = &spec.batching;
    let Some((declared, interface)) = spec.interface.as_ref().zip(complete) else {
        return BatchSpec { is_unasked: stated.max_items.is_none(), ..stated.clone() };
    };
    let merges = interface.merges == Some(true);
    let has_rows = interface.max_batch > 0 || interface.fills;
    BatchSpec {
        max_items: (has_rows && (merges || stated.split)).then_some(interface.max_batch.max(1)),
        alone: !merges,
        is_unasked: !(declared.merges == Some(true) || declared.fills || stated.split),
        shared_inputs: interface.shared_inputs(),
        independent: if has_rows { stated.independent } else { Some(false) },
        ..stated.clone()
    }
}

/// A sentence on how far the `lowered` model strays from its `original`, on the first `warmup` or on made-up input.
pub fn describe_drift(spec: &ModelSpec, original: Result<Arc<dyn Engine>>, lowered: Result<Arc<dyn Engine>>) -> String {
    let measured = lowered.and_then(|lowered| {
        let (lowered, interface) = fronted(lowered, spec)?;
        let trial = warmup::requests(&spec.warmups, lowered.signature(), interface.as_ref())?.into_iter().next();
        drift::measure(fronted(original?, spec)?.0, lowered, trial)
    });
    if measured.as_ref().is_ok_and(drift::Drift::is_large) {
        let advice = "check it on your own data, and that any calibration samples are like real requests";
        tracing::warn!(model = %spec.key.name, "in this precision the trial answer is far from FP32's; {advice}");
    }
    measured.map_or_else(
        |cause| format!("the deviation from FP32 could not be measured: {cause}"),
        |drift| drift.to_string(),
    )
}
