//! Decodes base64 as encoders write it: in either alphabet, with or without padding, in lines, or as a `data:` URL.

use std::fmt;

use base64::{
    DecodeError, Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};

const STANDARD: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// The reason why a text is not base64. Its message gives the cause and what to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Invalid {
    /// The text has this byte, which is in neither alphabet.
    Character(u8),
    /// The text has a space. It may stand for a `+` or a line break, and a wrong guess would shift every later byte.
    Space,
    Padding,
    CutShort,
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Character(byte) => write!(f, "it is not base64, which has no `{}`; encode it", byte.escape_ascii()),
            Self::Space => f.write_str(
                "the base64 has a space, which is what a form or a query string makes of a `+`; \
                 percent-encode it there, or use the URL-safe alphabet, and add no spaces",
            ),
            Self::Padding => f.write_str("the base64 has a `=` out of place; encode all of the bytes in one call"),
            Self::CutShort => f.write_str("the base64 is cut short; send all of it"),
        }
    }
}

/// Returns an upper bound on the decoded size of `text`.
pub fn decoded_size(text: &[u8]) -> usize {
    base64::decoded_len_estimate(text.len())
}

pub fn decode(text: &[u8]) -> Result<Vec<u8>, Invalid> {
    let mut bytes = Vec::new();
    decode_into(text, &mut bytes).map(|()| bytes)
}

/// Decodes `text` into `bytes`, replacing what they held.
pub fn decode_into(text: &[u8], bytes: &mut Vec<u8>) -> Result<(), Invalid> {
    let text = without_url_prefix(text);
    bytes.clear();
    // The usual form needs no copy.
    if STANDARD.decode_vec(text, bytes).is_ok() {
        return Ok(());
    }
    bytes.clear();
    STANDARD.decode_vec(standard_form(text)?, bytes).map_err(|cause| match cause {
        DecodeError::InvalidByte(..) | DecodeError::InvalidPadding => Invalid::Padding,
        DecodeError::InvalidLength(_) | DecodeError::InvalidLastSymbol { .. } => Invalid::CutShort,
    })
}

fn without_url_prefix<'a>(text: &'a [u8]) -> &'a [u8] {
    const START: &[u8] = b";base64,";
    let after_prefix = |url: &'a [u8]| url.get(memchr::memmem::find(url, START)? + START.len()..);
    text.strip_prefix(b"data:").and_then(after_prefix).unwrap_or(text)
}

/// Rewrites `text` in the standard alphabet, on one line.
fn standard_form(text: &[u8]) -> Result<Vec<u8>, Invalid> {
    let mut standard = Vec::with_capacity(text.len());
    let mut has_space = false;
    for &byte in text {
        match byte {
            b'A'..=b'Z' | b'a'..=b'z' | b'0'..=b'9' | b'+' | b'/' | b'=' => standard.push(byte),
            b'-' => standard.push(b'+'),
            b'_' => standard.push(b'/'),
            b'\r' | b'\n' | b'\t' => {}
            // A space after the padding is harmless, because no `+` can stand there.
            b' ' => has_space |= standard.last() != Some(&b'='),
            _ => return Err(Invalid::Character(byte)),
        }
    }
    if has_space { Err(Invalid::Space) } else { Ok(standard) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_gives_the_same_bytes() {
        for text in ["+/8+/w==", "+/8+/w", "-_8-_w", "+/8+\r\n/w==\r\n", "+/8+/w== \n", "data:a/b;c=d;base64,+/8+/w=="]
        {
            assert_eq!(decode(text.as_bytes()), Ok(vec![0xfb, 0xff, 0x3e, 0xff]), "{text}");
        }
    }

    #[test]
    fn damaged_text_is_refused_with_its_cause() {
        let cases = [
            (" /8 /w==", Invalid::Space),
            ("AAAAAAA ", Invalid::Space),
            ("AAAA AAAA", Invalid::Space),
            ("my photo.jpg", Invalid::Character(b'.')),
            ("data:text/plain,AAAA", Invalid::Character(b':')),
            ("AA==AAAA", Invalid::Padding),
            ("AAAAA", Invalid::CutShort),
            ("AAAAAB", Invalid::CutShort),
        ];
        for (text, cause) in cases {
            assert_eq!(decode(text.as_bytes()), Err(cause), "{text}");
        }
    }
}
