//! Installs the Python packages that change a model's precision. Each Python needs its own wheels, so pip chooses them.

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use super::{
    cache::CacheFolder,
    catalog::ONNX_TOOLS,
    child,
    fetch::{self, TIME_LIMIT},
};
use crate::base::error::{Result, bail, error};

const LEAST_PYTHON: u32 = 11;

/// Returns the name of the cache entry that holds the packages for this Python.
pub fn entry_name(python: &Path, cache_folder: &CacheFolder) -> Result<String> {
    let mut ask = Command::new(python);
    ask.args(["-I", "-S", "-c", "import sys; print(sys.version_info.minor)"]);
    let minor: u32 = run(&mut ask, cache_folder)?.output.trim().parse().unwrap_or(0);
    if minor < LEAST_PYTHON {
        let name = python.display();
        bail!(MissingLibrary, "onnx-tools needs Python 3.{LEAST_PYTHON} or later, which {name} is not; set --python");
    }
    let pins = super::cache::sha256_of(ONNX_TOOLS.concat());
    Ok(format!("onnx-tools-{}-py3.{minor}-{}", &pins[..8], std::env::consts::ARCH))
}

pub fn install(python: &Path, cache_folder: &CacheFolder, into: &Path) -> Result<()> {
    let mut pip = fetch::pip(python, "install");
    pip.args(["--no-user", "--no-compile", "--target"]).arg(into).args(ONNX_TOOLS);
    tracing::info!("fetching onnx-tools through pip: {}", ONNX_TOOLS.join(" "));
    let finished = run(&mut pip, cache_folder)?;
    if finished.has_failed() || !into.join("onnxruntime").is_dir() {
        return Err(fetch::pip_failure("onnx-tools", &finished));
    }
    Ok(())
}

fn run(python: &mut Command, cache_folder: &CacheFolder) -> Result<child::Finished> {
    let name = PathBuf::from(python.get_program());
    let progress = |time: Duration| tracing::info!("onnx-tools: still fetching after {} s", time.as_secs());
    child::run(python, cache_folder.scratch()?.path(), TIME_LIMIT, progress).map_err(|cause| {
        let advice = "install Python with pip, set --python, or serve what `serving prepare` made";
        error!(MissingLibrary, "cannot run {} to change a model's precision: {cause}; {advice}", name.display())
    })
}
