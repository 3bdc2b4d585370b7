//! Regions of POSIX shared memory that clients have registered.
//!
//! They are read and written as files, not mapped, so a client that shrinks one cannot crash the server.

use std::{
    collections::BTreeMap,
    ffi::CString,
    fs::File,
    io,
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::fs::FileExt,
    },
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::RwLock;
use serde_json::{Value, json};

use crate::{
    error::{Result, bail, error, list, quote},
    tensor::{Buffer, Name},
    wire::kserve::Span,
};

const MOST_REGIONS: usize = 1024;

#[derive(Default)]
pub struct Regions(RwLock<BTreeMap<Name, Arc<Region>>>);

struct Region {
    key: String,
    offset: u64,
    size: u64,
    file: File,
}

/// A span that lies within its region, which it keeps open.
pub struct Window {
    region: Arc<Region>,
    span: Span,
}

impl Regions {
    pub fn register(&self, name: &str, key: &str, offset: u64, size: u64) -> Result<()> {
        if name.is_empty() || name.len() > 1024 {
            bail!(InvalidInput, "a region's name has 1 to 1024 bytes");
        }
        let advice = "the client must create it first, on this machine or with the same /dev/shm";
        let unopened =
            |cause| error!(InvalidInput, "Unable to open shared memory region: {}: {cause}; {advice}", quote(key));
        let (file, length) = open(key).map_err(unopened)?;
        if offset.checked_add(size).is_none_or(|end| end > length) {
            bail!(
                InvalidInput,
                "failed to register shared memory region '{name}': invalid args: {size} bytes from {offset} pass its end, {length}"
            );
        }
        let mut all = self.0.write();
        if all.contains_key(name) {
            bail!(AlreadyExists, "shared memory region '{name}' already in manager; unregister it first");
        }
        if all.len() == MOST_REGIONS {
            bail!(
                Overloaded,
                "{MOST_REGIONS} regions are registered, which is the limit; unregister those that are done with"
            );
        }
        all.insert(name.into(), Arc::new(Region { key: key.into(), offset, size, file }));
        Ok(())
    }

    /// An empty name means all.
    pub fn unregister(&self, name: &str) {
        self.0.write().retain(|known, _| !name.is_empty() && known != name);
    }

    /// An empty name means all.
    pub fn status(&self, name: &str) -> Result<Value> {
        let all = self.0.read();
        let chosen = all.iter().filter(|(known, _)| name.is_empty() || *known == name);
        let describe = |(name, region): (&Name, &Arc<Region>)| json!({"name": &**name, "key": region.key, "offset": region.offset, "byte_size": region.size});
        let chosen: Vec<Value> = chosen.map(describe).collect();
        if chosen.is_empty() && !name.is_empty() {
            bail!(NotFound, "Unable to find system shared memory region: '{name}'");
        }
        Ok(chosen.into())
    }

    pub fn window(&self, span: &Span) -> Result<Window> {
        let (all, Span { region: name, offset, size }) = (self.0.read(), span);
        let Some(region) = all.get(name) else {
            bail!(
                NotFound,
                "Unable to find shared memory region: '{name}'; register it first; there are: {}",
                list(all.keys().take(20))
            );
        };
        if offset.checked_add(*size).is_none_or(|end| end > region.size) {
            let length = region.size;
            bail!(
                InvalidInput,
                "Invalid offset + byte size for shared memory region: '{name}': {size} bytes from {offset} pass its end, {length}"
            );
        }
        Ok(Window { region: region.clone(), span: span.clone() })
    }
}

/// With its length.
fn open(key: &str) -> io::Result<(File, u64)> {
    let key = CString::new(key)?;
    // SAFETY: the key is a C string, which `shm_open` holds to one name below /dev/shm. A new descriptor is ours.
    let file = unsafe {
        let descriptor = libc::shm_open(key.as_ptr(), libc::O_RDWR | libc::O_NONBLOCK, 0);
        if descriptor < 0 {
            return Err(io::Error::last_os_error());
        }
        File::from_raw_fd(descriptor)
    };
    let metadata = file.metadata()?;
    if metadata.is_file() { Ok((file, metadata.len())) } else { Err(io::ErrorKind::InvalidInput.into()) }
}

impl Window {
    pub fn size(&self) -> usize {
        self.span.size as usize
    }

    pub fn read(&self) -> Result<Bytes> {
        let (mut bytes, start) = (Buffer::try_with_capacity(self.size())?, self.region.offset + self.span.offset);
        while bytes.len() < self.size() {
            let (length, wanted) = (bytes.len(), self.size() - bytes.len());
            let (place, at) = (bytes.spare_capacity_mut().as_mut_ptr(), (start + length as u64) as libc::off_t);
            // SAFETY: the buffer has room for `wanted` more bytes, and the kernel has filled as many as it returns.
            unsafe {
                match libc::pread(self.region.file.as_raw_fd(), place.cast(), wanted, at) {
                    count @ 1.. => bytes.set_len(length + count as usize),
                    _ => {
                        bail!(InvalidInput, "shared memory region '{}' has shrunk; register it again", self.span.region)
                    }
                }
            }
        }
        Ok(bytes.freeze())
    }

    pub fn write(&self, output: &str, bytes: &[u8]) -> Result<()> {
        let (needed, size) = (bytes.len(), self.size());
        if needed > size {
            bail!(
                InvalidInput,
                "shared memory size specified with the request for output '{output}' ({size} bytes) should be at least {needed} bytes to hold the results"
            );
        }
        let written = self.region.file.write_all_at(bytes, self.region.offset + self.span.offset);
        written.map_err(|cause| {
            error!(Unavailable, "cannot write to region '{}': {cause}; /dev/shm may be full", self.span.region)
        })
    }
}
