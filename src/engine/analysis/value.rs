//! Represents what the analysis knows of one tensor.
//!
//! A tensor depends on the rows only if exactly one of its dimensions [has rows](Size::has_rows). That axis is then
//! laid out as `outer` × rows × the rest, and each row's part of the tensor is what the row would give alone.

use std::rc::Rc;

use super::{
    Finding,
    onnx::{self, MOST_ELEMENTS, element_type},
    size::{Sign, Size, Symbols},
};

pub type Dims = Vec<Size>;
/// An element of a small tensor. It is `None` if it depends on the number of rows in a way that is not tracked.
pub type Element = Option<Size>;
/// A tensor, or why the rows cannot be followed into it.
pub type Known = Result<Rc<Value>, Rc<Finding>>;

/// The highest rank that is analysed. No exporter comes near it, and it bounds the work for each node.
pub const MOST_AXES: usize = 32;

#[derive(Clone, Debug)]
pub struct Value {
    /// The dimensions, or `None` if even the rank is unknown. Only a tensor without rows may have an unknown rank.
    pub dims: Option<Dims>,
    /// The number of times that the row axis runs through all the rows. It is 1 unless the rows are interleaved.
    pub outer: Size,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub enum Content {
    /// Nothing is known of the values, except that they do not depend on the batch.
    Data,
    /// The elements of a small tensor without rows, such as a shape. Arithmetic on them is tracked only for integers.
    Listed { elements: Vec<Element>, is_integer: bool },
    /// Each element is its row's place in the batch times `stride`, plus a number from 0 to just under `below`.
    Indices { stride: Size, below: Size },
    /// The last axis holds coordinates, of which the one at `place` is the row's place in the batch.
    Coordinates { place: usize },
    /// The values depend on the batch, though the shape is still known.
    Mixed(Rc<Finding>),
    /// An optional input that is not given.
    Absent,
}

impl From<Dims> for Value {
    fn from(dims: Dims) -> Self {
        Self { dims: Some(dims), ..Self::unranked() }
    }
}

impl Value {
    /// Returns a tensor without rows, of which nothing else is known.
    pub fn unranked() -> Self {
        Self { dims: None, outer: 1.into(), content: Content::Data }
    }

    pub fn with(self, content: Content) -> Self {
        Self { content, ..self }
    }

    pub fn listed(dims: Dims, elements: Vec<Element>, is_integer: bool) -> Self {
        Self::from(dims).with(Content::Listed { elements, is_integer })
    }

    pub fn of_sizes(dims: &[i64]) -> Self {
        dims.iter().map(|&size| size.into()).collect::<Dims>().into()
    }

    pub fn of_integers(dims: &[i64], values: impl Iterator<Item = i64>) -> Self {
        Self::of_sizes(dims).listing(values.map(|value| Some(value.into())), true)
    }

    pub fn of_floats(dims: &[i64], values: impl Iterator<Item = f32>, symbols: &Symbols) -> Self {
        let is_whole = |value: f32| value.fract() == 0.0 && value.abs() < 1e6;
        let element = |value| Some(if is_whole(value) { (value as i64).into() } else { symbols.fresh(Sign::Any) });
        Self::of_sizes(dims).listing(values.map(element), false)
    }

    pub fn of_weight(tensor: &onnx::Tensor, symbols: &Symbols) -> Self {
        let onnx::Tensor { dims, raw, .. } = tensor;
        let narrow = tensor.int32s.iter().map(|&value| value.into());
        match tensor.element_type {
            _ if tensor.location != 0 => Self::of_sizes(dims),
            element_type::INT64 => {
                let stored = raw.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes));
                Self::of_integers(dims, stored.chain(tensor.int64s.iter().copied()))
            }
            element_type::INT32 => {
                let stored = raw.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into());
                Self::of_integers(dims, stored.chain(narrow))
            }
            element_type::BOOL => {
                let stored = raw.iter().map(|&byte| byte.into());
                Self::of_integers(dims, stored.chain(narrow).map(|value| (value != 0).into()))
            }
            element_type::FLOAT => {
                let stored = raw.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
                Self::of_floats(dims, stored.chain(tensor.floats.iter().copied()), symbols)
            }
            _ => Self::of_sizes(dims),
        }
    }

    /// Keeps the elements if the tensor is small and they are all there.
    fn listing(self, elements: impl Iterator<Item = Element>, is_integer: bool) -> Self {
        let Some(count) = self.count() else { return self };
        let elements: Vec<Element> = elements.take(count + 1).collect();
        if elements.len() == count { self.with(Content::Listed { elements, is_integer }) } else { self }
    }

    /// Returns the number of elements, if they are few enough to list.
    pub fn count(&self) -> Option<usize> {
        Some(small_shape(self.dims.as_ref()?)?.iter().product())
    }

    pub fn row_axis(&self) -> Option<usize> {
        self.dims.as_ref()?.iter().position(|size| size.has_rows)
    }

    pub fn row_size(&self) -> Option<&Size> {
        self.dims.as_ref()?.iter().find(|size| size.has_rows)
    }

    pub fn is_integer(&self) -> bool {
        matches!(self.content, Content::Listed { is_integer: true, .. } | Content::Indices { .. })
    }

    /// Returns whether a row's values would differ in another batch, given the same inputs for that row.
    pub fn depends_on_batch(&self) -> bool {
        match &self.content {
            Content::Data | Content::Absent => false,
            Content::Listed { elements, .. } => {
                elements.iter().any(|each| each.as_ref().is_none_or(|size| size.has_rows))
            }
            Content::Indices { stride, .. } => !stride.is(0),
            Content::Coordinates { .. } | Content::Mixed(_) => true,
        }
    }

    /// Returns whether the tensor is the same in every run, whatever the rows are.
    pub fn is_shared(&self) -> bool {
        self.row_axis().is_none() && !self.depends_on_batch()
    }

    /// Returns the `stride` and `below` of [`Content::Indices`], also for a list of constants that are not negative.
    pub fn as_indices(&self) -> Option<(Size, Size)> {
        match &self.content {
            Content::Indices { stride, below } => Some((stride.clone(), below.clone())),
            Content::Listed { elements, is_integer: true } => {
                let index = |each: &Element| each.as_ref()?.constant().filter(|&index| index >= 0)?.checked_add(1);
                let below = elements.iter().try_fold(1, |below, each| Some(index(each)?.max(below)))?;
                Some((0.into(), below.into()))
            }
            _ => None,
        }
    }
}

/// Returns the sizes, if they are constants and the elements are few enough to list.
pub fn small_shape(dims: &[Size]) -> Option<Vec<usize>> {
    let shape: Vec<usize> = dims.iter().map(|size| size.constant()?.try_into().ok()).collect::<Option<_>>()?;
    let count = shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size.max(1)))?;
    (count <= MOST_ELEMENTS).then_some(shape)
}

/// Returns every position in a small shape, in row-major order.
pub fn positions(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |mut rest: usize| {
        let mut position = vec![0; shape.len()];
        for (place, size) in position.iter_mut().zip(shape).rev() {
            *place = rest % size;
            rest /= size;
        }
        position
    })
}

/// A small tensor's elements, to be read by position.
pub struct Grid {
    pub shape: Vec<usize>,
    pub elements: Vec<Element>,
}

impl Grid {
    /// Returns the element at `position`, or `None` if that is out of bounds.
    pub fn at(&self, position: &[usize]) -> Option<Element> {
        let step = |offset: usize, (&place, &size): (&usize, &usize)| (place < size).then(|| offset * size + place);
        let offset = position.iter().zip(&self.shape).try_fold(0, step).filter(|_| position.len() == self.shape.len());
        self.elements.get(offset?).cloned()
    }

    /// Returns the element that broadcasting puts at `position` of a larger shape.
    pub fn broadcast_at(&self, position: &[usize]) -> Option<Element> {
        let own = position.get(position.len().checked_sub(self.shape.len())?..)?;
        let places = own.iter().zip(&self.shape).map(|(&place, &size)| if size == 1 { 0 } else { place });
        self.at(&places.collect::<Vec<_>>())
    }
}
