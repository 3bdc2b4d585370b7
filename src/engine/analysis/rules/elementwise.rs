//! Holds the rules for operators that compute each element from the elements at the same position.

use super::{
    super::{
        onnx::element_type::{BOOL, FLOAT, INT32, INT64},
        size::Sign,
        step::{Outcome, Step, Stop, UNUSUAL, inner_axis, one},
        value::{Content, Dims, Element},
    },
    MICROSOFT, ML, ONNX,
    Rule::{Pure, Random},
    Table, arithmetic,
};

pub const RULES: Table = &[
    (ONNX, "Abs Neg Not", Pure(broadcasting)),
    (ONNX, "Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu", Pure(unary)),
    (ONNX, "HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Reciprocal RegexFullMatch Relu", Pure(unary)),
    (
        ONNX,
        "Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu",
        Pure(unary),
    ),
    (ONNX, "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual", Pure(broadcasting)),
    (ONNX, "Less LessOrEqual Max Mean Min Mod Mul Or Pow PRelu StringConcat Sub Sum Where Xor", Pure(broadcasting)),
    (ONNX, "Identity OptionalGetElement", Pure(identity)),
    (ONNX, "Cast", Pure(cast)),
    (ONNX, "CastLike", Pure(cast_like)),
    (ONNX, "Clip", Pure(with_settings)),
    (ONNX, "Dropout", Random(dropout)),
    (ONNX, "QuantizeLinear DequantizeLinear", Pure(quantise)),
    (ML, "Binarizer CategoryMapper LabelEncoder", Pure(unary)),
    (MICROSOFT, "Gelu QuickGelu MurmurHash3", Pure(unary)),
    (MICROSOFT, "BiasAdd BiasGelu FastGelu", Pure(with_bias)),
    (MICROSOFT, "QuantizeLinear DequantizeLinear", Pure(quantise)),
    (MICROSOFT, "QLinearLeakyRelu QLinearSigmoid", Pure(with_settings)),
    (MICROSOFT, "QLinearAdd QLinearMul", Pure(quantised_pair)),
];

fn unary(step: &Step) -> Outcome {
    one(step.data(0)?)
}

fn broadcast_all(step: &Step) -> Outcome<Dims> {
    let mut given = (0..step.input_count()).filter(|&input| step.has(input));
    given.try_fold(Dims::new(), |dims, input| step.broadcast(&dims, &step.data(input)?))
}

fn broadcasting(step: &Step) -> Outcome {
    one(arithmetic::result(step, broadcast_all(step)?))
}

fn with_bias(step: &Step) -> Outcome {
    one(broadcast_all(step)?)
}

/// Handles a unary operator whose other inputs are settings for all rows, such as bounds.
fn with_settings(step: &Step) -> Outcome {
    step.all_shared(1..)?;
    unary(step)
}

fn identity(step: &Step) -> Outcome {
    one(step.peek(0)?.clone())
}

fn cast(step: &Step) -> Outcome {
    let dims = step.data(0)?;
    let source = step.peek(0)?;
    let to = step.int("to", 0) as i32;
    let is_wide = matches!(to, INT32 | INT64);
    let convert = |element: Element| {
        let size = element?;
        let kept = match (to, size.constant()) {
            (BOOL, Some(value)) => Some(i64::from(value != 0).into()),
            (INT64, Some(_)) => Some(size.clone()),
            (INT32 | FLOAT, Some(value)) => (value.unsigned_abs() < 1 << 24).then(|| size.clone()),
            _ => (source.is_integer() && (to == INT64 || (to == INT32 && size.is_narrow()))).then(|| size.clone()),
        };
        kept.or_else(|| (!size.has_rows).then(|| step.symbols.fresh(Sign::Any)))
    };
    one(match (&source.content, step.grid(0)) {
        (Content::Indices { .. } | Content::Coordinates { .. }, _) if is_wide => {
            step.exact(dims, source.content.clone())
        }
        (Content::Listed { .. }, Some(grid)) => {
            step.computed(dims, is_wide || to == BOOL, |position| grid.at(position).map(convert))
        }
        _ => dims.into(),
    })
}

/// Handles `CastLike`, which reads only the type of its second input.
fn cast_like(step: &Step) -> Outcome {
    step.peek(1)?;
    unary(step)
}

fn dropout(step: &Step) -> Outcome {
    step.all_shared(1..)?;
    if step.has(2) && step.constants(2)? != [0] {
        return Err(Stop::Unknown("draws random numbers"));
    }
    Ok(vec![step.data(0)?.into(); 2])
}

/// Handles quantising and dequantising, with one scale for each tensor, each entry of `axis` or each block.
fn quantise(step: &Step) -> Outcome {
    let dims = step.data(0)?;
    step.all_shared(1..)?;
    if step.shared(1)?.count() != Some(1) {
        inner_axis(step.int("axis", 1), &dims)?;
    }
    if step.is_set("block_size") && !step.has_only_shared_inputs() {
        return Err(UNUSUAL);
    }
    one(dims)
}

fn quantised_pair(step: &Step) -> Outcome {
    step.all_single(&[1, 2, 4, 5, 6, 7])?;
    one(step.broadcast(&step.data(0)?, &step.data(3)?)?)
}

#[cfg(test)]
mod tests {
    use crate::engine::analysis::notation::check;

    #[test]
    fn each_rule_follows_the_rows_or_refuses() {
        check(
            super::RULES,
            "x[N,4]; Tanh(Sigmoid(Relu(Neg(x)))) => [N,4]
            x[N,4]; Erf(HardSwish(x)) => [N,4]
            x[N,4]; ms.Gelu(ml.Binarizer(Identity(x))) => [N,4]
            x[N,1,4] w[3,1]; Add(x, w) => [N,3,4]
            x[N,4] w[3,4]; Add(x, w) => mixed
            x[N,4] w[?,4]; Mul(x, w) => unknown
            fixed 3 x[N,4] w[3,4]; Add(x, w) => unknown
            x[N,1] y[N]; Sub(x, y) => mixed
            x[N,?] y[N,?] c[N,1]; Where(c, x, y) => [N,?]
            x[N,2,3] y[N,3,2]; Add(Reshape(x, {-1}), Reshape(Transpose<perm={1,0,2}>(y), {-1})) => unknown
            x[N,4]; ConstantOfShape(Cast<to=7>(Cast<to=6>(Shape(x)))) => [N,4]
            x[N,4]; ConstantOfShape(Cast<to=7>(Cast<to=3>(Shape(x)))) => mixed
            x[N,4]; CastLike(x, Shape(x)) => [N,4]
            x[N,4]; Clip(x, _, 6.0) => [N,4]
            x[N,4] y[N]; Clip(x, y) => mixed
            x[N,4]; a b = Dropout(x, 0.5, 0) => [N,4] [N,4]
            x[N,4] w[4]; Add(x, Dropout(w, 0.5, 1)) => unknown
            x[N,4] s[4]; DequantizeLinear(QuantizeLinear(x, 0.5), s) => [N,4]
            x[N,4] s[4]; ms.QuantizeLinear<axis=0>(x, s) => mixed
            x[N,4] s[1,2]; QuantizeLinear<block_size=2>(x, s) => unknown
            x[N,?,8] b[8]; ms.BiasGelu(x, b) => [N,?,8]
            x[N] b[8]; ms.FastGelu(x, b) => mixed
            x[N,4]; ms.QLinearSigmoid(x, 0.5, 0, 0.5, 0) => [N,4]
            x[N,4] w[4]; ms.QLinearAdd(x, 0.5, 0, w, 0.5, 0, 0.5, 0) => [N,4]",
        );
    }
}
