use bytes::Bytes;

use super::Error;
use crate::base::{
    error::error,
    tensor::{self, DType, Data, Lod},
};

/// A number type that a tensor can hold. Tensors of other types are made and read as bytes.
pub trait Element: sealed::Plain {}

mod sealed {
    /// A type with no padding, for which any bits are a value.
    pub trait Plain: Copy + Send + 'static {
        const DTYPE: crate::DType;
    }
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),+) => {$(
        impl sealed::Plain for $type {
            const DTYPE: DType = DType::$dtype;
        }
        impl Element for $type {}
    )+};
}

elements!(u8: U8, i8: I8, u16: U16, i16: I16, u32: U32, i32: I32, u64: U64, i64: I64, f32: F32, f64: F64);

struct Values<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Values<T> {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: an element has no padding, and bytes need no alignment.
        unsafe { self.0.align_to().1 }
    }
}

/// Elements in row-major order, with a shape and perhaps LoD offsets. A clone shares the elements.
///
/// ```
/// let words = oarlock::Tensor::new(&[3, 1], vec![7_i64, 8, 9])?.with_lod(vec![vec![0, 2, 3]])?;
/// assert_eq!(words.values::<i64>()?, [7, 8, 9]);
/// assert!(words.values::<f32>().is_err());
/// # Ok::<(), oarlock::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor(pub(super) tensor::Tensor);

impl Tensor {
    pub(super) fn wrap(tensor: tensor::Tensor) -> Self {
        Self(tensor.aligned())
    }

    fn of(dtype: DType, shape: &[usize], data: Data) -> Result<Self, Error> {
        tensor::Tensor::new(dtype, shape.into(), data).map(Self::wrap).map_err(Error)
    }

    /// Takes over `values` without a copy. They must fill `shape`.
    pub fn new<T: Element>(shape: &[usize], values: Vec<T>) -> Result<Self, Error> {
        Self::of(T::DTYPE, shape, Data::Dense(Bytes::from_owner(Values(values))))
    }

    /// Makes a tensor from little-endian elements of any type but [`DType::String`].
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Result<Self, Error> {
        if dtype == DType::String {
            return Err(Error(error!(
                InvalidArgument,
                "strings have no form as plain bytes; use Tensor::from_strings"
            )));
        }
        Self::of(dtype, shape, Data::Dense(bytes.into()))
    }

    /// Makes a tensor of strings, which may hold any bytes.
    pub fn from_strings(shape: &[usize], strings: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Result<Self, Error> {
        Self::of(DType::String, shape, Data::Strings(strings.into_iter().map(|string| string.into().into()).collect()))
    }

    /// Groups the rows into sequences. `levels` is outermost first. Each level's offsets start at 0 and index the next
    /// level, or the rows for the last level.
    pub fn with_lod(self, levels: Vec<Vec<usize>>) -> Result<Self, Error> {
        self.0.with_lod(Lod::new(levels)).map(Self).map_err(Error)
    }

    /// Returns the type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// Returns the size of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// Returns the levels of offsets, outermost first.
    pub fn lod(&self) -> impl ExactSizeIterator<Item = &[usize]> {
        self.0.lod().levels().iter().map(Vec::as_slice)
    }

    /// Returns the elements, or an error if they are not of type `T`.
    pub fn values<T: Element>(&self) -> Result<&[T], Error> {
        if self.dtype() != T::DTYPE {
            return Err(Error(error!(InvalidArgument, "the tensor holds {}, not {}", self.dtype(), T::DTYPE)));
        }
        // SAFETY: any bits are an element. `wrap` has aligned them, so none is left out.
        Ok(unsafe { self.0.bytes().align_to().1 })
    }

    /// Returns the bytes of the elements. They are empty for a string tensor.
    pub fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// Returns the elements of a string tensor. They are empty for any other type.
    pub fn strings(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.0.strings().iter().map(AsRef::as_ref)
    }
}

/// A description of a tensor that an [`Op`](crate::Op) takes or gives.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    name: String,
    dtype: DType,
    shape: Option<Vec<i64>>,
    lod_levels: usize,
}

impl TensorInfo {
    /// Describes a tensor of any shape, without LoD offsets.
    pub fn new(name: &str, dtype: DType) -> Self {
        Self { name: name.into(), dtype, shape: None, lod_levels: 0 }
    }

    /// Allows only this shape, in which -1 is a size that may vary.
    #[must_use]
    pub fn shape(self, shape: &[i64]) -> Self {
        Self { shape: Some(shape.into()), ..self }
    }

    /// Requires this many levels of LoD offsets. An op sees no offsets that it has not declared.
    #[must_use]
    pub fn lod_levels(self, lod_levels: usize) -> Self {
        Self { lod_levels, ..self }
    }

    pub(super) fn check(self) -> crate::base::error::Result<tensor::TensorInfo> {
        tensor::TensorInfo::declare(&self.name, self.dtype, self.shape.as_deref(), self.lod_levels)
    }
}
