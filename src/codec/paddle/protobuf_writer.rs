//! Writes a binary `Response` or `Request`. Floats and raw bytes leave as views of the engine's output.

use bytes::{Buf, BufMut, Bytes};
use smallvec::SmallVec;

use super::field::{self, Field};
use crate::{
    base::{
        error::{Result, bail},
        request::{Feed, Fetched, Request, Response},
        tensor::{Buffer, DType, Data},
    },
    codec::{
        chunks::Chunks,
        protobuf::{check_reply_size, delimited_length, integer, open, packed, text, varint},
    },
};

/// Writes a response. `call` holds the times at which the whole call started and ended.
pub fn write(response: &Response, call: [i64; 2]) -> Result<Chunks> {
    let mut out = Chunks::default();
    out.tail().reserve(256);
    for output in &response.outputs {
        let mut tensors = SmallVec::<[_; 2]>::new();
        for fetched in &output.tensors {
            tensors.push(Encoded::output(fetched)?);
        }
        let length = tensors.iter().map(|tensor| delimited_length(1, tensor.length())).sum::<usize>();
        open(out.tail(), 1, length + delimited_length(2, output.node.len()));
        for tensor in &mut tensors {
            open(out.tail(), 1, tensor.length());
            out.tail().put_slice(&tensor.head);
            out.push(std::mem::take(&mut tensor.data));
        }
        text(out.tail(), 2, output.node.as_bytes());
    }
    packed(out.tail(), 2, field::profile_time(response, call).map(|time| time as u64));
    check_reply_size(out.remaining())?;
    Ok(out)
}

/// Writes a request to another server, in shared pieces that a retry can send again.
pub fn write_request(request: &Request) -> Result<Vec<Bytes>> {
    let mut pieces = Vec::new();
    let mut rest = Vec::new();
    for feed in &request.feeds {
        let tensor = Encoded::input(feed)?;
        let mut start = Vec::new();
        open(&mut start, 1, tensor.length());
        pieces.extend([[start, tensor.head].concat().into(), tensor.data]);
    }
    request.fetches.iter().for_each(|name| text(&mut rest, 2, name.as_bytes()));
    integer(&mut rest, 4, request.context.log_id as i64);
    pieces.push(rest.into());
    if pieces.iter().map(Bytes::len).sum::<usize>() > i32::MAX as usize {
        bail!(TooLarge, "the request to the next server would be over protobuf's limit of 2 GiB; send less at once");
    }
    Ok(pieces)
}

/// A `Tensor` message, with its data last so that it can go by reference.
struct Encoded {
    head: Vec<u8>,
    data: Bytes,
}

impl Encoded {
    fn output(fetched: &Fetched) -> Result<Self> {
        let tensor = &fetched.tensor;
        let (outer, inner) = field::lod_fields(tensor.lod());
        let mut head = Vec::with_capacity(48 + fetched.name.len() + fetched.alias.len());
        for (number, values) in [(11, tensor.shape()), (12, outer), (100, &inner)] {
            packed(&mut head, number, values.iter().map(|&value| value as u64));
        }
        let elem_type = field::elem_type(fetched)?;
        Ok(Self::new(head, [&fetched.name, &fetched.alias], tensor.dtype(), elem_type, tensor.data()))
    }

    fn input(feed: &Feed) -> Result<Self> {
        let mut head = Vec::new();
        let dtype = feed.dtype;
        let name = feed.label();
        let Some(elem_type) = dtype.to_paddle() else {
            bail!(InvalidInput, "tensor {name:?} is {dtype}, for which Paddle's protocol has no type; send another");
        };
        packed(&mut head, 11, feed.shape.iter().map(|&size| size as u64));
        packed(&mut head, 12, feed.lod.levels().iter().flatten().map(|&offset| offset as u64));
        let alias = if feed.alias.is_empty() { &feed.name } else { &feed.alias };
        Ok(Self::new(head, [name, alias], dtype, elem_type, &feed.data))
    }

    fn new(mut head: Vec<u8>, [name, alias]: [&str; 2], dtype: DType, elem_type: i32, elements: &Data) -> Self {
        if elem_type != 0 {
            integer(&mut head, 10, elem_type.into());
        }
        text(&mut head, 13, name.as_bytes());
        text(&mut head, 14, alias.as_bytes());
        let field = field::field_of(dtype);
        let data = data(elements, field);
        if field != field::STRINGS && !data.is_empty() {
            open(&mut head, field.number, data.len());
        }
        Self { head, data }
    }

    fn length(&self) -> usize {
        self.head.len() + self.data.len()
    }
}

/// Returns packed numbers without a tag, or strings that each have their tag and length.
pub fn data(elements: &Data, field: Field) -> Bytes {
    let bytes = match elements {
        Data::Dense(bytes) => bytes,
        Data::Device(bytes) => bytes.bytes(),
        Data::Strings(strings) => {
            let mut out =
                Buffer::with_capacity(strings.iter().map(|string| delimited_length(field.number, string.len())).sum());
            strings.iter().for_each(|string| text(&mut out, field.number, string));
            return out.freeze();
        }
    };
    let varints = |values: &mut dyn Iterator<Item = i64>| {
        let mut out = Buffer::with_capacity(bytes.len() / 2);
        values.for_each(|value| varint(&mut out, value as u64));
        out.freeze()
    };
    match field.scalar {
        DType::I64 => varints(&mut bytes.as_chunks().0.iter().map(|value| i64::from_le_bytes(*value))),
        DType::I32 => varints(&mut bytes.as_chunks().0.iter().map(|value| i32::from_le_bytes(*value).into())),
        DType::U32 => varints(&mut bytes.as_chunks().0.iter().map(|value| u32::from_le_bytes(*value).into())),
        // Packed floats, and booleans of 0 or 1, are their own bytes.
        _ => bytes.clone(),
    }
}
