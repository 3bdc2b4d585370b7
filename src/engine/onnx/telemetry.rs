//! Keeps ONNX Runtime's telemetry off.
//!
//! The library reads `ORT_DISABLE_TELEMETRY` as it starts, before the switch in its API can be called. `serving` sets
//! that variable before it has threads. Setting it in a host's process would be unsafe, so there this module intercepts
//! the library's own calls of `getenv`.

use std::ffi::{CStr, c_char, c_void};

use crate::{
    base::error::{Result, bail},
    os::{imports, process},
};

const SWITCH: &CStr = c"ORT_DISABLE_TELEMETRY";

/// # Safety
/// `address` lies in an ONNX Runtime that is never unloaded.
pub unsafe fn turn_off(address: *const c_void) -> Result<()> {
    let is_off = || std::env::var_os("ORT_DISABLE_TELEMETRY").is_some_and(|value| value == "1");
    if process::is_standalone() && is_off() {
        return Ok(());
    }
    // SAFETY: the replacement has `getenv`'s type and contract.
    if !unsafe { imports::redirect(address, c"getenv", getenv as *const c_void) } && !is_off() {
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
