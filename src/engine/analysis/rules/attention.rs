//! Holds the rules for the fused operators of transformers, which treat each entry of the first axis separately.

use super::{
    super::{
        size::Size,
        step::{Outcome, Step, UNUSUAL, one, ranked},
        value::Value,
    },
    MICROSOFT, ONNX,
    Rule::Pure,
    Table,
};

pub const RULES: Table = &[
    (ONNX, "Attention", Pure(standard)),
    (ONNX, "RotaryEmbedding", Pure(standard_rotary)),
    (MICROSOFT, "Attention", Pure(projected)),
    (MICROSOFT, "QAttention", Pure(quantised)),
    (MICROSOFT, "MultiHeadAttention", Pure(multi_head)),
    (MICROSOFT, "GroupQueryAttention", Pure(grouped)),
    (MICROSOFT, "RotaryEmbedding", Pure(rotary)),
    (MICROSOFT, "EmbedLayerNormalization", Pure(embed)),
];

/// Takes an optional operand of this rank, whose first axis either is the batch or has one entry for all of it.
fn batched_or_repeated(step: &Step, input: usize, rank: usize) -> Outcome<()> {
    if !step.has(input) {
        return Ok(());
    }
    let value = step.peek(input)?;
    match value.dims.as_deref() {
        Some(dims) if dims.len() != rank => Err(UNUSUAL),
        Some([first, ..]) if first.is(1) => step.shared(input).map(drop),
        _ => step.batched(input, 0).map(drop),
    }
}

/// Returns the shape of a key or value cache, in which only the batch axis is known.
fn cache(step: &Step, batch: &Size) -> Value {
    vec![batch.clone(), step.some_size(), step.some_size(), step.some_size()].into()
}

fn standard(step: &Step) -> Outcome {
    let mut dims = step.batched(0, 0)?;
    step.batched(1, 0)?;
    let values = step.batched(2, 0)?;
    // A mask of a lower rank is broadcast over the batch.
    match step.has(3) && step.peek(3)?.dims.as_ref().is_some_and(|mask| mask.len() < 4) {
        true => step.all_shared(3..4)?,
        false => batched_or_repeated(step, 3, 4)?,
    }
    (4..7).try_for_each(|input| step.batched_if_given(input, 0))?;
    match (&mut dims[..], &values[..]) {
        ([_, _, _, width], [_, _, _, own]) => *width = own.clone(),
        ([_, _, width], [_, _, own]) => {
            let each = step.symbols.quotient(own, &step.int("kv_num_heads", 0).into());
            *width = each
                .and_then(|each| each.times(&step.int("q_num_heads", 0).into()))
                .unwrap_or_else(|| step.some_size());
        }
        _ => return Err(UNUSUAL),
    }
    let caches = [(); 3].map(|()| cache(step, &dims[0]));
    Ok([dims.into()].into_iter().chain(caches).collect())
}

/// Handles self-attention that includes its projections. The inputs are the tokens, the weights and their bias.
fn self_attention(step: &Step, mask: usize, past: usize) -> Outcome {
    let [batch, length, _] = ranked(step.batched(0, 0)?)?;
    let [_, projections] = ranked(step.shared_dims(1)?)?;
    step.all_shared(2..3)?;
    step.batched_if_given(mask, 0)?;
    step.batched_if_given(past, 1)?;
    let width = match step.ints("qkv_hidden_sizes") {
        Some(&[_, _, width]) => width.into(),
        _ => step.symbols.quotient(&projections, &3.into()).unwrap_or_else(|| step.some_size()),
    };
    let present = vec![2.into(), batch.clone(), step.some_size(), step.some_size(), step.some_size()];
    Ok(vec![vec![batch, length, width].into(), present.into()])
}

fn projected(step: &Step) -> Outcome {
    let outputs = self_attention(step, 3, 4)?;
    batched_or_repeated(step, 5, 4)?;
    Ok(outputs)
}

fn quantised(step: &Step) -> Outcome {
    step.all_shared(3..5)?;
    step.all_shared(6..8)?;
    self_attention(step, 5, 8)
}

fn multi_head(step: &Step) -> Outcome {
    let [batch, length, _] = ranked(step.batched(0, 0)?)?;
    step.batched(1, 0)?;
    let width = match &step.batched(2, 0)?[..] {
        [_, _, width] => width.clone(),
        _ => step.some_size(),
    };
    step.all_shared(3..4)?;
    batched_or_repeated(step, 5, 4)?;
    [4, 6, 7].into_iter().try_for_each(|input| step.batched_if_given(input, 0))?;
    Ok(vec![vec![batch.clone(), length, width].into(), cache(step, &batch), cache(step, &batch)])
}

fn grouped(step: &Step) -> Outcome {
    let [batch, length, width] = ranked(step.batched(0, 0)?)?;
    (1..6).try_for_each(|input| step.batched_if_given(input, 0))?;
    step.all_shared(6..9)?;
    // If there is no separate input of keys, the first input holds the queries, the keys and the values.
    let width = if step.has(1) { width } else { step.some_size() };
    Ok(vec![vec![batch.clone(), length, width].into(), cache(step, &batch), cache(step, &batch)])
}

fn standard_rotary(step: &Step) -> Outcome {
    let dims = step.batched(0, 0)?;
    if step.has(3) {
        step.all_shared(1..3)?;
        step.batched(3, 0)?;
    } else {
        step.batched(1, 0)?;
        step.batched(2, 0)?;
    }
    one(dims)
}

/// Handles Microsoft's `RotaryEmbedding`, which takes a position for each token or one position to count from.
fn rotary(step: &Step) -> Outcome {
    let dims = step.batched(0, 0)?;
    step.all_shared(2..4)?;
    match step.peek(1)?.dims.as_ref().map(Vec::len) {
        _ if step.is_set("is_packed_batching") => return Err(UNUSUAL),
        Some(2) => _ = step.batched(1, 0)?,
        _ => step.all_single(&[1])?,
    }
    one(dims)
}

fn embed(step: &Step) -> Outcome {
    let [batch, length] = ranked(step.batched(0, 0)?)?;
    let [_, width] = ranked(step.shared_dims(2)?)?;
    step.batched_if_given(1, 0)?;
    step.all_shared(3..7)?;
    step.batched_if_given(7, 0)?;
    batched_or_repeated(step, 8, 2)?;
    let tokens = Value::from(vec![batch.clone(), length, width]);
    Ok(vec![tokens.clone(), vec![batch].into(), tokens])
}

#[cfg(test)]
mod tests {
    use crate::engine::analysis::notation::check;

    #[test]
    fn each_rule_follows_the_rows_or_refuses() {
        check(
            super::RULES,
            "q[N,2,?,8] m[N,1,?,?]; Attention(q, q, q, m) => [N,2,?,8]
            q[N,?,16] m[?,?]; Attention<q_num_heads=2 kv_num_heads=2>(q, q, q, m) => [N,?,16]
            q[N,2,?,8] m[N,?]; Attention(q, q, q, m) => mixed
            q[N,2,?,8] k[1,2,?,8]; Attention(q, k, k) => mixed
            q[N,?,16]; t = Transpose<perm={1,0,2}>(q); Attention(t, t, t) => mixed
            x[N,?,8] w[8,24] b[24] m[N]; a p = ms.Attention(x, w, b, m) => [N,?,8] [2,N,?,?,?]
            x[N,?,8] w[8,24] b[24] a[1,2,?,?]; ms.Attention<qkv_hidden_sizes={10,10,4}>(x, w, b, _, _, a) => [N,?,4]
            x[N,?,8] w[8,24] b[24] a[3,2,?,?]; ms.Attention(x, w, b, _, _, a) => mixed
            x[N,?,8] w[8,24] b[24] m[N,2]; ms.Attention(x, w, b, Reshape(m, {-1})) => unknown
            x[N,?,8] w[8,24] b[24] m[N,?]; ms.QAttention(x, w, b, 0.5, 0.5, m) => [N,?,8]
            q[N,?,8] v[N,?,4] m[N,?]; ms.MultiHeadAttention(q, q, v, _, m) => [N,?,4]
            q[N,?,8] n[N]; a k v = ms.GroupQueryAttention(q, q, q, _, _, n, 9) => [N,?,8] [N,?,?,?] [N,?,?,?]
            q[N,?,8] n[N]; ms.GroupQueryAttention(q, q, q, _, _, n, ReduceMax(n)) => mixed
            x[N,2,?,8] c[99,4] p[N,?]; RotaryEmbedding(x, c, c, p) => [N,2,?,8]
            x[N,?,8] c[99,4]; ms.RotaryEmbedding(x, {0}, c, c) => [N,?,8]
            x[N,?,8] c[99,4] p[N]; ms.RotaryEmbedding(x, p, c, c) => mixed
            i[N,?] w[99,8] g[8]; a m = ms.EmbedLayerNormalization(i, i, w, w, w, g, g, i) => [N,?,8] [N]",
        );
    }
}
