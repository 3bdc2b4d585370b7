//! Packs the C functions into the archive that `bin/install` links. As a crate of its own it reuses the build of
//! `oarlock` that the binary needs anyway.

use oarlock as _;
