//! Finds the id in a body that could not be decoded, so that the failure is answered and logged under it.
//!
//! The id may stand after the fault, as Paddle's `log_id` always does in protobuf. The search fails only where the body
//! stops being JSON or protobuf before it.

use bytes::Bytes;

use super::{
    budget::Charge,
    json::{Dialect, Reader, Value, as_utf8},
    protobuf::{self, next_field},
};
use crate::base::error::{Error, Kind, error};

/// It takes whatever any protocol's dialect does.
const DIALECT: Dialect = Dialect {
    allows_bare_non_finite: true,
    allows_control_characters: true,
    malformed: |cause| error!(Malformed, "{cause}"),
};

/// Where a protocol has its id, at the top level of a body.
#[derive(Clone, Copy)]
pub enum Place {
    JsonKey(&'static str),
    ProtobufField(u32),
}

/// Returns the id as text, after the body's decoding has ended in `error`. A body that was refused for a limit is not
/// searched, since that refusal must be quick.
#[cold]
pub fn find(body: &Bytes, place: Place, error: &Error, charge: &mut Charge) -> Option<String> {
    match place {
        _ if !matches!(error.kind, Kind::Malformed | Kind::InvalidInput) => None,
        Place::JsonKey(key) => in_json(&as_utf8(body, charge).ok()?, key),
        Place::ProtobufField(number) => in_protobuf(body, number),
    }
}

/// Does what [`find`] does, for one of Paddle's numbers. It returns 0 if there is none.
#[cold]
pub fn find_log_id(body: &Bytes, place: Place, error: &Error, charge: &mut Charge) -> u64 {
    // A pipeline's number is signed.
    let parse = |text: String| text.parse().ok().or_else(|| text.parse().ok().map(i64::cast_unsigned));
    find(body, place, error, charge).and_then(parse).unwrap_or(0)
}

fn in_json(body: &[u8], wanted: &str) -> Option<String> {
    let mut reader = Reader::new(body.utf8_chunks().next()?.valid(), &DIALECT);
    let mut key = reader.next_key(true).ok()??;
    while key.decode() != wanted {
        reader.skip().ok()?;
        key = reader.next_key(false).ok()??;
    }
    match reader.peek().and_then(|peek| reader.value(peek)).ok()? {
        Value::Text(text) => Some(text.decode().into()),
        Value::Int(_) | Value::Large(_) => Some(reader.last_value().into()),
        _ => None,
    }
}

fn in_protobuf(mut body: &[u8], wanted: u32) -> Option<String> {
    match std::iter::from_fn(|| next_field(&mut body).ok()?).find(|field| field.0 == wanted)?.1 {
        protobuf::Value::Varint(number) => Some(number.to_string()),
        other => other.text("").ok().map(Into::into),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_id_at_the_top_of_what_is_still_json_counts() {
        for (body, expected) in [
            (&br#"{"x": [{"id": "inner"}, NaN], "id": "a\u0062"}"#[..], Some("ab")),
            (br#" {"id": 18446744073709551615, "x": ["#, Some("18446744073709551615")),
            (b"{\"id\": \"before\"}\xff\x00", Some("before")),
            (br#"{"x": [1,, "id": "after"}"#, None),
            (br#"{"x": {"id": "inner"}}"#, None),
            (br#"{"id": ["list"]}"#, None),
            (br#"["id", "list"]"#, None),
            (b"", None),
        ] {
            assert_eq!(in_json(body, "id").as_deref(), expected, "{}", body.escape_ascii());
        }
    }

    #[test]
    fn a_field_is_found_past_a_damaged_message_but_not_past_a_cut() {
        assert_eq!(in_protobuf(b"\x0a\x02\xff\xff\x20\x2a", 4).as_deref(), Some("42"));
        assert_eq!(in_protobuf(b"\x0a\x00\x1a\x02ab\x0a\x7f", 3).as_deref(), Some("ab"));
        assert_eq!(in_protobuf(b"\x0a\x7f\x20\x2a", 4), None);
    }
}
