fn main() {
    // SAFETY: there is no other thread yet. ONNX Runtime reads this when it loads.
    unsafe { std::env::set_var("ORT_DISABLE_TELEMETRY", "1") };
    let status = oarlock::cli::run(std::env::args_os().skip(1));
    // SAFETY: `_exit` is always sound. Unlike `exit` it runs no C++ destructors under threads still in the engine,
    // and all output has been written by whole lines.
    unsafe { libc::_exit(status) }
}
