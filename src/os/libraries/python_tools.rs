//! The Python packages that change a model's precision. They are built for one Python, so pip chooses their wheels.

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use super::{cache::CacheFolder, catalog::ONNX_TOOLS, child};
use crate::base::error::{Result, bail, error};

const TIME_LIMIT: Duration = Duration::from_secs(3600);
const LEAST_PYTHON: u32 = 11;

/// The cache entry's name for the packages of this Python.
pub fn entry_name(python: &Path, shelf: &CacheFolder) -> Result<String> {
    let mut ask = Command::new(python);
    ask.args(["-I", "-S", "-c", "import sys; print(sys.version_info.minor)"]);
    let minor: u32 = run(&mut ask, shelf)?.output.trim().parse().unwrap_or(0);
    if minor < LEAST_PYTHON {
        bail!(
            MissingLibrary,
            "onnx-tools needs Python 3.{LEAST_PYTHON} or later, which {} is not; set --python",
            python.display()
        );
    }
    let pins = super::cache::sha256_of(ONNX_TOOLS.concat());
    Ok(format!("onnx-tools-{}-py3.{minor}-{}", &pins[..8], std::env::consts::ARCH))
}

pub fn install(python: &Path, shelf: &CacheFolder, into: &Path) -> Result<()> {
    let mut pip = Command::new(python);
    pip.args(["-m", "pip", "install", "--no-deps", "--only-binary=:all:", "--disable-pip-version-check", "--no-input"]);
    pip.args(["--no-user", "--no-compile", "--target"]).arg(into).args(ONNX_TOOLS);
    tracing::info!("fetching onnx-tools through pip: {}", ONNX_TOOLS.join(" "));
    let finished = run(&mut pip, shelf)?;
    if finished.has_failed() || !into.join("onnxruntime").is_dir() {
        bail!(
            MissingLibrary,
            "pip could not fetch onnx-tools; check its index and proxy settings. It said:{}",
            finished.tail()
        );
    }
    Ok(())
}

fn run(python: &mut Command, shelf: &CacheFolder) -> Result<child::Finished> {
    let name = PathBuf::from(python.get_program());
    let progress = |time: Duration| tracing::info!("onnx-tools: still fetching after {} s", time.as_secs());
    child::run(python, shelf.scratch()?.path(), TIME_LIMIT, progress).map_err(|cause| {
        let advice = "install Python with pip, set --python, or serve what `serving prepare` made";
        error!(MissingLibrary, "cannot run {} to change a model's precision: {cause}; {advice}", name.display())
    })
}
