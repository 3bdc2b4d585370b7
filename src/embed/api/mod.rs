//! The public Rust interface. It is frozen, so each type wraps the runtime's own, which stays free to change.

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
