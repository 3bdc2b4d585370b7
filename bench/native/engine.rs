//! The linear model on ONNX Runtime, with as little around it as the C API allows.

use std::{ffi::CString, ptr};

use ort_sys::{self as sys, OrtAllocatorType::OrtArenaAllocator, OrtLoggingLevel::ORT_LOGGING_LEVEL_ERROR};

use crate::Result;

pub const FEATURES: usize = 13;

pub struct Linear {
    api: &'static sys::OrtApi,
    session: *mut sys::OrtSession,
    cpu: *mut sys::OrtMemoryInfo,
}

// SAFETY: any thread may run a session, and neither object is changed or released.
unsafe impl Send for Linear {}
// SAFETY: as for `Send`.
unsafe impl Sync for Linear {}

fn check(status: sys::OrtStatusPtr) {
    assert!(status.0.is_null(), "ONNX Runtime failed");
}

impl Linear {
    pub fn load(library: &str, model: &str) -> Result<&'static Self> {
        let (mut env, mut options, mut session, mut cpu) = Default::default();
        // SAFETY: the library is ONNX Runtime, which is never unloaded, and each object is made before its use.
        let api = unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(library)?));
            let base = library.get::<extern "system" fn() -> &'static sys::OrtApiBase>("OrtGetApiBase")?();
            let api = &*(base.GetApi)(sys::ORT_API_VERSION);
            check((api.CreateEnv)(ORT_LOGGING_LEVEL_ERROR, c"bare".as_ptr(), &mut env));
            check((api.CreateSessionOptions)(&mut options));
            check((api.SetIntraOpNumThreads)(options, 1));
            check((api.CreateSession)(env, CString::new(model)?.as_ptr(), options, &mut session));
            check((api.CreateCpuMemoryInfo)(OrtArenaAllocator, sys::OrtMemType::OrtMemTypeDefault, &mut cpu));
            api
        };
        Ok(Box::leak(Box::new(Self { api, session, cpu })))
    }

    /// One price for each row.
    pub fn run(&self, rows: &mut [f32]) -> Vec<f32> {
        let &Self { api, session, cpu } = self;
        let count = rows.len() / FEATURES;
        let shape = [count as i64, FEATURES as i64];
        let float = sys::ONNXTensorElementDataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
        let (mut input, mut output, mut data) = Default::default();
        // SAFETY: `rows` fills the shape and outlives the input, and the output has a float for each row.
        unsafe {
            let start = rows.as_mut_ptr().cast();
            let bytes = size_of_val(rows);
            check((api.CreateTensorWithDataAsOrtValue)(cpu, start, bytes, shape.as_ptr(), 2, float, &mut input));
            check((api.Run)(
                session,
                ptr::null(),
                &c"x".as_ptr(),
                &input.cast_const(),
                1,
                &c"price".as_ptr(),
                1,
                &mut output,
            ));
            check((api.GetTensorMutableData)(output, &mut data));
            let prices = std::slice::from_raw_parts(data.cast(), count).to_vec();
            [input, output].into_iter().for_each(|value| (api.ReleaseValue)(value));
            prices
        }
    }
}
