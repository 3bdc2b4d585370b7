//! Reads a binary `Request` or `Response`. Floats stay a view of the body, where generated code would copy them.

use bytes::Bytes;

use super::field::{self, Draft, Field};
use crate::{
    base::{
        error::{Result, bail, error},
        request::{
            Feed, Fetched, MOST_DIMENSIONS, MOST_OFFSETS, MOST_STRINGS, MOST_TENSORS, NodeOutput, Request, Response,
        },
        tensor::{Data, Tensor, shape_from},
    },
    codec::{
        budget::Charge,
        protobuf::{Elements, next_field},
        too_many,
    },
};

pub fn read(body: &Bytes, charge: &mut Charge) -> Result<Request> {
    let mut request = Request::default();
    let mut rest = &body[..];
    let mut strings = 0;
    while let Some((number, value)) = next_field(&mut rest)? {
        match number {
            1 if request.feeds.len() == MOST_TENSORS => return Err(too_many("tensors", MOST_TENSORS)),
            1 => request.feeds.push(tensor(body, value.bytes("tensor")?, &mut strings, charge)?),
            2 if request.fetches.len() == MOST_TENSORS => return Err(too_many("fetch names", MOST_TENSORS)),
            2 => request.fetches.push(value.name("fetch_var_names")?),
            3 => request.profile = value.varint("profile_server")? != 0,
            4 => request.context.log_id = value.varint("log_id")?,
            _ => {}
        }
    }
    Ok(request)
}

/// Reads the reply of another server to a remote call.
pub fn read_response(body: &Bytes, charge: &mut Charge) -> Result<Response> {
    let mut response = Response::default();
    let mut rest = &body[..];
    let mut failure = (0, "");
    while let Some((number, value)) = next_field(&mut rest)? {
        match number {
            1 => response.outputs.push(output(body, value.bytes("outputs")?, charge)?),
            5 => failure.0 = value.varint("err_no")? as i32,
            6 => failure.1 = value.text("err_msg")?,
            _ => {}
        }
    }
    if failure.0 != 0 {
        bail!(Op, "it failed with err_no {}: {}", failure.0, failure.1);
    }
    Ok(response)
}

fn output(body: &Bytes, mut rest: &[u8], charge: &mut Charge) -> Result<NodeOutput> {
    let mut output = NodeOutput { node: Default::default(), tensors: Vec::new() };
    while let Some((number, value)) = next_field(&mut rest)? {
        match number {
            1 => {
                let Feed { name, alias, dtype, shape, data, lod, .. } =
                    tensor(body, value.bytes("tensor")?, &mut 0, charge)?;
                let shape = shape_from(&shape).ok_or_else(|| error!(Malformed, "{name:?} has the shape {shape:?}"))?;
                let tensor = Tensor::new(dtype, shape, data)?.with_lod(lod)?;
                let alias = if alias.is_empty() { name.clone() } else { alias };
                output.tensors.push(Fetched { name, alias, tensor });
            }
            2 => output.node = value.name("engine_name")?,
            _ => {}
        }
    }
    Ok(output)
}

/// Reads one tensor. `all_strings` counts the string elements of the whole request.
fn tensor(body: &Bytes, mut rest: &[u8], all_strings: &mut usize, charge: &mut Charge) -> Result<Feed> {
    let mut draft = Draft::default();
    let mut strings = Vec::new();
    let mut raw = &[][..];
    let mut inner_lod = Vec::new();
    let mut numeric: smallvec::SmallVec<[(Field, Elements); 1]> = Default::default();
    while let Some((number, value)) = next_field(&mut rest)? {
        match number {
            1..=8 => {
                let field = field::NUMERIC[number as usize - 1];
                let position = numeric.iter().position(|(known, _)| known.number == number).unwrap_or_else(|| {
                    numeric.push((field, Elements::default()));
                    numeric.len() - 1
                });
                numeric[position].1.add(field.name, field.scalar, value, charge)?;
            }
            9 if *all_strings == MOST_STRINGS => return Err(too_many("strings", MOST_STRINGS)),
            9 => {
                strings.push(body.slice_ref(value.bytes("data")?));
                *all_strings += 1;
                charge.add(size_of::<Bytes>())?;
            }
            10 => draft.elem_type = (value.varint("elem_type")? as i32).into(),
            11 => value.int32s("shape", "dimensions in one shape", MOST_DIMENSIONS, &mut draft.shape, charge)?,
            12 => value.int32s("lod", "offsets in one lod", MOST_OFFSETS, &mut draft.lod, charge)?,
            100 => value.int32s("inner_lod", "offsets in one lod", MOST_OFFSETS, &mut inner_lod, charge)?,
            13 => draft.name = value.name("name")?,
            14 => draft.alias = value.name("alias_name")?,
            15 => raw = value.bytes("tensor_content")?,
            _ => {}
        }
    }
    for (field, elements) in &mut numeric {
        let bytes = std::mem::take(elements).into_bytes(body);
        if !bytes.is_empty() {
            draft.data.push((*field, Data::Dense(bytes)));
        }
    }
    if !raw.is_empty() {
        draft.data.push((field::RAW, Data::Dense(body.slice_ref(raw))));
    }
    if !strings.is_empty() {
        draft.data.push((field::STRINGS, Data::Strings(strings)));
    }
    draft.lod.append(&mut inner_lod);
    draft.finish()
}

/// Guesses where the tensor data begins in which this incomplete `Request` breaks off, so that the data can be aligned.
pub fn large_data_at(start: &[u8]) -> Option<usize> {
    let mut rest = start;
    for _message_then_tensor in 0..2 {
        let mut whole = rest;
        while let Ok(Some(_)) = next_field(&mut whole) {
            rest = whole;
        }
        prost::encoding::decode_key(&mut rest).and_then(|_| prost::encoding::decode_varint(&mut rest)).ok()?;
    }
    Some(start.len() - rest.len())
}
