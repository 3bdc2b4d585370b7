//! Rewrites an ONNX model in FP16 or INT8 with a Python script in a child process, and caches the result.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use super::Onnx;
use crate::{
    base::{
        error::{Error, Result, bail, error},
        spec::{Backend, ModelSpec, Precision},
    },
    os::libraries::{Libraries, cache, catalog, child},
};

const SCRIPT: &str = include_str!("precision.py");
/// The script exits with `CANNOT_IMPORT` if its packages do not load, and `EXPLAINED` if its last line is the error.
const CANNOT_IMPORT: i32 = 3;
const EXPLAINED: i32 = 4;
const TIME_LIMIT: Duration = Duration::from_secs(4 * 3600);
const CACHED_BYTES: u64 = 16 << 30;
const REWRITTEN: &str = "model.onnx";
const PER_ROW: &str = "int8-per-row";
/// The mode that older releases wrote instead of `PER_ROW`. Their prepared folders still load.
const PER_BATCH: &str = "int8-dynamic";

/// Returns the model in the spec's precision, or `None` if `onnx` is to be served as it is.
pub fn rewrite(onnx: &Onnx, spec: &ModelSpec, libraries: &Libraries) -> Result<Option<Onnx>> {
    let Some(mode) = mode(onnx, spec)? else { return Ok(None) };
    let samples = match &spec.precision {
        Precision::Int8 { samples: Some(folder) } => samples(folder, &spec.key.name)?,
        _ => Vec::new(),
    };
    let digest = || Ok::<_, Error>(format!("{} {}", onnx.digest()?, cache::sha256(&samples)?));
    let before = digest()?;
    let cache_folder = libraries.cache_folder("precision")?;
    let key = cache::sha256_of(format!("{before} {mode} {:?} {SCRIPT}", catalog::ONNX_TOOLS));
    let entry = cache_folder.entry(&format!("{mode}-{key}"), |into| {
        cache_folder.prune(CACHED_BYTES);
        let tools = libraries.onnx_tools()?;
        let scratch = cache_folder.scratch()?;
        let source = onnx.source.display();
        // The tools write beside what they read, and the user's folder is not ours to write in.
        let copy = onnx.copy_to(scratch.path())?;
        tracing::info!("rewriting {source} as {mode}. This happens once");
        let mut python = Command::new(libraries.python());
        python.args(["-I", "-S", "-B", "-c", SCRIPT]).arg(tools).arg(mode).arg(copy).arg(into.join(REWRITTEN)).args(&samples);
        python.env("ORT_DISABLE_TELEMETRY", "1").env("TMPDIR", scratch.path());
        let progress = |time: Duration| tracing::info!("still rewriting {source} after {} s", time.as_secs());
        let finished = child::run(&mut python, scratch.path(), TIME_LIMIT, progress).map_err(|cause| {
            let python = libraries.python().display();
            error!(MissingLibrary, "cannot run {python} to change the precision: {cause}; set --python, or serve what `serving prepare` made")
        })?;
        match finished.status.and_then(|status| status.code()) {
            _ if digest()? != before => bail!(Config, "{source} or its samples changed while they were read; try again"),
            _ if !finished.has_failed() && into.join(REWRITTEN).is_file() => Ok(()),
            Some(CANNOT_IMPORT) => bail!(MissingLibrary, "cannot load onnx-tools; see --onnx_tools and --python. Python said:{}", finished.tail()),
            Some(EXPLAINED) => bail!(Config, "{}", finished.output.lines().last().unwrap_or_default()),
            _ => bail!(Config, "{source} cannot be rewritten as {mode}; use --precision=fp32. The tool said:{}", finished.tail()),
        }
    })?;
    Onnx::read_edited(entry.join(REWRITTEN)).map(Some)
}

/// Returns the script's name for the rewrite that the spec asks for, or `None` if the model needs none.
fn mode(onnx: &Onnx, spec: &ModelSpec) -> Result<Option<&'static str>> {
    let model = &spec.key.name;
    let summary = &onnx.summary;
    let has_own = summary.precision.as_deref().or(summary.is_quantised.then_some("int8"));
    if matches!(has_own, Some(PER_ROW | PER_BATCH)) && matches!(spec.backend, Backend::TensorRt(..)) {
        bail!(Config, "TensorRT runs INT8 only with calibrated ranges, but this is dynamic; start from the FP32 model");
    }
    if has_own == Some(PER_BATCH) {
        let advice = "run `serving prepare` on the FP32 model again, and each row gets its own scale";
        tracing::warn!(%model, "an older release made this INT8 model, which scales all rows together; {advice}");
    }
    if let Some(own) = has_own.filter(|_| spec.precision != Precision::Own) {
        tracing::warn!(%model, "--precision has no effect: the model is in {own} already");
        return Ok(None);
    }
    let alternatives = "use --precision=fp16 or fp32";
    Ok(Some(match (&spec.precision, &spec.backend) {
        (Precision::Own, _) => return Ok(None),
        (Precision::Fp16, Backend::Cpu) => {
            tracing::warn!(%model, "most CPUs run FP16 no faster than FP32; int8 is the precision that speeds them up");
            "fp16"
        }
        (Precision::Fp16, _) => "fp16",
        (Precision::Int8 { .. }, Backend::Cuda(_)) => {
            bail!(
                Config,
                "ONNX Runtime's CUDA provider cannot run INT8; add --use_trt with --use_calib, or {alternatives}"
            )
        }
        (Precision::Int8 { samples: None }, Backend::TensorRt(..)) => {
            bail!(
                Config,
                "TensorRT runs INT8 only with calibrated ranges; add --use_calib and --calib_dir, or {alternatives}"
            )
        }
        (Precision::Int8 { samples: None }, Backend::Cpu) => PER_ROW,
        (Precision::Int8 { .. }, Backend::Cpu) => "int8-calibrated",
        (Precision::Int8 { .. }, Backend::TensorRt(..)) => "int8-tensorrt",
    }))
}

/// Lists the calibration samples in `folder`, or in its subfolder of the model's name if it has one.
fn samples(folder: &Path, model: &str) -> Result<Vec<PathBuf>> {
    let folder = Some(folder.join(model)).filter(|own| own.is_dir()).unwrap_or(folder.into());
    let is_sample = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        !name.starts_with('.') && (name.ends_with(".npz") || name.ends_with(".npy"))
    };
    let entries = fs::read_dir(&folder).map_err(Error::file("list --calib_dir", &folder))?;
    let mut files: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).filter(is_sample).collect();
    files.sort();
    if files.is_empty() {
        bail!(
            Config,
            "--calib_dir {} has no samples; save each request with numpy.savez, an array for each input",
            folder.display()
        );
    }
    Ok(files)
}
