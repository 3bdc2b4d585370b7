//! Writes a `ModelInferResponse`. Its raw contents leave as views of the engine's output.

use bytes::{Buf, BufMut};

use super::{Infer, Reply};
use crate::{
    base::error::{Error, Result},
    codec::{
        chunks::Chunks,
        protobuf::{check_reply_size, delimited_length, open, packed, text},
        status,
    },
};

/// These bytes encode the map entry `triton_final_response: { bool_param: true }`.
const FINAL: &[u8] = b"\x0a\x15triton_final_response\x12\x02\x08\x01";

fn head(out: &mut impl BufMut, [model, version, id]: [&str; 3], is_streamed: bool) {
    let present = [(1, model), (2, version), (3, id)].into_iter().filter(|field| !field.1.is_empty());
    present.for_each(|(number, value)| text(out, number, value.as_bytes()));
    if is_streamed {
        text(out, 4, FINAL);
    }
}

/// Writes the reply, and wraps it in a `ModelStreamInferResponse` if it `is_streamed`.
pub fn write(reply: &Reply, is_streamed: bool) -> Result<Chunks> {
    let mut out = Chunks::default();
    let mut tensor = Vec::with_capacity(64);
    out.tail().reserve(256);
    head(out.tail(), [&reply.model, itoa::Buffer::new().format(reply.version), &reply.id], is_streamed);
    for output in &reply.outputs {
        tensor.clear();
        text(&mut tensor, 1, output.name.as_bytes());
        text(&mut tensor, 2, output.tensor.dtype().kserve_name().as_bytes());
        packed(&mut tensor, 3, output.tensor.shape().iter().map(|&size| size as u64));
        text(out.tail(), 5, &tensor);
    }
    for output in &reply.outputs {
        let bytes = if output.options.span.is_some() { Default::default() } else { output.tensor.data().packed() };
        open(out.tail(), 6, bytes.len());
        out.push(bytes);
    }
    check_reply_size(delimited_length(2, out.remaining()))?;
    if !is_streamed {
        return Ok(out);
    }
    let mut wrapped = Chunks::default();
    open(wrapped.tail(), 2, out.remaining());
    wrapped.append(out);
    Ok(wrapped)
}

/// Writes the `ModelStreamInferResponse` for a request that failed.
pub fn failure(infer: &Infer, error: &Error) -> Chunks {
    let mut out = Vec::new();
    let mut response = Vec::new();
    head(&mut response, [&infer.model, &infer.version, &infer.id], true);
    text(&mut out, 1, status::text(error).as_bytes());
    text(&mut out, 2, &response);
    out.into()
}
