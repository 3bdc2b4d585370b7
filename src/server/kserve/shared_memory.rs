//! Regions of POSIX shared memory that clients have registered.

use std::{collections::BTreeMap, ffi::CString, fs::File, io, os::fd::FromRawFd, sync::Arc};

use bytes::Bytes;
use parking_lot::RwLock;
use serde_json::{Value, json};

use crate::{
    base::{
        error::{Result, bail, error, list, quote},
        tensor::{Buffer, Name},
    },
    codec::kserve::Span,
    os::mapping::Mapping,
};

const MOST_REGIONS: usize = 1024;

#[derive(Default)]
pub struct Regions(RwLock<BTreeMap<Name, Arc<Region>>>);

struct Region {
    key: String,
    offset: u64,
    size: u64,
    file: File,
    mapping: Mapping,
}

/// A span that lies within its region, which it keeps open.
#[derive(Clone)]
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
        let mapping = Mapping::new(&file, offset as usize, size as usize).map_err(|cause| {
            error!(InvalidInput, "cannot map shared memory region '{name}': {cause}; register less")
        })?;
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
        all.insert(name.into(), Arc::new(Region { key: key.into(), offset, size, file, mapping }));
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
        let all = self.0.read();
        let Span { region: name, offset, size } = span;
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
        let window = Window { region: region.clone(), span: span.clone() };
        window.check().map(|()| window)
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

    fn start(&self) -> *mut u8 {
        self.region.mapping.start().wrapping_add(self.span.offset as usize)
    }

    /// An error unless all that has been read or written was the client's memory.
    pub fn check(&self) -> Result<()> {
        let Region { file, mapping, offset, .. } = &*self.region;
        let Span { region: name, .. } = &self.span;
        if mapping.is_torn() || file.metadata().is_ok_and(|now| now.len() < offset + self.span.offset + self.span.size)
        {
            bail!(InvalidInput, "shared memory region '{name}' has shrunk, or /dev/shm is full; register it again");
        }
        Ok(())
    }

    pub fn copy(&self) -> Result<Bytes> {
        let mut bytes = Buffer::try_with_capacity(self.size())?;
        bytes.extend_from_slice(self.as_ref());
        Ok(bytes.freeze())
    }

    pub fn holds(&self, bytes: &[u8]) -> bool {
        self.as_ref().as_ptr_range().contains(&bytes.as_ptr())
    }

    pub fn write(&self, output: &str, bytes: &[u8]) -> Result<()> {
        let needed = bytes.len();
        let size = self.size();
        if needed > size {
            bail!(
                InvalidInput,
                "shared memory size specified with the request for output '{output}' ({size} bytes) should be at least {needed} bytes to hold the results"
            );
        }
        // SAFETY: the window has room, and lies in a mapping that stays writable whatever becomes of its file.
        unsafe { self.start().copy_from(bytes.as_ptr(), needed) };
        self.check()
    }
}

impl AsRef<[u8]> for Window {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the window lies in a mapping that stays readable whatever becomes of its file. A client may change
        // the bytes meanwhile, so they are only copied, or lent as floats to an engine that bears that.
        unsafe { std::slice::from_raw_parts(self.start(), self.size()) }
    }
}
