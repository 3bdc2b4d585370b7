//! The nodes of a workflow. The reader and the response stand at its ends; everything between is an [`Op`].

pub mod declared;
pub mod infer;
pub mod reader;
pub mod response;

use futures_util::future::BoxFuture;

use crate::{
    error::Result,
    request::Urgency,
    tensor::{Signature, Tensor},
};

/// Named tensors in, named tensors out. The names are in the signature and are matched up once, at load.
pub trait Op: Send + Sync {
    fn signature(&self) -> &Signature;

    /// Both lists are in the signature's order, and the inputs fit it. Dropping the future cancels the work.
    fn run(&self, inputs: Vec<Tensor>, urgency: Urgency) -> BoxFuture<'_, Result<Vec<Tensor>>>;
}
