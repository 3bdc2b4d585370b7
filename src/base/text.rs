//! Reads text files as people save them: with any line ending, and with comments in any encoding.

use std::{
    env,
    fs::File,
    io::{ErrorKind, Read},
    path::Path,
};

use crate::base::{
    encoding,
    error::{Error, Origin, Result, bail},
};

const LARGEST_FILE: u64 = 16 << 20;

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
    if read.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::NotFound) && path.is_relative() {
        let here = env::current_dir().unwrap_or_default();
        bail!(
            Config,
            "cannot read {}: there is no such file; a relative path starts at {}, or else beside a flag file",
            path.display(),
            here.display()
        );
    }
    if read.map_err(Error::file("read", path))? as u64 > LARGEST_FILE {
        bail!(Config, "{} is over 16 MiB, which no config file is; check the path", path.display());
    }
    Ok(bytes)
}

/// Decodes `bytes` with `\n` after every line, or returns `None` for binary content. Invalid bytes become U+FFFD.
pub fn decode(bytes: &[u8]) -> Option<String> {
    lines(&encoding::text(bytes).content)
}

/// Decodes like [`decode`], but refuses invalid bytes. It is for files where every character counts, such as labels.
pub fn decode_exactly(bytes: &[u8], path: &Path) -> Result<String> {
    let text = encoding::text(bytes);
    let Some(content) = lines(&text.content) else {
        bail!(Config, "{} is not text; {}", path.display(), why_not_text(bytes));
    };
    match content.find(char::REPLACEMENT_CHARACTER).filter(|_| text.is_lossy) {
        Some(at) => Err(origin(&path.display().to_string(), &content, at).error(NOT_UTF8)),
        None => Ok(content),
    }
}

fn lines(text: &str) -> Option<String> {
    // DOS editors end a file with Ctrl-Z.
    let text = text.trim_end_matches('\u{1a}');
    (!text.contains(is_control)).then(|| text.replace("\r\n", "\n").replace('\r', "\n") + "\n")
}

fn is_control(c: char) -> bool {
    c < ' ' && !c.is_whitespace()
}

/// Explains why [`decode`] took `bytes` for binary, to a user who meant them as text.
pub fn why_not_text(bytes: &[u8]) -> String {
    let text = encoding::text(bytes).content;
    let at = text.find(is_control).unwrap_or(0);
    let line = 1 + text[..at].matches('\n').count();
    format!("check the path, save it as UTF-8, or remove the control character on line {line}")
}

/// Returns whether `c` is white space of any script, or an invisible mark that comes with pasted text.
pub fn is_blank(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\u{200e}' | '\u{200f}')
}

pub const NOT_UTF8: &str = "this value is not UTF-8; save the file as UTF-8";

/// Returns the line and column of byte `offset` in `text`.
pub fn origin(file: &str, text: &str, offset: usize) -> Origin {
    let before = &text[..text.floor_char_boundary(offset)];
    let start = before.rfind('\n').map_or(0, |newline| newline + 1);
    Origin::Line {
        file: file.into(),
        line: before.matches('\n').count() + 1,
        column: before[start..].chars().count() + 1,
        text: text[start..].lines().next().unwrap_or("").into(),
    }
}
