//! The outputs of a request.

use std::ffi::c_char;

use smallvec::SmallVec;

use super::{discard, export, item};
use crate::{
    abi::{
        error::oarlock_error,
        pointers::{self, Boxed, ShortText, start_of},
        tensor::{Views, oarlock_tensor},
    },
    error::Result,
    request::{Label, Response, find_output},
};

/// The outputs of one request. It never changes, shares no memory with the request, and outlives its runtime.
pub struct oarlock_response {
    tensors: Views,
    /// With each tensor's node again, for C.
    labels: SmallVec<[(Label, ShortText); 1]>,
}

impl Boxed for oarlock_response {}

impl From<Response> for oarlock_response {
    fn from(response: Response) -> Self {
        let mut labels = SmallVec::new();
        let tensors = response.into_tensors().map(|(label, tensor)| {
            let (alias, node) = (pointers::to_short_c(&label.alias), pointers::to_short_c(&label.node));
            labels.push((label, node));
            (alias, tensor)
        });
        Self { tensors: Views::new(tensors), labels }
    }
}

/// The number of outputs; 0 for NULL. Borrows `response`. Any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oarlock_response_count(response: *const oarlock_response) -> usize {
    // SAFETY: the header asks this of the caller.
    unsafe { pointers::borrow(response, "response") }.map_or(0, |response| response.labels.len())
}

/// # Safety
/// The pointers are null or as the header asks.
unsafe fn give<T>(
    response: *const oarlock_response,
    (place, name): (*mut *const T, &str),
    choose: impl FnOnce(&oarlock_response) -> Result<*const T>,
) -> *mut oarlock_error {
    export(|| {
        // SAFETY: as the caller promises.
        let (response, place) = unsafe { (pointers::borrow(response, "response")?, pointers::place(place, name)?) };
        place.write(choose(response)?);
        Ok(())
    })
}

/// The output at `index`, named by its alias. It lasts as long as `response`. Any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oarlock_response_get(
    response: *const oarlock_response,
    index: usize,
    tensor: *mut *const oarlock_tensor,
) -> *mut oarlock_error {
    // SAFETY: the header asks this of the caller.
    unsafe { give(response, (tensor, "tensor"), |response| Ok(item(&response.tensors.raw, index)?)) }
}

/// The one output with this alias or, failing that, name. It lasts as long as `response`. Any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oarlock_response_find(
    response: *const oarlock_response,
    name: *const c_char,
    tensor: *mut *const oarlock_tensor,
) -> *mut oarlock_error {
    // SAFETY: the header asks this of the caller.
    unsafe {
        give(response, (tensor, "tensor"), |response| {
            let index = find_output(response.labels.iter().map(|label| &label.0), pointers::text(name, "name")?)?;
            Ok(&response.tensors.raw[index])
        })
    }
}

/// The name of the workflow node that made the output at `index`. It lasts as long as `response`. Any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oarlock_response_node(
    response: *const oarlock_response,
    index: usize,
    node: *mut *const c_char,
) -> *mut oarlock_error {
    // SAFETY: the header asks this of the caller.
    unsafe { give(response, (node, "node"), |response| Ok(start_of(&item(&response.labels, index)?.1))) }
}

/// Frees `response`, which may be NULL. Any thread, once no other uses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oarlock_response_free(response: *mut oarlock_response) {
    // SAFETY: the header asks this of the caller.
    discard(unsafe { pointers::from_handle(response) });
}
