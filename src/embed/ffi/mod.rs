//! The functions of `oarlock.h`. Comments on public items here are the header's, and every signature is frozen.
//!
//! Every `unsafe` block rests on the same promise: the caller's pointers are null or as the header asks.
#![allow(non_camel_case_types)]

mod basics;
mod infer;
mod list;
mod response;
mod runtime;

use std::sync::Once;

use crate::{
    base::error::{Result, catch_panic, error},
    embed::abi::error::{answer, oarlock_error},
    os::fork,
};

/// The body of a function that can fail.
fn export(body: impl FnOnce() -> Result<()>) -> *mut oarlock_error {
    static QUIET: Once = Once::new();
    // A panic is reported as an error, so it need not be printed. The libraries have their own copy of Rust's standard
    // library, so a Rust host's hook is another.
    QUIET.call_once(|| std::panic::set_hook(Box::new(|_| {})));
    answer(body)
}

/// The body of a function that frees. After a fork, a thread that is gone may hold the locks that this would need.
fn discard<T>(value: T) {
    if fork::has_happened() {
        return std::mem::forget(value);
    }
    _ = catch_panic(|| {
        drop(value);
        Ok(())
    });
}

fn item<T>(items: &[T], index: usize) -> Result<&T> {
    items.get(index).ok_or_else(|| error!(InvalidArgument, "`index` is {index}, but must be below {}", items.len()))
}
