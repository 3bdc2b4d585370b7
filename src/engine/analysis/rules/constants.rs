//! Holds the rules for operators that make a tensor from attributes or from shapes.

use super::{
    super::{
        onnx::MOST_ENTRIES,
        size::{Sign, Size},
        step::{COUNTS_ROWS, Outcome, Step, UNUSUAL, one, ranked},
        value::{Content, Value},
    },
    ONNX,
    Rule::Pure,
    Table,
};

pub const RULES: Table = &[
    (ONNX, "Constant", Pure(constant)),
    (ONNX, "ConstantOfShape", Pure(constant_of_shape)),
    (ONNX, "Shape", Pure(shape)),
    (ONNX, "Size", Pure(size)),
    (ONNX, "Range", Pure(range)),
    (ONNX, "OptionalHasElement", Pure(has_element)),
];

fn constant(step: &Step) -> Outcome {
    let attribute = |name| step.attribute(name).filter(|own| own.ints.len().max(own.floats.len()) < MOST_ENTRIES);
    let value = if step.node.attributes.len() > 1 {
        Value::unranked()
    } else if let Some(tensor) = attribute("value").and_then(|own| own.tensor.as_ref()) {
        Value::of_weight(&tensor.0, step.symbols)
    } else if let Some(own) = attribute("value_int") {
        Value::of_integers(&[], [own.int].into_iter())
    } else if let Some(own) = attribute("value_ints") {
        Value::of_integers(&[own.ints.len() as i64], own.ints.iter().copied())
    } else if let Some(own) = attribute("value_float") {
        Value::of_floats(&[], [own.float].into_iter(), step.symbols)
    } else if let Some(own) = attribute("value_floats") {
        Value::of_floats(&[own.floats.len() as i64], own.floats.iter().copied(), step.symbols)
    } else if attribute("value_string").is_some() {
        Value::of_sizes(&[])
    } else if attribute("value_strings").is_some() {
        vec![step.some_size()].into()
    } else {
        Value::unranked()
    };
    one(value)
}

/// Handles `ConstantOfShape`. A size with rows is safe, since each row gets the values that it would get alone.
fn constant_of_shape(step: &Step) -> Outcome {
    let dims = step.sizes(0)?;
    let fill = step.attribute("value").and_then(|own| own.tensor.as_ref());
    one(match fill.map(|tensor| Value::of_weight(&tensor.0, step.symbols).content) {
        Some(Content::Listed { elements, is_integer }) => {
            step.computed(dims, is_integer, |_| elements.first().cloned())
        }
        _ => dims.into(),
    })
}

fn shape(step: &Step) -> Outcome {
    let Some(dims) = &step.peek(0)?.dims else { return one(vec![step.some_size()]) };
    let rank = dims.len() as i64;
    let place = |bound: i64| (if bound < 0 { bound + rank } else { bound }).clamp(0, rank) as usize;
    let kept = dims.get(place(step.int("start", 0))..place(step.int("end", rank))).unwrap_or_default();
    one(Value::listed(
        vec![(kept.len() as i64).into()],
        kept.iter().map(|size| Some(step.symbols.as_read(size))).collect(),
        true,
    ))
}

fn size(step: &Step) -> Outcome {
    let value = step.peek(0)?;
    let count = value.dims.as_ref().and_then(Size::product).map(|count| step.symbols.as_read(&count));
    one(Value::listed(Vec::new(), vec![count.or_else(|| value.row_axis().is_none().then(|| step.some_size()))], true))
}

fn range(step: &Step) -> Outcome {
    let [[start], [limit], [delta]] = [ranked(step.sizes(0)?)?, ranked(step.sizes(1)?)?, ranked(step.sizes(2)?)?];
    let are_integers = step.peek(0)?.is_integer() || step.peek(1)?.is_integer();
    let counts_up = are_integers && start.is(0) && delta.is(1) && limit.sign() != Sign::Any;
    if counts_up && limit == Size::rows() {
        return one(Value::from(vec![limit]).with(Content::Indices { stride: 1.into(), below: 1.into() }));
    }
    if start.has_rows || limit.has_rows || delta.has_rows {
        return Err(COUNTS_ROWS);
    }
    if let (Some(start), Some(limit), Some(delta), true) =
        (start.constant(), limit.constant(), delta.constant(), are_integers)
    {
        let count = super::slicing::steps_between(start, limit, delta).ok_or(UNUSUAL)?;
        let value = Value::of_integers(&[count], (0..count).map(|place| start + place * delta));
        if value.is_integer() || !counts_up {
            return one(value);
        }
    }
    one(match counts_up {
        true => Value::from(vec![limit.clone()]).with(Content::Indices { stride: 0.into(), below: limit }),
        false => vec![step.symbols.defined("range", vec![start, limit, delta], Sign::NotNegative)].into(),
    })
}

fn has_element(step: &Step) -> Outcome {
    // A value of which nothing is known may be an empty optional.
    if step.has(0) && step.peek(0)?.dims.is_none() {
        return one(Value::of_sizes(&[]));
    }
    one(Value::of_integers(&[], [step.has(0).into()].into_iter()))
}

#[cfg(test)]
mod tests {
    use crate::engine::analysis::notation::check;

    #[test]
    fn each_rule_follows_the_rows_or_refuses() {
        check(
            super::RULES,
            "x[N,4]; Reshape(x, Constant<value_ints={-1,2,2}>()) => [N,2,2]
            x[N,4]; Reshape(x, Constant<value_ints={4,-1} fill=-1>()) => unknown
            x[N,4]; ConstantOfShape(Concat<axis=0>({2}, Shape(x))) => [2,N,4]
            x[N,4]; ConstantOfShape(Concat<axis=0>(Shape(x), Shape(x))) => mixed
            x[N,4]; ConstantOfShape(Mul(ConstantOfShape<fill=3>({2}), Shape(x))) => [3N,12]
            x[N,4,5]; ConstantOfShape(Shape<start=-2 end=-1>(x)) => [4]
            x[N,4]; Reshape(x, Unsqueeze(Size(x), {0})) => [4N]
            x[N,?]; Range(0, Gather(Shape(x), 1), 1) => [?]
            x[N,4]; Range(9, 2, -3) => [3]
            x[N,4]; Range(0, Gather(Shape(x), 0), 1) => mixed
            x[N,4]; Range(1, Gather(Shape(x), 0), 1) => mixed
            x[N]; Range(0, ReduceMax<keepdims=0>(x), 1) => mixed
            x[N,4]; ConstantOfShape(Where(OptionalHasElement(x), {1}, {2})) => [1]
            x[N,4]; ConstantOfShape(Where(OptionalHasElement(), {1}, {2})) => [2]",
        );
    }
}
