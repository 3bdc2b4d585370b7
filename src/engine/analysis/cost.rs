//! Decides whether a run's cost follows from its inputs' shapes alone, so that a time measured once holds for all
//! values.
//!
//! It is an allow-list. Every node must be listed here, and each input that sets a size or a trip count must be
//! computed from constants and shapes.

use std::{
    collections::{HashMap, HashSet},
    sync::LazyLock,
};

use super::{
    onnx::{Model, Node},
    rules::{MICROSOFT, ML, ONNX, canonical},
};

/// From this version of ONNX's file format on, a request may replace a weight that is also listed as an input.
const REPLACEABLE_WEIGHTS: i64 = 4;

/// Each entry has a domain, operators, and the positions of their inputs whose values decide how much work is done.
const OPERATORS: &[(&str, &str, &[usize])] = &[
    (
        ONNX,
        "Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast CastLike Ceil Celu Clip Concat Constant Conv \
         ConvInteger ConvTranspose Cos CumSum DequantizeLinear Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf \
         Exp Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater \
         GreaterOrEqual HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu \
         Less LessOrEqual Log LogSoftmax LpNormalization MatMul MatMulInteger Max MaxPool Mean Min Mish Mod Mul Neg \
         Not Or Pow PRelu QLinearConv QLinearMatMul QuantizeLinear Reciprocal Relu Round Selu Shape Sigmoid Sign Sin \
         Size Softmax Softplus Softsign Sqrt Sub Sum Tanh Transpose Trilu Where Xor",
        &[],
    ),
    (
        ONNX,
        "Expand OneHot ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum \
         ReduceSumSquare Reshape Split Squeeze Tile TopK Unsqueeze",
        &[1],
    ),
    (ONNX, "ConstantOfShape Range", &[0, 1, 2]),
    (ONNX, "Resize Slice", &[1, 2, 3, 4]),
    (ONNX, "Pad", &[1, 3]),
    (ONNX, "GRU LSTM RNN", &[4]),
    (
        ML,
        "ArrayFeatureExtractor Binarizer Imputer LabelEncoder LinearClassifier LinearRegressor Normalizer \
         OneHotEncoder Scaler SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor",
        &[],
    ),
    (MICROSOFT, "BiasGelu FastGelu FusedGemm FusedMatMul Gelu MatMulIntegerToFloat SkipLayerNormalization", &[]),
];

impl Model {
    /// Returns whether no output size or trip count depends on the values of a request.
    pub fn cost_follows_shapes(&self) -> bool {
        // A model with functions is refused, since a function may have the name of a listed operator.
        let Some(graph) = self.graph.as_ref().filter(|_| self.functions.is_empty()) else { return false };
        // These tensors have the same values in all runs whose inputs have the same shapes.
        let mut fixed: HashSet<&str> = graph.weights.iter().map(|weight| &*weight.0.name).chain([""]).collect();
        if self.format_version >= REPLACEABLE_WEIGHTS {
            graph.inputs.iter().for_each(|input| _ = fixed.remove(&*input.name));
        }
        graph.nodes.iter().all(|node| {
            let Some(positions) = sizing_inputs(node) else { return false };
            let is_fixed = |name: &String| fixed.contains(&**name);
            let is_sized = positions.iter().filter_map(|&position| node.inputs.get(position)).all(is_fixed);
            let reads_only_shape = matches!(&*node.operator, "Shape" | "Size");
            // `Dropout` may draw random numbers, so its outputs are not fixed even if its inputs are.
            if reads_only_shape || (node.operator != "Dropout" && node.inputs.iter().all(is_fixed)) {
                fixed.extend(node.outputs.iter().map(String::as_str));
            }
            is_sized
        })
    }
}

/// Returns the positions of the inputs whose values decide the node's work, or `None` if its operator is not listed.
fn sizing_inputs(node: &Node) -> Option<&'static [usize]> {
    static TABLE: LazyLock<HashMap<(&str, &str), &[usize]>> = LazyLock::new(|| {
        let entries = OPERATORS.iter();
        entries
            .flat_map(|&(domain, names, inputs)| names.split_whitespace().map(move |name| ((domain, name), inputs)))
            .collect()
    });
    TABLE.get(&(canonical(&node.domain), &*node.operator)).copied()
}

#[cfg(test)]
mod tests {
    use super::super::{
        notation::Case,
        onnx::{Abridged, Port, Tensor},
    };

    #[test]
    fn cost_follows_shapes_only_through_listed_operators_with_fixed_sizes() {
        for (graph, expected) in [
            ("x[N,4] w[4,3]; Relu(MatMul(x, w))", true),
            ("x[N,4]; Expand(x, Shape(x))", true),
            ("x[N,4]; Reshape(x, Concat<axis=0>(Slice(Shape(x), {0}, {1}), {2,2}))", true),
            ("x[N,4] n[2]; Expand(x, n)", false),
            ("x[N,4] n[2]; Reshape(x, Mul(n, Shape(x)))", false),
            ("x[N,4] n[2]; Expand(x, Shape(ConstantOfShape(n)))", false),
            ("x[N,4] n[1]; Slice(x, {0}, n)", false),
            ("x[N,4] n[]; Range(0, n, 1)", false),
            ("x[N,4]; Expand(x, Dropout(Shape(x)))", false),
            ("x[N,4]; NonZero(x)", false),
            ("x[N,4]; ms.Relu(x)", false),
            ("fn Relu (a: b = NonZero(a) -> b) x[N,4]; Relu(x)", false),
        ] {
            assert_eq!(Case::parse(graph).model.cost_follows_shapes(), expected, "{graph}");
        }
    }

    #[test]
    fn a_weight_that_a_request_may_replace_is_not_fixed() {
        let mut model = Case::parse("x[N,4] n[2]; Expand(x, n)").model;
        let graph = model.graph.as_mut().unwrap();
        graph.weights.push(Abridged(Tensor { name: "n".into(), ..Tensor::default() }));
        graph.inputs.push(Port { name: "n".into(), ..Port::default() });
        for (version, expected) in [(3, true), (4, false)] {
            model.format_version = version;
            assert_eq!(model.cost_follows_shapes(), expected);
        }
    }
}
