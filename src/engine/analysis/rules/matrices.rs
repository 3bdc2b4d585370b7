//! Holds the rules for matrix products.

use super::{
    super::{
        size::Size,
        step::{Outcome, PAIRS_ROWS, Step, UNUSUAL, one, ranked, without_rows},
        value::Dims,
    },
    MICROSOFT, ONNX,
    Rule::Pure,
    Table,
};

pub const RULES: Table = &[
    (ONNX, "MatMul", Pure(mat_mul)),
    (ONNX, "MatMulInteger", Pure(mat_mul_integer)),
    (ONNX, "QLinearMatMul", Pure(quantised_mat_mul)),
    (ONNX, "Gemm", Pure(gemm)),
    (ONNX, "Einsum", Pure(einsum)),
    (MICROSOFT, "FusedMatMul", Pure(mat_mul)),
    (MICROSOFT, "MatMulIntegerToFloat", Pure(mat_mul_integer_to_float)),
    (MICROSOFT, "MatMulNBits", Pure(mat_mul_packed)),
    (MICROSOFT, "FusedGemm", Pure(gemm)),
    (MICROSOFT, "QGemm", Pure(quantised_gemm)),
    (MICROSOFT, "CDist", Pure(distances)),
];

/// Takes an operand, with its last two axes swapped if the attribute `transposed` says so.
fn operand(step: &Step, input: usize, transposed: &str) -> Outcome<Dims> {
    let mut dims = step.data(input)?;
    if let [.., rows, columns] = &mut dims[..]
        && step.is_set(transposed)
    {
        std::mem::swap(rows, columns);
    }
    Ok(dims)
}

/// Returns the dimensions of the product of two inputs. A vector counts as a row on the left and a column on the right.
fn product(step: &Step, left: usize, right: usize) -> Outcome<Dims> {
    if step.is_set("transBatchA") || step.is_set("transBatchB") {
        return Err(UNUSUAL);
    }
    let mut a = operand(step, left, "transA")?;
    let mut b = operand(step, right, "transB")?;
    let columns = if b.len() > 1 { b.pop() } else { None };
    without_rows([&a.pop().ok_or(UNUSUAL)?, &b.pop().ok_or(UNUSUAL)?])?;
    let lines = a.pop();
    Ok(step.broadcast(&a, &b)?.into_iter().chain(lines).chain(columns).collect())
}

fn mat_mul(step: &Step) -> Outcome {
    one(product(step, 0, 1)?)
}

/// Takes the scales and zero points of a right operand. They may differ by column only if that operand is shared.
fn column_settings(step: &Step, right: usize, settings: &[usize]) -> Outcome<()> {
    if !step.peek(right)?.is_shared() {
        return step.all_single(settings);
    }
    settings.iter().try_for_each(|&input| step.all_shared(input..=input))
}

fn mat_mul_integer(step: &Step) -> Outcome {
    step.all_single(&[2])?;
    column_settings(step, 1, &[3])?;
    mat_mul(step)
}

fn mat_mul_integer_to_float(step: &Step) -> Outcome {
    step.all_single(&[2, 4])?;
    column_settings(step, 1, &[3, 5, 6])?;
    // The kernel does not broadcast the bias over the columns, so the columns must not be the rows of the batch.
    if step.has(6) {
        step.shared(1)?;
    }
    let dims = product(step, 0, 1)?;
    // The kernel broadcasts a scale with several axes over the result.
    step.broadcast(&dims, &step.shared_dims(3)?)?;
    one(dims)
}

fn quantised_mat_mul(step: &Step) -> Outcome {
    step.all_single(&[1, 2, 6, 7])?;
    column_settings(step, 3, &[4, 5])?;
    one(product(step, 0, 3)?)
}

fn mat_mul_packed(step: &Step) -> Outcome {
    let mut dims = step.data(0)?;
    step.all_shared(1..6)?;
    without_rows(&dims.pop())?;
    dims.push(step.attribute("N").ok_or(UNUSUAL)?.int.into());
    one(dims)
}

fn with_addend(step: &Step, dims: Dims, addend: usize) -> Outcome {
    // ONNX Runtime takes a vector as a matrix of one row, but `product` drops that axis, so a vector is refused.
    let dims = ranked::<2>(dims)?.to_vec();
    if step.has(addend)
        && step.broadcast(&dims, &step.data(addend)?)?.iter().zip(&dims).any(|(a, b)| a.has_rows != b.has_rows)
    {
        return Err(step.misaligned());
    }
    one(dims)
}

fn gemm(step: &Step) -> Outcome {
    with_addend(step, product(step, 0, 1)?, 2)
}

fn quantised_gemm(step: &Step) -> Outcome {
    step.all_single(&[1, 2, 7, 8])?;
    column_settings(step, 3, &[4, 5])?;
    with_addend(step, product(step, 0, 3)?, 6)
}

fn distances(step: &Step) -> Outcome {
    let [a, a_features] = ranked(step.data(0)?)?;
    let [b, b_features] = ranked(step.data(1)?)?;
    without_rows([&a_features, &b_features])?;
    one(vec![a, b])
}

/// The character that stands for an ellipsis in an equation.
const ELLIPSIS: char = '.';

fn einsum(step: &Step) -> Outcome {
    let equation = String::from_utf8_lossy(step.text("equation")).replace(' ', "").replace("...", ".");
    let (terms, result) = equation.split_once("->").map_or((&*equation, None), |(terms, result)| (terms, Some(result)));
    // This list holds each letter with its size, and the ellipsis with its sizes.
    let mut bound: Vec<(char, Dims)> = Vec::new();
    for (input, term) in terms.split(',').enumerate() {
        let dims = step.data(input)?;
        let letters = term.chars().filter(|&letter| letter != ELLIPSIS).count();
        let elided = dims.len().checked_sub(letters).ok_or(UNUSUAL)?;
        let mut rest = &dims[..];
        for letter in term.chars() {
            let (own, later) = rest.split_at_checked(if letter == ELLIPSIS { elided } else { 1 }).ok_or(UNUSUAL)?;
            rest = later;
            if own.iter().any(|size| size.has_rows) && term.matches(letter).count() > 1 {
                return Err(PAIRS_ROWS);
            }
            match bound.iter_mut().find(|entry| entry.0 == letter) {
                Some(entry) => entry.1 = step.broadcast(&entry.1, own)?,
                None => bound.push((letter, own.to_vec())),
            }
        }
    }
    // An implied result has the ellipsis, and then the letters that occur once, in alphabetical order.
    bound.sort_by_key(|entry| entry.0);
    let implied = bound.iter().map(|entry| entry.0).filter(|&own| own == ELLIPSIS || terms.matches(own).count() == 1);
    if result.is_none() && terms.contains(|letter: char| letter.is_ascii_uppercase()) {
        return Err(UNUSUAL);
    }
    let result = result.map_or_else(|| implied.collect(), str::to_owned);
    without_rows(bound.iter().filter(|entry| !result.contains(entry.0)).flat_map(|entry| &entry.1))?;
    let sizes = |letter| bound.iter().filter(move |entry| entry.0 == letter).flat_map(|entry| entry.1.clone());
    one(result.chars().flat_map(sizes).collect::<Vec<Size>>())
}

#[cfg(test)]
mod tests {
    use crate::engine::analysis::notation::check;

    #[test]
    fn each_rule_follows_the_rows_or_refuses() {
        check(
            super::RULES,
            "x[N,?,4] w[4,3]; MatMul(x, w) => [N,?,3]
            x[N,4] w[4]; MatMul(x, w) => [N]
            x[N,2,5,4]; MatMul(x, Transpose<perm={0,1,3,2}>(x)) => [N,2,5,5]
            x[N,4]; MatMul(x, Transpose(x)) => mixed
            x[N,4]; MatMul(Transpose(x), x) => mixed
            x[N] w[?,3]; MatMul(x, w) => mixed
            x[N,1,4] w[3,4,2]; MatMul(x, w) => mixed
            x[N,4] w[3,4]; ms.FusedMatMul<transB=1>(x, w) => [N,3]
            x[N,2,4] w[4,4]; ms.FusedMatMul<transBatchA=1>(x, w) => unknown
            x[N,4] w[4,3] z[3]; MatMulInteger(x, w, 0, z) => [N,3]
            x[N,4] w[4,3] z[2]; MatMulInteger(x, w, z) => unknown
            x[N,4] w[4,3] s[3]; ms.MatMulIntegerToFloat(x, w, 0.5, s, 0) => [N,3]
            x[N,4] w[3,4] b[1]; ms.MatMulIntegerToFloat(w, Transpose(x), 0.5, 0.5, 0, 0, b) => mixed
            x[N,4] w[4,3] s[3]; QLinearMatMul(x, 0.5, 0, w, s, s, 0.5, 0) => [N,3]
            x[N,?,32] w[8,1,16] s[8]; ms.MatMulNBits<N=8>(x, w, s) => [N,?,8]
            x[N,4] w[3,4] b[3]; Gemm<transB=1>(x, w, b) => [N,3]
            x[N,4] w[3,4]; ms.FusedGemm<transB=1>(w, x) => [3,N]
            x[N,4] w[?,3]; Gemm<transA=1>(x, w) => mixed
            x[N,4] w[4,3] b[2,3]; Gemm(x, w, b) => mixed
            x[N,3] w[1,3] v[3,3]; Gemm(w, v, x) => mixed
            x[N,4] w[4,3]; ms.QGemm(x, 0.5, 0, w, 0.5, 0) => [N,3]
            x[N,4] w[9,4]; ms.CDist(x, w) => [N,9]
            x[N,5,4]; Einsum<equation=bik+bjk/bij>(x, x) => [N,5,5]
            x[N,5,4] w[4,3]; Einsum<equation=...k+kj>(x, w) => [N,5,3]
            x[N,4]; Einsum<equation=ik+jk/ij>(x, x) => mixed
            x[N,4]; Einsum<equation=ik+ik/k>(x, x) => mixed
            x[N,4]; Einsum<equation=ik+jk/i>(x, x) => mixed
            x[N,?]; Einsum<equation=ii/i>(x) => mixed",
        );
    }
}
