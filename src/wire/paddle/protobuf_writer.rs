//! Writes a binary `Response`. Floats and raw bytes leave as views of the engine's output.

use bytes::{Buf, BufMut, Bytes};
use prost::encoding::{WireType, encode_key, encode_varint};
use smallvec::SmallVec;

use super::field::{self, Field};
use crate::{
    error::Result,
    request::{Fetched, Response},
    tensor::{Buffer, DType, Tensor},
    wire::{
        chunks::Chunks,
        protobuf::{check_reply_size, delimited_length, open, packed, text},
    },
};

/// `call` is the start and end of the whole call.
pub fn write(response: &Response, call: [i64; 2]) -> Result<Chunks> {
    let mut out = Chunks::default();
    out.tail().reserve(256);
    for output in &response.outputs {
        let tensors = output.tensors.iter().map(Encoded::new).collect::<Result<SmallVec<[_; 2]>>>()?;
        let length = tensors.iter().map(|tensor| delimited_length(1, tensor.length())).sum::<usize>();
        open(out.tail(), 1, length + delimited_length(2, output.node.len()));
        for tensor in tensors {
            open(out.tail(), 1, tensor.length());
            out.tail().put_slice(&tensor.head);
            out.push(tensor.data);
        }
        text(out.tail(), 2, output.node.as_bytes());
    }
    packed(out.tail(), 2, field::profile_time(response, call).map(|time| time as u64));
    check_reply_size(out.remaining())?;
    Ok(out)
}

/// A `Tensor` message, with its data last so that it can go by reference.
struct Encoded {
    head: Vec<u8>,
    data: Bytes,
}

impl Encoded {
    fn new(fetched: &Fetched) -> Result<Self> {
        let (tensor, elem_type) = (&fetched.tensor, field::elem_type(fetched)?);
        let mut head = Vec::with_capacity(48 + fetched.name.len() + fetched.alias.len());
        if elem_type != 0 {
            encode_key(10, WireType::Varint, &mut head);
            encode_varint(elem_type as u64, &mut head);
        }
        let (outer, inner) = field::lod_fields(tensor.lod());
        for (number, values) in [(11, tensor.shape()), (12, outer), (100, &inner)] {
            packed(&mut head, number, values.iter().map(|&value| value as u64));
        }
        text(&mut head, 13, fetched.name.as_bytes());
        text(&mut head, 14, fetched.alias.as_bytes());
        let field = field::field_of(tensor.dtype());
        let data = data(tensor, field);
        if field != field::STRINGS && !data.is_empty() {
            open(&mut head, field.number, data.len());
        }
        Ok(Self { head, data })
    }

    fn length(&self) -> usize {
        self.head.len() + self.data.len()
    }
}

/// The packed contents of a numeric field, or every entry of the string field.
fn data(tensor: &Tensor, field: Field) -> Bytes {
    let bytes = tensor.bytes();
    let varints = |values: &mut dyn Iterator<Item = i64>| {
        let mut out = Buffer::with_capacity(bytes.len() / 2);
        values.for_each(|value| encode_varint(value as u64, &mut *out));
        out.freeze()
    };
    match field.scalar {
        DType::I64 => varints(&mut bytes.as_chunks().0.iter().map(|value| i64::from_le_bytes(*value))),
        DType::I32 => varints(&mut bytes.as_chunks().0.iter().map(|value| i32::from_le_bytes(*value).into())),
        DType::String => {
            let mut out = Buffer::with_capacity(
                tensor.strings().iter().map(|string| delimited_length(field.number, string.len())).sum(),
            );
            tensor.strings().iter().for_each(|string| text(&mut *out, field.number, string));
            out.freeze()
        }
        // Packed floats, and booleans of 0 or 1, are their own bytes.
        _ => bytes.clone(),
    }
}
