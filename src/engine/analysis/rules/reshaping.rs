//! Holds the rules for operators that move elements between axes, or repeat them.

use super::{
    super::{
        size::{Sign, Size},
        step::{LOST_SHAPE, Layout, Outcome, PAIRS_ROWS, Step, Stop, UNUSUAL, axes_of, axis_of, one},
        value::{Dims, Grid, Value, small_shape},
    },
    ONNX,
    Rule::Pure,
    Table,
};

pub const RULES: Table = &[
    (ONNX, "Reshape", Pure(reshape)),
    (ONNX, "Flatten", Pure(flatten)),
    (ONNX, "Squeeze", Pure(squeeze)),
    (ONNX, "Unsqueeze", Pure(unsqueeze)),
    (ONNX, "Transpose", Pure(transpose)),
    (ONNX, "Expand", Pure(expand)),
    (ONNX, "Tile", Pure(tile)),
];

const CUTS_ROWS: Stop = Stop::Mixed("gives the batch a shape that does not keep the rows apart");

/// Returns an output with the first input's elements in the same order, and with the dimensions `dims`.
fn in_order(step: &Step, dims: Dims) -> Outcome {
    let shape = small_shape(&dims).unwrap_or_default();
    let offset =
        |position: &[usize]| position.iter().zip(&shape).fold(0, |offset, (place, size)| offset * size + place);
    one(step.moved(dims, |grid, position| grid.elements.get(offset(position)).cloned())?)
}

/// Returns where the rows lie once `source` has the dimensions `to`.
///
/// In memory the elements are `before` × rows × `after`. The rows stay apart if the new row axis begins within `before`
/// and ends within `after`. A run succeeds only if the element counts agree, so it is enough that the new axes in front
/// of the row axis hold exactly `before`, or that those behind it hold exactly `after`.
fn reshaped_layout(step: &Step, source: &Value, to: &[Size]) -> Outcome<Option<Layout>> {
    let (Some(from), Some(old)) = (&source.dims, source.row_axis()) else {
        // A shared tensor cannot fill a shape that grows with the rows.
        return if to.iter().any(|size| size.has_rows) { Err(step.misaligned()) } else { Ok(None) };
    };
    let new = to.iter().position(|size| size.has_rows).ok_or(CUTS_ROWS)?;
    let product = |sizes: &[Size]| Size::product(sizes).ok_or(LOST_SHAPE);
    let before = product(&from[..old])?.times(&source.outer).ok_or(LOST_SHAPE)?;
    let inner = step.symbols.quotient(&from[old].per_row(), &source.outer).ok_or(LOST_SHAPE)?;
    let after = product(&from[old + 1..])?.times(&inner).ok_or(LOST_SHAPE)?;
    let leading = product(&to[..new])?;
    let trailing = product(&to[new + 1..])?;
    let outer = step.symbols.quotient(&before, &leading);
    let inner = step.symbols.quotient(&after, &trailing);
    let outer = match (outer, inner) {
        _ if leading == before => 1.into(),
        _ if trailing == after => to[new].per_row(),
        (Some(outer), Some(_)) => outer,
        _ if [&before, &leading, &after, &trailing].iter().all(|size| size.constant().is_some()) => {
            return Err(CUTS_ROWS);
        }
        _ => return Err(LOST_SHAPE),
    };
    Ok(Some((to[new].clone(), outer)))
}

fn reshaped(step: &Step, to: Dims) -> Outcome {
    if let Some((size, outer)) = reshaped_layout(step, step.peek(0)?, &to)? {
        step.lay_out(size, outer);
    }
    in_order(step, to)
}

fn reshape(step: &Step) -> Outcome {
    let from = step.data(0)?;
    let asked = step.sizes(1)?;
    if asked.iter().filter(|size| size.has_rows).count() > 1 {
        return Err(PAIRS_ROWS);
    }
    let outcome = resolve(step, &from, &asked).and_then(|to| reshaped(step, to));
    let Some(rows) = step.fixed_rows.filter(|_| outcome.is_err()) else { return outcome };
    // A model with a fixed batch has the number of rows written into one of the constants.
    let with_rows_at = |axis: usize| {
        let each = step.symbols.quotient(&asked[axis], &rows.into()).filter(|each| each.sign() == Sign::Positive)?;
        let mut asked = asked.clone();
        asked[axis] = each.times(&Size::rows())?;
        resolve(step, &from, &asked).and_then(|to| reshaped(step, to)).ok()
    };
    (0..asked.len()).find_map(with_rows_at).map_or(outcome, Ok)
}

/// Returns the dimensions that a `Reshape` asks for, where 0 copies the input's and -1 takes what is left.
fn resolve(step: &Step, from: &[Size], asked: &[Size]) -> Outcome<Dims> {
    let open = asked.iter().position(|size| size.is(-1));
    let dimension = |(axis, size): (usize, &Size)| {
        let copied = from.get(axis).filter(|_| !step.is_set("allowzero"));
        let may_be_open = size.sign() == Sign::Any && open.is_none();
        match copied {
            _ if open == Some(axis) => Ok(1.into()),
            _ if size.sign() == Sign::Positive => Ok(size.clone()),
            Some(copied) if size.is(0) => Ok(copied.clone()),
            None if !may_be_open => Ok(size.clone()),
            // A size of 0 would copy the input's dimension. Here that is a multiple of the size, and so is 0 too.
            Some(copied) if !may_be_open && step.symbols.quotient(copied, &size.per_row()).is_some() => {
                Ok(size.clone())
            }
            _ if size.has_rows || copied.is_some_and(|copied| copied.has_rows) => Err(LOST_SHAPE),
            _ => Ok(step.some_size()),
        }
    };
    let mut to: Dims = asked.iter().enumerate().map(dimension).collect::<Outcome<_>>()?;
    let has_rows = |dims: &[Size]| dims.iter().any(|size| size.has_rows);
    let places_rows = has_rows(&to) || !has_rows(from);
    let Some(open) = open else {
        return if places_rows || asked.iter().all(|size| size.sign() != Sign::Any) { Ok(to) } else { Err(LOST_SHAPE) };
    };
    let (all, others) = Size::product(from).zip(Size::product(&to)).ok_or(LOST_SHAPE)?;
    to[open] = match step.symbols.quotient(&all, &others) {
        Some(rest) => rest,
        None if places_rows => {
            step.symbols.defined("rest", vec![all.per_row(), others.per_row()], all.sign().max(Sign::NotNegative))
        }
        None if all.per_row().constant().and(others.constant()).is_some() => return Err(CUTS_ROWS),
        None => return Err(LOST_SHAPE),
    };
    Ok(to)
}

fn flatten(step: &Step) -> Outcome {
    let from = step.data(0)?;
    let axis = step.int("axis", 1);
    let (leading, trailing) =
        from.split_at(if axis == from.len() as i64 { from.len() } else { axis_of(axis, from.len())? });
    reshaped(step, [leading, trailing].into_iter().map(Size::product).collect::<Option<_>>().ok_or(LOST_SHAPE)?)
}

fn squeeze(step: &Step) -> Outcome {
    let from = step.data(0)?;
    let axes = match step.list("axes", 1)? {
        // Engines disagree on whether an empty list means no axis or all.
        Some(axes) if axes.is_empty() => return Err(UNUSUAL),
        Some(axes) => axes_of(&axes, from.len())?,
        None if from.iter().all(|size| step.resolved(size).is_some()) => {
            (0..from.len()).filter(|&axis| step.resolved(&from[axis]) == Some(1)).collect()
        }
        None if from.contains(&Size::rows()) => return Err(Stop::Mixed("drops the row axis of a batch of one")),
        None => return Err(LOST_SHAPE),
    };
    in_order(
        step,
        from.into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis)).map(|(_, size)| size).collect(),
    )
}

fn unsqueeze(step: &Step) -> Outcome {
    let mut dims = step.data(0)?;
    let axes = step.list("axes", 1)?.ok_or(UNUSUAL)?;
    let mut axes = axes_of(&axes, dims.len() + axes.len())?;
    axes.sort_unstable();
    for axis in axes {
        dims.insert(axis.min(dims.len()), 1.into());
    }
    in_order(step, dims)
}

fn transpose(step: &Step) -> Outcome {
    let from = step.data(0)?;
    let order = step.ints("perm").map_or(Ok((0..from.len()).rev().collect()), |axes| axes_of(axes, from.len()))?;
    if order.len() != from.len() {
        return Err(UNUSUAL);
    }
    let pick = |grid: &Grid, position: &[usize]| {
        let mut source = vec![0; order.len()];
        order.iter().zip(position).for_each(|(&axis, &place)| source[axis] = place);
        grid.at(&source)
    };
    one(step.moved(order.iter().map(|&axis| from[axis].clone()).collect(), pick)?)
}

fn expand(step: &Step) -> Outcome {
    let from = step.data(0)?;
    let mut asked = step.sizes(1)?;
    for (asked, own) in asked.iter_mut().rev().zip(from.iter().rev()) {
        if own.has_rows && step.resolved(own).is_some_and(|rows| asked.is(rows)) {
            *asked = own.clone();
        }
    }
    one(step.moved(step.broadcast(&from, &asked)?, Grid::broadcast_at)?)
}

/// Handles `Tile`. A repeat count with rows is safe, since each row gets the whole copies that it would get alone.
fn tile(step: &Step) -> Outcome {
    let from = step.data(0)?;
    let repeats = step.sizes(1)?;
    if repeats.len() != from.len() {
        return Err(UNUSUAL);
    }
    let mut dims = Dims::new();
    for (size, times) in from.iter().zip(&repeats) {
        let tiled = size.times(times).ok_or(if size.has_rows && times.has_rows { PAIRS_ROWS } else { LOST_SHAPE })?;
        if size.has_rows {
            step.lay_out(tiled.clone(), step.peek(0)?.outer.times(times).ok_or(LOST_SHAPE)?);
        }
        dims.push(tiled);
    }
    let pick = |grid: &Grid, position: &[usize]| {
        grid.at(&position.iter().zip(&grid.shape).map(|(place, size)| place % size.max(&1)).collect::<Vec<_>>())
    };
    one(step.moved(dims, pick)?)
}

#[cfg(test)]
mod tests {
    use crate::engine::analysis::notation::check;

    #[test]
    fn each_rule_follows_the_rows_or_refuses() {
        check(
            super::RULES,
            "x[N,?,8]; Reshape(x, {0,0,2,4}) => [N,?,2,4]
            x[N,?,8]; Reshape(x, {0,-1}) => [N,8?]
            x[N,?,8]; Reshape(x, {-1,8}) => [N?,8]
            x[N,?,8]; Reshape(Relu(Reshape(x, {-1,8})), Shape(x)) => [N,?,8]
            x[N,?] y[N,?]; Reshape(Add(x, y), Concat<axis=0>({-1}, Shape<start=1>(x))) => [N?,?]
            x[N,?] y[N,?]; Reshape(y, Concat<axis=0>({-1}, Shape<start=1>(x))) => unknown
            x[N,3]; Reshape(x, {-1,2}) => mixed
            x[N,?]; Reshape(x, {-1,2}) => unknown
            x[N,4]; Reshape(x, {4,-1}) => mixed
            x[N,4]; Reshape(x, {1,-1}) => [1,4N]
            x[N,4]; Reshape(x, {1,4}) => mixed
            x[N,4]; Reshape(x, Gather(Shape(x), {1,0})) => mixed
            x[N,4] s[2]; Reshape(x, s) => unknown
            x[N,4] s[1]; Reshape(x, Concat<axis=0>(Shape<end=1>(x), s)) => [N,?]
            x[N,4] s[N]; Reshape(x, s) => mixed
            x[N,4] w[12]; Reshape(w, Shape(x)) => mixed
            x[N,3,8]; Reshape(Transpose<perm={1,0,2}>(x), {-1,8}) => [3N,8]/3
            x[N,3,8]; Reshape(Reshape(Transpose<perm={1,0,2}>(x), {-1,8}), {3,-1,4}) => [3,2N,4]
            x[N,3,8]; Reshape(Reshape(Transpose<perm={1,0,2}>(x), {-1,8}), Shape(x)) => mixed
            fixed 4 x[N,4,2]; Reshape(Reshape(x, {16,2}), {4,-1}) => [N,8]
            fixed 4 x[N,6]; Reshape(x, {6,4}) => mixed
            x[N,2,?]; Flatten(x) => [N,2?]
            x[N,2,3]; Flatten<axis=2>(x) => [2N,3]
            x[N,2,3]; Flatten<axis=0>(x) => [1,6N]
            x[N,?,3]; Squeeze(x, {1}) => [N,3]
            x[N,1]; Squeeze(x, {0}) => mixed
            x[N,1]; Squeeze(x) => mixed
            fixed 4 x[N,1]; Squeeze(x) => [N]
            opset 11 x[N,3]; Unsqueeze<axes={-1,0}>(x) => [1,N,3,1]
            x[N,2,3]; Transpose(x) => [3,2,N]
            x[N,2] w[1,1,8]; Expand(w, Concat<axis=0>(Shape<end=1>(x), {1,1})) => [N,1,8]
            x[N,1]; Expand(x, {5,1}) => mixed
            fixed 5 x[N,1]; Expand(x, {5,3}) => [N,3]
            x[N,2]; Tile(x, {1,3}) => [N,6]
            x[N,2]; Tile(x, {3,1}) => [3N,2]/3
            x[N,2] w[1,8]; Tile(w, Concat<axis=0>(Shape<end=1>(x), {1})) => [N,8]
            x[N,2]; Tile(x, Shape(x)) => mixed",
        );
    }
}
