//! Holds the rules for operators that cut, join or extend an axis at positions that the rows' values do not choose.

use super::{
    super::{
        size::{Sign, Size},
        step::{ACROSS_ROWS, COUNTS_ROWS, LOST_SHAPE, Outcome, Step, UNUSUAL, axes_of, axis_of, inner_axis, one},
        value::{Content, Dims, Grid, Value},
    },
    MICROSOFT, ONNX,
    Rule::Pure,
    Table,
};

pub const RULES: Table = &[
    (ONNX, "Slice", Pure(slice)),
    (ONNX, "Split", Pure(split)),
    (ONNX, "Concat", Pure(concat)),
    (ONNX, "Pad", Pure(pad)),
    (MICROSOFT, "QLinearConcat", Pure(quantised_concat)),
];

/// An end at least this large means "to the end", which exporters write as the largest number of 32 or 64 bits.
const FAR: i64 = i32::MAX as i64;

/// Returns how many steps from `start` stay before `end`.
pub fn steps_between(start: i64, end: i64, step: i64) -> Option<i64> {
    let span = end.checked_sub(start)?.checked_mul(step.signum())?;
    span.checked_add(step.checked_abs()? - 1)?.checked_div(step.abs()).map(|count| count.max(0))
}

/// Takes sizes that older operator sets have as an attribute, and newer ones as an input.
fn sizes(step: &Step, name: &str, input: usize) -> Outcome<Option<Vec<Size>>> {
    match step.has(input) {
        true => step.sizes(input).map(Some),
        false => Ok(step.ints(name).map(|sizes| sizes.iter().map(|&size| size.into()).collect())),
    }
}

fn slice(step: &Step) -> Outcome {
    let mut dims = step.data(0)?;
    let (starts, ends) = sizes(step, "starts", 1)?.zip(sizes(step, "ends", 2)?).ok_or(UNUSUAL)?;
    let axes = axes_of(&step.list("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect()), dims.len())?;
    let strides = step.list("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    if [ends.len(), axes.len(), strides.len()] != [starts.len(); 3] {
        return Err(UNUSUAL);
    }
    // This holds each axis's first position and stride, where those are constants.
    let mut taken = vec![Some((0, 1)); dims.len()];
    for (((axis, start), end), stride) in axes.into_iter().zip(starts).zip(ends).zip(strides) {
        let size = &dims[axis];
        let reaches_end = end == *size || end.constant().is_some_and(|end| end >= step.resolved(size).unwrap_or(FAR));
        if start.is(0) && stride == 1 && reaches_end {
            continue;
        }
        if size.has_rows {
            return Err(ACROSS_ROWS);
        }
        if start.has_rows || end.has_rows {
            return Err(COUNTS_ROWS);
        }
        let span = constant_span(size, &start, &end, stride);
        taken[axis] = span.map(|(first, _)| (first, stride));
        dims[axis] = span.map_or_else(|| sliced_size(step, size, start, end, stride), |(_, count)| count.into());
    }
    let pick = |grid: &Grid, position: &[usize]| {
        let place = |(&place, taken): (&usize, &Option<(i64, i64)>)| {
            taken.and_then(|(first, stride)| (first + place as i64 * stride).try_into().ok())
        };
        grid.at(&position.iter().zip(&taken).map(place).collect::<Option<Vec<_>>>()?)
    };
    one(step.moved(dims, pick)?)
}

/// Returns a slice's first position and its length, if both are constants.
fn constant_span(size: &Size, start: &Size, end: &Size, stride: i64) -> Option<(i64, i64)> {
    let size = size.constant().filter(|&size| size > 0)?;
    let from_front = |place: i64| if place < 0 { place + size } else { place };
    // With a negative stride, ONNX Runtime reads an end of `FAR` as the front, but the standard as the back.
    let end = from_front(end.constant().filter(|&end| stride > 0 || end < FAR)?);
    let start = from_front(start.constant()?);
    let [start, end] = match stride > 0 {
        true => [start.clamp(0, size), end.clamp(0, size)],
        false => [start.clamp(0, size - 1), end.clamp(-1, size - 1)],
    };
    Some((start, steps_between(start, end, stride)?))
}

fn sliced_size(step: &Step, size: &Size, start: Size, end: Size, stride: i64) -> Size {
    let has_first = stride > 0 && size.sign() == Sign::Positive && start.is(0) && end.sign() == Sign::Positive;
    let is_last = stride > 0 && size.sign() == Sign::Positive && start.is(-1) && end.constant() >= Some(FAR);
    if is_last || (has_first && end.is(1)) {
        return 1.into();
    }
    let sign = if has_first { Sign::Positive } else { Sign::NotNegative };
    step.symbols.defined("slice", vec![size.clone(), start, end, stride.into()], sign)
}

fn split(step: &Step) -> Outcome {
    let dims = step.data(0)?;
    let count = step.node.outputs.len();
    let axis = inner_axis(step.int("axis", 0), &dims)?;
    let parts = sizes(step, "split", 1)?.filter(|parts| !parts.is_empty()).unwrap_or_else(|| {
        let even = step.symbols.quotient(&dims[axis], &(count as i64).into());
        (0..count).map(|_| even.clone().unwrap_or_else(|| step.some_size())).collect()
    });
    if parts.iter().any(|size| size.has_rows) {
        return Err(COUNTS_ROWS);
    }
    let mut start = Some(0_usize);
    let part = |size: &Size| {
        let first = start;
        start = first.and_then(|first| first.checked_add(size.constant()?.try_into().ok()?));
        // Each part takes the input anew, since finishing the part before it has cleared the step's taint.
        let mut dims = step.data(0)?;
        dims[axis] = size.clone();
        let value = step.moved(dims, |grid, position| {
            let mut source = position.to_vec();
            source[axis] = source[axis].checked_add(first?)?;
            grid.at(&source)
        });
        step.finish(vec![value?])
    };
    Ok(parts.iter().map(part).collect::<Outcome<Vec<_>>>()?.concat())
}

/// Returns the dimensions of these inputs when joined along the node's axis, and that axis.
fn joined(step: &Step, inputs: impl Iterator<Item = usize>) -> Outcome<(Dims, usize)> {
    let parts: Vec<Dims> = inputs.map(|input| step.data(input)).collect::<Outcome<_>>()?;
    // The other axes agree, unless an input is empty: ONNX Runtime does not check the shape of such an input.
    let are_filled = parts.iter().flatten().all(|size| size.sign() == Sign::Positive);
    let mut dims = parts.first().ok_or(UNUSUAL)?.clone();
    let axis = inner_axis(step.int("axis", 0), &dims)?;
    for part in &parts[1..] {
        if part.len() != dims.len() {
            return Err(UNUSUAL);
        }
        for (place, (size, other)) in dims.iter_mut().zip(part).enumerate() {
            *size = match () {
                _ if place == axis => step.symbols.sum(size, other).filter(|sum| !sum.has_rows).ok_or(ACROSS_ROWS)?,
                _ if size == other => continue,
                _ if size.has_rows || other.has_rows => return Err(step.misaligned()),
                _ if are_filled => step.symbols.broadcast(size, other),
                _ => step.some_size(),
            };
        }
    }
    Ok((dims, axis))
}

fn concat(step: &Step) -> Outcome {
    if step.input_count() == 1 {
        return one(step.peek(0)?.clone());
    }
    let (dims, axis) = joined(step, 0..step.input_count())?;
    let parts: Vec<&Value> = (0..step.input_count()).map(|input| step.peek(input)).collect::<Outcome<_>>()?;
    if let Some(place) = row_coordinate(&parts).filter(|_| axis + 1 == dims.len()) {
        return one(step.exact(dims, Content::Coordinates { place }));
    }
    let Some(grids) = (0..parts.len()).map(|input| step.grid(input)).collect::<Option<Vec<_>>>() else {
        return one(dims);
    };
    one(step.computed(dims, parts.iter().any(|part| part.is_integer()), |position| {
        let mut source = position.to_vec();
        for grid in &grids {
            match source[axis].checked_sub(grid.shape[axis]) {
                Some(rest) => source[axis] = rest,
                None => return grid.at(&source),
            }
        }
        None
    }))
}

/// Returns which of `columns` holds each row's position in the batch, if the others do not depend on the batch.
fn row_coordinate(columns: &[&Value]) -> Option<usize> {
    let place = columns.iter().position(|column| column.depends_on_batch())?;
    let is_row_number = columns[place].as_indices() == Some((1.into(), 1.into()));
    let are_columns = columns.iter().all(|column| column.dims.iter().flatten().last().is_some_and(|size| size.is(1)));
    (is_row_number && are_columns && columns[place + 1..].iter().all(|column| !column.depends_on_batch()))
        .then_some(place)
}

/// Handles `QLinearConcat`. Its inputs are the output's scale and zero point, then each tensor with its own such pair.
fn quantised_concat(step: &Step) -> Outcome {
    let (tensors, settings): (Vec<usize>, Vec<usize>) = (0..step.input_count()).partition(|input| input % 3 == 2);
    step.all_single(&settings)?;
    one(joined(step, tensors.into_iter())?.0)
}

fn pad(step: &Step) -> Outcome {
    let mut dims = step.data(0)?;
    let pads = sizes(step, "pads", 1)?.ok_or(UNUSUAL)?;
    step.all_shared(2..3)?;
    let axes = step.list("axes", 3)?.unwrap_or_else(|| (0..dims.len() as i64).collect());
    let (befores, afters) =
        pads.split_at_checked(axes.len()).filter(|(_, afters)| afters.len() == axes.len()).ok_or(UNUSUAL)?;
    for ((&axis, before), after) in axes.iter().zip(befores).zip(afters) {
        let axis = axis_of(axis, dims.len())?;
        if before.has_rows || after.has_rows {
            return Err(COUNTS_ROWS);
        }
        if dims[axis].has_rows && !(before.is(0) && after.is(0)) {
            return Err(if before.constant().and(after.constant()).is_some() { ACROSS_ROWS } else { LOST_SHAPE });
        }
        let added = step.symbols.sum(before, after);
        dims[axis] = added.and_then(|added| step.symbols.sum(&dims[axis], &added)).ok_or(LOST_SHAPE)?;
    }
    one(dims)
}

#[cfg(test)]
mod tests {
    use crate::engine::analysis::notation::check;

    #[test]
    fn each_rule_follows_the_rows_or_refuses() {
        check(
            super::RULES,
            "x[N,9]; Slice(x, {1}, {-1}, {1}, {2}) => [N,4]
            x[N,9]; Slice(x, {-1}, {-99}, {1}, {-1}) => [N,9]
            x[N,?]; Slice(x, {0,0}, {9223372036854775807,1}) => [N,1]
            x[N,?]; Slice(x, {0,0}, Shape(x)) => [N,?]
            opset 9 x[N,9]; Slice<starts={2} ends={5} axes={1}>(x) => [N,3]
            x[N,4]; Slice(x, {0}, {1000}) => mixed
            fixed 4 x[N,4]; Slice(x, {0}, {4}) => [N,4]
            x[N,4]; Slice(x, {0}, {9223372036854775807}, {0}, {2}) => mixed
            x[N,4] w[99,4]; Slice(w, {0}, Shape<end=1>(x)) => mixed
            x[N,4] e[N]; Slice(x, {0}, e, {1}) => mixed
            x[N,4,5]; ConstantOfShape(Slice(Shape(x), {-1}, {-9}, {0}, {-1})) => [5,4,N]
            x[N,6]; a b = Split<axis=1>(x) => [N,3] [N,3]
            x[N,6]; a b = Split<axis=-1>(x, {1,5}) => [N,1] [N,5]
            x[N,6]; a b = Split(x) => mixed mixed
            x[N,6]; a b = Split(Shape(x)) => mixed [1]
            x[N,6]; a b = Split(Shape(x)); ConstantOfShape(Concat<axis=0>(b, a)) => [6,N]
            x[N,2] y[N,3]; Concat<axis=1>(x, y) => [N,5]
            x[N,2]; Concat<axis=0>(x, x) => mixed
            x[N,2] w[1,2]; Concat<axis=0>(w, x) => mixed
            x[N,2] w[1,2]; Concat<axis=1>(x, w) => mixed
            x[N,2]; ms.QLinearConcat<axis=1>(0.5, 0, x, 0.5, 0, x, 0.5, 0) => [N,4]
            x[N,2]; Pad(x, {0,1,0,2}) => [N,5]
            x[N,2]; Pad(x, {1,1}, 0.0, {-1}) => [N,4]
            x[N,2]; Pad(x, {7,0,-7,0}) => mixed
            opset 9 x[N,2]; Pad<pads={1,0,0,0}>(x) => mixed
            x[N,2] p[4]; Pad(x, p) => unknown",
        );
    }
}
