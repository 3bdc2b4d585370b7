//! Keeps ONNX Runtime's telemetry off without changing the environment, which is unsafe while a host's threads run.
//!
//! The library decides as it makes its environment object, by a variable alone; the switch in its API comes too late.
//! So its own calls of `getenv`, and nobody else's, are answered here.

use std::ffi::{CStr, c_char, c_void};

use crate::{
    base::error::{Result, bail},
    os::imports,
};

const SWITCH: &CStr = c"ORT_DISABLE_TELEMETRY";

/// # Safety
/// `address` lies in an ONNX Runtime that is never unloaded.
pub unsafe fn turn_off(address: *const c_void) -> Result<()> {
    // SAFETY: the replacement has `getenv`'s type and contract.
    let redirected = unsafe { imports::redirect(address, c"getenv", getenv as *const c_void) };
    if !redirected && std::env::var_os("ORT_DISABLE_TELEMETRY").is_none_or(|value| value != "1") {
        bail!(
            MissingLibrary,
            "cannot turn off this ONNX Runtime's telemetry from inside the process; start it with ORT_DISABLE_TELEMETRY=1"
        );
    }
    Ok(())
}

unsafe extern "C" fn getenv(name: *const c_char) -> *const c_char {
    // SAFETY: `getenv` takes a C string.
    unsafe { if CStr::from_ptr(name) == SWITCH { c"1".as_ptr() } else { libc::getenv(name) } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_switch_is_answered_from_here() {
        // SAFETY: the names are C strings, and no test changes the environment.
        unsafe {
            assert_eq!(CStr::from_ptr(getenv(SWITCH.as_ptr())), c"1");
            assert_ne!(getenv(SWITCH.as_ptr()), libc::getenv(SWITCH.as_ptr()));
            assert_eq!(getenv(c"PATH".as_ptr()), libc::getenv(c"PATH".as_ptr()));
        }
    }
}
