//! JSON as tokens. It also reads the bare `NaN` and `Infinity` that Python writes, but writes them as strings.

use base64::{prelude::BASE64_STANDARD, write::EncoderWriter};
use bytes::Bytes;
use memchr::memchr2;
use smallvec::SmallVec;

use super::tokens::{Scalar, Sink, Source, Token};
use crate::{
    base::error::{Error, Result, error},
    codec::{chunks::Chunks, json},
};

pub struct Reader<'a> {
    text: &'a str,
    at: usize,
    /// The byte that closes each open list or map, and how many tokens it has had.
    open: SmallVec<[(u8, usize); 8]>,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).map_err(|cause| {
            error!(Malformed, "the JSON is not UTF-8 at byte {}; send bytes as base64", cause.valid_up_to())
        })?;
        Ok(Self { text, at: 0, open: SmallVec::new() })
    }

    fn expected(&self, what: &str) -> Error {
        let place = if self.at < self.text.len() { "byte" } else { "its end, byte" };
        error!(Malformed, "the JSON is not valid at {place} {}: expected {what}", self.at)
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Option<u8> {
        let rest = self.text.as_bytes()[self.at..].trim_ascii_start();
        self.at = self.text.len() - rest.len();
        rest.first().copied()
    }

    fn take(&mut self, byte: u8) -> bool {
        let is_there = self.peek() == Some(byte);
        self.at += usize::from(is_there);
        is_there
    }

    fn string(&mut self) -> Result<Token<'a>> {
        let bytes = self.text.as_bytes();
        let start = self.at;
        let mut end = self.at + 1;
        let mut has_escapes = false;
        loop {
            let found = bytes.get(end..).and_then(|rest| memchr2(b'"', b'\\', rest));
            end += found.ok_or_else(|| self.expected("this string to end"))?;
            if bytes[end] == b'"' {
                self.at = end + 1;
                let plain = Token::Text(&bytes[start + 1..end]);
                return Ok(if has_escapes { Token::Escaped(&self.text[start..=end]) } else { plain });
            }
            end = end + 2;
            has_escapes = true;
        }
    }

    fn word(&mut self) -> Result<Token<'a>> {
        let rest = &self.text[self.at..];
        let is_inside = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.');
        let word = &rest[..rest.bytes().take_while(is_inside).count()];
        let token = if word.strip_prefix('-').unwrap_or(word).starts_with(|first: char| first.is_ascii_digit()) {
            let whole = word.parse().map(Scalar::Int).or_else(|_| word.parse().map(Scalar::Large)).ok();
            let real = || word.parse().ok().filter(|value: &f64| value.is_finite()).map(Scalar::Double);
            Token::Scalar(whole.or_else(real).ok_or_else(|| self.expected("a number that float64 can hold"))?)
        } else if word == "null" {
            Token::Null
        } else {
            let scalar = word.parse().map(Scalar::Bool).ok().or_else(|| special(word.as_bytes()));
            Token::Scalar(scalar.ok_or_else(|| self.expected("a value"))?)
        };
        self.at += word.len();
        Ok(token)
    }
}

/// The float that is not finite and has this name.
pub fn special(word: &[u8]) -> Option<Scalar> {
    Some(Scalar::Double(match word {
        b"NaN" => f64::NAN,
        b"Infinity" => f64::INFINITY,
        b"-Infinity" => f64::NEG_INFINITY,
        _ => return None,
    }))
}

impl<'a> Source<'a> for Reader<'a> {
    fn next(&mut self) -> Result<Token<'a>> {
        if let Some((closer, count)) = self.open.last_mut() {
            let closer = *closer;
            let count = std::mem::replace(count, *count + 1);
            if closer == b'}' && count % 2 == 1 {
                if !self.take(b':') {
                    return Err(self.expected("`:`"));
                }
            } else if self.take(closer) {
                self.open.pop();
                return Ok(Token::End);
            } else if count > 0 && !self.take(b',') {
                return Err(self.expected(&format!("`,` or `{}`", char::from(closer))));
            } else if closer == b'}' && self.peek() != Some(b'"') {
                return Err(self.expected("a name in double quotes"));
            }
        }
        let (token, closer) = match self.peek() {
            Some(b'[') => (Token::List, b']'),
            Some(b'{') => (Token::Map, b'}'),
            Some(b'"') => return self.string(),
            _ => return self.word(),
        };
        self.at += 1;
        self.open.push((closer, 0));
        Ok(token)
    }

    fn finish(&self) -> Result<()> {
        if self.text[self.at..].trim_ascii().is_empty() { Ok(()) } else { Err(self.expected("nothing more")) }
    }
}

#[derive(Default)]
pub struct Writer {
    out: Vec<u8>,
    closers: SmallVec<[&'static [u8; 2]; 8]>,
}

impl Sink for Writer {
    fn map(&mut self, _: usize) {
        self.out.push(b'{');
        self.closers.push(b"},");
    }

    fn list(&mut self, _: usize) {
        self.out.push(b'[');
        self.closers.push(b"],");
    }

    fn end(&mut self) {
        json::close(&mut self.out, self.closers.pop().expect("something is open"));
    }

    fn key(&mut self, name: &str) {
        json::string(&mut self.out, name);
        self.out.push(b':');
    }

    fn scalar(&mut self, value: Scalar) {
        let out = &mut self.out;
        match value {
            Scalar::Bool(value) => json::boolean(out, &value.into()),
            Scalar::Int(value) => json::integer(out, value),
            Scalar::Large(value) => json::integer(out, value),
            Scalar::Single(value) if value.is_finite() => {
                out.extend_from_slice(zmij::Buffer::new().format_finite(value).as_bytes());
            }
            Scalar::Single(value) => json::float(out, value.into(), json::string),
            Scalar::Double(value) => json::float(out, value, json::string),
        }
        out.push(b',');
    }

    fn text(&mut self, text: &str) {
        json::string(&mut self.out, text);
        self.out.push(b',');
    }

    fn binary(&mut self, bytes: &Bytes) {
        self.map(1);
        self.key("b64");
        self.data(bytes);
        self.end();
    }

    fn data(&mut self, bytes: &Bytes) {
        self.out.push(b'"');
        let written = std::io::Write::write_all(&mut EncoderWriter::new(&mut self.out, &BASE64_STANDARD), bytes);
        written.expect("writing to memory cannot fail");
        self.out.extend_from_slice(b"\",");
    }

    fn finish(mut self) -> Result<Chunks> {
        json::close(&mut self.out, b"\n");
        Ok(self.out.into())
    }
}
