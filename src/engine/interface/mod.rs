//! An engine behind the interface that its config declares: reshaped, with ragged and optional inputs, and with only
//! the listed outputs.

mod agreement;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::{Engine, Executor};
use crate::base::{
    error::{Result, error},
    spec::{InterfaceSpec, MadeInput, Measure, reshaped},
    tensor::{Gather, Shape, Signature, Tensor},
};

struct Fronted {
    inner: Arc<dyn Engine>,
    spec: InterfaceSpec,
    signature: Signature,
    /// For each of the inner engine's inputs.
    supplies: Vec<Supply>,
    /// For each visible output, the inner engine's.
    picks: Vec<usize>,
}

#[derive(Clone, Copy)]
enum Supply {
    /// A visible input.
    Given(usize),
    /// The one value that all rows of a visible input have.
    Shared(usize),
    /// A made input, and the visible one that it measures.
    Made(usize, usize),
    /// An optional one that the config does not offer.
    Absent,
}

/// Also returns the interface as the model completed it.
pub fn wrap(inner: Arc<dyn Engine>, declared: &InterfaceSpec) -> Result<(Arc<dyn Engine>, InterfaceSpec)> {
    let real = inner.signature();
    let spec = agreement::complete(declared, real)?;
    let signature = agreement::check(&spec, real)?;
    let visible = |name: &str| spec.inputs.iter().position(|port| port.name == name);
    let supply = |name: &str| {
        let made = spec.made_inputs.iter().position(|made| made.name == name);
        let made = made.and_then(|made| Some(Supply::Made(made, visible(&spec.made_inputs[made].source)?)));
        let given =
            |index: usize| if spec.inputs[index].is_shared { Supply::Shared(index) } else { Supply::Given(index) };
        visible(name).map(given).or(made).unwrap_or(Supply::Absent)
    };
    let supplies = real.inputs.iter().map(|info| supply(&info.name)).collect();
    let picks = spec.outputs.iter().filter_map(|port| real.outputs.iter().position(|info| info.name == port.name));
    let picks = picks.collect();
    Ok((Arc::new(Fronted { inner, spec: spec.clone(), signature, supplies, picks }), spec))
}

impl Engine for Fronted {
    fn describe(&self) -> String {
        self.inner.describe()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn inner(&self) -> Option<&dyn Engine> {
        Some(&*self.inner)
    }

    fn executor(self: Arc<Self>, slot: usize) -> Result<Box<dyn Executor>> {
        let mut inner = self.inner.clone().executor(slot)?;
        if self.changes_nothing() {
            return Ok(inner);
        }
        Ok(Box::new(move |inputs: &[Gather]| {
            let outputs = self.with_inner_inputs(inputs, |inputs| inner.run(inputs))?;
            self.visible_outputs(&outputs, &self.lone_shapes(inputs))
        }))
    }
}

/// For each output that is shaped like an input, that input's shape, if one request makes up the run.
type LoneShapes = SmallVec<[(usize, Shape); 1]>;

impl Fronted {
    fn changes_nothing(&self) -> bool {
        let is_as_given = |(place, supply): (usize, &Supply)| matches!(supply, Supply::Given(index) if *index == place);
        let mut ports = self.spec.inputs.iter().chain(&self.spec.outputs);
        ports.all(|port| port.reshape.is_none() && !port.is_ragged && port.shaped_like.is_none())
            && self.supplies.len() == self.spec.inputs.len()
            && self.supplies.iter().enumerate().all(is_as_given)
            && self.picks.iter().copied().eq(0..self.inner.signature().outputs.len())
    }

    fn with_inner_inputs<T>(&self, inputs: &[Gather], run: impl FnOnce(&[Gather]) -> Result<T>) -> Result<T> {
        let absent = Tensor::absent();
        let batch = usize::from(self.spec.max_batch > 0);
        let mut made: SmallVec<[Tensor; 1]> = SmallVec::new();
        for supply in &self.supplies {
            match *supply {
                Supply::Made(index, source) => made.push(measure(&self.spec.made_inputs[index], &inputs[source])),
                Supply::Shared(index) => made.push(one_value(&self.spec.inputs[index].name, &inputs[index])?),
                Supply::Given(_) | Supply::Absent => {}
            }
        }
        let mut made = made.iter();
        let mut inner = SmallVec::<[Gather; 4]>::new();
        for supply in &self.supplies {
            inner.push(match *supply {
                Supply::Given(index) => {
                    let port = &self.spec.inputs[index];
                    let input = inputs[index].view();
                    let shape = match &port.reshape {
                        _ if input.is_absent() => None,
                        _ if port.is_ragged => Some(smallvec![input.shape().iter().product()]),
                        reshape => reshape.as_ref().and_then(|to| reshaped(input.shape(), batch, &port.dims, to)),
                    };
                    input.seen_as(shape)
                }
                Supply::Made(..) | Supply::Shared(_) => Gather::single(made.next().expect("one was made for each")),
                Supply::Absent => Gather::single(&absent),
            });
        }
        run(&inner)
    }

    fn lone_shapes(&self, inputs: &[Gather]) -> LoneShapes {
        let likes = self.signature.outputs.iter().enumerate().filter_map(|(index, info)| Some((index, info.like?)));
        let lone = likes.filter(|(_, like)| inputs[*like].parts().len() == 1);
        lone.map(|(index, like)| (index, inputs[like].parts()[0].shape().into())).collect()
    }

    fn visible_outputs(&self, inner: &[Tensor], lone: &LoneShapes) -> Result<Vec<Tensor>> {
        let batch = usize::from(self.spec.max_batch > 0);
        let mut outputs = Vec::with_capacity(self.picks.len());
        for (index, (port, &pick)) in self.spec.outputs.iter().zip(&self.picks).enumerate() {
            let tensor = inner[pick].clone();
            let shape = match (&port.reshape, lone.iter().find(|lone| lone.0 == index)) {
                _ if tensor.is_absent() => None,
                (_, Some((_, shape))) => Some(Some(shape.clone())),
                (Some(from), _) if port.shaped_like.is_none() => {
                    Some(reshaped(tensor.shape(), batch, from, &port.dims))
                }
                _ => None,
            };
            outputs.push(match shape {
                None => tensor,
                Some(shape) => shape.and_then(|shape| tensor.reshaped(shape)).ok_or_else(|| {
                    let name = &port.name;
                    let came = inner[pick].shape();
                    let setting = if port.shaped_like.is_some() { "batch_output" } else { "reshape" };
                    error!(Engine, "the model gave {name:?} the shape {came:?}, which its `{setting}` does not fit")
                })?,
            });
        }
        Ok(outputs)
    }
}

/// The scalar that every row of `input` holds.
fn one_value(name: &str, input: &Gather) -> Result<Tensor> {
    if input.is_absent() {
        return Ok(Tensor::absent());
    }
    let rows = input.to_view();
    let first = (rows.rows() > 0).then(|| rows.slice_items(0..1));
    let common = first.filter(|first| (1..rows.rows()).all(|row| rows.slice_items(row..row + 1) == *first));
    common.and_then(|first| first.reshaped(Shape::new())).ok_or_else(|| {
        let advice = "give every row the same value, or send a request for each value";
        error!(InvalidInput, "the model takes one value of {name:?} for all rows of a request; {advice}")
    })
}

fn measure(made: &MadeInput, source: &Gather) -> Tensor {
    let parts = source.parts();
    let counts = || parts.iter().map(|part| part.shape().iter().product::<usize>());
    let ends = || {
        counts().scan(0, |sum, count| {
            *sum += count;
            Some(*sum)
        })
    };
    let values: Vec<usize> = match made.measure {
        Measure::Counts => counts().collect(),
        Measure::Ends => ends().collect(),
        Measure::Offsets => [0].into_iter().chain(ends()).collect(),
        Measure::LargestAsShape => vec![0; counts().max().unwrap_or(0)],
        Measure::ItemShapes | Measure::FlatItemShapes => {
            parts.iter().flat_map(|part| part.shape()[1..].repeat(part.rows())).collect()
        }
    };
    let shape: Shape = match made.measure {
        Measure::ItemShapes => smallvec![parts.iter().map(|part| part.rows()).sum(), parts[0].shape().len() - 1],
        _ => smallvec![values.len()],
    };
    Tensor::from_values(made.dtype, &shape, values.into_iter().map(|value| value as f64))
}
