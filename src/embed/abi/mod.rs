//! The C types of `oarlock.h`, and ops written in C. `serving` needs these too; only hosts need `ffi`.
//!
//! Comments on public items here are the header's. Every layout and number is frozen.
#![allow(non_camel_case_types)]

pub mod error;
pub mod op;
pub mod plugin;
pub mod pointers;
pub mod tensor;
