//! A model as its config shows it to clients, where that may differ from what its engine takes; and ensembles of such.

use crate::base::{
    error::Origin,
    tensor::{DType, Name, Shape, TensorInfo, element_count},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct InterfaceSpec {
    /// Above 0, every tensor has a leading batch dimension, which the ports leave out.
    pub max_batch: usize,
    /// Set if the model completes what is missing here. It is the `max_batch` of one that can batch without a limit.
    pub completion: Option<usize>,
    /// Whether requests may share a batch; `None` leaves it to completion.
    pub merges: Option<bool>,
    /// Whether a model with a fixed batch takes any number of rows.
    pub fills: bool,
    pub inputs: Vec<PortSpec>,
    pub outputs: Vec<PortSpec>,
    pub made_inputs: Vec<MadeInput>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortSpec {
    pub name: Name,
    /// `None`, like empty `dims`, only where the model completes it.
    pub dtype: Option<DType>,
    /// -1 is any size.
    pub dims: Vec<i64>,
    /// What the engine has in place of `dims`.
    pub reshape: Option<Vec<i64>>,
    pub is_optional: bool,
    /// For an input: the engine gets the elements of all requests in one dimension.
    pub is_ragged: bool,
    /// For an input of a model that batches: the engine takes one scalar for all rows, where clients send it in each.
    pub is_shared: bool,
    /// For an output: each request gets as many elements as it sent in this input, in that shape.
    pub shaped_like: Option<Name>,
    pub origin: Origin,
}

/// An input that describes another one's requests, and that no client sends.
#[derive(Clone, Debug, PartialEq)]
pub struct MadeInput {
    pub name: Name,
    pub dtype: DType,
    pub measure: Measure,
    pub source: Name,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Measure {
    /// The elements of each request.
    Counts,
    /// Their running sum.
    Ends,
    /// The same after a 0.
    Offsets,
    /// Zeros, as many as the largest count.
    LargestAsShape,
    /// A row with the shape of each batch item.
    ItemShapes,
    FlatItemShapes,
}

/// Steps that each call another service, joined by the names of their tensors.
#[derive(Clone, Debug, PartialEq)]
pub struct EnsembleSpec {
    pub inputs: Vec<PortSpec>,
    pub outputs: Vec<PortSpec>,
    pub max_batch: usize,
    /// A step needs only the inputs and the tensors of earlier stages.
    pub stages: Vec<Vec<StepSpec>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StepSpec {
    pub service: Name,
    /// `None` for the highest.
    pub version: Option<u64>,
    /// Pairs of the member's name for a tensor and the ensemble's.
    pub inputs: Vec<(Name, Name)>,
    pub outputs: Vec<(Name, Name)>,
    pub origin: Origin,
}

impl InterfaceSpec {
    /// The inputs that are passed once for a batch, so that requests merge only where they agree in them.
    pub fn shared_inputs(&self) -> Vec<Name> {
        self.inputs.iter().filter(|port| port.is_shared).map(|port| port.name.clone()).collect()
    }

    /// What clients see of it, wherever in its file that stands; `None` if the model completes it.
    pub fn stated_tensors(&self) -> Option<impl PartialEq + use<>> {
        let outline = |port: &PortSpec| (port.name.clone(), port.dtype, port.dims.clone(), port.is_optional);
        let sides = [&self.inputs, &self.outputs].map(|ports| ports.iter().map(outline).collect::<Vec<_>>());
        self.completion.is_none().then_some((self.max_batch > 0, self.fills, sides))
    }
}

impl PortSpec {
    pub fn engine_dims(&self) -> &[i64] {
        self.reshape.as_ref().unwrap_or(&self.dims)
    }

    /// As clients see it. The type must be known.
    pub fn info(&self, is_batched: bool) -> TensorInfo {
        self.info_with(&self.dims, is_batched)
    }

    pub fn info_with(&self, dims: &[i64], is_batched: bool) -> TensorInfo {
        let dims = is_batched.then_some(None).into_iter().chain(dims.iter().map(|&size| size.try_into().ok()));
        let info = TensorInfo::new(&self.name, self.dtype.expect("a completed port"), Some(dims.collect()));
        TensorInfo { is_optional: self.is_optional, ..info }
    }
}

/// `shape`, which is `batch` dimensions and then `from`, in the form of `to`. Variable sizes carry over in order.
/// `None` if it does not have that form.
pub fn reshaped(shape: &[usize], batch: usize, from: &[i64], to: &[i64]) -> Option<Shape> {
    let (rows, inner) = shape.split_at_checked(batch).filter(|(_, inner)| inner.len() == from.len())?;
    let mut variable = from.iter().zip(inner).filter(|(dim, _)| **dim < 0).map(|(_, size)| *size);
    let sizes = to.iter().map(|&dim| dim.try_into().ok().or_else(|| variable.next()));
    let new: Shape = rows.iter().copied().map(Some).chain(sizes).collect::<Option<_>>()?;
    (element_count(&new) == element_count(shape)).then_some(new)
}
