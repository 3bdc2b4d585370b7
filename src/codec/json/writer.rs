//! Writes JSON straight into bytes.
//!
//! Every member is written with a comma after it, and [`close`] replaces the last comma with the container's end.
//! The helpers that a reply calls from many places are not inlined, since a small request's time follows its code's size.

#[inline(never)]
pub fn close(out: &mut Vec<u8>, end: &[u8]) {
    out.pop_if(|last| *last == b',');
    out.extend_from_slice(end);
}

/// Writes a member's key, which must need no escaping.
#[inline(never)]
pub fn key(out: &mut Vec<u8>, name: &str) {
    out.push(b'"');
    out.extend_from_slice(name.as_bytes());
    out.extend_from_slice(b"\":");
}

#[inline(never)]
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

#[inline(never)]
pub fn integer(out: &mut Vec<u8>, value: impl itoa::Integer) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

pub fn boolean(out: &mut Vec<u8>, byte: &u8) {
    out.extend_from_slice(if *byte == 0 { b"false" } else { b"true" });
}

/// Writes a float. JSON has no NaN or infinity, so `special` writes the name of such a value in the dialect's way.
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
