//! Sets up opt-in padding: finds the element that pads each input, and the output axes that must be cropped back.

use super::{
    rows::{Crop, Rows},
    sample::{Sampler, deviation, single_items},
};
use crate::{
    base::{
        error::{Result, bail, error},
        spec::BatchSpec,
        tensor::{Signature, TensorInfo},
    },
    engine::Executor,
};

fn variable_axes(info: &TensorInfo) -> impl Iterator<Item = usize> {
    info.dims.iter().flatten().enumerate().skip(1).filter(|(_, dim)| dim.is_none()).map(|(axis, _)| axis)
}

/// Returns the encoded element that pads the input, or no bytes if the input is not padded.
pub fn fill(info: &TensorInfo, spec: &BatchSpec) -> Result<Vec<u8>> {
    let Some((_, value)) = spec.pad.iter().find(|pad| pad.0 == info.name) else { return Ok(Vec::new()) };
    if variable_axes(info).next().is_none() || spec.shared_inputs.contains(&info.name) {
        bail!(Config, "`pad` names {info}, which has no variable dimension beside a batch; remove that `pad`");
    }
    if info.is_optional {
        bail!(Config, "`pad` names {info}, which is optional; only an input that every request has can be padded");
    }
    if !info.dtype.holds(*value) {
        bail!(Config, "`pad` value {value} does not fit {info}; choose one that does");
    }
    Ok(info.dtype.encode(*value))
}

/// Returns the buckets' upper lengths. By default, the first ends where the padded axes multiply to at most 4096.
pub fn buckets(signature: &Signature, spec: &BatchSpec) -> Vec<usize> {
    let padded = signature.inputs.iter().filter(|info| spec.pad.iter().any(|pad| pad.0 == info.name));
    let axes = padded.map(|info| variable_axes(info).count()).max().unwrap_or(1).max(1);
    if spec.buckets.is_empty() { vec![1 << (12 / axes)] } else { spec.buckets.clone() }
}

/// Finds the crops by lengthening one axis at a time. Returns the largest deviation that padding causes in a sample.
pub fn learn(rows: &mut Rows, signature: &Signature, sampler: &Sampler, executor: &mut dyn Executor) -> Result<f64> {
    let padded_inputs = signature.inputs.iter().enumerate().filter(|(index, _)| !rows.fills[*index].is_empty());
    let padded: Vec<(usize, usize)> =
        padded_inputs.flat_map(|(index, info)| variable_axes(info).map(move |axis| (index, axis))).collect();
    // Sizes are clamped to the engine's limits, since a TensorRT plan may take only a narrow range.
    let size = |size| padded.iter().fold(size, |size, &(input, axis)| signature.inputs[input].clamp(axis, size));
    let longest = size(2 * size(sampler.length));
    let length = if longest > size(sampler.length) { size(sampler.length) } else { size(longest / 2) };
    let request = |number, longer: &[(usize, usize)]| {
        sampler.request_with(number, |input, axis| if longer.contains(&(input, axis)) { longest } else { length })
    };
    let short = executor.run_whole(&request(0, &[])?)?;

    for &(input, input_axis) in &padded {
        let name = &signature.inputs[input].name;
        // An axis may be tied to the same axis of other inputs, as a mask is to its tokens, or to all padded axes.
        let same_axis: Vec<_> = padded.iter().copied().filter(|other| other.1 == input_axis).collect();
        let mut run = |longer: &[(usize, usize)]| executor.run_whole(&request(0, longer)?);
        let long =
            run(&[(input, input_axis)]).or_else(|_| run(&same_axis)).or_else(|_| run(&padded)).map_err(|error| {
                error!(
                    Config,
                    "the model fails when {name:?} is padded; give every input of that length a `pad`: {error}"
                )
            })?;
        for (output, (before, after)) in short.iter().zip(&long).enumerate() {
            for (axis, (&before, &after)) in
                before.shape().iter().zip(after.shape()).enumerate().filter(|(_, sizes)| sizes.0 != sizes.1)
            {
                if axis == 0 || after + length != before + longest {
                    bail!(
                        Config,
                        "output {:?} cannot be cropped back: its axis {axis} goes from {before} to {after} when {name:?} \
                         goes from {length} to {longest}, not step for step; remove `pad`",
                        signature.outputs[output].name
                    );
                }
                if !rows.crops.iter().any(|crop| (crop.output, crop.axis) == (output, axis)) {
                    rows.crops.push(Crop {
                        output,
                        axis,
                        input,
                        input_axis,
                        offset: before as isize - length as isize,
                    });
                }
            }
        }
    }

    let works = single_items(rows, vec![request(0, &[])?, request(1, &padded)?]);
    let parts = [&works[0], &works[1]];
    let alone = rows.run(executor, &parts[..1])?;
    let together = rows.run(executor, &parts[..rows.most().min(2)])?;
    let Some((alone, together)) = alone.zip(together) else {
        bail!(Config, "the model's outputs cannot be cropped back after padding; remove `pad`");
    };
    Ok(together[0].iter().zip(&alone[0]).map(|(padded, plain)| deviation(padded, plain)).fold(0.0, f64::max))
}
