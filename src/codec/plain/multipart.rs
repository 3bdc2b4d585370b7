//! Splits a `multipart/form-data` body into its parts, which are views of it.

use bytes::Bytes;
use memchr::memmem::Finder;

use super::media::{Format, parameter};
use crate::{
    base::{
        error::{Result, bail, error, quote},
        tensor::Name,
    },
    codec::{budget::Charge, name, too_many},
};

const MOST_PARTS: usize = 1 << 16;
const MOST_HEADERS: usize = 16;

pub struct Part {
    pub name: Name,
    /// Whether the part is a field rather than a file, and its type is JSON.
    pub is_json: bool,
    pub content: Bytes,
}

pub fn read(body: &Bytes, boundary: &str, charge: &mut Charge) -> Result<Vec<Part>> {
    let delimiter = format!("\r\n--{boundary}");
    let finder = Finder::new(&delimiter);
    let mut parts = Vec::new();
    // This splits at the next delimiter, into the part before it and the rest, which is `None` after the last part.
    let split = |rest| {
        let found = finder.find_iter(rest).find_map(|at| Some((&rest[..at], after(&rest[at + delimiter.len()..])?)));
        found.ok_or_else(|| {
            error!(Malformed, "the form ends before its closing boundary {}; send all of it", quote(boundary))
        })
    };
    let mut next = match body.strip_prefix(&delimiter.as_bytes()[2..]).and_then(after) {
        Some(next) => next,
        None => split(&body[..])?.1,
    };
    while let Some(rest) = next {
        if parts.len() == MOST_PARTS {
            return Err(too_many("parts in a form", MOST_PARTS));
        }
        let whole;
        (whole, next) = split(rest)?;
        let part =
            part(body, whole).map_err(|error| error.about(format_args!("part {} of the form", parts.len() + 1)))?;
        charge.add(2 * size_of::<Part>() + part.name.len())?;
        parts.push(part);
    }
    Ok(parts)
}

/// Classifies the bytes after a boundary. `Some(Some(_))` is the next part, and `Some(None)` is the end of the form.
/// `None` means that this was no boundary, but content that starts like one.
fn after(rest: &[u8]) -> Option<Option<&[u8]>> {
    if rest.starts_with(b"--") {
        return Some(None);
    }
    let padding = rest.iter().take_while(|byte| matches!(byte, b' ' | b'\t')).count();
    rest[padding..].strip_prefix(b"\r\n").map(Some)
}

fn part(body: &Bytes, whole: &[u8]) -> Result<Part> {
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let Ok(httparse::Status::Complete((length, headers))) = httparse::parse_headers(whole, &mut headers) else {
        bail!(Malformed, "its headers cannot be read; send up to {MOST_HEADERS}, and then an empty line");
    };
    let header = |name: &str| {
        let found = headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
        // A file's name may be in any encoding, and is never used.
        String::from_utf8_lossy(found.map_or(&[], |header| header.value))
    };
    let disposition = &header("content-disposition");
    let encoding = &header("content-transfer-encoding");
    let Some(field) = parameter(disposition, "name") else {
        bail!(Malformed, "it has no name; give it `Content-Disposition: form-data; name=\"FEED\"`");
    };
    if !["", "binary", "8bit", "7bit"].iter().any(|plain| encoding.eq_ignore_ascii_case(plain)) {
        bail!(Malformed, "it has the Content-Transfer-Encoding {}; send its bytes as they are", quote(encoding));
    }
    let is_json = Format::named(&header("content-type")) == Some(Format::Json);
    Ok(Part {
        name: name(field)?,
        is_json: is_json && ["filename", "filename*"].iter().all(|key| parameter(disposition, key).is_none()),
        content: body.slice_ref(&whole[length..]),
    })
}
