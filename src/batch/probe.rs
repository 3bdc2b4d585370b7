//! What running a freshly loaded model shows: that it works, and whether its rows may share a batch.

use super::{
    padding,
    rows::{Cut, Rows, Work},
    sample::{Outline, REQUESTS, Sampler, deviation, has_nan, single_items},
};
use crate::{
    engine::Executor,
    error::{Result, bail, list},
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
    warmups: Vec<Vec<Tensor>>,
    recent: &[Outline],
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
            unmerged = compare(&mut rows, signature, sampler, executor).err().filter(|_| spec.independent.is_none());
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
    let cuts = signature
        .outputs
        .iter()
        .map(|info| if spec.independent == Some(true) && without_rows(info) { Cut::Whole } else { Cut::Items });
    Ok(Rows {
        shared: shared.collect(),
        fixed,
        cuts: cuts.collect(),
        fills: inputs.iter().map(|info| padding::fill(info, spec)).collect::<Result<_>>()?,
        buckets: spec.buckets.clone(),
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
fn fit(rows: &Rows, inputs: Vec<Tensor>) -> Vec<Tensor> {
    let fitted = |(input, shared): (Tensor, &bool)| match rows.fixed {
        Some(size) if !shared && input.items() > 0 => {
            Gather::new(std::iter::repeat_n(&input, size.div_ceil(input.items())), &[]).to_tensor().slice_items(0..size)
        }
        _ => input,
    };
    inputs.into_iter().zip(&rows.shared).map(fitted).collect()
}

/// Learns what each output's rows count, then holds merged runs against solo runs. The error is why they differ.
fn compare(
    rows: &mut Rows,
    signature: &Signature,
    sampler: &Sampler,
    executor: &mut dyn Executor,
) -> Result<(), String> {
    let failed = |error| format!("a probe run failed ({error})");
    let works =
        single_items(rows, (0..REQUESTS).map(|number| sampler.request(number)).collect::<Result<_>>().map_err(failed)?);
    let mut solos = Vec::new();
    for work in &works {
        solos.push(executor.run_whole(&fit(rows, work.inputs.clone())).map_err(failed)?);
    }
    let name = |index: usize| &signature.outputs[index].name;
    let lod_inputs =
        || signature.inputs.iter().enumerate().filter(|(index, info)| info.lod_levels > 0 && !rows.shared[*index]);
    let candidates: Vec<Cut> = [Cut::Items]
        .into_iter()
        .chain(lod_inputs().flat_map(|(index, _)| [Cut::RowsOf(index), Cut::InnerSequencesOf(index)]))
        .collect();
    let mut uncut = None;
    for (index, cut) in rows.cuts.iter_mut().enumerate().filter(|(_, cut)| **cut != Cut::Whole) {
        let explains = |cut: &&Cut| {
            works.iter().zip(&solos).all(|(work, solo)| rows.fixed.or(cut.share(work)) == Some(solo[index].items()))
        };
        match candidates.iter().find(explains) {
            Some(found) => *cut = *found,
            None => uncut = uncut.or(Some(index)),
        }
    }
    if let Some(index) = uncut {
        return Err(format!("the rows of output {:?} do not follow the rows of the input", name(index)));
    }
    if solos.iter().all(|solo| has_nan(solo)) {
        return Err("made-up input gives NaN, so the probe shows nothing".into());
    }
    for group in GROUPS {
        let group = &group[..group.len().min(rows.fixed.unwrap_or(REQUESTS))];
        let parts: Vec<&Work> = group.iter().map(|&number| &works[number]).collect();
        let merged = rows
            .run(executor, &parts)
            .map_err(failed)?
            .ok_or("the rows of its outputs do not follow the rows of the input")?;
        for (answer, &number) in merged.iter().zip(group) {
            for (index, (together, alone)) in answer.iter().zip(&solos[number]).enumerate() {
                let alone = if rows.fixed.is_some() && rows.cuts[index] != Cut::Whole {
                    &alone.slice_items(0..1)
                } else {
                    alone
                };
                if deviation(together, alone) > tolerance(alone.dtype()) {
                    return Err(format!("output {:?} of a row changes with the rows beside it", name(index)));
                }
            }
        }
    }
    Ok(())
}

/// Kernels add in an order that depends on the batch size, so floats agree only this far.
fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 | DType::BF16 => 1e-2,
        DType::F32 | DType::F64 => 1e-4,
        _ => 0.0,
    }
}
