//! Turns a config's warm-ups into requests.

use crate::base::{
    error::{Result, bail, list},
    spec::{InterfaceSpec, Warmup, WarmupInput},
    tensor::{DType, Data, Gather, Shape, Signature, Tensor, TensorInfo, element_count},
};

const MOST_ELEMENTS: usize = 1 << 28;

/// Returns the request of each warm-up, repeated as often as it is to run.
pub fn requests(all: &[Warmup], signature: &Signature, interface: Option<&InterfaceSpec>) -> Result<Vec<Vec<Tensor>>> {
    let mut requests = Vec::new();
    for warmup in all {
        requests.extend(std::iter::repeat_n(request(warmup, signature, interface)?, warmup.count));
    }
    Ok(requests)
}

fn request(warmup: &Warmup, signature: &Signature, interface: Option<&InterfaceSpec>) -> Result<Vec<Tensor>> {
    let setting = if interface.is_some() { "`model_warmup`" } else { "`warmup`" };
    let most_rows = interface.map_or(0, |interface| interface.max_batch);
    if warmup.rows > most_rows.max(1) {
        bail!(
            Config,
            "a {setting} has a `batch_size` of {}, but `max_batch_size` is {most_rows}; lower it",
            warmup.rows
        );
    }
    let find = |info: &TensorInfo| warmup.inputs.iter().find(|input| input.name == info.name);
    let found = signature.inputs.iter().filter_map(find).count();
    if found != warmup.inputs.len() || signature.inputs.iter().any(|info| !info.is_optional && find(info).is_none()) {
        let names = list(warmup.inputs.iter().map(|input| &input.name));
        bail!(Config, "a {setting} has the inputs {names}, but the model takes {}", list(&signature.inputs));
    }
    let tensor = |info: &TensorInfo| {
        let Some(input) = find(info) else { return Ok(Tensor::absent()) };
        let shape: Shape = (most_rows > 0).then_some(warmup.rows).into_iter().chain(input.shape.clone()).collect();
        if element_count(&shape).is_none_or(|count| count > MOST_ELEMENTS) {
            bail!(Config, "the {setting} shape {shape:?} of {info} is too large");
        }
        let is_filled = interface.is_some_and(|interface| interface.fills);
        if input.dtype.is_some_and(|dtype| dtype != info.dtype || !(is_filled || info.fits(&shape))) {
            let dtype = input.dtype.unwrap_or(info.dtype);
            bail!(
                Config,
                "the {setting} input for {info} is {dtype} {shape:?}, with any batch dimension; make them agree"
            );
        }
        let item = item(input, info).map_err(|error| error.about(format_args!("the {setting} input for {info}")))?;
        if most_rows == 0 {
            return Ok(item);
        }
        let all = Gather::ragged(std::iter::repeat_n(&item, warmup.rows));
        Ok(all.seen_as(Some(shape)).to_tensor())
    };
    signature.inputs.iter().map(tensor).collect()
}

fn item(input: &WarmupInput, info: &TensorInfo) -> Result<Tensor> {
    let shape = input.shape.clone();
    let count = input.shape.iter().product();
    let tensor = match (&input.data, info.dtype) {
        (Some(data), dtype) => Tensor::new(dtype, shape, data.clone())?,
        (None, DType::String) if !input.strings.is_empty() => {
            Tensor::new(info.dtype, shape, Data::Strings(input.strings.iter().cycle().take(count).cloned().collect()))?
        }
        (None, dtype) if !input.values.is_empty() && input.values.iter().all(|&value| dtype.holds(value)) => {
            Tensor::from_values(dtype, &shape, input.values.iter().copied().cycle())
        }
        (None, DType::String) => bail!(Config, "it needs `strings`"),
        _ => bail!(Config, "it needs `values` of that type"),
    };
    tensor.with_lod(input.lod.clone())
}
