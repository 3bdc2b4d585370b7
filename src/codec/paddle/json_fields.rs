//! Reads the value of one protobuf field from JSON, for Paddle's requests and its pipelines' alike.
//!
//! A field that is `null` keeps its default, and a number may come as a string.

use std::fmt::Display;

use bytes::Bytes;

use super::field::{self, Field};
use crate::{
    base::{
        encoding::base64,
        error::{Result, error},
        request::MOST_STRINGS,
        tensor::{Buffer, DType, Data, Name},
    },
    codec::{
        self,
        budget::Charge,
        json::{Peek, Reader, Text, Value},
        too_many,
    },
};

pub fn scalar<T: Default>(reader: &mut Reader, expected: &str, convert: impl Fn(Value) -> Option<T>) -> Result<T> {
    reader.scalar(expected, |value| if let Value::Null = value { Some(T::default()) } else { convert(value) })
}

pub fn name(reader: &mut Reader) -> Result<Name> {
    if reader.take_null()? { Ok(Name::default()) } else { codec::name(&reader.string()?) }
}

pub fn repeated<'a>(
    reader: &mut Reader<'a>,
    expected: impl Display,
    read: impl FnMut(&mut Reader<'a>, Peek) -> Result<()>,
) -> Result<()> {
    if reader.take_null()? { Ok(()) } else { reader.array(expected, read) }
}

pub fn strings(reader: &mut Reader, mut take: impl FnMut(Text) -> Result<()>) -> Result<()> {
    const EXPECTED: &str = "a flat array of string values";
    repeated(reader, EXPECTED, |reader, _| take(reader.scalar(EXPECTED, Value::text)?))
}

/// Reads a shape or a list of offsets. `what` names its items in the error for more than `limit` of them.
pub fn sizes<L: Default + Extend<i64>>(
    reader: &mut Reader,
    what: &str,
    limit: usize,
    charge: &mut Charge,
) -> Result<L> {
    const EXPECTED: &str = "a flat array of INT32 values";
    let mut list = L::default();
    let mut count = 0;
    repeated(reader, EXPECTED, |reader, _| {
        let size: i32 = reader.scalar(EXPECTED, integer)?;
        count += 1;
        if count > limit {
            return Err(too_many(what, limit));
        }
        charge.add(size_of::<i64>()).map(|()| list.extend([size.into()]))
    })?;
    Ok(list)
}

/// Reads one of a tensor's data fields. `string_count` counts the string elements of the whole request.
pub fn data(reader: &mut Reader, field: Field, string_count: &mut usize, charge: &mut Charge) -> Result<Data> {
    if field.number == field::STRINGS.number {
        let mut all = Vec::new();
        strings(reader, |text| {
            *string_count += 1;
            if *string_count > MOST_STRINGS {
                return Err(too_many("strings", MOST_STRINGS));
            }
            charge.add(size_of::<Bytes>() + text.raw().len()).map(|()| all.push(text.decode().into_owned().into()))
        })?;
        return Ok(Data::Strings(all));
    }
    let buffer = if reader.take_null()? {
        Buffer::default()
    } else if field.number == field::RAW.number {
        let text = reader.scalar("a base64 string", Value::text)?.decode();
        let size = base64::decoded_size(text.as_bytes());
        charge.add(size)?;
        let mut buffer = Buffer::with_capacity(size);
        let decoded = base64::decode_into(text.as_bytes(), &mut buffer);
        decoded.map_err(|cause| error!(InvalidInput, "`{}`: {cause}", reader.key()))?;
        buffer
    } else {
        numbers(reader, field.scalar, charge)?
    };
    Ok(Data::Dense(buffer.freeze()))
}

fn numbers(reader: &mut Reader, dtype: DType, charge: &mut Charge) -> Result<Buffer> {
    let mut out = reader.buffer_for_array(dtype, charge)?;
    let expected = format_args!("a flat array of {dtype} values");
    macro_rules! read_all {
        ($read:ident, $convert:expr) => {
            reader.array(expected, |reader, peek| {
                let element = $convert(reader.$read(peek)?).ok_or_else(|| reader.unexpected(expected))?;
                out.extend_from_slice(&element.to_le_bytes());
                Ok(())
            })?
        };
    }
    match dtype {
        DType::F32 => read_all!(float_value, |value| {
            float(value).filter(|&wide| (wide as f32).is_finite() == wide.is_finite()).map(|wide| wide as f32)
        }),
        DType::F64 => read_all!(float_value, float),
        DType::I64 => read_all!(value, integer::<i64>),
        DType::I32 => read_all!(value, integer::<i32>),
        DType::U32 => read_all!(value, integer::<u32>),
        _ => read_all!(value, |value| boolean(value).map(u8::from)),
    }
    Ok(out)
}

#[inline]
pub fn integer<T: TryFrom<i64> + TryFrom<u64> + TryFrom<i128>>(value: Value) -> Option<T> {
    match value {
        // From 2^53 on, a float may already have lost digits.
        Value::Float(float) if float.fract() == 0.0 && float.abs() < 9e15 => (float as i64).try_into().ok(),
        Value::Text(text) => text.decode().parse::<i128>().ok()?.try_into().ok(),
        _ => value.integer(),
    }
}

#[inline]
fn float(value: Value) -> Option<f64> {
    match value {
        Value::Float(float) => Some(float),
        Value::Text(text) => text.decode().parse().ok(),
        // JavaScript and pandas write NaN as `null`.
        Value::Null => Some(f64::NAN),
        _ => None,
    }
}

pub fn boolean(value: Value) -> Option<bool> {
    match value {
        Value::Bool(value) => Some(value),
        Value::Int(bit @ (0 | 1)) => Some(bit == 1),
        _ => None,
    }
}
