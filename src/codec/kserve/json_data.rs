//! Reads the `data` array of a JSON input into tensor bytes. The array may be flat or nested in any way.

use bytes::Bytes;

use crate::{
    base::{
        error::{Error, Result, bail, error, quote},
        request::MOST_STRINGS,
        tensor::{DType, Data},
    },
    codec::{
        budget::Charge,
        json::{Peek, Reader, Value},
        too_many,
    },
};

pub fn read(reader: &mut Reader, input: &str, dtype: DType, charge: &mut Charge) -> Result<Data> {
    let data = match dtype {
        _ if reader.peek()? != Peek::Array => Err(error!(InvalidInput, "'data' must be an array, even of one value")),
        DType::String => strings(reader, charge),
        _ => numbers(reader, dtype, charge),
    };
    data.map_err(|error| error.about(format_args!("input '{input}'")))
}

fn numbers(reader: &mut Reader, dtype: DType, charge: &mut Charge) -> Result<Data> {
    let mut out = reader.buffer_for_array(dtype, charge)?;
    macro_rules! read_all {
        ($read:ident, $convert:expr) => {
            reader.flattened_array(|reader, peek| {
                let value = reader.$read(peek)?;
                let element =
                    $convert(value, &*reader).ok_or_else(|| wrong_type(reader, format_args!("{dtype} value")))?;
                out.extend_from_slice(&element.to_le_bytes());
                Ok(())
            })?
        };
        ($integer:ty) => {
            read_all!(value, |value: Value, _| value.integer::<$integer>())
        };
    }
    match dtype {
        DType::F32 => read_all!(float_value, |value, reader| narrow(float(value)?, reader)),
        DType::F64 => read_all!(float_value, |value, _| float(value)),
        DType::I8 => read_all!(i8),
        DType::I16 => read_all!(i16),
        DType::I32 => read_all!(i32),
        DType::I64 => read_all!(i64),
        DType::U8 => read_all!(u8),
        DType::U16 => read_all!(u16),
        DType::U32 => read_all!(u32),
        DType::U64 => read_all!(u64),
        DType::Bool => {
            read_all!(value, |value, _| if let Value::Bool(bit) = value { Some(u8::from(bit)) } else { None })
        }
        _ => bail!(InvalidInput, "receiving {dtype} data via JSON is not supported; use the binary data format"),
    }
    Ok(Data::Dense(out.freeze()))
}

#[inline(always)]
fn float(value: Value) -> Option<f64> {
    match value {
        Value::Float(float) => Some(float),
        // JavaScript and pandas write NaN as `null`.
        Value::Null => Some(f64::NAN),
        Value::Text(text) => non_finite(text.raw()),
        _ => None,
    }
}

/// Parses a word such as "NaN" or "Infinity". No other number may come in quotes.
#[cold]
fn non_finite(word: &str) -> Option<f64> {
    word.parse().ok().filter(|_| word.ends_with(char::is_alphabetic))
}

/// Returns the FP32 value nearest to the text that `reader` has just parsed as `wide`, or `None` if it overflows.
///
/// Casting `wide` rounds a second time, which goes wrong only if `wide` lies halfway between two FP32 values. In that
/// case the text is parsed again, as it is outside FP32's normal range, where the test for halfway does not hold.
#[inline]
fn narrow(wide: f64, reader: &Reader) -> Option<f32> {
    const HALFWAY: u64 = 1 << (f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS - 1);
    let is_normal = (f64::from(f32::MIN_POSITIVE)..=f64::from(f32::MAX)).contains(&wide.abs());
    if (is_normal && wide.to_bits() % (2 * HALFWAY) != HALFWAY) || wide == 0.0 || !wide.is_finite() {
        return Some(wide as f32);
    }
    reader.last_value().parse().ok().filter(|single: &f32| single.is_finite())
}

fn strings(reader: &mut Reader, charge: &mut Charge) -> Result<Data> {
    let mut all = Vec::new();
    reader.flattened_array(|reader, peek| {
        if all.len() == MOST_STRINGS {
            return Err(too_many("strings in one input", MOST_STRINGS));
        }
        let text = reader.value(peek)?.text().ok_or_else(|| wrong_type(reader, format_args!("string")))?;
        charge.add(size_of::<Bytes>() + text.raw().len()).map(|()| all.push(text.decode().into_owned().into()))
    })?;
    Ok(Data::Strings(all))
}

#[cold]
fn wrong_type(reader: &Reader, expected: std::fmt::Arguments) -> Error {
    error!(InvalidInput, "'data' has {}, which is no {expected}", quote(reader.last_value()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::json::Dialect;

    const DIALECT: Dialect = Dialect {
        allows_bare_non_finite: true,
        allows_control_characters: false,
        malformed: |cause| error!(Malformed, "{cause}"),
    };

    fn read_fp32(number: &str) -> Option<u32> {
        let json = format!("[{number}]");
        let data = read(&mut Reader::new(&json, &DIALECT), "x", DType::F32, &mut Charge::free()).ok()?;
        Some(u32::from_le_bytes(data.packed()[..].try_into().unwrap()))
    }

    #[test]
    fn fp32_is_rounded_once_from_the_text_even_beside_a_halfway_point() {
        let mut random = fastrand::Rng::with_seed(1);
        let edges = [0, 1, f32::MIN_POSITIVE.to_bits() - 1, f32::MAX.to_bits() - 1];
        for bits in edges.into_iter().chain((0..3000).map(|_| random.u32(..f32::MAX.to_bits()))) {
            let halfway = (f64::from(f32::from_bits(bits)) + f64::from(f32::from_bits(bits + 1))) / 2.0;
            let exact = format!("{halfway:.160e}");
            let just_above = exact.replace('e', "1e");
            for text in [format!("{halfway:e}"), format!("-{halfway:.8e}"), exact, just_above] {
                assert_eq!(read_fp32(&text), Some(text.parse::<f32>().unwrap().to_bits()), "{text}");
            }
        }
        assert_eq!(read_fp32("-0"), Some((-0.0_f32).to_bits()));
        assert_eq!(read_fp32("3.5e38"), None);
    }
}
