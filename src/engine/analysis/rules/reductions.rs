//! Holds the rules for operators that work along some axes: reductions, rankings, running sums and normalisations.

use super::{
    super::{
        size::Size,
        step::{ACROSS_ROWS, Outcome, Step, Stop, UNUSUAL, axes_of, axis_of, inner_axis, one, ranked, without_rows},
        value::{Content, Dims, Value},
    },
    MICROSOFT, ONNX,
    Rule::Pure,
    Table,
};

pub const RULES: Table = &[
    (ONNX, "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin", Pure(reduce)),
    (ONNX, "ReduceProd ReduceSum ReduceSumSquare", Pure(reduce)),
    (ONNX, "ArgMax ArgMin", Pure(arg_extreme)),
    (ONNX, "TopK", Pure(top_k)),
    (ONNX, "Softmax LogSoftmax Hardmax", Pure(softmax)),
    (ONNX, "LpNormalization", Pure(lp_norm)),
    (ONNX, "CumSum CumProd", Pure(running)),
    (ONNX, "Trilu", Pure(triangle)),
    (ONNX, "LayerNormalization RMSNormalization SimplifiedLayerNormalization", Pure(layer_norm)),
    (ONNX, "BatchNormalization", Pure(batch_norm)),
    (ONNX, "InstanceNormalization GroupNormalization LRN", Pure(norm_of_each)),
    (ONNX, "MeanVarianceNormalization", Pure(mean_variance_norm)),
    (ONNX, "DynamicQuantizeLinear", Pure(dynamic_quantise)),
    (MICROSOFT, "SkipLayerNormalization SkipSimplifiedLayerNormalization", Pure(skip_layer_norm)),
    (MICROSOFT, "GroupNorm", Pure(norm_of_each)),
    (MICROSOFT, "QLinearSoftmax", Pure(quantised_softmax)),
    (MICROSOFT, "DynamicQuantizeMatMul DynamicQuantizeLSTM", Pure(dynamic_quantise)),
];

fn reduced(step: &Step, dims: Dims, axes: &[usize]) -> Outcome<Dims> {
    without_rows(axes.iter().map(|&axis| &dims[axis]))?;
    let is_kept = step.int("keepdims", 1) != 0;
    let size = |(axis, size)| if axes.contains(&axis) { is_kept.then(|| 1.into()) } else { Some(size) };
    Ok(dims.into_iter().enumerate().filter_map(size).collect())
}

fn reduce(step: &Step) -> Outcome {
    let from = step.data(0)?;
    let axes = match step.list("axes", 1)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => axes_of(&axes, from.len())?,
        None if step.is_set("noop_with_empty_axes") => Vec::new(),
        None => (0..from.len()).collect(),
    };
    let is_product_of_shape = step.node.operator == "ReduceProd" && step.peek(0)?.is_integer() && from.len() == 1;
    let dims = reduced(step, from, &axes)?;
    one(match step.grid(0).filter(|_| is_product_of_shape && !axes.is_empty()) {
        Some(grid) => {
            let sizes: Option<Vec<Size>> = grid.elements.into_iter().collect();
            step.computed(dims, true, |_| Size::product(sizes.as_ref()?).map(Some))
        }
        None => dims.into(),
    })
}

fn arg_extreme(step: &Step) -> Outcome {
    let from = step.data(0)?;
    let axis = axis_of(step.int("axis", 0), from.len())?;
    let indices = Content::Indices { stride: 0.into(), below: from[axis].clone() };
    one(Value::from(reduced(step, from, &[axis])?).with(indices))
}

fn top_k(step: &Step) -> Outcome {
    let mut dims = step.data(0)?;
    let axis = inner_axis(step.int("axis", -1), &dims)?;
    step.all_shared(1..2)?;
    [dims[axis]] = if step.has(1) { ranked(step.sizes(1)?)? } else { [step.int("k", 0).into()] };
    Ok(vec![dims.into(); 2])
}

/// Handles a softmax of operator set `version`. Before set 13, it works on all axes from `axis` on.
fn softmax_of(step: &Step, version: i64) -> Outcome {
    let dims = step.data(0)?;
    let first = inner_axis(step.int("axis", if version < 13 { 1 } else { -1 }), &dims)?;
    without_rows(dims[first..].iter().filter(|_| version < 13))?;
    one(dims)
}

fn softmax(step: &Step) -> Outcome {
    softmax_of(step, step.version)
}

fn quantised_softmax(step: &Step) -> Outcome {
    step.all_single(&[1, 2, 3, 4])?;
    softmax_of(step, step.int("opset", 0))
}

fn along(step: &Step, axes: &[i64]) -> Outcome {
    let dims = step.data(0)?;
    axes.iter().try_for_each(|&axis| inner_axis(axis, &dims).map(drop))?;
    one(dims)
}

fn lp_norm(step: &Step) -> Outcome {
    along(step, &[step.int("axis", -1)])
}

fn running(step: &Step) -> Outcome {
    along(step, &step.constants(1)?)
}

fn triangle(step: &Step) -> Outcome {
    step.all_shared(1..2)?;
    along(step, &[-2, -1])
}

fn mean_variance_norm(step: &Step) -> Outcome {
    match step.ints("axes").unwrap_or(&[0, 2, 3]) {
        [] => Err(UNUSUAL),
        axes => along(step, axes),
    }
}

/// Returns the shape of the mean, and of the deviation, over the axes from `first` on.
fn statistics(dims: &[Size], first: usize) -> Value {
    dims.iter()
        .enumerate()
        .map(|(axis, size)| if axis < first { size.clone() } else { 1.into() })
        .collect::<Dims>()
        .into()
}

fn layer_norm(step: &Step) -> Outcome {
    let dims = step.data(0)?;
    let first = axis_of(step.int("axis", -1), dims.len())?;
    without_rows(&dims[first..])?;
    for input in [1, 2].into_iter().filter(|&input| step.has(input)) {
        step.broadcast(&dims, &step.shared_dims(input)?)?;
    }
    let statistics = statistics(&dims, first);
    Ok(vec![dims.into(), statistics.clone(), statistics])
}

/// Handles a layer normalisation of the sum of the first two inputs. Its last output is that sum.
fn skip_layer_norm(step: &Step) -> Outcome {
    let dims = step.data(0)?;
    let last = inner_axis(-1, &dims)?;
    let skip = step.data(1)?;
    // The kernel repeats a smaller `skip` from its start, which equals a broadcast only along the leading axes.
    let row_axis = step.broadcast(&dims, &skip)?.iter().position(|size| size.has_rows);
    if row_axis != step.peek(0)?.row_axis() || row_axis.is_some_and(|axis| axis > 0 && step.shared(1).is_ok()) {
        return Err(UNUSUAL);
    }
    step.all_shared(2..5)?;
    let statistics = statistics(&dims, last);
    Ok(vec![dims.clone().into(), statistics.clone(), statistics, dims.into()])
}

fn batch_norm(step: &Step) -> Outcome {
    // In training mode the operator normalises by the statistics of the whole batch.
    if step.is_set("training_mode") || step.node.outputs.len() > 1 {
        return Err(ACROSS_ROWS);
    }
    norm_of_each(step)
}

/// Handles operators that normalise each entry of the first axis separately.
fn norm_of_each(step: &Step) -> Outcome {
    step.all_shared(1..5)?;
    one(step.batched(0, 0)?)
}

fn dynamic_quantise(_: &Step) -> Outcome {
    Err(Stop::Mixed("scales every row by the range of the whole batch"))
}

#[cfg(test)]
mod tests {
    use crate::engine::analysis::notation::check;

    #[test]
    fn each_rule_follows_the_rows_or_refuses() {
        check(
            super::RULES,
            "x[N,?,8]; ReduceMean(x, {-1}) => [N,?,1]
            opset 11 x[N,?,8]; ReduceSum<axes={1,2} keepdims=0>(x) => [N]
            x[N,4]; ReduceSum(x, {-2}) => mixed
            x[N,4]; ReduceMax(x) => mixed
            x[N,4]; ReduceSum<noop_with_empty_axes=1>(x) => [N,4]
            x[N,4] a[1]; ReduceSum(x, a) => unknown
            x[N,4]; Reshape(x, ReduceProd(Shape(x))) => [4N]
            x[N,4]; ArgMax<axis=1>(x) => [N,1]
            x[N,4]; ArgMin(x) => mixed
            x[N,4]; ArgMax(Shape(x)) => mixed
            x[N,9]; a b = TopK(x, {3}) => [N,3] [N,3]
            x[N,9]; TopK<axis=0>(x, {1}) => mixed
            x[N,9]; TopK(x, Shape<end=1>(x)) => mixed
            x[N,4]; Softmax(x) => [N,4]
            x[N,4]; Softmax<axis=0>(x) => mixed
            x[N,4]; Softmax<axis=0>(Transpose(x)) => [4,N]
            opset 11 x[N,4]; Softmax<axis=0>(Transpose(x)) => mixed
            x[N,4]; ms.QLinearSoftmax<axis=0 opset=11>(Transpose(x), 0.5, 0, 0.5, 0) => mixed
            x[N,4]; LpNormalization(x) => [N,4]
            x[N]; LpNormalization(x) => mixed
            x[N,4]; CumSum(x, 1) => [N,4]
            x[N,4]; CumSum(x, 0) => mixed
            x[N,4,4]; Trilu(x) => [N,4,4]
            x[N,4]; Trilu(x) => mixed
            x[N,?,8] w[8]; a b c = LayerNormalization(x, w, w) => [N,?,8] [N,?,1] [N,?,1]
            x[N,8] w[8]; RMSNormalization<axis=0>(x, w) => mixed
            x[N,8] w[3,8]; LayerNormalization(x, w) => mixed
            x[N,?,8] s[1,?,8] w[8]; a b c d = ms.SkipLayerNormalization(x, s, w, w) => [N,?,8] [N,?,1] [N,?,1] [N,?,8]
            x[N,8] s[3,8] w[8]; ms.SkipLayerNormalization(x, s, w, w) => mixed
            x[N,3,?] w[3]; BatchNormalization(x, w, w, w, w) => [N,3,?]
            x[N,3,?] w[3]; BatchNormalization<training_mode=1>(x, w, w, w, w) => mixed
            x[N,3,?] w[3]; ms.GroupNorm(InstanceNormalization(x, w, w), w, w) => [N,3,?]
            x[N,3,?]; LRN(Transpose(x)) => mixed
            x[N,3,4,4]; MeanVarianceNormalization(x) => mixed
            x[N,3,4,4]; MeanVarianceNormalization<axes={2,3}>(x) => [N,3,4,4]
            x[N,4]; DynamicQuantizeLinear(x) => mixed
            x[N,4] w[4,2]; ms.DynamicQuantizeMatMul(x, w, 0.5) => mixed
            x[N,4] w[4]; DynamicQuantizeLinear(w) => shared",
        );
    }
}
