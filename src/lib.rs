//! Oarlock, a model-serving runtime, as a Rust library.
//!
//! [`Options`] opens a [`Runtime`] from the flags of the `serving` command, and an [`Op`] adds a workflow node of your
//! own. `docs/embedding.md` is the manual, and `docs/architecture.md` describes the layers.
#![warn(missing_docs)]

// A module imports only from the groups above its own.

mod encoding;
mod error;
mod proto;

mod process;
mod tensor;

mod metrics;
mod record;
mod request;
mod spec;

mod config;
mod vision;

mod access;
mod libraries;

mod engine;

mod abi;
mod prepare;

mod batch;

mod model;

mod wire;

mod ops;
mod workflow;

mod runtime;

mod repository;

mod server;

mod embed;

mod api;
mod ffi;

/// The `serving` binary's entry point, and no part of the interface.
#[doc(hidden)]
pub mod cli;

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod parser_checks;

pub use self::{
    api::{Element, Error, ErrorKind, Op, OpCall, OpSetup, Options, Request, Response, Runtime, Tensor, TensorInfo},
    embed::Protocol,
    tensor::DType,
};
