//! Pixels and geometry for the image ops. Plain functions: no threads, models or requests.

mod bilinear;
pub mod ctc;
pub mod decode;
pub mod fit;
pub mod geometry;
pub mod lines;
pub mod normalise;
pub mod regions;

use crate::base::tensor::Tensor;

/// The elements of an FP32 tensor, which may lie at any alignment.
pub fn floats(tensor: &Tensor) -> &[[u8; 4]] {
    tensor.bytes().as_chunks().0
}
