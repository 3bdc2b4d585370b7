//! JSON for every protocol: one streaming reader, and helpers that write straight into bytes.

mod reader;
mod writer;

use std::borrow::Cow;

use bytes::Bytes;

pub use self::{reader::*, writer::*};
use super::budget::Charge;
use crate::base::{
    encoding,
    error::{Result, bail},
};

/// Converts a body that starts with a byte-order mark to plain UTF-8, since Windows editors add the mark and PowerShell
/// writes UTF-16. A body without a mark is neither copied nor checked.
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
