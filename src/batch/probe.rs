//! What running a freshly loaded model shows: that it works, and whether its rows may share a batch.

use super::{
    Rehearsal, padding,
    rows::{Cut, Rows, Work},
    sample::{REQUESTS, Sampler, deviation, has_nan, single_items},
};
use crate::{
    engine::Executor,
    error::{Error, Result, bail, error, list},
    spec::BatchSpec,
    tensor::{DType, Gather, Name, Signature, Tensor, TensorInfo},
};

/// The batches that are compared with solo runs: two sizes, in two orders.
const GROUPS: [&[usize]; 2] = [&[0, 1, 2], &[4, 3, 2, 1, 0]];

pub struct Findings {
    pub rows: Rows,
    /// Why requests must run whole and alone, if they must.
    pub unmerged: Option<String>,
    /// An input that the engine ran, or why none could be made up.
    pub trial: Result<Vec<Tensor>>,
    /// How far padding moved the probe's answer, as a share of its largest value.
    pub padding_deviation: Option<f64>,
}

/// Makes the trial run, probes, and warms up with `warmups`, or else with the `recent` shapes.
pub fn examine(
    spec: &BatchSpec,
    signature: &Signature,
    executor: &mut dyn Executor,
    Rehearsal { warmups, recent, stand_in }: Rehearsal,
) -> Result<Findings> {
    let mut rows = layout(spec, signature)?;
    let mut unmerged = rule_out(spec, signature, &rows);
    let mut warmed = Vec::new();
    for inputs in warmups {
        let inputs = fit(&rows, inputs);
        executor.run_whole(&inputs).map_err(|error| error.about("the `warmup` request failed"))?;
        warmed.push(inputs);
    }
    let learns = !spec.pad.is_empty() || signature.inputs.iter().any(|info| info.lod_levels > 0);
    let probes = unmerged.is_none() && (spec.independent.is_none() || learns);
    let mut sampler = (probes || warmed.is_empty()).then(|| Sampler::find(signature, executor));

    let mut padding_deviation = None;
    match sampler.as_mut().filter(|_| probes) {
        Some(Ok(sampler)) => {
            sampler.vary(executor);
            let mut stand_in = stand_in.map(|engine| engine.executor(0)).transpose()?;
            let probed: &mut dyn Executor = match &mut stand_in {
                Some(stand_in) => &mut **stand_in,
                None => executor,
            };
            unmerged = compare(&mut rows, signature, sampler, probed, spec.is_rough)
                .err()
                .filter(|_| spec.independent.is_none());
            if unmerged.is_none() && !spec.pad.is_empty() {
                padding_deviation = Some(padding::learn(&mut rows, signature, sampler, executor)?);
            }
        }
        Some(Err(error)) if !spec.pad.is_empty() => {
            bail!(Config, "`pad` needs a probe run, but the model refuses made-up input: {error}")
        }
        Some(Err(error)) if spec.independent.is_none() => {
            unmerged = Some(format!("it cannot be probed with made-up input ({error})"))
        }
        _ => {}
    }
    if let Some(Ok(sampler)) = sampler.as_ref().filter(|_| warmed.is_empty()) {
        // Made-up values may not suit a real request's shape, so a failure here says nothing of the model.
        for inputs in recent.iter().filter_map(|outline| sampler.fill(outline, 0).ok()) {
            _ = executor.run_whole(&fit(&rows, inputs));
        }
    }
    let trial = match (warmed.into_iter().next(), sampler) {
        (Some(inputs), _) => Ok(inputs),
        (None, sampler) => {
            sampler.expect("sought when there is no warm-up").and_then(|sampler| sampler.request(REQUESTS - 1))
        }
    };
    Ok(Findings { rows, unmerged, trial, padding_deviation })
}

/// For an engine that must see nothing but real requests.
pub fn leave_alone(spec: &BatchSpec, signature: &Signature) -> Result<Findings> {
    let reason = "it may have side effects";
    let trial = Err(error!(Config, "{reason}"));
    let unmerged = (spec.independent != Some(true)).then(|| reason.into());
    Ok(Findings { rows: layout(spec, signature)?, unmerged, trial, padding_deviation: None })
}

/// What the signature and the config say, before anything has run.
fn layout(spec: &BatchSpec, signature: &Signature) -> Result<Rows> {
    let inputs = &signature.inputs;
    let named = spec
        .shared_inputs
        .iter()
        .map(|name| ("no_batch_inputs", name))
        .chain(spec.pad.iter().map(|pad| ("pad", &pad.0)));
    for (setting, name) in named {
        if !inputs.iter().any(|info| info.name == *name) {
            bail!(Config, "`{setting}` names {name:?}, but the model's inputs are {}", list(inputs));
        }
    }
    let stated = |name: &Name| spec.shared_inputs.contains(name);
    let batched = || inputs.iter().filter(|info| !stated(&info.name));
    let fixed = signature.outputs[0].fixed_rows().or_else(|| batched().next()?.fixed_rows()).filter(|&size| {
        size > 0
            && !batched().any(TensorInfo::has_variable_rows)
            && batched().any(|info| info.fixed_rows() == Some(size))
    });
    let shared = inputs.iter().map(|info| {
        stated(&info.name) || !(info.has_variable_rows() || (fixed.is_some() && info.fixed_rows() == fixed))
    });
    let without_rows = |info: &TensorInfo| !info.has_variable_rows() && (fixed.is_none() || info.fixed_rows() != fixed);
    let cuts = signature.outputs.iter().map(|info| match info.like {
        Some(input) => Cut::Like(input),
        None if spec.independent == Some(true) && without_rows(info) => Cut::Whole,
        None => Cut::Items,
    });
    let shared: Vec<bool> = shared.collect();
    let counted =
        inputs.iter().zip(&shared).filter(|(info, shared)| !**shared && info.lod_levels == 0 && fixed.is_none());
    let ranges = counted.filter_map(|(info, _)| info.limits.first().cloned());
    Ok(Rows {
        range: ranges.reduce(|a, b| *a.start().max(b.start())..=*a.end().min(b.end()).max(&1)),
        shared,
        ragged: inputs.iter().map(|info| info.is_ragged).collect(),
        fixed,
        cuts: cuts.collect(),
        fills: inputs.iter().map(|info| padding::fill(info, spec)).collect::<Result<_>>()?,
        buckets: padding::buckets(signature, spec),
        crops: Vec::new(),
    })
}

fn rule_out(spec: &BatchSpec, signature: &Signature, rows: &Rows) -> Option<String> {
    let unranked = signature.inputs.iter().find(|info| info.dims.is_none()).filter(|_| spec.independent.is_none());
    Some(match unranked {
        _ if spec.max_items.is_none() && rows.fixed.is_none() => "the model is synchronous".into(),
        _ if spec.independent == Some(false) => "the config says that its rows depend on each other".into(),
        _ if rows.shared.iter().all(|&shared| shared) => "no input has a batch dimension".into(),
        Some(info) => format!("input {:?} has no declared rank, so its first dimension may not be a batch", info.name),
        None => return None,
    })
}

/// Repeats or drops rows until a fixed-batch engine takes `inputs`.
pub fn fit(rows: &Rows, inputs: Vec<Tensor>) -> Vec<Tensor> {
    let fitted = |(input, shared): (Tensor, &bool)| match rows.fixed {
        Some(size) if !shared && input.items() > 0 => {
            Gather::new(std::iter::repeat_n(&input, size.div_ceil(input.items())), &[]).to_tensor().slice_items(0..size)
        }
        _ => input,
    };
    inputs.into_iter().zip(&rows.shared).map(fitted).collect()
}

/// The probe's requests, each with what it gives alone.
struct Round {
    works: Vec<Work>,
    solos: Vec<Vec<Tensor>>,
}

impl Round {
    fn run(rows: &Rows, sampler: &Sampler, executor: &mut dyn Executor) -> Result<Self> {
        let works = single_items(rows, (0..REQUESTS).map(|number| sampler.request(number)).collect::<Result<_>>()?);
        let solos =
            works.iter().map(|work| executor.run_whole(&fit(rows, work.inputs.clone()))).collect::<Result<_>>()?;
        Ok(Self { works, solos })
    }

    /// Answers that are all the same, or all NaN, would agree however the rows mixed.
    fn shows_something(&self) -> bool {
        self.solos.iter().any(|solo| !has_nan(solo)) && self.solos.iter().any(|solo| *solo != self.solos[0])
    }

    /// Finds what each output's rows count. The error is an output that follows nothing.
    fn learn_cuts(&self, rows: &mut Rows, signature: &Signature) -> Result<(), usize> {
        let lod_inputs =
            signature.inputs.iter().enumerate().filter(|(index, info)| info.lod_levels > 0 && !rows.shared[*index]);
        let by_input = lod_inputs.flat_map(|(index, _)| [Cut::RowsOf(index), Cut::InnerSequencesOf(index)]);
        let candidates: Vec<Cut> = [Cut::Items].into_iter().chain(by_input).collect();
        let mut outcome = Ok(());
        for (index, cut) in
            rows.cuts.iter_mut().enumerate().filter(|(_, cut)| !matches!(cut, Cut::Whole | Cut::Like(_)))
        {
            let explains = |cut: &&Cut| {
                self.works
                    .iter()
                    .zip(&self.solos)
                    .all(|(work, solo)| rows.fixed.or(cut.share(work)) == Some(solo[index].items()))
            };
            match candidates.iter().find(explains) {
                Some(found) => *cut = *found,
                None => outcome = outcome.and(Err(index)),
            }
        }
        outcome
    }

    /// Holds merged runs against the solo runs, with `slack` times the usual tolerance.
    fn check(
        &self,
        rows: &Rows,
        signature: &Signature,
        executor: &mut dyn Executor,
        is_rough: bool,
        slack: f64,
    ) -> Result<(), String> {
        for group in GROUPS {
            let group = &group[..group.len().min(rows.most())];
            let parts: Vec<&Work> = group.iter().map(|&number| &self.works[number]).collect();
            let merged = rows
                .run(executor, &parts)
                .map_err(failed)?
                .ok_or("the rows of its outputs do not follow the rows of the input")?;
            for (answer, &number) in merged.iter().zip(group) {
                for (index, (together, alone)) in answer.iter().zip(&self.solos[number]).enumerate() {
                    let differs =
                        |alone: &Tensor| deviation(together, alone) > slack * tolerance(alone.dtype(), is_rough);
                    // A fixed batch's solo run has the row in every place, and each place must agree.
                    let differs = match rows.fixed.filter(|_| rows.cuts[index] != Cut::Whole) {
                        Some(size) => {
                            alone.items() != size
                                || (0..size).any(|place| differs(&alone.slice_items(place..place + 1)))
                        }
                        None => differs(alone),
                    };
                    if differs {
                        let name = &signature.outputs[index].name;
                        return Err(format!("output {name:?} of a row changes with the rows beside it"));
                    }
                }
            }
        }
        Ok(())
    }
}

fn failed(error: Error) -> String {
    format!("a probe run failed ({error})")
}

/// Learns the cuts, then tests for independence. The error is why rows may not share a batch.
fn compare(
    rows: &mut Rows,
    signature: &Signature,
    sampler: &Sampler,
    executor: &mut dyn Executor,
    is_rough: bool,
) -> Result<(), String> {
    /// Large inputs magnify rounding, while rows that interact differ by far more.
    const HARSH_SLACK: f64 = 10.0;
    let plain = Round::run(rows, sampler, executor).map_err(failed)?;
    plain.learn_cuts(rows, signature).map_err(|index| {
        format!("the rows of output {:?} do not follow the rows of the input", signature.outputs[index].name)
    })?;
    plain.check(rows, signature, executor, is_rough, 1.0)?;
    // A model may well refuse the harsher values.
    let harsh = Round::run(rows, &sampler.harsher(), executor).ok();
    harsh.iter().try_for_each(|round| round.check(rows, signature, executor, is_rough, HARSH_SLACK))?;
    for round in
        sampler.sparser().iter().filter_map(|sampler| Round::run(rows, sampler, executor).ok()).collect::<Vec<_>>()
    {
        if round.works.iter().all(|work| work.items.is_some()) {
            round.check(rows, signature, executor, is_rough, 1.0)?;
        }
    }
    // A batch of one has no neighbours to mix with.
    if rows.most() > 1 && !harsh.iter().chain([&plain]).any(Round::shows_something) {
        return Err("all made-up input gives the same answer or NaN, so the probe shows nothing".into());
    }
    Ok(())
}

/// Kernels add in an order that depends on the batch size, so floats agree only this far.
fn tolerance(dtype: DType, is_rough: bool) -> f64 {
    match dtype {
        DType::F16 | DType::BF16 => 1e-2,
        DType::F32 | DType::F64 if is_rough => 1e-2,
        DType::F32 | DType::F64 => 1e-4,
        _ => 0.0,
    }
}
