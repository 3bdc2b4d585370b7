//! Evaluates the arithmetic that exporters do on shapes and on indices.

use std::cmp::Ordering;

use super::super::{
    size::{Sign, Size, Symbols},
    step::Step,
    value::{Content, Dims, Element, Grid, Value},
};

/// Returns an elementwise operator's result, with its elements or its range where those follow from the operands.
pub fn result(step: &Step, dims: Dims) -> Value {
    let operator = &*step.node.operator;
    let operands: Vec<&Value> = (0..step.input_count()).filter_map(|input| step.peek(input).ok()).collect();
    let is_listed = operands.iter().any(|operand| matches!(operand.content, Content::Listed { .. }));
    let grids = || (0..step.input_count()).map(|input| step.grid(input)).collect::<Option<Vec<Grid>>>();
    if let Some(grids) = is_listed.then(grids).flatten() {
        // The operands have one type, except for the condition of a `Where` and the exponent of a `Pow`.
        let typed = &operands[usize::from(operator == "Where").min(operands.len())..];
        let are_integers = operator != "Pow" && typed.iter().any(|operand| operand.is_integer());
        let value = step.computed(dims.clone(), are_integers, |position| {
            let elements: Vec<Element> = grids.iter().map(|grid| grid.broadcast_at(position)).collect::<Option<_>>()?;
            Some(element(operator, &elements, are_integers, step.symbols))
        });
        if matches!(value.content, Content::Listed { .. }) {
            return value;
        }
    }
    let range = match operands[..] {
        [a, b] => indices(operator, a, b).or_else(|| indices(operator, b, a)),
        _ => None,
    };
    match range {
        Some((stride, below)) => step.exact(dims, Content::Indices { stride, below }),
        None => dims.into(),
    }
}

/// Follows `row * stride + offset`, by which exporters index a tensor that they have flattened.
fn indices(operator: &str, rows: &Value, other: &Value) -> Option<(Size, Size)> {
    let (stride, _) = rows.as_indices().filter(|(_, below)| below.is(1))?;
    match (operator, &other.content) {
        ("Add", _) => other.as_indices().filter(|(own, _)| own.is(0)).map(|(_, below)| (stride, below)),
        ("Mul", Content::Listed { elements, .. }) if elements.len() == 1 && other.is_shared() => {
            Some((stride.times(elements[0].as_ref()?)?, 1.into()))
        }
        _ => None,
    }
}

fn element(operator: &str, operands: &[Element], are_integers: bool, symbols: &Symbols) -> Element {
    if let ("Where", [Some(condition), yes, no]) = (operator, operands)
        && let Some(condition) = condition.constant()
    {
        return if condition != 0 { yes } else { no }.clone();
    }
    let operands: Vec<&Size> = operands.iter().map(Option::as_ref).collect::<Option<_>>()?;
    // Beyond 32 bits a result depends on the element type, which the analysis does not track.
    let exact = are_integers.then(|| exact(operator, &operands, symbols)).flatten().filter(Size::is_narrow);
    exact.or_else(|| operands.iter().all(|size| !size.has_rows).then(|| symbols.fresh(Sign::Any)))
}

fn exact(operator: &str, operands: &[&Size], symbols: &Symbols) -> Option<Size> {
    let truth = |holds: bool| Size::from(i64::from(holds));
    let negated = |size: &Size| size.times(&(-1).into());
    let named = |function, sign| {
        let is_shared = operands.iter().all(|size| !size.has_rows);
        is_shared.then(|| symbols.defined(function, operands.iter().copied().cloned().collect(), sign))
    };
    let least_sign = operands.iter().map(|size| size.sign()).min()?;
    let constants = match operands {
        [a, b] => a.constant().zip(b.constant()),
        _ => None,
    };
    match (operator, operands) {
        ("Neg", [a]) => negated(a),
        ("Abs", [a]) => {
            if a.sign() == Sign::Any {
                a.constant()?.checked_abs().map(Size::from)
            } else {
                Some((*a).clone())
            }
        }
        ("Not", [a]) => Some(truth(a.constant()? == 0)),
        ("Add", [a, b]) => symbols.sum(a, b),
        ("Sub", [a, b]) => symbols.sum(a, &negated(b)?),
        ("Mul", [a, b]) => a.times(b),
        ("Div", [a, b]) => match constants {
            Some((a, b)) => a.checked_div(b).map(Size::from),
            None => symbols.quotient(a, b).or_else(|| named("div", least_sign.min(Sign::NotNegative))),
        },
        ("Mod", [a, b]) => match constants {
            // `Mod` takes the sign of the dividend or of the divisor, which differ only if an operand is negative.
            Some((a, b)) => a.checked_rem(b).filter(|_| least_sign != Sign::Any).map(Size::from),
            None => symbols.quotient(a, b).map(|_| 0.into()),
        },
        ("Min" | "Max", [a, b]) => match (is_at_most(a, b), is_at_most(b, a)) {
            (true, _) => Some(if operator == "Min" { *a } else { *b }.clone()),
            (_, true) => Some(if operator == "Min" { *b } else { *a }.clone()),
            _ => named(if operator == "Min" { "min" } else { "max" }, least_sign),
        },
        ("Equal", [a, b]) => Some(truth(order(a, b)?.is_eq())),
        ("Less", [a, b]) => Some(truth(order(a, b)?.is_lt())),
        ("Greater", [a, b]) => Some(truth(order(a, b)?.is_gt())),
        ("LessOrEqual", [a, b]) => Some(truth(order(a, b)?.is_le())),
        ("GreaterOrEqual", [a, b]) => Some(truth(order(a, b)?.is_ge())),
        ("And", _) => constants.map(|(a, b)| truth(a != 0 && b != 0)),
        ("Or", _) => constants.map(|(a, b)| truth(a != 0 || b != 0)),
        _ => None,
    }
}

/// Returns the least value that a size can have.
fn least(size: &Size) -> Option<i64> {
    size.constant().or(match size.sign() {
        Sign::Positive => Some(1),
        Sign::NotNegative => Some(0),
        Sign::Any => None,
    })
}

fn is_at_most(a: &Size, b: &Size) -> bool {
    a == b || a.constant().zip(least(b)).is_some_and(|(a, b)| a <= b)
}

fn order(a: &Size, b: &Size) -> Option<Ordering> {
    let is_below = |a: &Size, b: &Size| a.constant().zip(least(b)).is_some_and(|(a, b)| a < b);
    match () {
        _ if a == b => Some(Ordering::Equal),
        _ if is_below(a, b) => Some(Ordering::Less),
        _ => is_below(b, a).then_some(Ordering::Greater),
    }
}

#[cfg(test)]
mod tests {
    use crate::engine::analysis::notation::check;

    #[test]
    fn each_rule_follows_the_rows_or_refuses() {
        check(
            &[],
            "x[N,6]; Reshape(x, Div(Mul(Shape(x), {3,1}), {1,3})) => [3N,2]
            x[N,6]; ConstantOfShape(Add(Shape(x), Shape(x))) => [2N,12]
            x[N,6]; ConstantOfShape(Add(Shape(x), {1,1})) => mixed
            x[N,6]; ConstantOfShape(Sub(Shape(x), {0,2})) => [N,4]
            x[N,6]; ConstantOfShape(Div(Shape(x), {2,2})) => mixed
            x[N,6]; ConstantOfShape(Abs(Neg(Neg(Shape(x))))) => [N,6]
            x[N,6]; ConstantOfShape(Max(Shape(x), {1,9})) => [N,9]
            x[N,6]; ConstantOfShape(Min(Shape(x), {8,8})) => mixed
            x[N,7]; ConstantOfShape(Mod(Shape(x), {1,4})) => [0,3]
            x[N,?]; s = Concat<axis=0>(Shape(x), {-1}); ConstantOfShape(Where(Equal(s, -1), 1, s)) => [N,?,1]
            x[N,6]; ConstantOfShape(Where(Equal(Shape(x), 1), 5, 7)) => mixed
            x[N,6]; ConstantOfShape(Where(And(Greater(Shape(x), 0), Not(Less(Shape(x), 0))), 5, 7)) => [5,5]
            x[N]; ConstantOfShape(Cast<to=7>(Greater(Cast<to=6>(Mul(Shape(x), 1073741824)), 0))) => mixed
            x[N,6]; Mul(x, Cast<to=1>(Gather(Shape(x), 1))) => [N,6]
            x[N,6]; Mul(x, Cast<to=1>(Gather(Shape(x), 0))) => mixed
            x[N,6]; Shape<start=1>(Mul(x, Cast<to=1>(Size(x)))) => [1]
            x[N,6]; ConstantOfShape(Cast<to=7>(Div({7.0}, {2.0}))) => [?]",
        );
    }
}
