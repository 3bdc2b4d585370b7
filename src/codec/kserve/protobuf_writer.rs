//! Writes a `ModelInferResponse`. Its raw contents leave as views of the engine's output.

use bytes::{Buf, BufMut};
use prost::encoding;
use serde_json::Value;

use super::{Infer, Reply};
use crate::{
    base::error::{Error, Result},
    codec::{
        chunks::Chunks,
        protobuf::{check_reply_size, delimited_length, open, packed, packed_length, text},
        status,
    },
};

/// These bytes start the map entry `triton_final_response: { bool_param: ... }`, whose value is one more byte.
const FINAL: &[u8] = b"\x0a\x15triton_final_response\x12\x02\x08";

/// `is_last` is given for a message of a stream.
fn head(out: &mut Vec<u8>, [model, version, id]: [&str; 3], is_last: Option<bool>) {
    let present = [(1, model), (2, version), (3, id)].into_iter().filter(|field| !field.1.is_empty());
    present.for_each(|(number, value)| text(out, number, value.as_bytes()));
    if let Some(is_last) = is_last {
        open(out, 4, FINAL.len() + 1);
        out.put_slice(FINAL);
        out.put_u8(is_last.into());
    }
}

/// Writes one entry of the map of `InferParameter`.
#[cold]
fn parameter(out: &mut Vec<u8>, key: &str, value: &Value) {
    let mut choice = Vec::new();
    match (value, value.as_i64(), value.as_u64()) {
        (Value::Bool(value), ..) => encoding::bool::encode(1, value, &mut choice),
        (Value::String(value), ..) => encoding::string::encode(3, value, &mut choice),
        (_, Some(value), _) => encoding::int64::encode(2, &value, &mut choice),
        (_, _, Some(value)) => encoding::uint64::encode(5, &value, &mut choice),
        _ => encoding::double::encode(4, &value.as_f64().unwrap_or(f64::NAN), &mut choice),
    }
    open(out, 4, delimited_length(1, key.len()) + delimited_length(2, choice.len()));
    text(out, 1, key.as_bytes());
    text(out, 2, &choice);
}

/// Writes the reply. With `is_last`, it is wrapped in a `ModelStreamInferResponse`, which says whether more follow.
pub fn write(reply: &Reply, is_last: Option<bool>) -> Result<Chunks> {
    let mut out = Chunks::default();
    out.tail().reserve(256);
    reply.parameters.iter().for_each(|(key, value)| parameter(out.tail(), key, value));
    head(out.tail(), [&reply.model, itoa::Buffer::new().format(reply.version), &reply.id], is_last);
    for output in &reply.outputs {
        let texts = [(1, output.name.as_str()), (2, output.tensor.dtype().kserve_name())];
        let shape = output.tensor.shape().iter().map(|&size| size as u64);
        let length: usize = texts.iter().map(|(number, value)| delimited_length(*number, value.len())).sum();
        open(out.tail(), 5, length + packed_length(3, shape.clone()));
        texts.iter().for_each(|(number, value)| text(out.tail(), *number, value.as_bytes()));
        packed(out.tail(), 3, shape);
    }
    for output in &reply.outputs {
        let bytes = if output.options.span.is_some() { Default::default() } else { output.tensor.data().packed() };
        open(out.tail(), 6, bytes.len());
        out.push(bytes);
    }
    check_reply_size(delimited_length(2, out.remaining()))?;
    if is_last.is_none() {
        return Ok(out);
    }
    let mut wrapped = Chunks::default();
    open(wrapped.tail(), 2, out.remaining());
    wrapped.append(out);
    Ok(wrapped)
}

/// Writes the `ModelStreamInferResponse` for a request that failed.
pub fn failure(infer: &Infer, error: &Error, is_last: bool) -> Chunks {
    let mut out = Vec::new();
    let mut response = Vec::new();
    head(&mut response, [&infer.model, &infer.version, &infer.id], Some(is_last));
    text(&mut out, 1, status::text(error).as_bytes());
    text(&mut out, 2, &response);
    out.into()
}
