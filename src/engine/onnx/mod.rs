//! ONNX Runtime on the CPU or on one GPU: one session, run by every executor at once.

mod api;
mod telemetry;
mod value;

use std::{
    collections::VecDeque,
    ffi::{CStr, CString, c_char},
    os::unix::ffi::OsStrExt,
    path::Path,
    ptr,
    sync::Arc,
};

use ort_sys as sys;
use smallvec::SmallVec;

use self::{
    api::{Ort, Owned, call, create},
    value::Input,
};
use super::{Engine, Executor, Traits};
use crate::{
    error::{Result, bail, error},
    libraries::Libraries,
    process::exit,
    tensor::{Gather, Signature, Tensor, TensorInfo},
};

type Few<T> = SmallVec<[T; 4]>;

pub struct OnnxEngine {
    ort: &'static Ort,
    session: Owned<sys::OrtSession>,
    signature: Signature,
    gpu: Option<u32>,
    time_follows_shape: bool,
    input_names: Names,
    output_names: Names,
}

impl OnnxEngine {
    pub fn load(
        libraries: &Libraries,
        file: &Path,
        intra_op_threads: usize,
        gpu: Option<u32>,
        time_follows_shape: bool,
    ) -> Result<Self> {
        let (ort, _pass) = (Ort::get(libraries)?, exit::enter()?);
        let path =
            CString::new(file.as_os_str().as_bytes()).map_err(|_| error!(Config, "the model's path has a NUL"))?;
        // SAFETY: the options and the strings outlive the calls that read them.
        let session = unsafe {
            let options = create!(ort, CreateSessionOptions(), ReleaseSessionOptions)?;
            call!(ort, SetIntraOpNumThreads(options.raw(), intra_op_threads as i32))?;
            // Threads that spin between runs would take cores from the network threads and from other models.
            call!(ort, AddSessionConfigEntry(options.raw(), c"session.force_spinning_stop".as_ptr(), c"1".as_ptr()))?;
            gpu.into_iter().try_for_each(|id| use_cuda(ort, &options, id))?;
            create!(ort, CreateSession(ort.env, path.as_ptr(), options.raw()), ReleaseSession)?
        };
        let mut engine = Self {
            ort,
            session,
            gpu,
            time_follows_shape,
            signature: Signature::default(),
            input_names: Names::default(),
            output_names: Names::default(),
        };
        let api = ort.api;
        for (name, info) in
            engine.ports(api.SessionGetInputCount, api.SessionGetInputName, api.SessionGetInputTypeInfo)?
        {
            let Some(info) = info else {
                bail!(Config, "input {name:?} is not a tensor of a type that can be served; export it as one")
            };
            engine.signature.inputs.push(info);
            engine.input_names.push(name);
        }
        for (name, info) in
            engine.ports(api.SessionGetOutputCount, api.SessionGetOutputName, api.SessionGetOutputTypeInfo)?
        {
            let Some(info) = info else {
                tracing::warn!(
                    "output {name:?} of {} is left out: it is not a tensor of a type that can be served",
                    file.display()
                );
                continue;
            };
            engine.signature.outputs.push(info);
            engine.output_names.push(name);
        }
        if engine.signature.inputs.is_empty() || engine.signature.outputs.is_empty() {
            bail!(
                Config,
                "the model needs at least one input tensor and one output tensor, but has {}",
                engine.signature
            );
        }
        Ok(engine)
    }

    /// The inputs or the outputs, given the three functions that tell of them.
    fn ports(
        &self,
        get_count: unsafe extern "system" fn(*const sys::OrtSession, *mut usize) -> sys::OrtStatusPtr,
        get_name: unsafe extern "system" fn(
            *const sys::OrtSession,
            usize,
            *mut sys::OrtAllocator,
            *mut *mut c_char,
        ) -> sys::OrtStatusPtr,
        get_type: unsafe extern "system" fn(
            *const sys::OrtSession,
            usize,
            *mut *mut sys::OrtTypeInfo,
        ) -> sys::OrtStatusPtr,
    ) -> Result<Vec<(CString, Option<TensorInfo>)>> {
        let (ort, session, mut count) = (self.ort, self.session.raw(), 0);
        // SAFETY: the session is live.
        unsafe { ort.check(get_count(session, &mut count))? };
        let port = |index| {
            let (mut raw_name, mut raw_type) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: `index` is below the count. The name is copied before it is freed, and the type is ours to release.
            let (name, kind) = unsafe {
                ort.check(get_name(session, index, ort.allocator, &mut raw_name))?;
                let name = CStr::from_ptr(raw_name).to_owned();
                call!(ort, AllocatorFree(ort.allocator, raw_name.cast()))?;
                ort.check(get_type(session, index, &mut raw_type))?;
                (name, Owned::new(raw_type, ort.api.ReleaseTypeInfo)?)
            };
            let info = self.tensor_info(&name, &kind)?;
            Ok((name, info))
        };
        (0..count).map(port).collect()
    }

    /// `None` for a sequence, a map, or an element type that no protocol carries.
    fn tensor_info(&self, name: &CStr, kind: &Owned<sys::OrtTypeInfo>) -> Result<Option<TensorInfo>> {
        let (ort, mut tensor, mut element, mut rank) = (self.ort, ptr::null(), 0_i32, 0);
        // SAFETY: `tensor` borrows from `kind` and is checked for null; `dims` has the length that is passed with it.
        let dims = unsafe {
            call!(ort, CastTypeInfoToTensorInfo(kind.raw(), &mut tensor))?;
            if tensor.is_null() {
                return Ok(None);
            }
            call!(ort, GetTensorElementType(tensor, (&raw mut element).cast()))?;
            call!(ort, GetDimensionsCount(tensor, &mut rank))?;
            let mut dims = vec![0_i64; rank];
            call!(ort, GetDimensions(tensor, dims.as_mut_ptr(), rank))?;
            (ort.api.TensorTypeAndShape_HasShape)(tensor).then_some(dims)
        };
        let dims = dims.map(|dims| dims.into_iter().map(|size| size.try_into().ok()).collect());
        Ok(value::dtype_of(element).map(|dtype| TensorInfo {
            name: name.to_string_lossy().into(),
            dtype,
            dims,
            lod_levels: 0,
            limits: Vec::new(),
        }))
    }

    fn prepare(&self, inputs: &[Gather], prepared: &mut Few<Input>) -> Result<()> {
        assert_eq!(inputs.len(), self.input_names.pointers.len(), "one tensor for each input");
        for input in inputs {
            prepared.push(Input::new(self.ort, input)?);
        }
        Ok(())
    }

    /// `inputs` are from [`prepare`](Self::prepare).
    fn run(&self, inputs: &[Input]) -> Result<Vec<Tensor>> {
        let (ort, names, wanted) = (self.ort, &self.input_names.pointers, &self.output_names.pointers);
        let (mut values, mut made, mut outputs) =
            (Few::new(), Few::from_elem(ptr::null_mut(), wanted.len()), Few::new());
        inputs.iter().for_each(|input| values.push(input.value.raw().cast_const()));
        // SAFETY: each array has the length passed with it, a session may be run by many threads at once, and the
        // outputs of a run that succeeded are ours to release.
        unsafe {
            let (session, names, wanted) = (self.session.raw(), names.as_ptr(), wanted.as_ptr());
            call!(
                ort,
                Run(session, ptr::null(), names, values.as_ptr(), values.len(), wanted, made.len(), made.as_mut_ptr())
            )?;
            made.iter().for_each(|&output| outputs.push(Owned::new(output, ort.api.ReleaseValue)));
        }
        let mut tensors = Vec::with_capacity(outputs.len());
        for (output, info) in outputs.drain(..).zip(&self.signature.outputs) {
            tensors.push(value::output(ort, output?, info.dtype, inputs)?);
        }
        Ok(tensors)
    }
}

/// A provider that cannot be loaded is an error here, so a session never falls back to the CPU.
fn use_cuda(ort: &Ort, session: &Owned<sys::OrtSessionOptions>, gpu: u32) -> Result<()> {
    let id = CString::new(gpu.to_string()).unwrap_or_default();
    // An exhaustive search for convolution kernels would stall the first request of every new shape.
    let keys = [c"device_id".as_ptr(), c"cudnn_conv_algo_search".as_ptr()];
    let values = [id.as_ptr(), c"HEURISTIC".as_ptr()];
    // SAFETY: both arrays have the length that is passed, and outlive the call.
    let append = || unsafe {
        let options = create!(ort, CreateCUDAProviderOptions(), ReleaseCUDAProviderOptions)?;
        call!(ort, UpdateCUDAProviderOptions(options.raw(), keys.as_ptr(), values.as_ptr(), keys.len()))?;
        call!(ort, SessionOptionsAppendExecutionProvider_CUDA_V2(session.raw(), options.raw()))
    };
    append().map_err(|cause| {
        let advice = "it needs the onnxruntime-gpu build, with CUDA 13 and cuDNN 9 on the library path; `use_trt` needs none of them";
        error!(Config, "the CUDA provider of {} does not load: {advice}. {cause}", ort.path.display())
    })
}

/// Names as a run takes them.
#[derive(Default)]
struct Names {
    pointers: Vec<*const c_char>,
    owners: Vec<CString>,
}

// SAFETY: the pointers are into `owners`, whose text never moves or changes.
unsafe impl Send for Names {}
// SAFETY: as for `Send`.
unsafe impl Sync for Names {}

impl Names {
    fn push(&mut self, name: CString) {
        self.owners.push(name);
        self.pointers.extend(self.owners.last().map(|name| name.as_ptr()));
    }
}

impl Engine for OnnxEngine {
    fn describe(&self) -> String {
        format!("ONNX Runtime {} ({})", self.ort.version, self.gpu.map_or("CPU".into(), |id| format!("CUDA, GPU {id}")))
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn traits(&self) -> Traits {
        let is_on_gpu = self.gpu.is_some();
        Traits { time_follows_shape: self.time_follows_shape && !is_on_gpu, is_on_gpu, ..Traits::default() }
    }

    fn executor(self: Arc<Self>, _slot: usize) -> Result<Box<dyn Executor>> {
        Ok(Box::new(OnnxExecutor { engine: self, submitted: VecDeque::new() }))
    }
}

/// The CPU has no copy to overlap, so a run happens when it is waited for.
struct OnnxExecutor {
    submitted: VecDeque<Few<Input>>,
    engine: Arc<OnnxEngine>,
}

impl Executor for OnnxExecutor {
    fn submit(&mut self, inputs: &[Gather]) -> Result<()> {
        let (_pass, mut prepared) = (exit::enter()?, Few::new());
        self.engine.prepare(inputs, &mut prepared)?;
        self.submitted.push_back(prepared);
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<Tensor>> {
        let prepared = self.submitted.pop_front().expect("a run is submitted before it is waited for");
        let _pass = exit::enter()?;
        self.engine.run(&prepared)
    }

    fn run(&mut self, inputs: &[Gather]) -> Result<Vec<Tensor>> {
        let _pass = exit::enter()?;
        let mut prepared = Few::new();
        self.engine.prepare(inputs, &mut prepared)?;
        self.engine.run(&prepared)
    }
}
