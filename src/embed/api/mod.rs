//! The public Rust interface. It must not change, so each type wraps an internal one, which may.

mod error;
mod op;
mod runtime;
mod tensor;

pub use self::{
    error::{Error, ErrorKind},
    op::{Op, OpCall, OpSetup},
    runtime::{Options, Request, Response, Runtime},
    tensor::{Element, Tensor, TensorInfo},
};
