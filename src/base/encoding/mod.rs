//! Bytes to text, and base64 to bytes. Files and every protocol use these, so that they all read the same forms.

pub mod base64;

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

pub struct Text<'a> {
    /// Without a byte-order mark.
    pub content: Cow<'a, str>,
    /// Whether some bytes were no characters. Each such place in `content` is U+FFFD.
    pub is_lossy: bool,
}

/// Reads UTF-8, or UTF-16 if a byte-order mark says so.
pub fn text(bytes: &[u8]) -> Text<'_> {
    let (content, _, is_lossy) = UTF_8.decode(bytes);
    Text { content, is_lossy }
}

/// Without a mark, [`text`] gives valid bytes back unchanged, so a parser that checks UTF-8 can read them in place.
pub fn has_byte_order_mark(bytes: &[u8]) -> bool {
    Encoding::for_bom(bytes).is_some()
}
