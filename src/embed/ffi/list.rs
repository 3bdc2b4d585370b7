//! The C functions that list models and services.

use std::{
    ffi::{CString, c_char},
    ptr,
};

use super::{discard, get, item, runtime::oarlock_runtime};
use crate::{
    embed::abi::{
        error::oarlock_error,
        pointers::{self, Boxed, start_of},
        tensor::{InfoViews, oarlock_tensor_info},
    },
    runtime::{Entry, Runtime},
};

/// A model or a service. Later releases may add fields at its end.
#[repr(C)]
pub struct oarlock_entry {
    pub struct_size: usize,
    pub name: *const c_char,
    /// The generation of a model, as in oarlock_reload; 0 for a service.
    pub generation: u64,
    /// NULL if it can answer. Otherwise this is the reason why not, and the entry has no tensors.
    pub error: *const oarlock_error,
    pub inputs: *const oarlock_tensor_info,
    pub input_count: usize,
    pub outputs: *const oarlock_tensor_info,
    pub output_count: usize,
}

/// Models or services as they were at one moment. It never changes, and outlives its runtime.
pub struct oarlock_list {
    entries: Vec<oarlock_entry>,
    _held: Vec<Held>,
}

impl Boxed for oarlock_list {}

struct Held {
    name: CString,
    generation: u64,
    error: Option<oarlock_error>,
    sides: [InfoViews; 2],
}

fn new_list(entries: Vec<Entry>) -> *mut oarlock_list {
    let hold = |Entry { name, generation, signature }| {
        let error = signature.as_ref().err().map(oarlock_error::from);
        let signature = signature.unwrap_or_default();
        let sides = [InfoViews::new(&signature.inputs), InfoViews::new(&signature.outputs)];
        Held { name: pointers::to_c(&name), generation, error, sides }
    };
    let held: Vec<Held> = entries.into_iter().map(hold).collect();
    let entry = |Held { name, generation, error, sides: [inputs, outputs] }: &Held| oarlock_entry {
        struct_size: size_of::<oarlock_entry>(),
        name: name.as_ptr(),
        generation: *generation,
        error: error.as_ref().map_or(ptr::null(), ptr::from_ref),
        inputs: start_of(&inputs.raw),
        input_count: inputs.raw.len(),
        outputs: start_of(&outputs.raw),
        output_count: outputs.raw.len(),
    };
    pointers::into_handle(oarlock_list { entries: held.iter().map(entry).collect(), _held: held })
}

/// Lists the models by name, each with its own tensors. The caller frees `*list`. Any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oarlock_runtime_models(
    runtime: *const oarlock_runtime,
    list: *mut *mut oarlock_list,
) -> *mut oarlock_error {
    // SAFETY: the header asks this of the caller.
    unsafe { get((runtime, "runtime"), (list, "list"), |runtime| runtime.0.inspect(Runtime::models).map(new_list)) }
}

/// Lists the services, the default first, each with the tensors that a request sends and may fetch.
/// The caller frees `*list`. Any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oarlock_runtime_services(
    runtime: *const oarlock_runtime,
    list: *mut *mut oarlock_list,
) -> *mut oarlock_error {
    // SAFETY: the header asks this of the caller.
    unsafe { get((runtime, "runtime"), (list, "list"), |runtime| runtime.0.inspect(Runtime::services).map(new_list)) }
}

/// Returns the number of entries, or 0 for NULL. Borrows `list`. Any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oarlock_list_count(list: *const oarlock_list) -> usize {
    // SAFETY: the header asks this of the caller.
    unsafe { pointers::borrow(list, "list") }.map_or(0, |list| list.entries.len())
}

/// Gets the entry at `index`, which lasts as long as `list`. Any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oarlock_list_get(
    list: *const oarlock_list,
    index: usize,
    entry: *mut *const oarlock_entry,
) -> *mut oarlock_error {
    // SAFETY: the header asks this of the caller.
    unsafe { get((list, "list"), (entry, "entry"), |list| Ok(item(&list.entries, index)?)) }
}

/// Frees `list`, which may be NULL. Any thread, once no other uses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oarlock_list_free(list: *mut oarlock_list) {
    // SAFETY: the header asks this of the caller.
    discard(unsafe { pointers::from_handle(list) });
}
