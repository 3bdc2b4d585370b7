//! Declares the interface between Rust and `shim.cpp`. TensorRT calls the Rust functions here, so none may panic.

use super::{executor::Outputs, progress::Build};

#[allow(clippy::missing_safety_doc, reason = "cxx drops the comments")]
#[cxx::bridge(namespace = "oarlock::tensorrt")]
pub mod ffi {
    /// The addresses of a loaded library's entry points, with 0 for one that it lacks.
    struct Entries {
        create_runtime: usize,
        create_builder: usize,
        create_parser: usize,
        init_plugins: usize,
    }

    /// An input or an output of a plan.
    struct Port {
        name: String,
        is_input: bool,
        data_type: i32,
        /// The dimensions, with -1 for each that varies.
        dims: Vec<i64>,
        /// An input's smallest shape in the plan's first profile. `most` is its largest.
        least: Vec<i64>,
        most: Vec<i64>,
        is_on_device: bool,
        is_linear: bool,
    }

    struct Range {
        name: String,
        least: Vec<usize>,
        usual: Vec<usize>,
        most: Vec<usize>,
    }

    struct BuildOptions {
        onnx_file: Vec<u8>,
        profile: Vec<Range>,
        /// The workspace limit in bytes, or 0 for TensorRT's default.
        workspace: usize,
        is_for_turing: bool,
    }

    extern "Rust" {
        type Build;
        fn report_progress(self: &Build, phase: String, step: i32) -> bool;
        fn finished(self: &Build, plan: &[u8], warnings: String);

        type Outputs;
        fn allocate(self: &mut Outputs, output: usize, bytes: u64) -> u64;
        fn set_shape(self: &mut Outputs, output: usize, shape: &[i64]);
        fn allocate_for_shape(self: &mut Outputs, output: usize, shape: &[i64]) -> u64;
    }

    unsafe extern "C++" {
        include!("oarlock/src/engine/tensorrt/shim.h");

        type Flavour;
        fn standard() -> &'static Flavour;
        fn rtx() -> &'static Flavour;
        fn header_version(self: &Flavour) -> i32;
        /// Builds a plan. `entries` must be from a library of this flavour, and have a builder and a parser.
        unsafe fn build(self: &Flavour, entries: &Entries, options: &BuildOptions, build: &Build) -> Result<()>;
        /// Loads a plan. `entries` must be from a library of this flavour, and a device must be current.
        unsafe fn load(self: &Flavour, entries: &Entries, plan: &[u8]) -> Result<UniquePtr<Plan>>;

        type Plan;
        fn ports(self: &Plan) -> Result<Vec<Port>>;
        fn profile_count(self: &Plan) -> i32;
        fn warnings(self: &Plan) -> String;
        /// Creates an execution context, which must be dropped before the plan.
        unsafe fn context(self: &Plan) -> Result<UniquePtr<Context>>;

        type Context;
        fn bind_input(self: Pin<&mut Context>, input: usize, shape: &[usize], address: u64) -> Result<()>;
        /// Queues a run on `stream`. The bound inputs and `outputs` must not change until it has finished.
        unsafe fn enqueue(self: Pin<&mut Context>, stream: usize, outputs: &mut Outputs) -> Result<()>;
    }
}

// SAFETY: a flavour has no state.
unsafe impl Sync for ffi::Flavour {}
// SAFETY: TensorRT ties no object to a thread.
unsafe impl Send for ffi::Plan {}
// SAFETY: the reason is the same as for `Plan`.
unsafe impl Send for ffi::Context {}
