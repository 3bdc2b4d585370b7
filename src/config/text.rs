//! Config text as people save it: any byte-order mark, any line ending, comments in any encoding.

use std::{
    env,
    fs::File,
    io::{ErrorKind, Read},
    path::Path,
};

use crate::error::{Error, Origin, Result, bail};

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

/// Text with `\n` after every line, or `None` for binary content. Bytes that are not UTF-8 become U+FFFD.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [9..=126, 0, _, _, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 9..=126, _, _, ..] => utf16(bytes, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    // DOS editors end a file with Ctrl-Z.
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}');
    (!text.contains(is_control)).then(|| text.replace("\r\n", "\n").replace('\r', "\n") + "\n")
}

fn is_control(c: char) -> bool {
    c < ' ' && !c.is_whitespace()
}

/// Why `decode` took `bytes` for binary, for someone who meant them as text.
pub fn why_not_text(bytes: &[u8]) -> String {
    let at = bytes.iter().position(|&byte| is_control(byte.into())).unwrap_or(0);
    let line = 1 + bytes[..at].iter().filter(|&&byte| byte == b'\n').count();
    format!("check the path, or remove the control character on line {line}")
}

/// White space of any script, and the invisible marks that come with pasted text.
pub fn is_blank(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\u{200e}' | '\u{200f}')
}

pub const NOT_UTF8: &str = "this value is not UTF-8; save the file as UTF-8";

/// The place of byte `offset` in `text`.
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
