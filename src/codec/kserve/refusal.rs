//! Gives Triton's wording for a request that does not fit its model, since clients test for those words. It decides
//! nothing: the workflow's reader has already refused the request.

use crate::base::{
    error::list,
    request::{Feed, Request},
    tensor::{DType, Signature, TensorInfo, element_count, shape_from},
};

/// Returns Triton's message for the first misfit, or `None` if Triton has no special message for it.
pub fn explain(model: &str, signature: &Signature, request: &Request) -> Option<String> {
    let described = |infos: &[TensorInfo]| {
        list(infos.iter().map(|info| format!("'{}' {} {}", info.name, info.dtype.kserve_name(), info.shape_text())))
    };
    let find = |infos: &'_ [TensorInfo], name: &str| infos.iter().position(|info| info.name == name);
    let inputs = &signature.inputs;
    let outputs = &signature.outputs;
    let feeds = &request.feeds;
    for (position, name) in request.fetches.iter().enumerate() {
        if find(outputs, name).is_none() {
            return Some(format!(
                "unexpected inference output '{name}' for model '{model}'; its outputs are {}",
                described(outputs)
            ));
        }
        if request.fetches[..position].contains(name) {
            return Some(format!("output '{name}' already exists in request; name it once"));
        }
    }
    for (position, Feed { name, .. }) in feeds.iter().enumerate() {
        if find(inputs, name).is_none() {
            return Some(format!(
                "unexpected inference input '{name}' for model '{model}'; its inputs are {}",
                described(inputs)
            ));
        }
        if feeds[..position].iter().any(|earlier| earlier.name == *name) {
            return Some(format!("input '{name}' already exists in request; send it once"));
        }
    }
    let missing = inputs.iter().filter(|info| !info.is_optional && feeds.iter().all(|feed| feed.name != info.name));
    let missing: Vec<TensorInfo> = missing.cloned().collect();
    if !missing.is_empty() {
        let least = inputs.iter().filter(|info| !info.is_optional).count();
        let most = inputs.len();
        let came = feeds.len();
        let expected = if least == most {
            format!("{most} inputs")
        } else {
            format!("number of inputs between {least} and {most}")
        };
        return Some(format!(
            "expected {expected} but got {came} inputs for model '{model}'; add {}",
            described(&missing)
        ));
    }
    feeds.iter().find_map(|feed| misfit(model, &inputs[find(inputs, &feed.name)?], feed))
}

fn misfit(model: &str, info: &TensorInfo, feed: &Feed) -> Option<String> {
    let name = &feed.name;
    let expected = info.dtype.kserve_name();
    let came = feed.dtype.kserve_name();
    if came != expected {
        return Some(format!(
            "inference input '{name}' data-type is '{came}', but model '{model}' expects '{expected}'; convert it"
        ));
    }
    let shape = shape_from(&feed.shape);
    let Some(shape) = shape.clone().filter(|shape| info.fits(shape)) else {
        let advice = match shape {
            None => "; send the real size of every dimension",
            Some(shape) if info.fits(&[&[1], &shape[..]].concat()) => "; add the batch dimension in front",
            Some(shape) if shape.first() == Some(&1) && info.fits(&shape[1..]) => "; leave out the first dimension",
            Some(shape)
                if info
                    .fixed_rows()
                    .is_some_and(|rows| shape.len() > 1 && info.fits(&[&[rows], &shape[1..]].concat())) =>
            {
                "; send exactly that many rows, or set the model's parameter `fill_fixed_batch`"
            }
            Some(_) => "",
        };
        let expected = info.shape_text().replace(", ", ",");
        let came = format!("{:?}", feed.shape).replace(' ', "");
        return Some(format!(
            "unexpected shape for input '{name}' for model '{model}'. Expected {expected}, got {came}{advice}"
        ));
    };
    let count = element_count(&shape)?;
    let (expected, came) = match feed.dtype {
        DType::String => (count, feed.data.elements(feed.dtype)),
        dtype => (count * dtype.size(), feed.data.memory()),
    };
    (came != expected).then(|| match feed.dtype {
        DType::String => format!("expected {expected} string elements for inference input '{name}' for model '{model}', got {came}"),
        dtype => format!(
            "input byte size mismatch for input '{name}' for model '{model}'. Expected {expected}, got {came}; the shape {shape:?} needs {count} values of {dtype}"
        ),
    })
}
