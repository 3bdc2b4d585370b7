//! Holds the rules for recurrent layers, which run along time and treat each entry of their batch axis separately.

use super::{
    super::step::{Outcome, Step, UNUSUAL, axis_of, inner_axis, one, ranked},
    ONNX,
    Rule::Pure,
    Table,
};

pub const RULES: Table = &[(ONNX, "LSTM GRU RNN", Pure(layer)), (ONNX, "ReverseSequence", Pure(reverse_sequence))];

fn layer(step: &Step) -> Outcome {
    // ONNX Runtime has only the layout with time first.
    if step.is_set("layout") {
        return Err(UNUSUAL);
    }
    let [time, batch, _] = ranked(step.batched(0, 1)?)?;
    let [directions, _, hidden] = ranked(step.shared_dims(2)?)?;
    step.all_shared(1..4)?;
    // These are the lengths, the first hidden and cell states, and the peephole weights.
    step.batched_if_given(4, 0)?;
    step.batched_if_given(5, 1)?;
    step.batched_if_given(6, 1)?;
    step.all_shared(7..8)?;
    let state = vec![directions, batch, hidden];
    Ok(vec![[&[time], &state[..]].concat().into(), state.clone().into(), state.into()])
}

fn reverse_sequence(step: &Step) -> Outcome {
    let dims = step.data(0)?;
    inner_axis(step.int("time_axis", 0), &dims)?;
    step.batched(0, axis_of(step.int("batch_axis", 1), dims.len())?)?;
    step.batched(1, 0)?;
    one(dims)
}

#[cfg(test)]
mod tests {
    use crate::engine::analysis::notation::check;

    #[test]
    fn each_rule_follows_the_rows_or_refuses() {
        check(
            super::RULES,
            "x[N,?,4] w[2,32,4] r[2,32,8]; a b c = LSTM(Transpose<perm={1,0,2}>(x), w, r) => [?,2,N,8] [2,N,8] [2,N,8]
            x[N,?,4] w[1,24,4] r[1,24,8] n[N] h[N,1,8]; GRU(Transpose<perm={1,0,2}>(x), w, r, _, n, Transpose<perm={1,0,2}>(h)) => [?,1,N,8]
            x[N,?,4] w[1,8,4] r[1,8,8]; RNN(x, w, r) => mixed
            x[N,?,4] w[1,8,4] r[1,8,8] h[1,1,8]; RNN(Transpose<perm={1,0,2}>(x), w, r, _, _, h) => mixed
            x[N,?,4] n[N]; ReverseSequence<batch_axis=0 time_axis=1>(x, n) => [N,?,4]
            x[N,?,4] n[?]; ReverseSequence(x, n) => mixed",
        );
    }
}
