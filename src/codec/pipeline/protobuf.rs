//! Reads and writes the pipeline's messages as protobuf, for gRPC.

use bytes::{Buf, Bytes};
use prost::encoding::int32;

use super::{Call, Draft, Reply, TensorDraft, field};
use crate::{
    base::{
        error::Result,
        request::{MOST_DIMENSIONS, MOST_OFFSETS, MOST_STRINGS},
    },
    codec::{
        budget::Charge,
        chunks::Chunks,
        paddle::protobuf_writer,
        protobuf::{Elements, check_reply_size, next_field, open, packed, text},
        too_many,
    },
};

pub fn read(body: &Bytes, charge: &mut Charge) -> Result<Call> {
    let mut draft = Draft::default();
    let mut rest = &body[..];
    while let Some((number, value)) = next_field(&mut rest)? {
        match number {
            1 => draft.keys.push(value.name("key")?),
            2 => draft.values.push(body.slice_ref(value.bytes("value")?)),
            3 => draft.tensors.push(tensor(body, value.bytes("tensors")?, charge)?.finish(charge)?),
            4 => draft.name = value.name("name")?,
            6 => draft.log_id = value.varint("logid")?,
            _ => {}
        }
        draft.check_counts()?;
    }
    draft.finish()
}

fn tensor(body: &Bytes, mut rest: &[u8], charge: &mut Charge) -> Result<TensorDraft> {
    let mut draft = TensorDraft::default();
    let mut numbers = <[Elements; 8]>::default();
    while let Some((number, value)) = next_field(&mut rest)? {
        match number {
            1..=8 => numbers[number as usize - 1].add(field(number).name, field(number).scalar, value, charge)?,
            9 if draft.strings.len() == MOST_STRINGS => return Err(too_many("strings", MOST_STRINGS)),
            9 => draft.strings.push(body.slice_ref(value.bytes("str_data")?)),
            10 => draft.file = body.slice_ref(value.bytes("byte_data")?),
            20 => draft.elem_type = (value.varint("elem_type")? as i32).into(),
            21 => value.int32s("shape", "dimensions in one shape", MOST_DIMENSIONS, &mut draft.shape, charge)?,
            22 => value.int32s("lod", "offsets in one lod", MOST_OFFSETS, &mut draft.lod, charge)?,
            23 => draft.name = value.name("name")?,
            _ => {}
        }
    }
    let all = (1..).zip(numbers).map(|(number, elements)| (field(number), elements.into_bytes(body)));
    Ok(TensorDraft { numbers: all.filter(|(_, bytes)| !bytes.is_empty()).collect(), ..draft })
}

pub fn write(reply: Reply) -> Result<Chunks> {
    let mut out = Chunks::default();
    if reply.err_no != 0 {
        int32::encode(1, &reply.err_no, out.tail());
        text(out.tail(), 2, reply.err_msg.as_bytes());
    }
    for (key, value) in reply.values {
        text(out.tail(), 3, key.as_bytes());
        open(out.tail(), 4, value.len());
        out.push(value.into());
    }
    for (name, code, field, tensor) in reply.tensors {
        let mut head = Vec::new();
        let data = protobuf_writer::data(tensor.data(), field);
        int32::encode(20, &(code as i32), &mut head);
        packed(&mut head, 21, tensor.shape().iter().map(|&size| size as u64));
        packed(&mut head, 22, tensor.lod().levels().iter().flatten().map(|&offset| offset as u64));
        text(&mut head, 23, name.as_bytes());
        open(&mut head, field.number, data.len());
        open(out.tail(), 5, head.len() + data.len());
        out.tail().extend_from_slice(&head);
        out.push(data);
    }
    check_reply_size(out.remaining()).map(|()| out)
}
