//! Reads a binary `Request`. Generated code would copy floats one by one; here they stay a view of the body.

use bytes::{Buf, Bytes};
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use super::field::{self, Draft, Field, too_many};
use crate::{
    error::{Error, Result, error},
    request::{Feed, MOST_DIMENSIONS, MOST_OFFSETS, MOST_STRINGS, MOST_TENSORS, Request},
    tensor::{Buffer, DType, Data, Name},
    wire::budget::Charge,
};

pub fn read(body: &Bytes, charge: &mut Charge) -> Result<Request> {
    let mut request = Request::default();
    let (mut rest, mut strings) = (&body[..], 0);
    while let Some((number, value)) = next_field(&mut rest)? {
        match number {
            1 if request.feeds.len() == MOST_TENSORS => return Err(too_many("tensors", MOST_TENSORS)),
            1 => request.feeds.push(tensor(body, value.bytes("tensor")?, &mut strings, charge)?),
            2 if request.fetches.len() == MOST_TENSORS => return Err(too_many("fetch names", MOST_TENSORS)),
            2 => request.fetches.push(value.name("fetch_var_names")?),
            3 => request.profile = value.varint("profile_server")? != 0,
            4 => request.log_id = value.varint("log_id")?,
            _ => {}
        }
    }
    Ok(request)
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    error!(Malformed, "the body is not a protobuf Request ({cause}); check the client's .proto and the content type")
}

#[derive(Clone, Copy)]
enum Value<'a> {
    Varint(u64),
    Fixed(&'a [u8]),
    Delimited(&'a [u8]),
    Group,
}

fn next_field<'a>(rest: &mut &'a [u8]) -> Result<Option<(u32, Value<'a>)>> {
    if rest.is_empty() {
        return Ok(None);
    }
    let (number, wire_type) = decode_key(rest).map_err(malformed)?;
    let take = |rest: &mut &'a [u8], length: u64| {
        rest.split_off(..length as usize).ok_or_else(|| malformed("it is cut short"))
    };
    let value = match wire_type {
        WireType::Varint => Value::Varint(decode_varint(rest).map_err(malformed)?),
        WireType::ThirtyTwoBit => Value::Fixed(take(rest, 4)?),
        WireType::SixtyFourBit => Value::Fixed(take(rest, 8)?),
        WireType::LengthDelimited => {
            Value::Delimited(decode_varint(rest).map_err(malformed).and_then(|length| take(rest, length))?)
        }
        _ => skip_field(wire_type, number, rest, DecodeContext::default()).map(|()| Value::Group).map_err(malformed)?,
    };
    Ok(Some((number, value)))
}

fn wrong_form(field: &str) -> Error {
    malformed(format_args!("`{field}` has the wrong wire type or length"))
}

impl<'a> Value<'a> {
    fn bytes(self, field: &str) -> Result<&'a [u8]> {
        if let Self::Delimited(bytes) = self { Ok(bytes) } else { Err(wrong_form(field)) }
    }

    fn name(self, field: &str) -> Result<Name> {
        field::name(str::from_utf8(self.bytes(field)?).map_err(|_| malformed(format_args!("`{field}` is not UTF-8")))?)
    }

    fn varint(self, field: &str) -> Result<u64> {
        if let Self::Varint(value) = self { Ok(value) } else { Err(wrong_form(field)) }
    }

    /// The values of a repeated integer field, packed or not.
    fn each_varint(self, field: &str, mut each: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let Self::Delimited(mut packed) = self else { return each(self.varint(field)?) };
        while packed.has_remaining() {
            each(decode_varint(&mut packed).map_err(malformed)?)?;
        }
        Ok(())
    }
}

/// A numeric field's elements so far: a view while they have come in one piece that needs no decoding.
#[derive(Default)]
struct Elements<'a> {
    view: &'a [u8],
    owned: Buffer,
}

impl<'a> Elements<'a> {
    fn add(&mut self, field: Field, value: Value<'a>, charge: &mut Charge) -> Result<()> {
        let size = field.scalar.size();
        match value {
            _ if !field.scalar.is_float() => {
                let count = if let Value::Delimited(packed) = value {
                    packed.iter().filter(|&&byte| byte < 0x80).count()
                } else {
                    1
                };
                charge.add(count * size)?;
                self.owned.reserve_towards(count * size, 0);
                value.each_varint(field.name, |number| {
                    match field.scalar {
                        DType::I64 => self.owned.extend_from_slice(&number.to_le_bytes()),
                        DType::Bool => self.owned.push((number != 0).into()),
                        _ => self.owned.extend_from_slice(&(number as u32).to_le_bytes()),
                    }
                    Ok(())
                })?;
            }
            Value::Delimited(bytes) if bytes.len() % size == 0 => self.add_bytes(bytes),
            Value::Fixed(bytes) if bytes.len() == size => self.add_bytes(bytes),
            _ => return Err(wrong_form(field.name)),
        }
        Ok(())
    }

    fn add_bytes(&mut self, bytes: &'a [u8]) {
        if self.view.is_empty() && self.owned.is_empty() {
            self.view = bytes;
        } else {
            self.owned.extend_from_slice(std::mem::take(&mut self.view));
            self.owned.extend_from_slice(bytes);
        }
    }
}

/// `all_strings` counts the strings of the whole request.
fn tensor(body: &Bytes, mut rest: &[u8], all_strings: &mut usize, charge: &mut Charge) -> Result<Feed> {
    let (mut draft, mut strings, mut raw) = (Draft::default(), Vec::new(), &[][..]);
    let mut numeric: smallvec::SmallVec<[(Field, Elements); 1]> = Default::default();
    while let Some((number, value)) = next_field(&mut rest)? {
        match number {
            1..=8 => {
                let field = field::NUMERIC[number as usize - 1];
                let position = numeric.iter().position(|(known, _)| known.number == number).unwrap_or_else(|| {
                    numeric.push((field, Elements::default()));
                    numeric.len() - 1
                });
                numeric[position].1.add(field, value, charge)?;
            }
            9 if *all_strings == MOST_STRINGS => return Err(too_many("strings", MOST_STRINGS)),
            9 => {
                strings.push(body.slice_ref(value.bytes("data")?));
                *all_strings += 1;
                charge.add(size_of::<Bytes>())?;
            }
            10 => draft.elem_type = (value.varint("elem_type")? as i32).into(),
            11 => value.each_varint("shape", |size| {
                draft.shape.push((size as i32).into());
                if draft.shape.len() > MOST_DIMENSIONS {
                    Err(too_many("dimensions in one shape", MOST_DIMENSIONS))
                } else {
                    Ok(())
                }
            })?,
            12 => value.each_varint("lod", |offset| {
                charge.add(size_of::<i64>())?;
                draft.lod.push((offset as i32).into());
                if draft.lod.len() > MOST_OFFSETS { Err(too_many("offsets in one lod", MOST_OFFSETS)) } else { Ok(()) }
            })?,
            13 => draft.name = value.name("name")?,
            14 => draft.alias = value.name("alias_name")?,
            15 => raw = value.bytes("tensor_content")?,
            _ => {}
        }
    }
    let bytes = |elements: Elements| {
        if elements.owned.is_empty() { body.slice_ref(elements.view) } else { elements.owned.freeze() }
    };
    let dense = numeric
        .into_iter()
        .map(|(field, elements)| (field, bytes(elements)))
        .chain([(field::RAW, body.slice_ref(raw))]);
    draft.data.extend(dense.filter(|(_, bytes)| !bytes.is_empty()).map(|(field, bytes)| (field, Data::Dense(bytes))));
    draft.data.extend((!strings.is_empty()).then_some((field::STRINGS, Data::Strings(strings))));
    draft.finish()
}
