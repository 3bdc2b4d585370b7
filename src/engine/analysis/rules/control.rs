//! Holds the rules for branches and loops. All rows must take the same path, whatever the other rows are.

use std::rc::Rc;

use super::{
    super::{
        Finding,
        onnx::{Graph, Port},
        size::Size,
        step::{LOST_SHAPE, Outcome, Step, Stop, UNUSUAL, axis_of, independent, inner_axis},
        value::{Content, Known, Value},
    },
    Enter, ONNX,
    Rule::Nested,
    Table,
};

pub const RULES: Table = &[(ONNX, "If", Nested(branch)), (ONNX, "Loop", Nested(repeat)), (ONNX, "Scan", Nested(scan))];

fn subgraph<'a>(step: &Step<'a>, name: &str) -> Outcome<&'a Graph> {
    step.attribute(name).and_then(|attribute| attribute.graph.as_ref()).ok_or(UNUSUAL)
}

/// Returns the tensor without what is known of its values. It fails if the values depend on the batch.
fn plain(value: &Value) -> Outcome<Value> {
    independent(value).map(|()| value.clone().with(Content::Data))
}

fn plain_result(known: &Known) -> Outcome<Value> {
    plain(known.as_ref().map_err(|finding| Stop::Inherited(finding.clone()))?)
}

/// Returns a value that describes both `a` and `b`, which are [`plain`]. It fails if they hold their rows differently.
fn either(step: &Step, a: &Value, b: &Value) -> Outcome<Value> {
    if (a.row_axis(), a.row_size(), &a.outer) != (b.row_axis(), b.row_size(), &b.outer) {
        return Err(LOST_SHAPE);
    }
    let common = |(a, b): (&Size, &Size)| if a == b { a.clone() } else { step.some_size() };
    match (&a.dims, &b.dims) {
        (Some(ours), Some(theirs)) if ours.len() == theirs.len() => {
            Ok(Value { dims: Some(ours.iter().zip(theirs).map(common).collect()), ..a.clone() })
        }
        _ if a.row_axis().is_none() => Ok(Value::unranked()),
        _ => Err(LOST_SHAPE),
    }
}

fn known(step: &Step, outcome: Outcome<Value>) -> Known {
    outcome.map(Rc::new).map_err(|stop| step.finding(stop))
}

fn branch(step: &Step, enter: Enter) -> Outcome<Vec<Known>> {
    step.shared(0)?;
    let follow = |name| enter(subgraph(step, name)?, Vec::new());
    if let Ok([condition]) = step.constants(0).as_deref() {
        return follow(if *condition != 0 { "then_branch" } else { "else_branch" });
    }
    let pairs = follow("then_branch")?.into_iter().zip(follow("else_branch")?);
    let joined = |(a, b): (Known, Known)| match (plain_result(&a), plain_result(&b)) {
        (Ok(a), Ok(b)) => either(step, &a, &b),
        (Err(stop), Ok(_)) | (Ok(_), Err(stop)) => Err(stop),
        (Err(a), Err(b)) => Err(more_severe(step, a, b)),
    };
    Ok(pairs.map(|pair| known(step, joined(pair))).collect())
}

fn more_severe(step: &Step, a: Stop, b: Stop) -> Stop {
    let findings = [step.finding(a), step.finding(b)];
    Stop::Inherited(Finding::most_severe(findings.iter()).unwrap_or(&findings[0]).clone())
}

/// Visits a loop's body until the shapes of the tensors that it carries hold for every round.
///
/// `round` gives the body's outputs, carried tensors first. Returns the carried tensors and the other outputs.
fn fixed_point(
    step: &Step,
    first: Vec<Value>,
    round: impl Fn(&[Value]) -> Outcome<Vec<Known>>,
) -> Outcome<(Vec<Value>, Vec<Known>)> {
    // A dimension that changes in some round gets a new symbol, which stands for its size at the start of any round.
    let changed = |value: &Value, first: &Value| {
        let pairs = value.dims.as_ref().zip(first.dims.as_ref());
        pairs.map(|(now, first)| now.iter().zip(first).map(|(now, first)| now != first).collect::<Vec<_>>())
    };
    let mut carried = first.clone();
    loop {
        let mut outputs = round(&carried)?;
        let rest = outputs.split_off(carried.len().min(outputs.len()));
        if outputs.len() < carried.len() {
            return Err(UNUSUAL);
        }
        let next = carried.iter().zip(&outputs).map(|(before, after)| either(step, before, &plain_result(after)?));
        let next: Vec<Value> = next.collect::<Outcome<_>>()?;
        if next.iter().zip(&carried).zip(&first).all(|((next, now), first)| changed(next, first) == changed(now, first))
        {
            return Ok((next, rest));
        }
        carried = next;
    }
}

/// Returns the loop's outputs: the carried tensors, then each round's other outputs, stacked along a new axis.
fn results(step: &Step, (carried, stacked): (Vec<Value>, Vec<Known>), rounds: &Size, axes: &[i64]) -> Vec<Known> {
    let stack = |(place, each): (usize, &Known)| {
        let mut value = plain_result(each)?;
        if let Some(dims) = &mut value.dims {
            dims.insert(axis_of(axes.get(place).copied().unwrap_or(0), dims.len() + 1)?, rounds.clone());
        }
        Ok(value)
    };
    carried.into_iter().map(Ok).chain(stacked.iter().enumerate().map(stack)).map(|value| known(step, value)).collect()
}

fn repeat(step: &Step, enter: Enter) -> Outcome<Vec<Known>> {
    step.all_shared(0..2)?;
    let body = subgraph(step, "body")?;
    let first = (2..step.input_count()).map(|input| plain(step.peek(input)?)).collect::<Outcome<_>>()?;
    // The round's number is a scalar or a list of one, as the body declares it.
    let counter = match body.inputs.first().and_then(Port::shape) {
        Some([]) => Value::of_sizes(&[]),
        Some([_]) => Value::of_sizes(&[1]),
        _ => Value::unranked(),
    };
    let round = |carried: &[Value]| {
        let mut outputs = enter(body, [&[counter.clone(), Value::unranked()], carried].concat())?;
        let condition = plain_result(outputs.first().ok_or(UNUSUAL)?)?;
        if condition.row_axis().is_some() {
            return Err(Stop::Mixed("ends for the whole batch by the rows' values"));
        }
        Ok(outputs.split_off(1))
    };
    Ok(results(step, fixed_point(step, first, round)?, &step.some_size(), &[]))
}

fn scan(step: &Step, enter: Enter) -> Outcome<Vec<Known>> {
    let scanned = usize::try_from(step.int("num_scan_inputs", 0)).ok().filter(|_| step.version >= 9);
    let states = scanned.and_then(|scanned| step.input_count().checked_sub(scanned)).ok_or(UNUSUAL)?;
    let body = subgraph(step, "body")?;
    let mut inputs: Vec<Value> =
        (0..step.input_count()).map(|input| plain(step.peek(input)?)).collect::<Outcome<_>>()?;
    let mut slices = inputs.split_off(states);
    let mut rounds = step.some_size();
    for (place, slice) in slices.iter_mut().enumerate() {
        let dims = slice.dims.as_mut().ok_or(LOST_SHAPE)?;
        let axis = step.ints("scan_input_axes").and_then(|axes| axes.get(place).copied()).unwrap_or(0);
        rounds = dims.remove(inner_axis(axis, dims)?);
    }
    let settled = fixed_point(step, inputs, |carried| enter(body, [carried, &slices].concat()))?;
    Ok(results(step, settled, &rounds, step.ints("scan_output_axes").unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use crate::engine::analysis::notation::check;

    #[test]
    fn each_rule_follows_the_rows_or_refuses() {
        check(
            super::RULES,
            "x[N,4] c[]; If<then_branch=(: a = Relu(x) -> a) else_branch=(: b = Concat<axis=1>(x, x) -> b)>(c) => [N,?]
            x[N,4] c[]; If<then_branch=(: a = Relu(x) -> a) else_branch=(: b = Softmax<axis=0>(x) -> b)>(c) => mixed
            x[N,4] c[]; If<then_branch=(: a = Relu(x) -> a) else_branch=(: b = Transpose(x) -> b)>(c) => unknown
            x[N,4]; If<then_branch=(: a = Relu(x) -> a) else_branch=(: b = Softmax<axis=0>(x) -> b)>(1) => [N,4]
            x[N,4]; If<then_branch=(: a = Relu(x) -> a) else_branch=(: b = Neg(x) -> b)>(Less(Size(x), 99)) => mixed
            x[N,4] c[N]; If<then_branch=(: a = Relu(x) -> a) else_branch=(: b = Neg(x) -> b)>(c) => mixed
            x[N,4]; y z = Loop<body=(i go a: b = Add(a, x) -> go b b)>(3, _, x) => [N,4] [?,N,4]
            x[N,4]; Loop<body=(i go a: b = Concat<axis=1>(a, x) -> go b)>(3, _, x) => [N,?]
            x[N,4]; y z = Loop<body=(i go a b: c = Concat<axis=1>(a, x) -> go c a)>(3, _, x, x) => [N,?] [N,?]
            x[N,4]; Loop<body=(i go a: b = Add(a, Gather<axis=1>(x, i)) -> go b)>(4, _, ReduceSum<keepdims=0>(x, {1})) => [N]
            x[N,4]; Loop<body=(i go a: b = Transpose(a) -> go b)>(3, _, x) => unknown
            x[N,4]; Loop<body=(i go a: b = Relu(a) -> go b)>(Size(x), _, x) => mixed
            x[N,1]; Loop<body=(i go a: on = Less(a, 9.0); b = Exp(a) -> on b)>(_, 1, x) => mixed
            x[N,4] w[9,4]; y z = Scan<num_scan_inputs=1 body=(a line: d = Sub(a, line) -> a d)>(x, w) => [N,4] [9,N,4]
            x[N,5,4] h[N,4]; y z = Scan<num_scan_inputs=1 scan_input_axes={1} scan_output_axes={1} body=(a s: b = Add(a, s) -> b b)>(h, x) => [N,4] [N,5,4]
            x[N,4] h[4]; Scan<num_scan_inputs=1 body=(a s: b = Add(a, s) -> b)>(h, x) => mixed",
        );
    }
}
