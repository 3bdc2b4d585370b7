//! TLS and tokens, for a server and for a caller of one.

mod caller;
mod live;
mod pem;
mod stream;
pub mod tls;
mod tokens;

use std::fmt;

pub use self::{
    caller::Caller,
    live::Live,
    stream::Stream,
    tokens::{Digest, Role, Tokens},
};
use crate::base::{
    error::{Error, Result, error},
    spec::Secret,
    text,
};

/// The file's text; `None` if it is binary.
fn read(secret: &Secret) -> Result<Option<String>> {
    let bytes = text::read_bytes(&secret.path).map_err(|error| error.about(format!("--{}", secret.flag)))?;
    Ok(text::decode(&bytes))
}

/// "--flag: path `fault`". It never quotes the file.
fn unusable(secret: &Secret, fault: impl fmt::Display) -> Error {
    error!(Config, "--{}: {} {fault}", secret.flag, secret.path.display())
}
