//! Oarlock, a model-serving runtime. `docs/architecture.md` describes the layers.
//!
//! A module imports only from the groups above its own. There is no public Rust interface yet.

mod error;
mod proto;

mod tensor;

mod metrics;
mod request;
mod spec;

mod config;

mod libraries;

mod engine;

mod prepare;

mod batch;

mod model;

mod wire;

mod ops;
mod workflow;

mod runtime;

mod server;

/// The `serving` binary's entry point, and no part of the interface.
#[doc(hidden)]
pub mod cli;

#[cfg(any(test, fuzzing))]
pub mod parser_checks;
