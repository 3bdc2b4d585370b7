//! Replaces the locale of a `StringNormalizer` node if the system lacks it, as slim container images do.

use std::{ffi::CString, ptr};

use super::{
    Message, is_operator,
    schema::{attribute, node},
};
use crate::base::error::{Result, bail};

/// The locale that ONNX Runtime uses if a node names none.
const USUAL: &str = "en_US.UTF-8";
/// A locale that comes with the C library, and has the case rules of every language not in `OWN_CASE_RULES`.
const NEUTRAL: &str = "C.UTF-8";
/// The languages that have a dotted and a dotless I.
const OWN_CASE_RULES: [&str; 5] = ["tr", "az", "crh", "ku", "tt"];

/// Gives the node the neutral locale if its own is not installed. Returns whether it changed the node.
pub fn replace_if_missing(node: &mut Message) -> Result<bool> {
    if !is_operator(node, "StringNormalizer") {
        return Ok(false);
    }
    let mut attributes = node.messages(node::ATTRIBUTE)?;
    let named = attributes.extract_if(.., |each| each.text(attribute::NAME) == b"locale").last();
    let named = named.as_ref().map(|each| each.text(attribute::STRING)).filter(|name| !name.is_empty());
    let wanted = named.map_or(USUAL.into(), String::from_utf8_lossy);
    if is_installed(&wanted) {
        return Ok(false);
    }
    let language = wanted.split(['_', '-', '.']).next().unwrap_or_default();
    if OWN_CASE_RULES.contains(&language) || !is_installed(NEUTRAL) {
        bail!(Config, "its StringNormalizer needs the locale {wanted}, which this system lacks; add it with localedef");
    }
    let neutral = Message::default().with(attribute::NAME, "locale").with(attribute::STRING, NEUTRAL);
    attributes.push(neutral.with_integer(attribute::TYPE, attribute::IS_STRING));
    node.set(node::ATTRIBUTE, attributes.iter().map(Message::encode));
    Ok(true)
}

fn is_installed(name: &str) -> bool {
    let Ok(name) = CString::new(name) else { return false };
    // SAFETY: the name is a C string, and a locale that was made is freed once and never used.
    unsafe {
        let locale = libc::newlocale(libc::LC_ALL_MASK, name.as_ptr(), ptr::null_mut());
        if !locale.is_null() {
            libc::freelocale(locale);
        }
        !locale.is_null()
    }
}
