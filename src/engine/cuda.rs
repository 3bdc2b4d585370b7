//! Wraps the CUDA driver, which is loaded at run time: devices, streams, events and memory.
//!
//! Using one of these objects changes the thread's current device, so use them only on our threads, never on a host's.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_void},
    ptr, slice,
    sync::OnceLock,
};

use cudarc::driver::sys;
use parking_lot::Mutex;

use crate::{
    base::error::{Error, Kind, Result, bail, error},
    os::exit,
};

const OLDEST_DRIVER: i32 = 12_000;
/// The smallest allocation. A buffer is never empty, since TensorRT needs an address even for an empty tensor.
const SMALLEST_BUFFER: usize = 4096;

/// `cuda!(cuFunction(arguments))` calls the driver. The caller vouches for the arguments.
macro_rules! cuda {
    ($function:ident($($argument:expr),* $(,)?)) => { check(sys::$function($($argument),*), stringify!($function)) };
}

fn check(status: sys::CUresult, function: &str) -> Result<()> {
    if status == sys::CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let text = |read: unsafe fn(sys::CUresult, *mut *const std::ffi::c_char) -> sys::CUresult| {
        let mut text = ptr::null();
        // SAFETY: the driver gives a static string, or leaves null for a code that it does not know.
        unsafe {
            read(status, &mut text);
            if text.is_null() { String::new() } else { CStr::from_ptr(text).to_string_lossy().into_owned() }
        }
    };
    let advice = match status {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => "; use fewer threads or a smaller batch, or free the GPU's memory",
        _ => "",
    };
    let name = text(sys::cuGetErrorName);
    let description = text(sys::cuGetErrorString);
    bail!(Engine, "CUDA's {function} failed with {name} ({}): {description}{advice}", status as u32)
}

/// Returns the number of GPUs, or an error that says why there is none.
pub fn device_count() -> Result<u32> {
    let _guard = exit::enter()?;
    // SAFETY: the user vouches for the driver.
    if !unsafe { sys::is_culib_present() } {
        bail!(Config, "there is no NVIDIA driver (libcuda.so.1); install one, or give the container its GPUs");
    }
    let unusable = |cause| error!(Config, "no GPU can be used: {cause}; see nvidia-smi and CUDA_VISIBLE_DEVICES");
    let mut version = 0;
    let mut count = 0;
    // SAFETY: each call gets a valid place for its result.
    unsafe {
        cuda!(cuInit(0)).map_err(unusable)?;
        cuda!(cuDriverGetVersion(&mut version)).map_err(unusable)?;
        cuda!(cuDeviceGetCount(&mut count)).map_err(unusable)?;
    }
    if version < OLDEST_DRIVER {
        let major = version / 1000;
        let minor = version % 1000 / 10;
        bail!(Config, "the NVIDIA driver is for CUDA {major}.{minor}; install one for CUDA 12 or later");
    }
    if count == 0 {
        bail!(Config, "the NVIDIA driver sees no GPU; see nvidia-smi and CUDA_VISIBLE_DEVICES");
    }
    Ok(count as u32)
}

pub fn check_id(id: u32) -> Result<()> {
    let count = device_count()?;
    if id >= count {
        bail!(Config, "it names GPU {id}, but the driver sees {count}, numbered from 0; see CUDA_VISIBLE_DEVICES");
    }
    Ok(())
}

/// One GPU's primary context, which a host and every library in the process share. It is never released.
pub struct Device {
    pub id: u32,
    pub name: String,
    /// The compute capability times ten, such as 86 for 8.6.
    pub capability: i32,
    context: sys::CUcontext,
    /// An error after which CUDA lets this process do nothing more on the device.
    fault: OnceLock<Error>,
}

// SAFETY: the driver lets any thread use a context.
unsafe impl Send for Device {}
// SAFETY: the reason is the same as for `Send`.
unsafe impl Sync for Device {}

impl Device {
    pub fn open(id: u32) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<u32, &'static Device>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        if let Some(device) = open.get(&id) {
            return Ok(device);
        }
        check_id(id)?;
        let _guard = exit::enter()?;
        let mut name = [0; 256];
        let mut handle = 0;
        let mut major = 0;
        let mut minor = 0;
        let mut context = ptr::null_mut();
        // SAFETY: each call gets a valid place for its result, and the name keeps its last NUL.
        let name = unsafe {
            use sys::CUdevice_attribute::*;
            cuda!(cuDeviceGet(&mut handle, id as i32))?;
            cuda!(cuDeviceGetName(name.as_mut_ptr(), 255, handle))?;
            cuda!(cuDeviceGetAttribute(&mut major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle))?;
            cuda!(cuDeviceGetAttribute(&mut minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle))?;
            cuda!(cuDevicePrimaryCtxRetain(&mut context, handle))?;
            CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned()
        };
        let device = Self { id, name, capability: major * 10 + minor, context, fault: OnceLock::new() };
        Ok(open.entry(id).or_insert(Box::leak(Box::new(device))))
    }

    /// Makes this the calling thread's device, for the driver and for TensorRT.
    pub fn enter(&self) -> Result<exit::ExitGuard> {
        self.fault.get().map_or(Ok(()), |fault| Err(fault.clone()))?;
        let guard = exit::enter()?;
        // SAFETY: the context is retained for ever.
        unsafe { cuda!(cuCtxSetCurrent(self.context)) }.map(|()| guard)
    }

    pub fn fault(&self) -> Option<&Error> {
        self.fault.get()
    }

    /// Waits until `streams` are idle after `error`, and returns the error to report. If an engine error also makes the
    /// waiting fail, the device is marked as faulty for the rest of the process.
    pub fn recover(&self, streams: &[&Stream], error: Error) -> Error {
        let is_sticky = |stream: &&Stream| stream.synchronize().is_err() && stream.synchronize().is_err();
        if error.kind != Kind::Engine || !streams.iter().any(is_sticky) {
            return error;
        }
        let fault = || error!(EngineBroken, "GPU {} is unusable until this process restarts: {error}", self.id);
        self.fault.get_or_init(fault).clone()
    }

    /// Frees an object of this device. After a fault the driver refuses, and the object is gone anyway.
    pub fn release(&self, object: *mut c_void, release: impl FnOnce()) {
        exit::release(object, || {
            // SAFETY: the context is retained for ever.
            unsafe { sys::cuCtxSetCurrent(self.context) };
            release();
        });
    }
}

/// A queue of work on one device. That device must be [entered](Device::enter) before any method is called.
pub struct Stream(sys::CUstream, &'static Device);

/// A point in a stream's work, which another stream or the host can wait for.
pub struct Event(sys::CUevent, &'static Device);

/// A buffer on the device, with a staging buffer of the same size in pinned host memory for asynchronous copies.
pub struct StagedBuffer {
    host: *mut u8,
    address: sys::CUdeviceptr,
    capacity: usize,
    device: &'static Device,
}

// SAFETY: the driver lets any thread use a stream, an event or memory.
unsafe impl Send for Stream {}
// SAFETY: the reason is the same as for `Send`.
unsafe impl Sync for Stream {}
// SAFETY: the reason is the same as for `Stream`.
unsafe impl Send for Event {}
// SAFETY: the reason is the same as for `Stream`.
unsafe impl Send for StagedBuffer {}

impl Stream {
    pub fn new(device: &'static Device) -> Result<Self> {
        let mut stream = ptr::null_mut();
        // SAFETY: the call gets a valid place for its result.
        unsafe { cuda!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Self(stream, device))
    }

    pub fn raw(&self) -> usize {
        self.0 as usize
    }

    /// Makes this stream's later work wait for all the work that is queued on `other` so far.
    pub fn wait_for(&self, other: &Self, event: &mut Event) -> Result<()> {
        // SAFETY: both streams and the event are live.
        unsafe { cuda!(cuEventRecord(event.0, other.0)).and_then(|()| cuda!(cuStreamWaitEvent(self.0, event.0, 0))) }
    }

    /// Waits for all work so far, asleep rather than spinning.
    pub fn finish(&self, event: &mut Event) -> Result<()> {
        // SAFETY: the stream and the event are live.
        unsafe { cuda!(cuEventRecord(event.0, self.0)).and_then(|()| cuda!(cuEventSynchronize(event.0))) }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { cuda!(cuStreamSynchronize(self.0)) }
    }

    /// # Safety
    /// `buffer` must not be touched until this stream has finished.
    pub unsafe fn upload(&self, buffer: &StagedBuffer, size: usize) -> Result<()> {
        assert!(size <= buffer.capacity, "a copy fits its buffer");
        if size == 0 {
            return Ok(());
        }
        // SAFETY: both sides hold `size` bytes, for as long as the caller promises.
        unsafe { cuda!(cuMemcpyHtoDAsync_v2(buffer.address, buffer.host.cast(), size, self.0)) }
    }

    /// # Safety
    /// `buffer` must not be touched until this stream has finished.
    pub unsafe fn download(&self, buffer: &StagedBuffer, size: usize) -> Result<()> {
        assert!(size <= buffer.capacity, "a copy fits its buffer");
        if size == 0 {
            return Ok(());
        }
        // SAFETY: both sides hold `size` bytes, for as long as the caller promises.
        unsafe { cuda!(cuMemcpyDtoHAsync_v2(buffer.host.cast(), buffer.address, size, self.0)) }
    }
}

impl Event {
    pub fn new(device: &'static Device) -> Result<Self> {
        use sys::CUevent_flags::*;
        let mut event = ptr::null_mut();
        // SAFETY: the call gets a valid place for its result.
        unsafe { cuda!(cuEventCreate(&mut event, CU_EVENT_DISABLE_TIMING as u32 | CU_EVENT_BLOCKING_SYNC as u32)) }?;
        Ok(Self(event, device))
    }
}

impl StagedBuffer {
    /// Creates a buffer that holds no memory yet.
    pub fn new(device: &'static Device) -> Self {
        Self { host: ptr::null_mut(), address: 0, capacity: 0, device }
    }

    /// Makes room for `size` bytes. Growing discards the contents and at least doubles the capacity.
    pub fn reserve(&mut self, size: usize) -> Result<()> {
        if self.capacity >= size.max(1) {
            return Ok(());
        }
        let capacity = size.max(2 * self.capacity).max(SMALLEST_BUFFER);
        *self = Self::new(self.device);
        // SAFETY: each call gets a valid place for its result. The host's side is zeroed, so that it can be a slice.
        unsafe {
            cuda!(cuMemAlloc_v2(&mut self.address, capacity))?;
            cuda!(cuMemHostAlloc((&raw mut self.host).cast(), capacity, 0))?;
            self.host.write_bytes(0, capacity);
        }
        self.capacity = capacity;
        Ok(())
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Returns the buffer's address on the device.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn host(&mut self) -> &mut [u8] {
        // SAFETY: `reserve` allocated this many bytes, and whoever starts a copy does not call this until it is done.
        if self.capacity == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(self.host, self.capacity) } }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours.
        self.1.release(self.0.cast(), || _ = unsafe { sys::cuStreamDestroy_v2(self.0) });
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        self.1.release(self.0.cast(), || _ = unsafe { sys::cuEventDestroy_v2(self.0) });
    }
}

impl Drop for StagedBuffer {
    fn drop(&mut self) {
        if self.address == 0 {
            return;
        }
        // SAFETY: the memory is ours, and no copy or run uses it any more.
        self.device.release(self.host.cast(), || unsafe {
            sys::cuMemFree_v2(self.address);
            if !self.host.is_null() {
                sys::cuMemFreeHost(self.host.cast());
            }
        });
    }
}
