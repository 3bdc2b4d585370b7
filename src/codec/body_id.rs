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

#[derive(Debug, PartialEq)]
enum Id {
    Text(String),
    Number(u64),
}

/// Returns KServe's id, after the body's decoding has ended in `error`. A number is none: for `generate` it is an input
/// or a parameter, whose value must stay out of the log.
#[cold]
pub fn find_text(body: &Bytes, place: Place, error: &Error, charge: &mut Charge) -> Option<String> {
    if let Id::Text(text) = find(body, place, error, charge)? { Some(text) } else { None }
}

/// Does what [`find_text`] does for Paddle's number, which JSON may have in quotes. It returns 0 if there is none.
#[cold]
pub fn find_log_id(body: &Bytes, place: Place, error: &Error, charge: &mut Charge) -> u64 {
    match find(body, place, error, charge) {
        Some(Id::Number(number)) => number,
        Some(Id::Text(text)) => text.parse().or_else(|_| text.parse().map(i64::cast_unsigned)).unwrap_or(0),
        None => 0,
    }
}

/// A body that was refused for a limit is not searched, since that refusal must be quick.
fn find(body: &Bytes, place: Place, error: &Error, charge: &mut Charge) -> Option<Id> {
    match place {
        _ if !matches!(error.kind, Kind::Malformed | Kind::InvalidInput) => None,
        Place::JsonKey(key) => in_json(&as_utf8(body, charge).ok()?, key),
        Place::ProtobufField(number) => in_protobuf(body, number),
    }
}

fn in_json(body: &[u8], wanted: &str) -> Option<Id> {
    let mut reader = Reader::new(body.utf8_chunks().next()?.valid(), &DIALECT);
    let mut key = reader.next_key(true).ok()??;
    while key.decode() != wanted {
        reader.skip().ok()?;
        key = reader.next_key(false).ok()??;
    }
    match reader.peek().and_then(|peek| reader.value(peek)).ok()? {
        Value::Text(text) => Some(Id::Text(text.decode().into())),
        // A pipeline's number is signed.
        Value::Int(number) => Some(Id::Number(number.cast_unsigned())),
        Value::Large(number) => Some(Id::Number(number)),
        _ => None,
    }
}

fn in_protobuf(mut body: &[u8], wanted: u32) -> Option<Id> {
    match std::iter::from_fn(|| next_field(&mut body).ok()?).find(|field| field.0 == wanted)?.1 {
        protobuf::Value::Varint(number) => Some(Id::Number(number)),
        other => other.text("").ok().map(|text| Id::Text(text.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_id_at_the_top_of_what_is_still_json_counts() {
        for (body, expected) in [
            (&br#"{"x": [{"id": "inner"}, NaN], "id": "a\u0062"}"#[..], Some(Id::Text("ab".into()))),
            (br#" {"id": 18446744073709551615, "x": ["#, Some(Id::Number(u64::MAX))),
            (b"{\"id\": \"before\"}\xff\x00", Some(Id::Text("before".into()))),
            (br#"{"x": [1,, "id": "after"}"#, None),
            (br#"{"x": {"id": "inner"}}"#, None),
            (br#"{"id": ["list"]}"#, None),
            (br#"["id", "list"]"#, None),
            (b"", None),
        ] {
            assert_eq!(in_json(body, "id"), expected, "{}", body.escape_ascii());
        }
    }

    #[test]
    fn a_field_is_found_past_a_damaged_message_but_not_past_a_cut() {
        assert_eq!(in_protobuf(b"\x0a\x02\xff\xff\x20\x2a", 4), Some(Id::Number(42)));
        assert_eq!(in_protobuf(b"\x0a\x00\x1a\x02ab\x0a\x7f", 3), Some(Id::Text("ab".into())));
        assert_eq!(in_protobuf(b"\x0a\x7f\x20\x2a", 4), None);
    }
}
