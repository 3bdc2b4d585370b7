//! Finds the uses of Paddle's operators that the converter accepts but gets wrong, so that they can be refused.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use crate::base::proto::paddle_program::{Attribute, Block, Operand};

/// One use of an operator, from either form of program. A size of -1 is variable.
#[derive(Default)]
struct Operation<'a> {
    kind: &'a str,
    /// The shape of the operation's main input. `output` is that of its main output.
    input: Vec<i64>,
    output: Vec<i64>,
    /// The attributes that are whole numbers, lists of them, or switches.
    numbers: BTreeMap<&'a str, Vec<i64>>,
    strings: BTreeMap<&'a str, &'a str>,
}

/// An operator that would not give Paddle's answers once converted, as a clause that names it and says what to do.
pub type Mistranslation = String;

/// Returns the first mistranslation in a `__model__` or `.pdmodel` program.
pub fn check_blocks(blocks: &[Block]) -> Option<Mistranslation> {
    let variables = blocks.iter().flat_map(|block| &block.variables);
    let shapes: HashMap<&str, &[i64]> = variables
        .filter_map(|each| Some((each.name(), &each.r#type.as_ref()?.dense.as_ref()?.tensor.as_ref()?.dims[..])))
        .collect();
    let shape = |operands: &[Operand], slots: [&str; 2]| {
        let main = operands.iter().find(|operand| slots.contains(&operand.slot()));
        main.and_then(|main| Some(shapes.get(main.variables.first()?.as_str())?.to_vec())).unwrap_or_default()
    };
    let numbers = |each: &Attribute| {
        let narrow = each.numbers.iter().copied().chain(each.number).map(i64::from);
        narrow.chain(each.switch.map(i64::from)).collect()
    };
    blocks.iter().flat_map(|block| &block.operators).find_map(|operator| {
        let operation = Operation {
            kind: operator.r#type(),
            input: shape(&operator.inputs, ["X", "Input"]),
            output: shape(&operator.outputs, ["Out", "Output"]),
            numbers: operator.attributes.iter().map(|each| (each.name(), numbers(each))).collect(),
            strings: operator.attributes.iter().map(|each| (each.name(), each.word())).collect(),
        };
        operation.mistranslation()
    })
}

/// Returns the first mistranslation among the operations of a Paddle 3 program.
pub fn check_json(operations: &[Value]) -> Option<Mistranslation> {
    let mut all: Vec<&Value> = operations.iter().collect();
    let mut visited = 0;
    while let Some(&operation) = all.get(visited) {
        let blocks = items(&operation["regions"]).iter().flat_map(|region| items(&region["blocks"]));
        all.extend(blocks.flat_map(|block| items(&block["ops"])));
        visited += 1;
    }
    // Each value has a number, and is one output of one operation.
    let outputs = all.iter().flat_map(|&maker| items(&maker["O"]).iter().map(move |output| (maker, output)));
    let made: HashMap<i64, (&Value, &Value)> =
        outputs.filter_map(|(maker, output)| Some((output["%"].as_i64()?, (maker, output)))).collect();
    let shape = |output: &Value| json_numbers(&output["TT"]["D"][1]);
    all.iter().find_map(|json| {
        let source = |position: usize| made.get(&json["I"][position]["%"].as_i64()?);
        let mut operation = Operation {
            kind: json["#"].as_str()?.rsplit('.').next()?,
            input: source(0).map(|(_, output)| shape(output)).unwrap_or_default(),
            output: shape(&json["O"][0]),
            numbers: json_attributes(json).map(|(name, value)| (name, json_numbers(value))).collect(),
            strings: json_attributes(json).filter_map(|(name, value)| Some((name, value.as_str()?))).collect(),
        };
        // A pool's window is an attribute of its own, or else the constant that is its second input.
        let constant = source(1).and_then(|(maker, _)| json_attributes(maker).find(|each| each.0 == "value"));
        let window = operation.numbers.remove("kernel_size").or(constant.map(|(_, value)| json_numbers(value)));
        operation.numbers.extend(window.map(|window| ("ksize", window)));
        operation.mistranslation()
    })
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn json_attributes(operation: &Value) -> impl Iterator<Item = (&str, &Value)> {
    items(&operation["A"]).iter().filter_map(|each| Some((each["N"].as_str()?, &each["AT"]["D"])))
}

fn json_numbers(value: &Value) -> Vec<i64> {
    match value {
        Value::Array(all) => all.iter().flat_map(json_numbers).collect(),
        Value::Object(_) => json_numbers(&value["D"]),
        _ => value.as_i64().or(value.as_bool().map(i64::from)).into_iter().collect(),
    }
}

impl Operation<'_> {
    fn mistranslation(&self) -> Option<Mistranslation> {
        let is_pool = matches!(self.kind, "pool2d" | "pool3d" | "max_pool2d_with_index" | "max_pool3d_with_index");
        let is_sliding = is_pool && !self.is_on("adaptive") && !self.is_on("global_pooling");
        let problem = match self.kind {
            _ if is_pool && self.is_on("adaptive") && !self.has_even_windows() => {
                "whose adaptive windows the converter fixes at one size; export the model for an input that the pool's \
                 output size divides"
            }
            _ if is_sliding && self.is_on("ceil_mode") && self.may_pool_only_padding() => {
                "whose last window with `ceil_mode` the converter drops; export the model without `ceil_mode`"
            }
            "conv2d_transpose" | "conv3d_transpose" | "depthwise_conv2d_transpose"
                if self.strings.get("padding_algorithm") == Some(&"SAME") && !self.strides_divide_input() =>
            {
                "whose SAME padding converts only for sizes that the stride divides; export the model for such a size, \
                 or with explicit padding"
            }
            "roi_align" if !self.is_on("aligned") || self.input.first() != Some(&1) => {
                "which converts only with `aligned` and for a batch of one; export the model so"
            }
            "expand_as" | "expand_as_v2" if self.output.contains(&-1) => {
                "whose variable sizes the converter takes for constants; export the model with `expand` in its place"
            }
            "strided_slice"
                if self.list("strides").iter().zip(self.list("ends")).any(|pair| pair.0 < &0 && pair.1 == &-1) =>
            {
                "which the converter makes empty when it runs backwards; export the model with `flip` in its place"
            }
            "unsqueeze2" if !self.adds_axes_in_order() => {
                "whose axes the converter misplaces unless they ascend; export the model with one axis at a time"
            }
            _ => return None,
        };
        Some(format!("operator `{}`, {problem}", self.kind))
    }

    fn list(&self, name: &str) -> &[i64] {
        self.numbers.get(name).map_or(&[], Vec::as_slice)
    }

    fn is_on(&self, name: &str) -> bool {
        self.list(name) == [1]
    }

    /// Returns the input's sizes along the axes that a window moves on.
    fn sides(&self) -> &[i64] {
        let has_channels_last = self.strings.get("data_format").is_some_and(|format| format.ends_with('C'));
        let axes = if has_channels_last { 1..self.input.len().saturating_sub(1) } else { 2..self.input.len() };
        self.input.get(axes).unwrap_or(&[])
    }

    fn has_even_windows(&self) -> bool {
        self.input.iter().zip(&self.output).all(|(&size, &count)| count <= 1 || are_even_windows(size, count))
    }

    /// Returns whether the last window may start past the input. Paddle keeps such a window, and ONNX does not.
    fn may_pool_only_padding(&self) -> bool {
        let windows = self.list("ksize");
        let paddings = self.list("paddings");
        let per_axis = paddings.len() / windows.len().max(1);
        let is_explicit = self.strings.get("padding_algorithm").is_none_or(|word| *word == "EXPLICIT");
        let axes = self.sides().iter().zip(windows).zip(self.list("strides")).zip(paddings.chunks(per_axis.max(1)));
        is_explicit
            && axes.into_iter().any(|(((&size, &window), &stride), padding)| {
                let before = padding[0];
                let after = padding[padding.len() - 1];
                let last_start = (size + before + after - window + stride - 1) / stride.max(1) * stride;
                if size < 0 { after + stride > window } else { last_start >= size + before }
            })
    }

    fn strides_divide_input(&self) -> bool {
        let mut axes = self.sides().iter().zip(self.list("strides"));
        axes.all(|(&size, &stride)| stride <= 1 || (size > 0 && size % stride == 0))
    }

    /// Returns whether the new axes ascend. Paddle adds them in turn and ONNX all at once, which agree only then.
    fn adds_axes_in_order(&self) -> bool {
        let ranks = self.input.len() as i64 + 1..;
        let places = self.list("axes").iter().zip(ranks).map(|(&axis, rank)| if axis < 0 { axis + rank } else { axis });
        places.is_sorted_by(|a, b| a < b)
    }
}

/// Returns whether the `count` windows that adaptive pooling lays over `size` places have one width and one stride.
fn are_even_windows(size: i64, count: i64) -> bool {
    let stride = size / count;
    let width = size - (count - 1) * stride;
    let window = |index: i64| index * size / count..((index + 1) * size + count - 1) / count;
    stride > 0 && (0..count).all(|index| window(index) == (index * stride..index * stride + width))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_refused(kind: &str, [input, output]: [&[i64]; 2], numbers: &[(&str, &[i64])], padding: &str) -> bool {
        let numbers = numbers.iter().map(|(name, values)| (*name, values.to_vec())).collect();
        let strings = [("padding_algorithm", padding)].into();
        Operation { kind, input: input.into(), output: output.into(), numbers, strings }.mistranslation().is_some()
    }

    #[test]
    fn adaptive_pooling_needs_windows_of_one_size() {
        let refused = |side, count| {
            is_refused("pool2d", [&[-1, 4, side, side], &[-1, 4, count, count]], &[("adaptive", &[1])], "EXPLICIT")
        };
        assert_eq!([refused(-1, 1), refused(12, 3), refused(9, 2), refused(7, 7)], [false; 4]);
        assert_eq!([refused(-1, 2), refused(11, 3), refused(9, 6), refused(9, 12)], [true; 4]);
    }

    #[test]
    fn ceil_mode_is_refused_only_where_a_window_can_miss_the_input() {
        let refused = |side, window, padding| {
            let numbers: [(&str, &[i64]); 4] =
                [("ceil_mode", &[1]), ("ksize", &[window; 2]), ("strides", &[2, 2]), ("paddings", &[padding; 2])];
            is_refused("pool2d", [&[-1, 4, side, side], &[]], &numbers, "EXPLICIT")
        };
        assert_eq!([refused(-1, 3, 1), refused(-1, 2, 0), refused(8, 2, 1)], [false; 3]);
        assert_eq!([refused(-1, 2, 1), refused(9, 2, 1)], [true; 2]);
    }

    #[test]
    fn same_padding_of_a_transposed_convolution_needs_a_size_that_the_stride_divides() {
        let refused = |side, stride, padding| {
            is_refused("conv2d_transpose", [&[-1, 4, side, side], &[]], &[("strides", &[stride; 2])], padding)
        };
        assert_eq!([refused(8, 2, "SAME"), refused(-1, 1, "SAME"), refused(-1, 2, "EXPLICIT")], [false; 3]);
        assert_eq!([refused(9, 2, "SAME"), refused(-1, 2, "SAME")], [true; 2]);
    }

    #[test]
    fn new_axes_must_ascend() {
        let refused = |axes: &[i64]| is_refused("unsqueeze2", [&[-1, 4], &[]], &[("axes", axes)], "");
        assert_eq!([refused(&[1, 2]), refused(&[-1, -1]), refused(&[0, -1])], [false; 3]);
        assert_eq!([refused(&[-1, 1]), refused(&[1, 1])], [true; 2]);
    }
}
