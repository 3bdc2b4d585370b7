//! The C types of `oarlock.h`, and ops written in C. Unlike `ffi`, these are also used by the `serving` command.
//!
//! Doc comments on public items here are copied into the header. Every layout and number is frozen.
#![allow(non_camel_case_types)]

pub mod error;
pub mod op;
pub mod plugin;
pub mod pointers;
pub mod tensor;
