//! Bytes to values and back, with no sockets: the protocols' frames and messages, images and texts.

pub mod body_id;
pub mod brpc;
pub mod budget;
pub mod chunks;
pub mod compression;
pub mod grpc;
pub mod json;
pub mod kserve;
pub mod npy;
pub mod otlp;
pub mod paddle;
pub mod parse_cost;
pub mod pipeline;
pub mod plain;
pub mod print_cost;
mod protobuf;
pub mod reflection;
pub mod status;
pub mod text;
pub mod vision;

use crate::base::{
    error::{Error, Result, error},
    tensor::Name,
};

const LONGEST_NAME: usize = 1024;

fn too_many(what: &str, most: usize) -> Error {
    error!(TooLarge, "the request has more than {most} {what}, which is the limit; send fewer")
}

fn name(text: &str) -> Result<Name> {
    if text.len() > LONGEST_NAME { Err(too_many("bytes in one name", LONGEST_NAME)) } else { Ok(text.into()) }
}
