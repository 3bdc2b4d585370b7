//! Reads an inference request over HTTP: JSON, with any binary tensors after it.

use bytes::Bytes;
use smallvec::{SmallVec, smallvec};

use super::{Infer, Parameter, Parameters, fill, json_data};
use crate::{
    base::{
        error::{Error, Result, bail, error},
        request::{MOST_DIMENSIONS, MOST_TENSORS},
        tensor::{DType, Data, Signature},
    },
    codec::{
        budget::Charge,
        json::{Dialect, Reader, Value, as_utf8},
    },
};

const FORM: &str = r#"{"inputs":[{"name":"x","datatype":"FP32","shape":[1,2],"data":[0.5,1.5]}]}"#;
const DIALECT: Dialect = Dialect {
    allows_bare_non_finite: true,
    allows_control_characters: false,
    malformed: |cause| error!(Malformed, "failed to parse the request JSON buffer: {cause}; the form is {FORM}"),
};

/// Reads a request into `infer`. `json_length` is the value of `Inference-Header-Content-Length`, which must not be 0.
/// After an error, `infer` keeps what came before the fault.
pub fn read(body: &Bytes, json_length: Option<usize>, infer: &mut Infer, charge: &mut Charge) -> Result<()> {
    let length = json_length.unwrap_or(body.len());
    let Some((json, mut binary)) = body.split_at_checked(length) else {
        bail!(Malformed, "inference header size should be in range (0, {}), got: {length}", body.len());
    };
    let json = if binary.is_empty() { body } else { &body.slice_ref(json) };
    let json = as_utf8(json, charge)?;
    let mut reader = Reader::from_bytes(&json, &DIALECT)?;
    let mut has_inputs = false;
    let mut own = Parameters::default();
    reader.fields("an object with an `inputs` array", |reader, key| {
        match key {
            "id" | "outputs" if reader.take_null()? => {}
            "id" => infer.id = reader.string()?.into(),
            "parameters" => own = parameters(reader)?,
            "inputs" => {
                has_inputs = true;
                bounded_array(reader, MOST_TENSORS, |reader| input(reader, infer, body, &mut binary, charge))?
            }
            "outputs" => bounded_array(reader, MOST_TENSORS, |reader| output(reader, infer))?,
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    reader.finish()?;
    infer.take_parameters(own, charge)?;
    if !has_inputs {
        return Err(missing(&reader, "inputs"));
    }
    if !binary.is_empty() {
        bail!(
            InvalidInput,
            "unexpected additional input data: {} bytes belong to no input; check each 'binary_data_size'",
            binary.len()
        );
    }
    Ok(())
}

/// Adds one input to `infer`. `binary` is the end of `body` that no input has taken yet.
fn input(reader: &mut Reader, infer: &mut Infer, body: &Bytes, binary: &mut &[u8], charge: &mut Charge) -> Result<()> {
    let mut name = None;
    let mut datatype = None;
    let mut shape = None;
    let mut own = Parameters::default();
    let mut data = None;
    // If `data` comes before the name or the type, it is skipped and this reader returns to it.
    let mut skipped_data = None;
    reader.fields("an object for each input", |reader, key| {
        match key {
            "name" => name = Some(reader.string()?),
            "datatype" => datatype = Some(reader.string()?),
            "shape" => {
                let shape = shape.insert(SmallVec::new());
                bounded_array(reader, MOST_DIMENSIONS, |reader| {
                    reader.scalar("a whole number", Value::integer).map(|size| shape.push(size))
                })?
            }
            "parameters" => own = parameters(reader)?,
            "data" if reader.take_null()? => {}
            "data" => match (&name, datatype.as_deref().and_then(DType::from_kserve)) {
                (Some(name), Some(dtype)) => data = Some(json_data::read(reader, name, dtype, charge)?),
                _ => {
                    skipped_data = Some(reader.clone());
                    reader.skip()?
                }
            },
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    let name = name.ok_or_else(|| missing(reader, "name"))?;
    let datatype = datatype.ok_or_else(|| missing(reader, "datatype"))?;
    let shape = shape.ok_or_else(|| missing(reader, "shape"))?;
    let is_shared = infer.add_input(&name, &datatype, shape, &own)?;
    let feed = infer.request.feeds.last_mut().expect("one was just added");
    if let Some(mut reader) = skipped_data {
        data = Some(json_data::read(&mut reader, &name, feed.dtype, charge)?);
    }
    match (data, own.binary_data_size, is_shared) {
        (Some(data), None, false) => feed.data = data,
        (None, Some(size), false) => match binary.split_off(..size as usize) {
            Some(bytes) => fill(feed, body.slice_ref(bytes), charge)?,
            None => bail!(
                InvalidInput,
                "unexpected size for input '{name}', expecting {size} additional bytes, but {} are left; check 'binary_data_size' and Inference-Header-Content-Length",
                binary.len()
            ),
        },
        (None, None, true) => {}
        _ => bail!(
            InvalidInput,
            "Input must set only one of the following fields: 'data', 'binary_data_size' in 'parameters', 'shared_memory_region' in 'parameters'; see input '{name}'"
        ),
    }
    Ok(())
}

fn output(reader: &mut Reader, infer: &mut Infer) -> Result<()> {
    let mut name = None;
    let mut own = Parameters::default();
    reader.fields("an object for each output", |reader, key| {
        match key {
            "name" => name = Some(reader.string()?),
            "parameters" => own = parameters(reader)?,
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    infer.add_output(&name.ok_or_else(|| missing(reader, "name"))?, &own)
}

fn parameters(reader: &mut Reader) -> Result<Parameters> {
    let mut all = Parameters::default();
    if reader.take_null()? {
        return Ok(all);
    }
    reader.entries("an object of parameters", |reader, key| parameter(reader, &key.decode(), &mut all))?;
    Ok(all)
}

pub(super) fn parameter(reader: &mut Reader, key: &str, all: &mut Parameters) -> Result<()> {
    let peek = reader.peek()?;
    let parameter = match reader.value(peek)? {
        Value::Text(text) => Parameter::Text(&text.decode()),
        Value::Bool(value) => Parameter::Bool(value),
        Value::Int(value) => Parameter::Whole(value.into()),
        Value::Large(value) => Parameter::Whole(value.into()),
        Value::Float(value) => Parameter::Float(value),
        _ => return Err(reader.error("a parameter must be a string, a number, true or false")),
    };
    all.set(key, parameter)
}

/// Reads an array, and refuses it as soon as it has more than `limit` elements.
fn bounded_array(reader: &mut Reader, limit: usize, mut read: impl FnMut(&mut Reader) -> Result<()>) -> Result<()> {
    let mut count = 0;
    reader.array("an array", |reader, _| {
        count += 1;
        if count > limit {
            return Err(reader.error(format_args!("`{}` must be an array of at most {limit} values", reader.key())));
        }
        read(reader)
    })
}

fn missing(reader: &Reader, field: &str) -> Error {
    reader.error(format_args!("missing field `{field}`"))
}

/// Reads a body that has no JSON, and is the raw bytes of one batch item of the model's only input.
pub fn read_raw(body: Bytes, signature: &Signature, is_batched: bool) -> Result<Infer> {
    let [info] = &signature.inputs[..] else {
        bail!(
            InvalidInput,
            "Raw request must only have 1 input, but the model has {}; send JSON",
            signature.inputs.len()
        );
    };
    let mut shape: SmallVec<[i64; 4]> = info.signed_dims().map_or(smallvec![-1], Into::into);
    shape.iter_mut().take(is_batched.into()).for_each(|rows| *rows = 1);
    let data = if info.dtype == DType::String { Data::Strings(vec![body]) } else { Data::Dense(body) };
    let known: i64 = shape.iter().filter(|&&size| size >= 0).product();
    let mut variable = shape.iter_mut().filter(|size| **size < 0);
    variable.next().into_iter().for_each(|size| *size = data.elements(info.dtype) as i64 / known.max(1));
    if variable.next().is_some() {
        bail!(
            InvalidInput,
            "The shape of the raw input can not be deduced: {info} has several variable dimensions; send JSON"
        );
    }
    let mut infer = Infer { is_binary: true, ..Infer::default() };
    infer.add_input(&info.name, info.dtype.kserve_name(), shape, &Parameters::default())?;
    infer.request.feeds[0].data = data;
    Ok(infer)
}
