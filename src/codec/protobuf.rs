//! Reads and writes protobuf field by field, for the messages whose tensors generated code would copy.

use bytes::{Buf, Bytes};
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, encoded_len_varint, key_len, skip_field};

use super::budget::Charge;
use crate::base::{
    error::{Error, Result, bail, error},
    tensor::{Buffer, DType, Name},
};

fn malformed(cause: impl std::fmt::Display) -> Error {
    error!(Malformed, "the body is not a protobuf Request ({cause}); check the client's .proto and the content type")
}

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Varint(u64),
    Fixed(&'a [u8]),
    Delimited(&'a [u8]),
    Group,
}

pub fn next_field<'a>(rest: &mut &'a [u8]) -> Result<Option<(u32, Value<'a>)>> {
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
    pub fn bytes(self, field: &str) -> Result<&'a [u8]> {
        if let Self::Delimited(bytes) = self { Ok(bytes) } else { Err(wrong_form(field)) }
    }

    pub fn text(self, field: &str) -> Result<&'a str> {
        str::from_utf8(self.bytes(field)?).map_err(|_| malformed(format_args!("`{field}` is not UTF-8")))
    }

    pub fn name(self, field: &str) -> Result<Name> {
        super::name(self.text(field)?)
    }

    pub fn varint(self, field: &str) -> Result<u64> {
        if let Self::Varint(value) = self { Ok(value) } else { Err(wrong_form(field)) }
    }

    pub fn double(self, field: &str) -> Result<f64> {
        let bytes = if let Self::Fixed(bytes) = self { bytes.try_into().ok() } else { None };
        bytes.map(f64::from_le_bytes).ok_or_else(|| wrong_form(field))
    }

    /// Adds this field's `int32` values to `list`. `what` names them in the error for more than `most`.
    pub fn int32s(
        self,
        field: &str,
        what: &str,
        most: usize,
        list: &mut (impl Extend<i64> + AsRef<[i64]>),
        charge: &mut Charge,
    ) -> Result<()> {
        self.each_varint(field, |value| {
            list.extend([i64::from(value as i32)]);
            if list.as_ref().len() > most { Err(super::too_many(what, most)) } else { charge.add(size_of::<i64>()) }
        })
    }

    /// Calls `each` with the values of a repeated integer field, packed or not.
    pub fn each_varint(self, field: &str, mut each: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let Self::Delimited(mut packed) = self else { return each(self.varint(field)?) };
        while packed.has_remaining() {
            each(decode_varint(&mut packed).map_err(malformed)?)?;
        }
        Ok(())
    }
}

/// Collects a numeric field's elements. They stay a view if they come in one piece that needs no decoding.
#[derive(Default)]
pub struct Elements<'a> {
    view: &'a [u8],
    owned: Buffer,
}

impl<'a> Elements<'a> {
    pub fn add(&mut self, field: &str, scalar: DType, value: Value<'a>, charge: &mut Charge) -> Result<()> {
        let size = scalar.size();
        match value {
            _ if !scalar.is_float() => {
                let count = if let Value::Delimited(packed) = value {
                    packed.iter().filter(|&&byte| byte < 0x80).count()
                } else {
                    1
                };
                charge.add(count * size)?;
                self.owned.reserve_towards(count * size, 0);
                value.each_varint(field, |number| {
                    match scalar {
                        DType::I64 | DType::U64 => self.owned.extend_from_slice(&number.to_le_bytes()),
                        DType::Bool => self.owned.push((number != 0).into()),
                        DType::I32 | DType::U32 => self.owned.extend_from_slice(&(number as u32).to_le_bytes()),
                        _ => {
                            let bytes = &number.to_le_bytes()[..size];
                            if scalar.decode(bytes) != f64::from(number as i32) {
                                bail!(InvalidInput, "`{field}` has {}, which is no {scalar} value", number as i32);
                            }
                            self.owned.extend_from_slice(bytes);
                        }
                    }
                    Ok(())
                })?;
            }
            Value::Delimited(bytes) if bytes.len() % size == 0 => self.add_bytes(bytes),
            Value::Fixed(bytes) if bytes.len() == size => self.add_bytes(bytes),
            _ => return Err(wrong_form(field)),
        }
        Ok(())
    }

    /// Returns the elements. `body` must be the message that they were read from.
    pub fn into_bytes(self, body: &Bytes) -> Bytes {
        if self.owned.is_empty() { body.slice_ref(self.view) } else { self.owned.freeze() }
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

pub fn check_reply_size(bytes: usize) -> Result<()> {
    if bytes > i32::MAX as usize {
        bail!(
            TooLarge,
            "the reply would be {bytes} bytes, over protobuf's limit of 2 GiB; send fewer rows, or fetch less"
        );
    }
    Ok(())
}

pub fn delimited_length(number: u32, length: usize) -> usize {
    key_len(number) + encoded_len_varint(length as u64) + length
}

/// Returns the bytes that [`packed`] writes.
pub fn packed_length(number: u32, values: impl Iterator<Item = u64>) -> usize {
    let length = values.map(encoded_len_varint).sum();
    if length > 0 { delimited_length(number, length) } else { 0 }
}

/// Prost's function for this goes through `BufMut` for each byte, which costs several times as much.
pub fn varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub fn integer(out: &mut Vec<u8>, number: u32, value: i64) {
    varint(out, (number << 3 | WireType::Varint as u32).into());
    varint(out, value as u64);
}

#[inline(never)]
pub fn open(out: &mut Vec<u8>, number: u32, length: usize) {
    varint(out, (number << 3 | WireType::LengthDelimited as u32).into());
    varint(out, length as u64);
}

#[inline(never)]
pub fn text(out: &mut Vec<u8>, number: u32, bytes: &[u8]) {
    open(out, number, bytes.len());
    out.extend_from_slice(bytes);
}

pub fn packed(out: &mut Vec<u8>, number: u32, values: impl Iterator<Item = u64> + Clone) {
    let length = values.clone().map(encoded_len_varint).sum();
    if length > 0 {
        open(out, number, length);
        values.for_each(|value| varint(out, value));
    }
}
