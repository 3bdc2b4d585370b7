//! Inflates requests, never past their limits, and compresses replies.

use std::io::Read;

use bytes::{Buf, Bytes};
use flate2::bufread::{GzEncoder, MultiGzDecoder, ZlibDecoder, ZlibEncoder};

use super::{budget::Charge, chunks::Chunks};
use crate::base::{
    error::{Result, bail, error, quote},
    tensor::Buffer,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compression {
    None,
    Gzip,
    /// Gzip at a level from 1 to 9, for a reply. The others use the fastest level.
    GzipAt(u8),
    Zlib,
    Snappy,
}

impl Compression {
    /// Parses the value of `Content-Encoding` or `grpc-encoding`.
    pub fn from_header(value: Option<&str>) -> Result<Self> {
        value.map_or(Ok(Self::None), Self::from_name)
    }

    #[cold]
    fn from_name(name: &str) -> Result<Self> {
        Ok(match &*name.to_ascii_lowercase() {
            "" | "identity" => Self::None,
            "gzip" | "x-gzip" => Self::Gzip,
            "deflate" => Self::Zlib,
            other => {
                bail!(Malformed, "the encoding {} is not supported; use gzip, deflate or none", quote(other))
            }
        })
    }

    pub fn inflate(self, body: Bytes, charge: &mut Charge) -> Result<Bytes> {
        let damaged = |cause: &dyn std::fmt::Display| {
            error!(Malformed, "the request is marked as {self:?} but does not inflate: {cause}")
        };
        let mut reader: Box<dyn Read> = match self {
            Self::None => return Ok(body),
            Self::Gzip | Self::GzipAt(_) => Box::new(MultiGzDecoder::new(&body[..])),
            Self::Zlib => Box::new(ZlibDecoder::new(&body[..])),
            Self::Snappy => {
                /// Three bytes of Snappy make at most 64.
                const BEST_RATIO: usize = 22;
                let length = snap::raw::decompress_len(&body).map_err(|cause| damaged(&cause))?;
                charge.budget().check_body(length, "inflated to ")?;
                if length > body.len() * BEST_RATIO {
                    return Err(damaged(&"it declares more bytes than it can hold"));
                }
                charge.raise_to(length)?;
                return Ok(snap::raw::Decoder::new().decompress_vec(&body).map_err(|cause| damaged(&cause))?.into());
            }
        };
        let mut out = Buffer::default();
        loop {
            let step = out.len().clamp(4096, 1 << 20);
            out.reserve_towards(step, 0);
            if reader.by_ref().take(step as u64).read_to_end(&mut out).map_err(|cause| damaged(&cause))? == 0 {
                return Ok(out.freeze());
            }
            charge.budget().check_body(out.len(), "inflated to at least ")?;
            charge.raise_to(out.len())?;
        }
    }

    /// Returns the name that a header gives this compression.
    pub fn header(self) -> &'static str {
        match self {
            Self::Gzip | Self::GzipAt(_) => "gzip",
            Self::Zlib => "deflate",
            Self::None | Self::Snappy => "identity",
        }
    }

    /// Compresses a reply. Snappy is only for requests, so it leaves the bytes as they are.
    pub fn deflate(self, bytes: Chunks) -> Chunks {
        let level = flate2::Compression::new(if let Self::GzipAt(level) = self { level.into() } else { 1 });
        let mut out = Vec::new();
        let read = match self {
            Self::Gzip | Self::GzipAt(_) => GzEncoder::new(bytes.reader(), level).read_to_end(&mut out),
            Self::Zlib => ZlibEncoder::new(bytes.reader(), level).read_to_end(&mut out),
            Self::None | Self::Snappy => return bytes,
        };
        read.expect("reading from memory cannot fail");
        out.into()
    }
}
