//! Reads an inference request over HTTP: JSON, with any binary tensors after it.

use std::{borrow::Cow, fmt};

use bytes::Bytes;
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;
use smallvec::{Array, SmallVec, smallvec};

use super::{Infer, Parameters, Value, fill, json_scan, json_values};
use crate::{
    base::{
        error::{Result, bail, error},
        request::{MOST_DIMENSIONS, MOST_TENSORS},
        tensor::{DType, Data, Signature},
    },
    codec::{budget::Charge, json::as_utf8, scanner::Scanner},
};

const FORM: &str = r#"{"inputs":[{"name":"x","datatype":"FP32","shape":[1,2],"data":[0.5,1.5]}]}"#;

#[derive(Deserialize)]
#[serde(expecting = "an object with an `inputs` array")]
struct Body<'a> {
    #[serde(borrow)]
    id: Option<Text<'a>>,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    inputs: AtMost<[Input<'a>; 2], MOST_TENSORS>,
    #[serde(borrow)]
    outputs: Option<AtMost<[Output<'a>; 1], MOST_TENSORS>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object for each input")]
struct Input<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    datatype: Cow<'a, str>,
    shape: AtMost<[i64; 4], MOST_DIMENSIONS>,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object for each output")]
struct Output<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    parameters: Option<Parameters>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// An array that is refused as soon as it has more than `N` values.
struct AtMost<A: Array, const N: usize>(SmallVec<A>);

impl<'de, A: Array<Item: Deserialize<'de>>, const N: usize> Deserialize<'de> for AtMost<A, N> {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        parser.deserialize_seq(Self(SmallVec::new()))
    }
}

impl<'de, A: Array<Item: Deserialize<'de>>, const N: usize> Visitor<'de> for AtMost<A, N> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "an array of at most {N} values")
    }

    fn visit_seq<S: SeqAccess<'de>>(mut self, mut values: S) -> Result<Self, S::Error> {
        while let Some(value) = values.next_element()? {
            if self.0.len() == N {
                return Err(de::Error::invalid_length(N + 1, &self));
            }
            self.0.push(value);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Parameters {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        parser.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Parameters {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object of parameters")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut object: M) -> Result<Self, M::Error> {
        while let Some((Text(key), raw)) = object.next_entry::<Text, &RawValue>()? {
            let (raw, text) = (raw.get(), raw.get().starts_with('"').then(|| serde_json::from_str::<Text>(raw.get())));
            let value = match &text {
                Some(Ok(text)) => Value::Text(&text.0),
                None if raw.starts_with(['t', 'f']) => Value::Bool(raw == "true"),
                None if !raw.starts_with(['[', '{', 'n']) => raw.parse().map_or(Value::Float, Value::Whole),
                _ => return Err(de::Error::custom("a parameter must be a string, a number, true or false")),
            };
            self.set(&key, value).map_err(de::Error::custom)?;
        }
        Ok(self)
    }
}

/// `json_length` is the value of `Inference-Header-Content-Length`, which is not 0.
pub fn read(body: &Bytes, json_length: Option<usize>, charge: &mut Charge) -> Result<Infer> {
    let parts = body.split_at_checked(json_length.unwrap_or(body.len()));
    match parts.and_then(|(json, binary)| Scanner::whole(json, |scanner| json_scan::request(scanner, body, binary))) {
        Some(infer) => {
            charge.add(infer.request.memory().saturating_sub(parts.map_or(0, |parts| parts.1.len()))).map(|()| infer)
        }
        None => read_any(body, json_length, charge),
    }
}

/// What the scanner leaves.
pub fn read_any(body: &Bytes, json_length: Option<usize>, charge: &mut Charge) -> Result<Infer> {
    if let Some(length) = json_length.filter(|&length| length > body.len()) {
        bail!(Malformed, "inference header size should be in range (0, {}), got: {length}", body.len());
    }
    let (json, binary) = body.split_at(json_length.unwrap_or(body.len()));
    let json = body.slice_ref(json);
    let json = &as_utf8(&json, charge)?[..];
    let malformed = |cause: serde_json::Error| {
        let cause: String = cause.to_string().chars().take(300).collect();
        error!(Malformed, "failed to parse the request JSON buffer: {cause}; the form is {FORM}")
    };
    match serde_json::from_slice(json) {
        Ok(parsed) => convert(parsed, body.slice_ref(binary), charge),
        Err(cause) => {
            let quoted = cause.is_syntax().then(|| json_values::quote_special_floats(json)).flatten();
            let quoted = quoted.ok_or_else(|| malformed(cause))?;
            charge.add(quoted.len())?;
            convert(serde_json::from_slice(&quoted).map_err(malformed)?, body.slice_ref(binary), charge)
        }
    }
}

fn convert(body: Body, mut binary: Bytes, charge: &mut Charge) -> Result<Infer> {
    let mut infer = Infer { id: body.id.map(|id| id.0.into()).unwrap_or_default(), ..Infer::default() };
    infer.take_parameters(&body.parameters.unwrap_or_default());
    for Input { name, datatype, shape, parameters, data } in body.inputs.0 {
        let parameters = parameters.unwrap_or_default();
        let is_shared = infer.add_input(&name, &datatype, shape.0, &parameters)?;
        let feed = infer.request.feeds.last_mut().expect("one was just added");
        match (data, parameters.binary_data_size, is_shared) {
            (Some(data), None, false) => {
                let read = json_values::read(data.get(), feed.dtype, charge);
                feed.data = read.map_err(|error| error.about(format_args!("input '{name}'")))?;
            }
            (None, Some(size), false) if size <= binary.len() as u64 => {
                fill(feed, binary.split_to(size as usize), charge)?
            }
            (None, Some(size), false) => bail!(
                InvalidInput,
                "unexpected size for input '{name}', expecting {size} additional bytes, but {} are left; check 'binary_data_size' and Inference-Header-Content-Length",
                binary.len()
            ),
            (None, None, true) => {}
            _ => bail!(
                InvalidInput,
                "Input must set only one of the following fields: 'data', 'binary_data_size' in 'parameters', 'shared_memory_region' in 'parameters'; see input '{name}'"
            ),
        }
    }
    if !binary.is_empty() {
        bail!(
            InvalidInput,
            "unexpected additional input data: {} bytes belong to no input; check each 'binary_data_size'",
            binary.len()
        );
    }
    for Output { name, parameters } in body.outputs.into_iter().flat_map(|outputs| outputs.0) {
        infer.add_output(&name, &parameters.unwrap_or_default())?;
    }
    Ok(infer)
}

/// A body that is nothing but the model's one input, as one batch item.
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
