//! BSON as tokens.

use bytes::Bytes;
use smallvec::SmallVec;

use super::tokens::{Scalar, Sink, Source, Token};
use crate::{
    base::error::{Error, Result, bail, error, quote},
    codec::{chunks::Chunks, json::integer},
};

const DOUBLE: u8 = 0x01;
const STRING: u8 = 0x02;
const DOCUMENT: u8 = 0x03;
const ARRAY: u8 = 0x04;
const BINARY: u8 = 0x05;
const BOOLEAN: u8 = 0x08;
const NULL: u8 = 0x0a;
const INT32: u8 = 0x10;
const INT64: u8 = 0x12;
/// The subtypes of binary that have something before their bytes.
const OLD_BINARY: u8 = 0x02;
const VECTOR: u8 = 0x09;

pub struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
    /// Where each open document ends, and whether it is an array.
    open: SmallVec<[(usize, bool); 8]>,
    /// The type of the value that comes next, once its key has been given.
    pending: Option<u8>,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0, open: SmallVec::new(), pending: Some(DOCUMENT) }
    }

    fn damaged(&self) -> Error {
        error!(Malformed, "the BSON is damaged or cut short at byte {}; send one whole document", self.at)
    }

    /// Of the innermost document.
    fn rest(&self) -> &'a [u8] {
        &self.bytes[self.at..self.open.last().map_or(self.bytes.len(), |open| open.0)]
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        let taken = self.rest().get(..count).ok_or_else(|| self.damaged())?;
        self.at += count;
        Ok(taken)
    }

    fn fixed<const BYTES: usize>(&mut self) -> Result<[u8; BYTES]> {
        Ok(self.take(BYTES)?.try_into().expect("as many as were asked for"))
    }

    fn length(&mut self) -> Result<usize> {
        Ok(u32::from_le_bytes(self.fixed()?) as usize)
    }

    fn value(&mut self, kind: u8) -> Result<Token<'a>> {
        Ok(match kind {
            DOUBLE => Token::Scalar(Scalar::Double(f64::from_le_bytes(self.fixed()?))),
            INT32 => Token::Scalar(Scalar::Int(i32::from_le_bytes(self.fixed()?).into())),
            INT64 => Token::Scalar(Scalar::Int(i64::from_le_bytes(self.fixed()?))),
            BOOLEAN => Token::Scalar(Scalar::Bool(self.fixed()? != [0])),
            NULL => Token::Null,
            STRING => {
                let length = self.length()?;
                Token::Text(self.take(length)?.strip_suffix(&[0]).ok_or_else(|| self.damaged())?)
            }
            BINARY => match (self.length()?, self.fixed()?) {
                (_, [VECTOR]) => bail!(Malformed, "BSON's vectors are not read; send a raw array, or a list"),
                (length, [OLD_BINARY]) => Token::Binary(self.take(length)?.get(4..).ok_or_else(|| self.damaged())?),
                (length, _) => Token::Binary(self.take(length)?),
            },
            DOCUMENT | ARRAY => {
                let inside = self.length()?.checked_sub(4).filter(|&inside| inside <= self.rest().len());
                self.open.push((self.at + inside.ok_or_else(|| self.damaged())?, kind == ARRAY));
                if kind == ARRAY { Token::List } else { Token::Map }
            }
            _ => bail!(
                Malformed,
                "the BSON has a value of type {kind:#04x}; send documents, arrays, doubles, integers, booleans, strings and binary"
            ),
        })
    }
}

impl<'a> Source<'a> for Reader<'a> {
    fn next(&mut self) -> Result<Token<'a>> {
        if let Some(kind) = self.pending.take() {
            return self.value(kind);
        }
        let [kind] = self.fixed()?;
        if kind == 0 {
            return self.open.pop().filter(|open| open.0 == self.at).map(|_| Token::End).ok_or_else(|| self.damaged());
        }
        let length = self.rest().iter().position(|&byte| byte == 0).ok_or_else(|| self.damaged())?;
        let key = &self.take(length + 1)?[..length];
        if self.open.last().is_some_and(|open| open.1) {
            return self.value(kind);
        }
        self.pending = Some(kind);
        Ok(Token::Text(key))
    }

    fn finish(&mut self) -> Result<()> {
        if !self.rest().is_empty() {
            bail!(Malformed, "{} bytes follow the BSON document; send one document", self.rest().len());
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Writer {
    out: Vec<u8>,
    /// Where each open document starts and, for an array, its next index.
    open: SmallVec<[(usize, Option<usize>); 8]>,
    /// Where the type goes of the value whose key was written last.
    type_at: usize,
    /// The first thing that BSON cannot hold.
    misfit: Option<String>,
}

impl Writer {
    fn element(&mut self, kind: u8, start: &[u8]) {
        match self.open.last_mut() {
            Some((_, Some(index))) => {
                self.out.push(kind);
                integer(&mut self.out, std::mem::replace(index, *index + 1));
                self.out.push(0);
            }
            Some((_, None)) => self.out[self.type_at] = kind,
            None => {}
        }
        self.out.extend_from_slice(start);
    }

    fn document(&mut self, kind: u8) {
        self.element(kind, &[0; 4]);
        self.open.push((self.out.len() - 4, (kind == ARRAY).then_some(0)));
    }
}

impl Sink for Writer {
    fn map(&mut self, _: usize) {
        self.document(DOCUMENT);
    }

    fn list(&mut self, _: usize) {
        self.document(ARRAY);
    }

    fn end(&mut self) {
        let (start, _) = self.open.pop().expect("something is open");
        self.out.push(0);
        let length = (self.out.len() - start) as u32;
        self.out[start..start + 4].copy_from_slice(&length.to_le_bytes());
    }

    fn key(&mut self, name: &str) {
        if name.contains('\0') {
            self.misfit.get_or_insert_with(|| format!("the name {}", quote(name)));
        }
        self.type_at = self.out.len();
        [&[0], name.as_bytes(), &[0]].iter().for_each(|part| self.out.extend_from_slice(part));
    }

    fn scalar(&mut self, value: Scalar) {
        match value {
            Scalar::Bool(value) => self.element(BOOLEAN, &[value.into()]),
            Scalar::Int(value) => match i32::try_from(value) {
                Ok(small) => self.element(INT32, &small.to_le_bytes()),
                Err(_) => self.element(INT64, &value.to_le_bytes()),
            },
            Scalar::Large(value) => _ = self.misfit.get_or_insert_with(|| format!("the uint64 {value} in a list")),
            Scalar::Single(value) => self.element(DOUBLE, &f64::from(value).to_le_bytes()),
            Scalar::Double(value) => self.element(DOUBLE, &value.to_le_bytes()),
        }
    }

    fn text(&mut self, text: &str) {
        self.element(STRING, &(text.len() as u32 + 1).to_le_bytes());
        self.out.extend_from_slice(text.as_bytes());
        self.out.push(0);
    }

    fn binary(&mut self, bytes: &Bytes) {
        self.element(BINARY, &(bytes.len() as u32).to_le_bytes());
        self.out.push(0);
        self.out.extend_from_slice(bytes);
    }

    fn finish(self) -> Result<Chunks> {
        match self.misfit {
            Some(what) => bail!(InvalidInput, "BSON cannot hold {what}; ask for ?arrays=raw, or for another format"),
            None if self.out.len() > i32::MAX as usize => {
                bail!(TooLarge, "the reply is over BSON's 2 GiB; ask for ?arrays=raw, or for another format")
            }
            None => Ok(self.out.into()),
        }
    }
}
