//! What the JSON dialects share: a body's encoding, and writing straight into bytes.
//!
//! Every member is written with a comma after it, which its container's end replaces.

use std::borrow::Cow;

use bytes::Bytes;

use super::budget::Charge;
use crate::base::{
    encoding,
    error::{Result, bail},
};

/// A body as its parser needs it. Windows editors start a file with a byte-order mark, and PowerShell writes UTF-16.
/// A body without a mark is neither copied nor checked.
pub fn as_utf8<'a>(body: &'a Bytes, charge: &mut Charge) -> Result<Cow<'a, Bytes>> {
    if !encoding::has_byte_order_mark(body) {
        return Ok(Cow::Borrowed(body));
    }
    // One byte becomes at most three.
    charge.add(3 * body.len())?;
    let text = encoding::text(body);
    if text.is_lossy {
        bail!(Malformed, "the JSON is not in the encoding that its byte-order mark states; send it as UTF-8");
    }
    Ok(Cow::Owned(text.content.into_owned().into()))
}

pub fn close(out: &mut Vec<u8>, end: &[u8]) {
    out.pop_if(|last| *last == b',');
    out.extend_from_slice(end);
}

/// `name` needs no escaping.
pub fn key(out: &mut Vec<u8>, name: &str) {
    out.push(b'"');
    out.extend_from_slice(name.as_bytes());
    out.extend_from_slice(b"\":");
}

pub fn text_member(out: &mut Vec<u8>, name: &str, text: &str) {
    key(out, name);
    string(out, text);
    out.push(b',');
}

pub fn array_member<T>(
    out: &mut Vec<u8>,
    name: &str,
    values: impl Iterator<Item = T>,
    write: impl Fn(&mut Vec<u8>, T),
) {
    key(out, name);
    out.push(b'[');
    for value in values {
        write(out, value);
        out.push(b',');
    }
    close(out, b"],");
}

pub fn integer(out: &mut Vec<u8>, value: impl itoa::Integer) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

pub fn boolean(out: &mut Vec<u8>, byte: &u8) {
    out.extend_from_slice(if *byte == 0 { b"false" } else { b"true" });
}

/// JSON has no word for a value that is not finite, so each dialect has `special` to write its name.
pub fn float(out: &mut Vec<u8>, value: f64, special: impl FnOnce(&mut Vec<u8>, &str)) {
    match value {
        f64::INFINITY => special(out, "Infinity"),
        f64::NEG_INFINITY => special(out, "-Infinity"),
        _ if value.is_nan() => special(out, "NaN"),
        _ => out.extend_from_slice(zmij::Buffer::new().format_finite(value).as_bytes()),
    }
}

pub fn string(out: &mut Vec<u8>, text: &str) {
    if text.bytes().any(|byte| byte < b' ' || byte == b'"' || byte == b'\\') {
        return serde_json::to_writer(out, text).expect("writing to memory cannot fail");
    }
    out.push(b'"');
    out.extend_from_slice(text.as_bytes());
    out.push(b'"');
}
