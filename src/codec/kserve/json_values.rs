//! The `data` of a JSON input, which the parser has passed over because its type may come after it.

use std::{borrow::Cow, str::FromStr};

use bytes::Bytes;

use crate::{
    base::{
        error::{Result, bail, error, quote},
        request::MOST_STRINGS,
        tensor::{Buffer, DType, Data},
    },
    codec::{budget::Charge, too_many},
};

/// The values in valid JSON, whatever arrays they are nested in. Strings keep their quotes.
struct Values<'a>(&'a str);

impl<'a> Iterator for Values<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let is_between = |byte: &u8| matches!(byte, b',' | b'[' | b']') || byte.is_ascii_whitespace();
        let rest = &self.0[self.0.as_bytes().iter().position(|byte| !is_between(byte))?..];
        let length = if rest.starts_with('"') {
            string_length(rest.as_bytes())
        } else {
            rest.as_bytes().iter().position(is_between).unwrap_or(rest.len())
        };
        let value;
        (value, self.0) = rest.split_at(length);
        Some(value)
    }
}

/// Of the string that `bytes` start with, quotes included.
fn string_length(bytes: &[u8]) -> usize {
    let mut at = 1;
    while let Some(&byte) = bytes.get(at).filter(|&&byte| byte != b'"') {
        at += if byte == b'\\' { 2 } else { 1 };
    }
    bytes.len().min(at + 1)
}

/// Puts quotes around `NaN` and `Infinity`, which Python writes and Triton reads, but which are no JSON.
/// `None` if there are none.
pub fn quote_special_floats(json: &[u8]) -> Option<Vec<u8>> {
    let mut out = Vec::with_capacity(json.len());
    let mut rest = json;
    while let Some(&byte) = rest.first() {
        let special =
            ["NaN", "Infinity", "-Infinity", "Inf", "-Inf"].into_iter().find(|word| rest.starts_with(word.as_bytes()));
        let length = special.map_or(if byte == b'"' { string_length(rest) } else { 1 }, str::len);
        let mark = if special.is_some() { &b"\""[..] } else { &[] };
        [mark, &rest[..length], mark].iter().for_each(|part| out.extend_from_slice(part));
        rest = &rest[length..];
    }
    (out.len() > json.len()).then_some(out)
}

pub fn read(json: &str, dtype: DType, charge: &mut Charge) -> Result<Data> {
    if !json.starts_with('[') {
        bail!(InvalidInput, "'data' must be an array, even of one value");
    }
    if dtype == DType::String {
        return strings(json, charge);
    }
    let room = (json.bytes().filter(|&byte| byte == b',').count() + 1) * dtype.size();
    charge.add(room)?;
    let mut out = Buffer::with_capacity(room);
    macro_rules! push_all {
        ($parse:expr) => {
            Values(json)
                .try_for_each(|text| $parse(text).map(|value| out.extend_from_slice(&value.to_le_bytes())).ok_or(text))
        };
    }
    let pushed = match dtype {
        DType::F32 => push_all!(|text| float::<f32>(text, f32::is_finite)),
        DType::F64 => push_all!(|text| float::<f64>(text, f64::is_finite)),
        DType::I8 => push_all!(whole::<i8>),
        DType::I16 => push_all!(whole::<i16>),
        DType::I32 => push_all!(whole::<i32>),
        DType::I64 => push_all!(whole::<i64>),
        DType::U8 => push_all!(whole::<u8>),
        DType::U16 => push_all!(whole::<u16>),
        DType::U32 => push_all!(whole::<u32>),
        DType::U64 => push_all!(whole::<u64>),
        DType::Bool => push_all!(|text| bool::from_str(text).ok().map(u8::from)),
        _ => bail!(InvalidInput, "receiving {dtype} data via JSON is not supported; use the binary data format"),
    };
    pushed.map_err(|text| error!(InvalidInput, "'data' has {}, which is no {dtype} value", quote(text)))?;
    Ok(Data::Dense(out.freeze()))
}

/// JavaScript and pandas write NaN as `null`.
fn float<T: FromStr + Copy>(text: &str, is_finite: fn(T) -> bool) -> Option<T> {
    match text.strip_prefix('"') {
        Some(word) => word.strip_suffix('"').filter(|word| word.ends_with(char::is_alphabetic))?.parse().ok(),
        None if text == "null" => "NaN".parse().ok(),
        None => text.parse().ok().filter(|&value| is_finite(value)),
    }
}

fn whole<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

fn strings(json: &str, charge: &mut Charge) -> Result<Data> {
    let mut all = Vec::new();
    for text in Values(json) {
        if all.len() == MOST_STRINGS {
            return Err(too_many("strings in one input", MOST_STRINGS));
        }
        charge.add(size_of::<Bytes>() + text.len())?;
        let string = serde_json::from_str::<Cow<str>>(text);
        all.push(
            string
                .map_err(|_| error!(InvalidInput, "'data' has {}, which is no string", quote(text)))?
                .into_owned()
                .into(),
        );
    }
    Ok(Data::Strings(all))
}
