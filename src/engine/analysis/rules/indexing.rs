//! Holds the rules for operators that read or write at positions that a tensor's values choose.

use super::{
    super::{
        size::{Sign, Size},
        step::{ACROSS_ROWS, LOST_SHAPE, Outcome, Step, Stop, UNUSUAL, axis_of, inner_axis, one, without_rows},
        value::{Content, Dims, Grid, Value},
    },
    MICROSOFT, ONNX,
    Rule::Pure,
    Table,
};

pub const RULES: Table = &[
    (ONNX, "Gather", Pure(gather)),
    (ONNX, "GatherElements", Pure(gather_elements)),
    (ONNX, "GatherND", Pure(gather_nd)),
    (ONNX, "Scatter ScatterElements", Pure(scatter_elements)),
    (ONNX, "ScatterND", Pure(scatter_nd)),
    (ONNX, "OneHot", Pure(one_hot)),
    (ONNX, "Compress", Pure(compress)),
    (ONNX, "NonZero", Pure(non_zero)),
    (ONNX, "Unique NonMaxSuppression RoiAlign MaxRoiPool MaxUnpool StringSplit", Pure(over_the_batch)),
    (MICROSOFT, "GatherBlockQuantized", Pure(gather_quantised)),
    (MICROSOFT, "Tokenizer", Pure(over_the_batch)),
];

const CHOOSES_ROWS: Stop = Stop::Mixed("chooses among the rows");
const SIZED_BY_VALUES: Stop = Stop::Mixed("has a result whose size or places depend on the values of the whole batch");

fn gather(step: &Step) -> Outcome {
    let source = step.peek(0)?;
    let from = source.dims.as_deref().unwrap_or_default();
    let axis = axis_of(step.int("axis", 0), from.len())?;
    let gathered = |indices: Dims| [&from[..axis], &indices, &from[axis + 1..]].concat();
    if from[axis].has_rows {
        return gather_own(step, &from[axis], gathered);
    }
    step.data(0)?;
    let dims = gathered(step.data(1)?);
    let indices = step.grid(1).filter(|_| matches!(source.content, Content::Listed { .. }));
    let Some(indices) = indices else { return one(dims) };
    let pick = |grid: &Grid, position: &[usize]| {
        let (leading, rest) = position.split_at(axis);
        let (own, trailing) = rest.split_at(indices.shape.len());
        let index = axis_of(indices.at(own)??.constant()?, grid.shape[axis]).ok()?;
        grid.at(&[leading, &[index], trailing].concat())
    };
    let grid = step.grid(0).ok_or(UNUSUAL)?;
    one(step.computed(dims, source.is_integer(), |position| pick(&grid, position)))
}

/// Handles a `Gather` along the row axis, which is safe only if every row reads within its own slice of that axis.
fn gather_own(step: &Step, size: &Size, gathered: impl Fn(Dims) -> Dims) -> Outcome {
    let (stride, below) = step.peek(1)?.as_indices().ok_or(CHOOSES_ROWS)?;
    let stays_within = match below.constant().zip(stride.constant()) {
        Some((below, stride)) => below <= stride,
        None => stride.sign() == Sign::Positive && step.symbols.quotient(&stride, &below).is_some(),
    };
    let source = step.peek(0)?;
    if stride != size.per_row() || !source.outer.is(1) || !stays_within || source.depends_on_batch() {
        return Err(CHOOSES_ROWS);
    }
    one(step.exact(gathered(step.data(1)?), Content::Data))
}

fn gather_quantised(step: &Step) -> Outcome {
    let table = step.shared_dims(0)?;
    step.all_shared(2..4)?;
    let axis = axis_of(step.int("gather_axis", 0), table.len())?;
    // Several elements may be packed into one element of the table, so the result's sizes are unknown.
    let unpacked = |dims: &[Size]| dims.iter().map(|_| step.some_size()).collect::<Dims>();
    one([unpacked(&table[..axis]), step.data(1)?, unpacked(&table[axis + 1..])].concat())
}

/// Fails unless two operands that are read at the same positions have their rows on the same axis.
fn aligned(step: &Step, a: &[Size], b: &[Size]) -> Outcome<()> {
    let agree = a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.has_rows == b.has_rows);
    if agree { Ok(()) } else { Err(step.misaligned()) }
}

fn gather_elements(step: &Step) -> Outcome {
    let mut from = step.data(0)?;
    let indices = step.data(1)?;
    let axis = axis_of(step.int("axis", 0), from.len())?;
    without_rows([&from[axis]]).or(Err(CHOOSES_ROWS))?;
    from[axis] = indices.get(axis).ok_or(UNUSUAL)?.clone();
    aligned(step, &from, &indices)?;
    one(indices)
}

fn scatter_elements(step: &Step) -> Outcome {
    let dims = step.data(0)?;
    inner_axis(step.int("axis", 0), &dims)?;
    aligned(step, &dims, &step.data(1)?)?;
    aligned(step, &dims, &step.data(2)?)?;
    one(dims)
}

/// Takes the target and the coordinates of a `GatherND` or `ScatterND`, whose first `batch_dims` axes go together.
/// Returns the dimensions of the addressed slices, and whether each row addresses only itself.
fn addressed(step: &Step, batch_dims: usize) -> Outcome<(Dims, bool)> {
    let target = step.data(0)?;
    let indices = step.data(1)?;
    let (depth, positions) = indices.split_last().ok_or(UNUSUAL)?;
    without_rows([depth])?;
    let end = depth.constant().and_then(|depth| batch_dims.checked_add(depth.try_into().ok()?)).ok_or(UNUSUAL)?;
    let chosen = target.get(batch_dims..end).ok_or(UNUSUAL)?;
    let batches = positions.get(..batch_dims).ok_or(UNUSUAL)?;
    aligned(step, &target[..batch_dims], batches)?;
    // ONNX Runtime does not check that the batch axes agree, and pairs the wrong entries if they differ.
    if target[..batch_dims] != *batches {
        return Err(LOST_SHAPE);
    }
    let coordinates = step.peek(1)?;
    let own_place = match coordinates.content {
        Content::Coordinates { place } => Some(place),
        _ => (depth.is(1) && coordinates.as_indices() == Some((1.into(), 1.into()))).then_some(0),
    };
    let row_place = chosen.iter().position(|size| size.has_rows);
    let is_own = row_place.is_some_and(|place| Some(place) == own_place && chosen[place] == Size::rows());
    if row_place.is_some() && !is_own {
        return Err(CHOOSES_ROWS);
    }
    Ok(([positions, &target[end..]].concat(), is_own))
}

/// Returns the output of an indexing operator. If each row addresses only itself (`is_own`), the row numbers in the
/// coordinates do not make the output depend on the batch.
fn untainted(step: &Step, dims: Dims, is_own: bool) -> Outcome {
    let others = [0, 2].into_iter().filter_map(|input| step.peek(input).ok());
    let is_exact = is_own && !others.into_iter().any(Value::depends_on_batch);
    one(if is_exact { step.exact(dims, Content::Data) } else { dims.into() })
}

fn gather_nd(step: &Step) -> Outcome {
    let (dims, is_own) = addressed(step, step.int("batch_dims", 0).try_into().or(Err(UNUSUAL))?)?;
    untainted(step, dims, is_own)
}

fn scatter_nd(step: &Step) -> Outcome {
    let (slices, is_own) = addressed(step, 0)?;
    if step.peek(1)?.row_axis().is_some() && !is_own {
        return Err(ACROSS_ROWS);
    }
    aligned(step, &slices, &step.data(2)?)?;
    untainted(step, step.peek(0)?.dims.clone().ok_or(UNUSUAL)?, is_own)
}

fn one_hot(step: &Step) -> Outcome {
    let mut dims = step.data(0)?;
    step.all_shared(1..3)?;
    let depth = step.sizes(1)?.pop().filter(|depth| depth.constant().is_some());
    dims.insert(axis_of(step.int("axis", -1), dims.len() + 1)?, depth.unwrap_or_else(|| step.some_size()));
    one(dims)
}

fn compress(step: &Step) -> Outcome {
    let mut dims = step.data(0)?;
    step.shared(1).map_err(|_| SIZED_BY_VALUES)?;
    let Some(axis) = step.attribute("axis") else { return one(vec![step.some_size()]) };
    let axis = inner_axis(axis.int, &dims)?;
    dims[axis] = step.some_size();
    one(dims)
}

fn non_zero(step: &Step) -> Outcome {
    over_the_batch(step)?;
    one(vec![(step.shared_dims(0)?.len().max(1) as i64).into(), step.some_size()])
}

/// Handles operators that work on the whole batch, and so are safe only on shared inputs.
fn over_the_batch(step: &Step) -> Outcome {
    step.all_shared(..).map_err(|_| SIZED_BY_VALUES)?;
    Ok(vec![Value::unranked(); step.node.outputs.len()])
}

#[cfg(test)]
mod tests {
    use crate::engine::analysis::notation::check;

    #[test]
    fn each_rule_follows_the_rows_or_refuses() {
        check(
            super::RULES,
            "i[N,?] w[99,8]; Gather(w, i) => [N,?,8]
            x[N,?,8]; Gather<axis=1>(x, -1) => [N,8]
            x[N,8]; Gather(x, 0) => mixed
            x[N,8] i[N]; Gather(x, i) => mixed
            x[N,8] i[N]; Gather<axis=1>(x, i) => mixed
            x[N,8] w[99]; r = Range(0, Gather(Shape(x), 0), 1); Gather(w, r) => mixed
            x[N,8]; r = Range(0, Gather(Shape(x), 0), 1); Gather(x, r) => [N,8]
            x[N,?]; r = Range(0, Gather(Shape(x), 0), 1); Gather(Reshape(x, {-1}), Add(Mul(r, Shape<start=1>(x)), ArgMax<axis=1 keepdims=0>(x))) => [N]
            x[N,?] y[N,?]; r = Range(0, Gather(Shape(x), 0), 1); Gather(Reshape(x, {-1}), Add(Mul(r, Shape<start=1>(x)), ArgMax<axis=1 keepdims=0>(y))) => mixed
            x[N,4]; r = Range(0, Gather(Shape(x), 0), 1); Gather(Reshape(x, {-1}), Add(Mul(r, 4), 3)) => [N]
            x[N,4]; r = Range(0, Gather(Shape(x), 0), 1); Gather(Reshape(x, {-1}), Add(Mul(r, 4), 4)) => mixed
            x[N,4]; r = Range(0, Gather(Shape(x), 0), 1); Gather(Reshape(x, {-1}), Add(Mul(r, 4), -1)) => mixed
            x[N,4]; r = Range(0, Gather(Shape(x), 0), 1); Gather(Reshape(x, {-1}), Mul(r, 2)) => mixed
            x[N,4]; r = Range(0, Gather(Shape(x), 0), 1); Gather(Reshape(Transpose(x), {-1}), Mul(r, 4)) => mixed
            i[N,?] w[99,4] s[99,1]; ms.GatherBlockQuantized(w, i, s) => [N,?,?]
            x[N,8] i[N,2]; GatherElements<axis=1>(x, i) => [N,2]
            x[N,8] i[N,8]; GatherElements(x, i) => mixed
            w[9,8] i[N,8]; GatherElements(w, i) => [N,8]
            w[9,8] i[N,8]; GatherElements<axis=1>(w, i) => mixed
            x[N,5,8] i[N,3,1]; GatherND<batch_dims=1>(x, i) => [N,3,8]
            x[N,1,4] i[N,2,1]; GatherND<batch_dims=2>(Transpose<perm={1,0,2}>(x), Transpose<perm={1,0,2}>(i)) => unknown
            x[N,5,8] i[N,2]; GatherND(x, i) => mixed
            w[5,8] i[N,2]; GatherND(w, i) => [N]
            x[N,5,8] i[N,1]; r = Range(0, Gather(Shape(x), 0), 1); GatherND(x, Concat<axis=1>(Unsqueeze(r, {1}), i)) => [N,8]
            x[N,5,8] i[N,1]; r = Range(0, Gather(Shape(x), 0), 1); GatherND(x, Concat<axis=1>(i, Unsqueeze(r, {1}))) => mixed
            x[N,8] i[N,2] u[N,2]; ScatterElements<axis=1>(x, i, u) => [N,8]
            x[N,8] i[N,2] u[N,2]; ScatterElements(x, i, u) => mixed
            x[N,5] i[N,1] u[N]; r = Range(0, Gather(Shape(x), 0), 1); ScatterND(x, Concat<axis=1>(Unsqueeze(r, {1}), i), u) => [N,5]
            x[N,5] i[N,2] u[N]; ScatterND(x, i, u) => mixed
            w[9,5] i[N,2] u[N]; ScatterND(w, i, u) => mixed
            x[N,5] i[2,1] u[N,2]; ScatterND(Transpose(x), i, Transpose(u)) => [5,N]
            i[N,2]; OneHot<axis=1>(i, 7, {0,1}) => [N,7,2]
            x[N,4] c[4]; Compress<axis=1>(x, c) => [N,?]
            x[N,4] c[4]; Compress(x, c) => mixed
            x[N,4] c[N]; Compress<axis=0>(x, c) => mixed
            x[N,4]; NonZero(x) => mixed
            x[N,4] w[3,3]; NonZero(w) => [2,?]
            x[N,9,4] s[N,2,9]; NonMaxSuppression(x, s) => mixed
            x[N]; ms.Tokenizer(x) => mixed",
        );
    }
}
