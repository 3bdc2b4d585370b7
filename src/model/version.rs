//! One loaded, tried and warmed version of a model.

use std::{path::Path, sync::Arc};

use crate::{
    batch::{Batcher, Rehearsal, drift},
    engine::Engine,
    error::{Result, bail, catch_panic, list},
    libraries::Libraries,
    metrics::ModelMetrics,
    prepare::{self, Fingerprint},
    spec::{ModelSpec, Precision, WarmupInput},
    tensor::{DType, Data, Signature, Tensor, TensorInfo, element_count},
};

pub struct Version {
    pub spec: Arc<ModelSpec>,
    /// 1 for the model's first version, and one more with each reload.
    pub generation: u64,
    pub engine: String,
    /// What a change of precision does to the answers, if there was one.
    pub drift: Option<String>,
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
            if Fingerprint::of(path) != *files {
                bail!(Config, "its files changed while they were loaded; finish copying them first");
            }
            let original = graph.and_then(|graph| graph.original).map(|original| original.load(spec, None, libraries));
            let drift = original.clone().map(|original| drift(spec, original, Ok(engine.clone())));
            // Dynamic INT8 scales by the whole batch. Whoever asks for it accepts that, but no other mixing of rows.
            // A float input has no bound, so one client's outlier would wipe out the answers of the others.
            let is_dynamic = spec.precision == Precision::Int8 { samples: None }
                && !engine.signature().inputs.iter().any(|info| info.dtype.is_float());
            let stand_in = original
                .and_then(Result::ok)
                .filter(|original| is_dynamic && original.signature() == engine.signature());
            Ok(Self { drift, ..Self::start(spec, engine, stand_in, live, metrics)? })
        })
    }

    pub fn start(
        spec: &Arc<ModelSpec>,
        engine: Arc<dyn Engine>,
        stand_in: Option<Arc<dyn Engine>>,
        live: Option<&Self>,
        metrics: &Arc<ModelMetrics>,
    ) -> Result<Self> {
        let rehearsal = Rehearsal {
            warmups: spec.warmups.iter().map(|inputs| warmup(inputs, engine.signature())).collect::<Result<_>>()?,
            recent: live.map_or(Vec::new(), |live| live.batcher.recent_shapes()),
            stand_in,
        };
        let version = Self {
            spec: spec.clone(),
            generation: live.map_or(1, |live| live.generation + 1),
            engine: engine.describe(),
            drift: None,
            batcher: Batcher::start(&spec.key.name, engine, &spec.batching, rehearsal, metrics.clone())?,
        };
        live.map_or(Ok(()), |live| version.check_replaces(live))?;
        Ok(version)
    }

    pub fn signature(&self) -> &Signature {
        &self.batcher.signature
    }

    /// Every request that `live` accepts must still be accepted, and get the outputs that it asks for.
    fn check_replaces(&self, live: &Self) -> Result<()> {
        let (new, old) = (self.signature(), live.signature());
        if let Some(error) = self.batcher.untried.as_ref().filter(|_| live.batcher.untried.is_none()) {
            bail!(
                Config,
                "its trial run failed, though the live version's passed; if it needs special input, add a `warmup`: {error}"
            );
        }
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
            bail!(
                Config,
                "its signature would break clients: it is {new}, but the live one is {old}; restart the server to change a signature"
            );
        }
        Ok(())
    }

    /// How requests reach the engine, in a sentence.
    pub fn batching(&self) -> String {
        let (spec, threads) = (&self.spec.batching, self.spec.batching.threads);
        let text = match (self.batcher.unmerged(), self.batcher.fixed_batch(), spec.max_items) {
            (None, Some(size), None) => {
                format!("alone, filled or split to the model's fixed batch of {size}, {threads} at a time")
            }
            (None, Some(size), Some(_)) => {
                format!("merged, filled or split to the model's fixed batch of {size}, on {threads} thread(s)")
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
        let (model, generation) = (&self.spec.key.name, self.generation);
        let files = self.spec.path().map(|path| format!("{} on ", path.display())).unwrap_or_default();
        tracing::info!(%model, generation, "loaded {files}{}: {}", self.engine, self.signature());
        if self.batcher.unmerged().is_some()
            && self.spec.batching.max_items.is_some()
            && self.spec.batching.independent.is_none()
        {
            tracing::warn!(%model, "requests run {}; `row_independence` overrides this finding", self.batching());
        } else {
            tracing::info!(%model, "requests run {}", self.batching());
        }
        self.drift.iter().for_each(|drift| tracing::info!(%model, "in this precision, {drift}"));
        if let Some(error) = &self.batcher.untried {
            tracing::warn!(%model, "there was no trial run; add a `warmup`, since made-up input was refused: {error}");
        }
    }
}

/// A sentence on how far the `lowered` model strays from its `original`, on the first `warmup` or on made-up input.
pub fn drift(spec: &ModelSpec, original: Result<Arc<dyn Engine>>, lowered: Result<Arc<dyn Engine>>) -> String {
    let measured = lowered.and_then(|lowered| {
        let trial = spec.warmups.first().map(|inputs| warmup(inputs, lowered.signature())).transpose()?;
        drift::measure(original?, lowered, trial)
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

fn warmup(inputs: &[WarmupInput], signature: &Signature) -> Result<Vec<Tensor>> {
    const MOST_ELEMENTS: usize = 1 << 28;
    let tensor = |info: &TensorInfo| {
        let Some(input) =
            inputs.iter().find(|input| input.name == info.name).filter(|_| inputs.len() == signature.inputs.len())
        else {
            bail!(
                Config,
                "a `warmup` has the inputs {}, but the model takes {}",
                list(inputs.iter().map(|input| &input.name)),
                list(&signature.inputs)
            );
        };
        let Some(count) = element_count(&input.shape).filter(|&count| count <= MOST_ELEMENTS) else {
            bail!(Config, "the `warmup` shape {:?} of {info} is too large", input.shape);
        };
        let tensor = match info.dtype {
            DType::String if !input.strings.is_empty() => Tensor::new(
                info.dtype,
                input.shape.clone(),
                Data::Strings(input.strings.iter().cycle().take(count).cloned().collect()),
            )?,
            dtype if !input.values.is_empty() && input.values.iter().all(|&value| dtype.holds(value)) => {
                Tensor::from_values(dtype, &input.shape, input.values.iter().copied().cycle())
            }
            DType::String => bail!(Config, "the `warmup` input for {info} needs `strings`"),
            _ => bail!(Config, "the `warmup` input for {info} needs `values` of that type"),
        };
        tensor.with_lod(input.lod.clone()).map_err(|error| error.about(format_args!("the `warmup` input for {info}")))
    };
    signature.inputs.iter().map(tensor).collect()
}
