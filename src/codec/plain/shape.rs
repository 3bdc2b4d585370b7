//! Completes the shape of a value whose sender left out dimensions that its input has.

use crate::base::{
    error::{Result, bail},
    tensor::{Shape, TensorInfo},
};

/// Adds the dimensions that make `shape` fit the input. If none do, it returns `shape` unchanged.
pub fn completed(shape: &[usize], info: &TensorInfo) -> Result<Shape> {
    if shape.is_empty() {
        return Ok(Shape::from_elem(1, info.dims.as_ref().map_or(1, Vec::len)));
    }
    if info.fits(shape) {
        return Ok(shape.into());
    }
    let is_empty = shape.ends_with(&[0]);
    let with_ones = |parts: [&[usize]; 2]| Some(Shape::from(parts.concat())).filter(|each| info.fits(each));
    // No 1 is appended after an empty axis, since no element shows that size and it would be a guess.
    let fitting = of_empty_lists(shape, info)
        .or_else(|| with_ones([&[1], shape]))
        .or_else(|| with_ones([shape, &[1]]).filter(|_| !is_empty));
    if let Some(fitting) = fitting {
        return Ok(fitting);
    }
    if is_empty && info.dims.as_ref().is_some_and(|dims| dims.iter().skip(shape.len()).any(Option::is_none)) {
        bail!(
            InvalidInput,
            r#"empty lists of shape {shape:?} do not show the other sizes of {}; send {{"type": "{}", "shape": [...], "data": ""}}"#,
            info.shape_text(),
            info.dtype.numpy_name()
        );
    }
    Ok(shape.into())
}

/// Completes a shape that ends in 0 with the input's later sizes, if all are fixed. Nested lists cannot show them.
pub fn of_empty_lists(shape: &[usize], info: &TensorInfo) -> Option<Shape> {
    let dims = info.dims.as_ref().filter(|_| shape.ends_with(&[0]))?;
    let filled = |front: &[usize]| {
        let behind = dims.get(front.len() + shape.len()..)?.iter().copied();
        front.iter().chain(shape).copied().map(Some).chain(behind).collect::<Option<Shape>>()
    };
    [&[][..], &[1]].into_iter().filter_map(filled).find(|each| info.fits(each))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::tensor::DType;

    fn complete(shape: &[usize], dims: &[i64]) -> Option<Vec<usize>> {
        completed(shape, &TensorInfo::declare("x", DType::F32, Some(dims), 0).unwrap()).ok().map(Shape::into_vec)
    }

    #[test]
    fn sizes_behind_an_empty_axis_are_the_inputs() {
        assert_eq!(complete(&[1, 2, 0], &[-1, 2, -1, 4]), Some(vec![1, 2, 0, 4]));
        assert_eq!(complete(&[2, 0], &[-1, 2, -1, 4]), Some(vec![1, 2, 0, 4]));
        assert_eq!(complete(&[0], &[-1, 3, 4]), Some(vec![0, 3, 4]));
        assert_eq!(complete(&[0], &[-1, -1]), Some(vec![1, 0]));
        assert_eq!(complete(&[1, 2, 0], &[-1, 2, -1, -1]), None);
    }
}
