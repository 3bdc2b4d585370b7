//! Holds the rules for convolutions, pooling and resampling, which treat each entry of the first axis separately.

use super::{
    super::{
        size::{Sign, Size},
        step::{ACROSS_ROWS, COUNTS_ROWS, LOST_SHAPE, Outcome, PLACES_ROWS, Step, UNUSUAL, axes_of, one, ranked},
        value::Dims,
    },
    MICROSOFT, ONNX,
    Rule::Pure,
    Table,
};

pub const RULES: Table = &[
    (ONNX, "Conv ConvInteger", Pure(conv)),
    (ONNX, "QLinearConv", Pure(quantised_conv)),
    (ONNX, "ConvTranspose", Pure(conv_transpose)),
    (ONNX, "AveragePool LpPool MaxPool", Pure(pool)),
    (ONNX, "GlobalAveragePool GlobalLpPool GlobalMaxPool", Pure(global_pool)),
    (ONNX, "Resize Upsample", Pure(resize)),
    (ONNX, "DepthToSpace SpaceToDepth", Pure(move_blocks)),
    (ONNX, "GridSample", Pure(grid_sample)),
    (ONNX, "STFT", Pure(spectrogram)),
    (MICROSOFT, "FusedConv", Pure(fused_conv)),
    (MICROSOFT, "QLinearAveragePool", Pure(pool)),
    (MICROSOFT, "QLinearGlobalAveragePool", Pure(global_pool)),
];

/// Takes the first input as images, and returns their count, their channels and their sides.
fn images(step: &Step) -> Outcome<(Size, Size, Dims)> {
    match &step.batched(0, 0)?[..] {
        [count, channels, sides @ ..] if !step.is_set("channels_last") => {
            Ok((count.clone(), channels.clone(), sides.to_vec()))
        }
        _ => Err(UNUSUAL),
    }
}

/// Returns the output's sides for a sliding window. `sign` is the sign that the engine guarantees for those sides.
fn window_sides(step: &Step, sides: &[Size], kernel: &[Size], sign: Sign) -> Outcome<Dims> {
    if kernel.len() != sides.len() {
        return Err(UNUSUAL);
    }
    let setting =
        |name, axis: usize, default| step.ints(name).and_then(|all| all.get(axis).copied()).unwrap_or(default);
    let side = |(axis, (side, kernel)): (usize, (&Size, &Size))| {
        let stride = setting("strides", axis, 1);
        let dilation = setting("dilations", axis, 1);
        let reach = kernel.constant()?.checked_sub(1)?.checked_mul(dilation)?;
        let padding = match step.text("auto_pad") {
            b"" | b"NOTSET" => setting("pads", axis, 0).checked_add(setting("pads", axis + sides.len(), 0))?,
            b"VALID" => 0,
            _ if dilation == 1 && !step.is_set("ceil_mode") => reach,
            _ => return None,
        };
        let growth = padding.checked_sub(reach)?;
        if stride == 1 && growth == 0 {
            return Some(side.clone());
        }
        let Some(side) = side.constant() else {
            let arguments = vec![side.clone(), growth.into(), stride.into(), (sign as i64).into()];
            return (!step.is_set("ceil_mode")).then(|| step.symbols.defined("window", arguments, sign));
        };
        // Engines differ in whether a last, partial window counts.
        let span = side.checked_add(growth)?.checked_sub(1).filter(|&span| span >= 0 && stride > 0)?;
        (span % stride == 0 && padding == 0 || !step.is_set("ceil_mode")).then(|| (span / stride + 1).into())
    };
    Ok(sides
        .iter()
        .zip(kernel)
        .enumerate()
        .map(|each| side(each).unwrap_or_else(|| step.symbols.fresh(sign)))
        .collect())
}

fn convolved(step: &Step, weights: usize) -> Outcome<Dims> {
    let (count, _, sides) = images(step)?;
    match &step.shared_dims(weights)?[..] {
        [filters, _, kernel @ ..] => {
            Ok([vec![count, filters.clone()], window_sides(step, &sides, kernel, Sign::Positive)?].concat())
        }
        _ => Err(UNUSUAL),
    }
}

fn conv(step: &Step) -> Outcome {
    step.all_shared(2..4)?;
    one(convolved(step, 1)?)
}

fn quantised_conv(step: &Step) -> Outcome {
    step.all_shared(1..9)?;
    one(convolved(step, 3)?)
}

/// Handles `FusedConv`, whose last input is added to the result.
fn fused_conv(step: &Step) -> Outcome {
    step.all_shared(2..3)?;
    step.batched_if_given(3, 0)?;
    one(convolved(step, 1)?)
}

fn conv_transpose(step: &Step) -> Outcome {
    let (count, _, sides) = images(step)?;
    step.all_shared(2..3)?;
    let filters =
        step.shared_dims(1)?.get(1).and_then(|each| each.times(&step.int("group", 1).into())).ok_or(UNUSUAL)?;
    one([count, filters].into_iter().chain(sides.iter().map(|_| step.some_size())).collect::<Dims>())
}

fn pool(step: &Step) -> Outcome {
    // The indices of the maxima count from the start of the batch.
    if step.makes(1) {
        return Err(PLACES_ROWS);
    }
    let (count, channels, sides) = images(step)?;
    step.all_single(&[1, 2, 3, 4])?;
    let kernel: Dims = step.ints("kernel_shape").ok_or(UNUSUAL)?.iter().map(|&size| size.into()).collect();
    one([vec![count, channels], window_sides(step, &sides, &kernel, Sign::NotNegative)?].concat())
}

fn global_pool(step: &Step) -> Outcome {
    let (count, channels, sides) = images(step)?;
    step.all_single(&[1, 2, 3, 4])?;
    one([vec![count, channels], vec![1.into(); sides.len()]].concat())
}

fn resize(step: &Step) -> Outcome {
    let mut dims = step.data(0)?;
    let is_old = step.version < 11;
    step.all_shared(1..3)?;
    let keeps_places = matches!(
        step.text("coordinate_transformation_mode"),
        b"" | b"half_pixel" | b"half_pixel_symmetric" | b"pytorch_half_pixel" | b"align_corners" | b"asymmetric"
    );
    // Interpolation weights the next row by 0, which turns an infinity there into NaN. Only the first axis of a batch
    // of images is never interpolated.
    let spares_rows = matches!(step.text("mode"), b"" | b"nearest") || (dims.len() >= 4 && step.batched(0, 0).is_ok());
    let is_stretched = matches!(step.text("keep_aspect_ratio_policy"), b"" | b"stretch");
    if !is_stretched || !(step.has_only_shared_inputs() || (keeps_places && spares_rows)) {
        return Err(UNUSUAL);
    }
    let axes = step.ints("axes").map_or(Ok((0..dims.len()).collect()), |axes| axes_of(axes, dims.len()))?;
    let sizes = if step.has(3) { step.sizes(3)? } else { Dims::new() };
    let scales = match step.attribute("scales") {
        _ if !sizes.is_empty() => Dims::new(),
        Some(own) => own.floats.iter().map(|&scale| if scale == 1.0 { 1.into() } else { step.some_size() }).collect(),
        None => step.sizes(if is_old { 1 } else { 2 })?,
    };
    if sizes.len().max(scales.len()) != axes.len() {
        return Err(UNUSUAL);
    }
    for (place, &axis) in axes.iter().enumerate() {
        let size = &dims[axis];
        let scaled = || size.times(&scales[place].constant().filter(|&scale| scale > 0)?.into());
        let new = sizes.get(place).cloned().or_else(scaled);
        dims[axis] = match new {
            Some(new) if new == *size || (size.has_rows && step.resolved(size).is_some_and(|rows| new.is(rows))) => {
                continue;
            }
            None if size.has_rows => return Err(LOST_SHAPE),
            _ if size.has_rows => return Err(ACROSS_ROWS),
            Some(new) if new.has_rows => return Err(COUNTS_ROWS),
            new => new.unwrap_or_else(|| step.some_size()),
        };
    }
    one(dims)
}

fn move_blocks(step: &Step) -> Outcome {
    let [count, channels, height, width] = ranked(step.batched(0, 0)?)?;
    let block = Size::from(step.int("blocksize", 1));
    let area = block.times(&block).ok_or(UNUSUAL)?;
    let scaled = |size: &Size, by: &Size, grows: bool| {
        if grows { size.times(by) } else { step.symbols.quotient(size, by) }.unwrap_or_else(|| step.some_size())
    };
    let to_space = step.node.operator == "DepthToSpace";
    one(vec![
        count,
        scaled(&channels, &area, !to_space),
        scaled(&height, &block, to_space),
        scaled(&width, &block, to_space),
    ])
}

fn grid_sample(step: &Step) -> Outcome {
    let (count, channels, _) = images(step)?;
    match &step.batched(1, 0)?[..] {
        [_, sides @ .., _] => one([&[count, channels], sides].concat()),
        _ => Err(UNUSUAL),
    }
}

fn spectrogram(step: &Step) -> Outcome {
    let count = step.batched(0, 0)?.swap_remove(0);
    step.all_shared(1..4)?;
    one(vec![count, step.some_size(), step.some_size(), 2.into()])
}

#[cfg(test)]
mod tests {
    use crate::engine::analysis::notation::check;

    #[test]
    fn each_rule_follows_the_rows_or_refuses() {
        check(
            super::RULES,
            "x[N,3,32,?] w[8,3,3,3]; Conv<strides={2,2} pads={1,1,1,1}>(x, w) => [N,8,16,?]
            x[N,3,9] w[8,3,3]; Conv<auto_pad=SAME_UPPER strides={2}>(x, w) => [N,8,5]
            x[N,3,9] w[8,3,3]; Conv<dilations={2}>(x, w) => [N,8,5]
            x[N,3,9] w[8,3,3]; Conv(Transpose(x), w) => mixed
            x[N,3,9] w[1,3,9]; Conv(w, x) => mixed
            x[N,3,9] w[8,3,3]; QLinearConv(x, 0.5, 0, w, 0.5, 0, 0.5, 0) => [N,8,7]
            x[N,3,9] w[8,3,1] z[N,8,9]; ms.FusedConv(x, w, _, z) => [N,8,9]
            x[N,4,9] w[4,3,2]; ConvTranspose<group=2>(x, w) => [N,6,?]
            x[N,3,9]; MaxPool<kernel_shape={2} strides={2}>(x) => [N,3,4]
            x[N,3,9]; AveragePool<kernel_shape={2} strides={2} ceil_mode=1>(x) => [N,3,?]
            x[N,3,9]; a b = MaxPool<kernel_shape={2}>(x) => mixed mixed
            x[N,3,9]; ms.QLinearAveragePool<kernel_shape={2}>(x, 0.5, 0, 0.5, 0) => [N,3,8]
            x[N,3,?,?]; GlobalAveragePool(x) => [N,3,1,1]
            x[N,3,?,?]; ms.QLinearGlobalAveragePool<channels_last=1>(x, 0.5, 0, 0.5, 0) => unknown
            x[N,3,4,?]; Resize(x, _, {1.0,1.0,2.0,0.5}) => [N,3,8,?]
            x[N,3,4,4]; Resize<mode=linear>(x, _, _, Concat<axis=0>(Shape<end=2>(x), {7,7})) => [N,3,7,7]
            x[N,3,4,4]; Resize<axes={2,3}>(x, _, _, {7,7}) => [N,3,7,7]
            x[N,3,4,4]; Resize(x, _, _, {1,3,7,7}) => mixed
            x[N,4]; Resize(x, _, {2.0,1.0}) => mixed
            x[N,4]; Resize<mode=linear>(x, _, {1.0,2.0}) => unknown
            opset 7 x[N,3,4,4]; Upsample<scales={1.0,1.0,2.0,2.0}>(x) => [N,3,?,?]
            x[N,8,3,?]; DepthToSpace<blocksize=2>(x) => [N,2,6,2?]
            x[N,2,6,6]; SpaceToDepth<blocksize=2>(x) => [N,8,3,3]
            x[N,3,?,?] g[N,5,6,2]; GridSample(x, g) => [N,3,5,6]
            x[N,3,?,?] g[1,5,6,2]; GridSample(x, g) => mixed
            x[N,?,1] w[16]; STFT(x, 8, w) => [N,?,?,2]",
        );
    }
}
