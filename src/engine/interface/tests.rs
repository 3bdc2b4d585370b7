//! What a config that disagrees with its model is told.

use super::validate;
use crate::{
    base::tensor::{DType, Signature, TensorInfo},
    config::{
        tests::assert_says,
        triton::tests::{config, read},
    },
};

/// Holds a config against a model from `x` to `y`, which are FP32 and have these dimensions.
fn disagreement(config: &str, dims: &[i64]) -> String {
    let side = |name| vec![TensorInfo::declare(name, DType::F32, Some(dims), 0).unwrap()];
    let real = Signature { inputs: side("x"), outputs: side("y") };
    let entry = read(config).unwrap();
    let declared = entry.models[0].interface.as_ref().unwrap();
    let outcome = validate::complete(declared, &real).and_then(|spec| validate::check(&spec, &real));
    outcome.err().map(|error| error.message).unwrap_or_default()
}

#[test]
fn a_disagreement_is_told_the_edit_that_mends_it() {
    let plain = |max_batch, dims| config(max_batch, dims, [""; 3]);
    let input_with = |more| config(8, "[-1]", [more, "", ""]);
    assert_eq!(disagreement(&plain(8, "[3]"), &[-1, 3]), "");
    #[rustfmt::skip]
    let cases: [(_, &[i64], _); 7] = [
        (plain(8, "[3]"), &[1, 3], "is [1, 3] in the model, but [-1, 3] in the config, where `max_batch_size` is 8; \
            the model's first dimension cannot vary, so write `max_batch_size: 0` and `dims: [1, 3]`"),
        (plain(0, "[3]"), &[-1, 3], "set `max_batch_size` above 0, or write `dims: [-1, 3]`"),
        (plain(8, "[1]"), &[-1], "write `dims: [1] reshape { shape: [] }`"),
        (input_with("").replace("FP32", "INT32"), &[-1, -1], "write `data_type: TYPE_FP32`"),
        (input_with("").replace("\"x\"", "\"w\""), &[-1, -1], r#"no input "w"; its inputs are "x" FP32 [-1, -1]"#),
        (input_with("optional: true"), &[-1, -1], "remove `optional: true`"),
        (input_with("allow_ragged_batch: true"), &[-1, -1], "reaches the model as [-1]"),
    ];
    for (text, dims, words) in cases {
        assert_says(&disagreement(&text, dims), words);
    }
}
