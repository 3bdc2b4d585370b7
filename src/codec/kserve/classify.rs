//! Triton's classification extension, which gives an output's top entries as text.

use bytes::Bytes;
use smallvec::smallvec;

use crate::base::{
    error::{Result, bail},
    tensor::{DType, Data, Tensor},
};

const MOST_CLASSES: usize = 1_000_000;

pub fn check_type(name: &str, dtype: DType) -> Result<()> {
    if matches!(dtype, DType::Bool | DType::F16 | DType::BF16 | DType::String | DType::Complex64 | DType::Complex128) {
        let dtype = dtype.kserve_name();
        bail!(
            InvalidInput,
            "class result not available for output '{name}' due to unsupported type '{dtype}'; fetch it whole"
        );
    }
    Ok(())
}

/// Returns the `wanted` largest entries of each item, as `value:index` or `value:index:label`.
/// Ties go to the lower index, and NaN comes last.
pub fn top(tensor: &Tensor, wanted: usize, is_batched: bool, labels: &[String]) -> Result<Tensor> {
    let dtype = tensor.dtype();
    let is_batched = is_batched && !tensor.shape().is_empty();
    let classes: usize = tensor.shape()[usize::from(is_batched)..].iter().product();
    if classes > MOST_CLASSES {
        bail!(
            InvalidInput,
            "classification output tensor too large: {classes} classes, over {MOST_CLASSES}; fetch it whole"
        );
    }
    let count = wanted.min(classes);
    let mut strings = Vec::new();
    for item in tensor.bytes().chunks_exact((classes * dtype.size()).max(1)) {
        let mut ranked: Vec<(i128, usize)> =
            item.chunks_exact(dtype.size()).map(|element| -rank(dtype, element)).zip(0..).collect();
        ranked.select_nth_unstable(count - 1);
        ranked[..count].sort_unstable();
        for &(rank, index) in &ranked[..count] {
            let value = dtype.decode(&item[index * dtype.size()..][..dtype.size()]);
            let mut text = match () {
                _ if !dtype.is_float() => format!("{}:{index}", -rank),
                _ if value.is_nan() => format!("nan:{index}"),
                _ => format!("{value:.6}:{index}"),
            };
            if let Some(label) = labels.get(index).filter(|label| !label.is_empty()) {
                text = format!("{text}:{label}");
            }
            strings.push(Bytes::from(text));
        }
    }
    let shape = if is_batched { smallvec![tensor.rows(), count] } else { smallvec![count] };
    Tensor::new(DType::String, shape, Data::Strings(strings))
}

/// Returns an integer that sorts as the element does. For an integer element it is the element itself.
fn rank(dtype: DType, element: &[u8]) -> i128 {
    let wide = || element.try_into().expect("eight bytes");
    match (dtype, dtype.decode(element)) {
        (DType::I64, _) => i64::from_le_bytes(wide()).into(),
        (DType::U64, _) => u64::from_le_bytes(wide()).into(),
        (_, value) if !dtype.is_float() => value as i128,
        (_, value) if value.is_nan() => -i128::from(u64::MAX),
        (_, value) => i128::from(value.abs().to_bits()) * if value < 0.0 { -1 } else { 1 },
    }
}
