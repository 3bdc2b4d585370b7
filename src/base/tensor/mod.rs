//! Tensors as reference-counted views: cloning and slicing one copies no elements.

pub mod buffer;
mod device;
mod dtype;
mod gather;
mod lod;
mod signature;

use std::{ops::Range, sync::Arc};

use bytes::{Buf, Bytes};

pub use self::{
    buffer::Buffer,
    device::{DeviceBytes, DeviceMemory},
    dtype::DType,
    gather::Gather,
    lod::Lod,
    signature::{Leeway, Signature, TensorInfo},
};
use crate::base::error::{Result, bail, error};

#[cfg(target_endian = "big")]
compile_error!("tensor bytes go between the wire and the engine unchanged, which needs a little-endian machine");
#[cfg(not(target_pointer_width = "64"))]
compile_error!("shapes go to engines and to C unchanged, which needs a 64-bit machine");

pub type Name = smol_str::SmolStr;
pub type Shape = smallvec::SmallVec<[usize; 4]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Data {
    /// Little-endian elements in row-major order, at any alignment.
    Dense(Bytes),
    Strings(Vec<Bytes>),
    /// The same as `Dense`, on a GPU.
    Device(DeviceBytes),
}

/// A tensor whose data fills its shape, unless it is [absent](Self::absent). Its offsets always cover its rows.
///
/// It is one pointer, since a request moves each of its tensors a dozen times. Moving the parts costs more than sharing them.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor(Arc<Parts>);

#[derive(Clone, Debug, PartialEq)]
struct Parts {
    dtype: DType,
    shape: Shape,
    data: Data,
    lod: Lod,
}

impl Data {
    /// Returns the number of whole elements of `dtype`.
    pub fn elements(&self, dtype: DType) -> usize {
        match self {
            Self::Dense(bytes) => bytes.len() / dtype.size().max(1),
            Self::Strings(strings) => strings.len(),
            Self::Device(bytes) => bytes.size() / dtype.size().max(1),
        }
    }

    /// Unpacks at most `most` strings from KServe's format, in which each follows its length in four bytes.
    pub fn unpack_strings(mut bytes: Bytes, most: usize) -> Result<Self> {
        let mut strings = Vec::new();
        while !bytes.is_empty() {
            let length =
                bytes.try_get_u32_le().ok().map(|length| length as usize).filter(|&length| length <= bytes.len());
            let Some(length) = length else {
                bail!(
                    InvalidInput,
                    "string {} is cut short; each is a 4-byte length and then its bytes",
                    strings.len()
                );
            };
            if strings.len() == most {
                bail!(InvalidInput, "there are more than the {most} strings that the shape has room for");
            }
            strings.push(bytes.split_to(length));
        }
        Ok(Self::Strings(strings))
    }

    /// Returns dense bytes unchanged, and strings in the format that [`unpack_strings`](Self::unpack_strings) reads.
    pub fn packed(&self) -> Bytes {
        let strings = match self {
            Self::Dense(bytes) => return bytes.clone(),
            Self::Device(bytes) => return bytes.bytes().clone(),
            Self::Strings(strings) => strings,
        };
        let mut out = Buffer::with_capacity(self.packed_size());
        for string in strings {
            out.extend_from_slice(&(string.len() as u32).to_le_bytes());
            out.extend_from_slice(string);
        }
        out.freeze()
    }

    /// Returns the length of what [`packed`](Self::packed) returns.
    pub fn packed_size(&self) -> usize {
        if let Self::Strings(strings) = self {
            strings.iter().map(|string| 4 + string.len()).sum()
        } else {
            self.memory()
        }
    }

    pub fn memory(&self) -> usize {
        match self {
            Self::Dense(bytes) => bytes.len(),
            Self::Device(bytes) => bytes.size(),
            Self::Strings(strings) => strings.iter().map(|string| string.len() + size_of::<Bytes>()).sum(),
        }
    }

    /// Copies data that is on a GPU to the host, and waits for that.
    pub fn download(&mut self) -> Result<()> {
        if let Self::Device(bytes) = self {
            *self = Self::Dense(bytes.download()?.clone());
        }
        Ok(())
    }

    /// Returns a copy that keeps no larger buffer alive.
    pub fn detached(&self) -> Self {
        match self {
            Self::Dense(bytes) => Self::Dense(Bytes::copy_from_slice(bytes)),
            Self::Device(bytes) => Self::Dense(bytes.bytes().clone()),
            Self::Strings(strings) => Self::Strings(strings.iter().map(|each| Bytes::copy_from_slice(each)).collect()),
        }
    }
}

/// Returns the number of elements in `shape`, or `None` if its non-zero dimensions multiply to more than 2^48.
pub fn element_count(shape: &[usize]) -> Option<usize> {
    const MOST: usize = 1 << 48;
    let product = shape.iter().try_fold(1_usize, |product, &size| product.checked_mul(size.max(1)))?;
    (product <= MOST).then_some(if shape.contains(&0) { 0 } else { product })
}

/// Converts signed sizes to a shape. Returns `None` if a size is negative.
pub fn shape_from(sizes: &[i64]) -> Option<Shape> {
    let mut shape = Shape::new();
    for &size in sizes {
        shape.push(size.try_into().ok()?);
    }
    Some(shape)
}

pub fn checked_count(shape: &[usize]) -> Result<usize> {
    element_count(shape)
        .ok_or_else(|| error!(InvalidInput, "shape {shape:?} overflows: its dimensions multiply to more than 2^48"))
}

/// Checks that `came` elements fill `shape` exactly.
pub fn check_count(dtype: DType, shape: &[usize], came: usize) -> Result<()> {
    let expected = checked_count(shape)?;
    if came != expected {
        bail!(InvalidInput, "shape {shape:?} needs {expected} {dtype} values, but {came} came");
    }
    Ok(())
}

/// Checks that `came` bytes of a dense type fill `shape` exactly.
pub fn check_size(dtype: DType, shape: &[usize], came: usize) -> Result<()> {
    if element_count(shape).is_some_and(|count| count * dtype.size() == came) {
        return Ok(());
    }
    if !came.is_multiple_of(dtype.size()) {
        let needed = checked_count(shape)? * dtype.size();
        bail!(InvalidInput, "shape {shape:?} needs {needed} bytes of {dtype}, but {came} came");
    }
    check_count(dtype, shape, came / dtype.size())
}

impl Tensor {
    /// The bytes that a tensor takes besides its elements.
    pub const OVERHEAD: usize = size_of::<Self>() + size_of::<(Parts, [usize; 2])>();

    fn of(parts: Parts) -> Self {
        Self(Arc::new(parts))
    }

    pub fn new(dtype: DType, shape: Shape, data: Data) -> Result<Self> {
        assert_eq!(dtype == DType::String, matches!(data, Data::Strings(_)), "data does not suit the type");
        match &data {
            Data::Dense(bytes) => check_size(dtype, &shape, bytes.len())?,
            Data::Device(bytes) => check_size(dtype, &shape, bytes.size())?,
            Data::Strings(strings) => check_count(dtype, &shape, strings.len())?,
        }
        Ok(Self::of(Parts { dtype, shape, data, lod: Lod::default() }))
    }

    /// Returns the placeholder for an optional input that was not sent, or for an output that was not made.
    pub fn absent() -> Self {
        Self::of(Parts { dtype: DType::U8, shape: Shape::new(), data: Data::Dense(Bytes::new()), lod: Lod::default() })
    }

    pub fn is_absent(&self) -> bool {
        self.0.shape.is_empty() && self.0.data.elements(self.0.dtype) == 0
    }

    /// Returns the same elements in `shape`, without offsets, or `None` if they do not fill it.
    pub fn reshaped(self, shape: Shape) -> Option<Self> {
        Self::new(self.0.dtype, shape, Arc::unwrap_or_clone(self.0).data).ok()
    }

    /// Returns a tensor of `shape` that views the elements from `start` on.
    pub fn slice_elements(&self, start: usize, shape: &[usize]) -> Self {
        let data = self.slice_data(start..start + shape.iter().product::<usize>());
        Self::of(Parts { dtype: self.0.dtype, shape: shape.into(), data, lod: Lod::default() })
    }

    fn slice_data(&self, Range { start, end }: Range<usize>) -> Data {
        match &self.0.data {
            Data::Dense(bytes) => Data::Dense(bytes.slice(start * self.0.dtype.size()..end * self.0.dtype.size())),
            Data::Device(bytes) => Data::Device(bytes.slice(start * self.0.dtype.size()..end * self.0.dtype.size())),
            Data::Strings(strings) => Data::Strings(strings[start..end].to_vec()),
        }
    }

    /// Fills `shape` from `values`, which must have enough. A string tensor gets their decimal text.
    pub fn from_values(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = f64>) -> Self {
        let values = values.into_iter().take(shape.iter().product());
        let data = match dtype {
            DType::String => Data::Strings(values.map(|value| value.to_string().into()).collect()),
            _ => Data::Dense(values.flat_map(|value| dtype.encode(value)).collect()),
        };
        Self::new(dtype, shape.into(), data).expect("enough values for the shape")
    }

    pub fn with_lod(mut self, lod: Lod) -> Result<Self> {
        if !lod.is_empty() && self.0.shape.is_empty() {
            bail!(InvalidInput, "a scalar has no rows for its lod to group; give it a shape");
        }
        lod.check(self.rows())?;
        Arc::make_mut(&mut self.0).lod = lod;
        Ok(self)
    }

    pub fn take_lod(&mut self) -> Lod {
        if self.0.lod.is_empty() { Lod::default() } else { std::mem::take(&mut Arc::make_mut(&mut self.0).lod) }
    }

    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    pub fn lod(&self) -> &Lod {
        &self.0.lod
    }

    pub fn data(&self) -> &Data {
        &self.0.data
    }

    /// Returns the bytes of the elements, on the host. They are empty for a string tensor.
    pub fn bytes(&self) -> &Bytes {
        static EMPTY: Bytes = Bytes::new();
        match &self.0.data {
            Data::Dense(bytes) => bytes,
            Data::Device(bytes) => bytes.bytes(),
            Data::Strings(_) => &EMPTY,
        }
    }

    /// Returns the bytes of the elements if they are on a GPU.
    pub fn on_device(&self) -> Option<&DeviceBytes> {
        if let Data::Device(bytes) = &self.0.data { Some(bytes) } else { None }
    }

    /// Returns the tensor with the same elements in another place.
    pub fn moved_to(&self, bytes: DeviceBytes) -> Self {
        assert_eq!(bytes.size(), self.0.data.memory(), "the same elements take the same room");
        Self::of(Parts {
            dtype: self.0.dtype,
            shape: self.0.shape.clone(),
            data: Data::Device(bytes),
            lod: self.0.lod.clone(),
        })
    }

    /// Returns the elements of a string tensor. They are empty for any other type.
    pub fn strings(&self) -> &[Bytes] {
        if let Data::Strings(strings) = &self.0.data { strings } else { &[] }
    }

    /// Returns the elements as numbers. It is too slow for the request path.
    pub fn values(&self) -> impl Iterator<Item = f64> {
        self.bytes().chunks_exact(self.0.dtype.size().max(1)).map(|element| self.0.dtype.decode(element))
    }

    /// Returns the size of the first dimension, or 0 for a scalar, which cannot be sliced.
    pub fn rows(&self) -> usize {
        self.0.shape.first().copied().unwrap_or(0)
    }

    /// Returns the number of batch items: outer sequences if the tensor has offsets, and otherwise rows.
    pub fn items(&self) -> usize {
        self.0.lod.levels().first().map_or(self.rows(), |outer| outer.len() - 1)
    }

    pub fn slice_items(&self, items: Range<usize>) -> Self {
        let (lod, rows) = self.0.lod.slice(items);
        let per_row: usize = self.0.shape[1..].iter().product();
        let data = self.slice_data(rows.start * per_row..rows.end * per_row);
        let mut shape = self.0.shape.clone();
        shape[0] = rows.len();
        Self::of(Parts { dtype: self.0.dtype, shape, data, lod })
    }

    /// Keeps the range `places` of one axis. The result is a view for the first axis, and a copy for any other.
    pub fn slice_axis(self, axis: usize, places: Range<usize>) -> Self {
        if places.len() == self.0.shape[axis] {
            return self;
        }
        if axis == 0 {
            return self.slice_items(places);
        }
        let inner: usize = self.0.shape[axis + 1..].iter().product();
        let whole = (self.0.shape[axis] * inner).max(1);
        let kept = places.start * inner..places.end * inner;
        let data = match &self.0.data {
            Data::Strings(strings) => {
                Data::Strings(strings.chunks(whole).flat_map(|run| &run[kept.clone()]).cloned().collect())
            }
            Data::Dense(_) | Data::Device(_) => {
                let bytes = self.bytes();
                let mut out = Buffer::with_capacity(bytes.len() / whole * kept.len());
                let element = self.0.dtype.size();
                let kept = kept.start * element..kept.end * element;
                bytes.chunks(whole * element).for_each(|run| out.extend_from_slice(&run[kept.clone()]));
                Data::Dense(out.freeze())
            }
        };
        let mut shape = self.0.shape.clone();
        shape[axis] = places.len();
        Self::of(Parts { dtype: self.0.dtype, shape, data, lod: self.0.lod.clone() })
    }

    /// Joins one or more tensors along an axis. Returns `None` if their other dimensions differ.
    pub fn join_along(axis: usize, parts: &[&Self]) -> Option<Self> {
        let mut shape = parts[0].0.shape.clone();
        let (leading, trailing) = shape.get(..axis).zip(shape.get(axis + 1..))?;
        if parts
            .iter()
            .any(|part| part.0.shape.get(..axis).zip(part.0.shape.get(axis + 1..)) != Some((leading, trailing)))
        {
            return None;
        }
        if axis == 0 {
            return Some(Gather::new(parts.iter().copied(), &[]).to_tensor());
        }
        let lines: usize = leading.iter().product();
        let line = |part: &Self, line: usize| {
            let length = part.0.shape[axis..].iter().product();
            part.slice_elements(line * length, &[length])
        };
        let stretches: Vec<Self> = (0..lines).flat_map(|at| parts.iter().map(move |part| line(part, at))).collect();
        shape[axis] = parts.iter().map(|part| part.0.shape[axis]).sum();
        let joined = if stretches.is_empty() { parts[0].clone() } else { Gather::new(&stretches, &[]).to_tensor() };
        joined.reshaped(shape)
    }

    /// Returns the tensor, copied if its elements are not aligned for their type.
    pub fn aligned(self) -> Self {
        match &self.0.data {
            Data::Dense(bytes) if !bytes.is_empty() && bytes.as_ptr().align_offset(self.0.dtype.size()) != 0 => {
                Gather::single(&self).to_tensor()
            }
            _ => self,
        }
    }

    /// Returns whether the elements start inside `other`'s, in the host's memory.
    pub fn shares_memory_with(&self, other: &Self) -> bool {
        matches!((&self.0.data, &other.0.data), (Data::Dense(own), Data::Dense(all)) if all.as_ptr_range().contains(&own.as_ptr()))
    }

    /// Returns a copy that keeps no larger buffer alive.
    pub fn detached(&self) -> Self {
        Self::of(Parts {
            dtype: self.0.dtype,
            shape: self.0.shape.clone(),
            data: self.0.data.detached(),
            lod: self.0.lod.clone(),
        })
    }
}
