//! Joins tensors along their rows lazily, so that the owner of the destination decides where the bytes are copied.

use bytes::{BufMut, Bytes};
use smallvec::SmallVec;

use super::{Buffer, DType, Data, Lod, Parts, Shape, Tensor};

pub struct Gather<'a> {
    parts: SmallVec<[&'a Tensor; 1]>,
    shape: Shape,
    /// The bytes of one element, which pad a part that has smaller inner dimensions.
    fill: &'a [u8],
    /// The shape to report for the joined elements, if it differs from `shape`.
    seen_as: Option<Shape>,
    /// Whether all the run's callers would rather have its outputs on the GPU. An engine is free to ignore that.
    pub prefers_device: bool,
}

impl<'a> Gather<'a> {
    /// Joins one or more tensors of one type and rank. Inner dimensions may differ only if `fill` is not empty.
    pub fn new(parts: impl IntoIterator<Item = &'a Tensor>, fill: &'a [u8]) -> Self {
        let parts: SmallVec<[&Tensor; 1]> = parts.into_iter().collect();
        let mut shape = parts[0].0.shape.clone();
        for part in &parts[1..] {
            assert!(part.0.dtype == parts[0].0.dtype && part.0.shape.len() == shape.len(), "unlike tensors joined");
            assert!(!fill.is_empty() || part.0.shape[1..] == shape[1..], "unlike shapes joined without padding");
            shape[0] += part.0.shape[0];
            shape.iter_mut().zip(&part.0.shape).skip(1).for_each(|(size, other)| *size = (*size).max(*other));
        }
        Self { parts, shape, fill, seen_as: None, prefers_device: false }
    }

    /// Joins the elements of tensors of one type and any shapes, in one dimension.
    pub fn ragged(parts: impl IntoIterator<Item = &'a Tensor>) -> Self {
        let parts: SmallVec<[&Tensor; 1]> = parts.into_iter().collect();
        let count = parts.iter().map(|part| part.0.data.elements(part.0.dtype)).sum();
        Self { parts, shape: Shape::from_slice(&[count]), fill: &[], seen_as: None, prefers_device: false }
    }

    /// Reports the joined elements in `shape`, which must hold the same number of elements. `None` changes nothing.
    pub fn seen_as(self, shape: Option<Shape>) -> Self {
        Self { seen_as: shape.or(self.seen_as), ..self }
    }

    /// Returns the joined tensors, one for each request.
    pub fn parts(&self) -> &[&'a Tensor] {
        &self.parts
    }

    /// Returns whether the joined elements are those of the parts, one after the other, with no padding between.
    pub fn is_unpadded(&self) -> bool {
        self.parts.iter().map(|part| part.0.data.memory()).sum::<usize>() == self.byte_len()
    }

    pub fn is_absent(&self) -> bool {
        self.parts[0].is_absent()
    }

    pub fn single(tensor: &'a Tensor) -> Self {
        Self {
            parts: SmallVec::from_buf([tensor]),
            shape: Shape::from_slice(&tensor.0.shape),
            fill: &[],
            seen_as: None,
            prefers_device: false,
        }
    }

    /// Returns a copy that borrows the same tensors for a shorter time.
    pub fn view(&self) -> Gather<'_> {
        let shape = self.shape.clone();
        let seen_as = self.seen_as.clone();
        let prefers_device = self.prefers_device;
        Gather { parts: self.parts.iter().copied().collect(), shape, fill: self.fill, seen_as, prefers_device }
    }

    pub fn dtype(&self) -> DType {
        self.parts[0].0.dtype
    }

    pub fn shape(&self) -> &[usize] {
        self.seen_as.as_ref().unwrap_or(&self.shape)
    }

    pub fn lod(&self) -> Lod {
        let mut lod = self.parts[0].0.lod.clone();
        self.parts[1..].iter().for_each(|part| lod.append(&part.0.lod));
        lod
    }

    pub fn byte_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype().size()
    }

    pub fn strings(&self) -> impl Iterator<Item = &'a Bytes> {
        self.parts.iter().flat_map(|part| part.strings())
    }

    /// Writes [`byte_len`](Self::byte_len) bytes; `out` may be a slice of the engine's own memory.
    pub fn write_to(&self, out: &mut impl BufMut) {
        for part in &self.parts {
            if self.parts.len() == 1 || self.fill.is_empty() || part.0.shape[1..] == self.shape[1..] {
                out.put_slice(part.bytes());
            } else {
                let row = part.bytes().len() / part.0.shape[0].max(1);
                for index in 0..part.0.shape[0] {
                    self.write_padded(&part.bytes()[index * row..][..row], &part.0.shape[1..], &self.shape[1..], out);
                }
            }
        }
    }

    fn write_padded(&self, bytes: &[u8], shape: &[usize], padded: &[usize], out: &mut impl BufMut) {
        if shape[1..] == padded[1..] {
            out.put_slice(bytes);
        } else {
            let step = bytes.len() / shape[0].max(1);
            for index in 0..shape[0] {
                self.write_padded(&bytes[index * step..][..step], &shape[1..], &padded[1..], out);
            }
        }
        for _ in 0..(padded[0] - shape[0]) * padded[1..].iter().product::<usize>() {
            out.put_slice(self.fill);
        }
    }

    /// Returns the elements at an address aligned for their type. A single part that is aligned is not copied.
    pub fn aligned_bytes(&self) -> Bytes {
        let alignment = self.dtype().size().max(1);
        if let [only] = self.parts[..]
            && only.bytes().as_ptr().align_offset(alignment) == 0
        {
            return only.bytes().clone();
        }
        let mut buffer = Buffer::with_capacity(self.byte_len() + alignment);
        let skipped = buffer.as_ptr().align_offset(alignment);
        buffer.resize(skipped, 0);
        self.write_to(&mut *buffer);
        buffer.freeze().slice(skipped..)
    }

    pub fn to_tensor(&self) -> Tensor {
        let data = match self.dtype() {
            DType::String => Data::Strings(self.strings().cloned().collect()),
            _ => Data::Dense(self.aligned_bytes()),
        };
        Tensor::of(Parts { dtype: self.dtype(), shape: self.shape().into(), data, lod: self.lod() })
    }

    /// Joins the parts like [`to_tensor`](Self::to_tensor), but never copies a single part, even to align it.
    pub fn to_view(&self) -> Tensor {
        if let [only] = self.parts[..] {
            Tensor::of(Parts { shape: self.shape().into(), ..Parts::clone(&only.0) })
        } else {
            self.to_tensor()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pads_every_inner_dimension_and_crops_back() {
        let small = Tensor::from_values(DType::I32, &[1, 1, 2], [1.0, 2.0]);
        let large = Tensor::from_values(DType::I32, &[1, 2, 3], [3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
        let joined = Gather::new([&small, &large], &DType::I32.encode(9.0)).to_tensor();
        assert_eq!(joined.values().collect::<Vec<_>>(), [1., 2., 9., 9., 9., 9., 3., 4., 5., 6., 7., 8.]);
        assert_eq!(joined.slice_items(0..1).slice_axis(1, 0..1).slice_axis(2, 0..2), small);
    }

    #[test]
    fn copies_only_what_is_misaligned() {
        let bytes = Tensor::from_values(DType::F32, &[3], [1.0, 2.0, 3.0]).bytes().clone();
        for start in 0..4 {
            let view = bytes.slice(start..start + 8);
            let tensor = Tensor::new(DType::F32, [2][..].into(), Data::Dense(view.clone())).unwrap();
            let aligned = Gather::single(&tensor).aligned_bytes();
            assert_eq!((&aligned, aligned.as_ptr().align_offset(4)), (&view, 0));
            assert_eq!(aligned.as_ptr() == view.as_ptr(), view.as_ptr().align_offset(4) == 0);
        }
    }
}
