//! The text by which one request is known in its reply, the log and its trace.

use std::fmt::Write;

use smol_str::SmolStrBuilder;

use crate::base::tensor::Name;

/// The header, gRPC metadata key and brpc user field that carry the id, both ways.
pub const HEADER: &str = "x-request-id";

/// The most bytes that are kept of a client's id.
const LONGEST: usize = 128;

/// Returns a new id of 16 random hexadecimal digits. It allocates nothing, and touches nothing that threads share.
#[inline]
pub fn generate() -> Name {
    const EACH: u128 = u128::MAX / 255;
    let values = fastrand::u128(..) & (15 * EACH);
    // Adding 6 carries into a byte's upper half where its value is 10 or more, and so needs a letter.
    let letters = (values + 6 * EACH) >> 4 & EACH;
    let digits = (values + u128::from(b'0') * EACH + u128::from(b'a' - b'0' - 10) * letters).to_le_bytes();
    // SAFETY: each byte is one of `0` to `9` or `a` to `f`.
    Name::new_inline(unsafe { str::from_utf8_unchecked(&digits) })
}

/// Returns a client's text as one bounded word of visible ASCII, which is safe in a header and in a line of the log.
/// Any other byte is percent-encoded.
pub fn clean(text: &[u8]) -> Name {
    if let Some(word) =
        str::from_utf8(text).ok().filter(|_| text.len() <= LONGEST && text.iter().all(u8::is_ascii_graphic))
    {
        return word.into();
    }
    let mut word = SmolStrBuilder::new();
    let mut length = 0;
    for &byte in text {
        length += if byte.is_ascii_graphic() { 1 } else { 3 };
        match byte {
            _ if length > LONGEST => break,
            _ if byte.is_ascii_graphic() => word.push(byte.into()),
            _ => _ = write!(word, "%{byte:02X}"),
        }
    }
    word.finish()
}

/// Returns the ids of a batch's requests for one line of the log, or `None` if none has one.
pub fn join<'a>(ids: impl Iterator<Item = &'a Name>) -> Option<String> {
    const MOST: usize = 64;
    let ids: Vec<&str> = ids.map(Name::as_str).filter(|id| !id.is_empty()).take(MOST).collect();
    (!ids.is_empty()).then(|| ids.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clients_id_becomes_one_bounded_word() {
        for (given, kept) in [
            ("", String::new()),
            ("007", "007".into()),
            ("a b\r\nmodel=\u{3c0}", "a%20b%0D%0Amodel=%CF%80".into()),
            (&"x".repeat(5000), "x".repeat(LONGEST)),
            (&" ".repeat(5000), "%20".repeat(LONGEST / 3)),
        ] {
            assert_eq!(clean(given.as_bytes()), kept);
            assert_eq!(clean(kept.as_bytes()), kept);
        }
    }

    #[test]
    fn our_ids_differ_and_need_no_heap() {
        let ids: std::collections::HashSet<Name> = (0..10_000).map(|_| generate()).collect();
        assert_eq!(ids.len(), 10_000);
        assert!(ids.iter().all(|id| !id.is_heap_allocated() && u64::from_str_radix(id, 16).is_ok()));
        let digits: std::collections::BTreeSet<char> = ids.iter().flat_map(|id| id.chars()).collect();
        assert_eq!(String::from_iter(digits), "0123456789abcdef");
    }
}
