//! Finds and loads a TensorRT, checks its version before any other call, and builds plans with it.

use std::{
    collections::BTreeMap,
    ffi::c_void,
    fmt, fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use cxx::UniquePtr;
use parking_lot::Mutex;

use super::{
    bridge::ffi::{self, BuildOptions, Entries, Flavour, Plan, Range},
    progress::Build,
};
use crate::{
    base::{
        error::{Error, Result, bail, error, loader_reason},
        spec::ShapeRange,
    },
    engine::cuda::Device,
    os::{
        exit,
        libraries::{Libraries, catalog::TENSORRT_RTX},
        process,
    },
};

const RTX_FILE: &str = "libtensorrt_rtx.so";
/// The library files, in the order in which a folder is searched. The lean runtime has no builder.
const FILES: [&str; 3] = ["libnvinfer.so", RTX_FILE, "libnvinfer_lean.so"];

struct Version([i32; 3]);

impl Version {
    /// Decodes a version number. Its major version counts in units of 10000, or of 1000 before TensorRT 10.0.
    /// TensorRT-RTX always counts in units of 10000.
    fn of(number: i32) -> Self {
        let unit = if number < 10_000 { 1000 } else { 10_000 };
        Self([number / unit, number % unit / 100, number % 100])
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0[0], self.0[1], self.0[2])
    }
}

pub struct Library {
    /// The product and version, such as "TensorRT-RTX 1.7.1".
    pub name: String,
    pub is_rtx: bool,
    flavour: &'static Flavour,
    entries: Entries,
    /// The reason that the library cannot build plans, if it cannot.
    no_builder: Option<String>,
}

impl Library {
    pub fn find(libraries: &Libraries) -> Result<&'static Self> {
        Self::open(&Self::locate(libraries)?)
    }

    /// Finds the user's chosen library, or else the system's TensorRT, a fetched TensorRT-RTX, or the system's
    /// TensorRT-RTX.
    pub fn locate(libraries: &Libraries) -> Result<PathBuf> {
        if let Some(chosen) = libraries.chosen(&TENSORRT_RTX) {
            let file = chosen.is_file().then(|| chosen.into());
            let Some(file) = file.or_else(|| FILES.iter().find_map(|start| file_in(chosen, start))) else {
                let chosen = chosen.display();
                let files = FILES.join("*, ");
                bail!(MissingLibrary, "{chosen} has none of {files}*; correct or unset --tensorrt or OARLOCK_TENSORRT");
            };
            return std::path::absolute(&file).map_err(Error::file("find", &file));
        }
        let [standard, rtx] = [ffi::standard(), ffi::rtx()].map(|flavour| Version::of(flavour.header_version()));
        let standard_file = format!("{}.{}", FILES[0], standard.0[0]);
        let rtx_file = format!("{RTX_FILE}.{}", rtx.0[0]);
        let installed = |name: &str| entries(Path::new(name), []).ok().map(|[]| PathBuf::from(name));
        let file = installed(&standard_file).or(libraries.find(&TENSORRT_RTX)?).or_else(|| installed(&rtx_file));
        let advice = "install it, point --tensorrt at it, or run `serving fetch tensorrt-rtx`";
        let missing = || error!(MissingLibrary, "TensorRT is not installed ({standard_file} or {rtx_file}); {advice}");
        file.ok_or_else(missing)
    }

    fn open(path: &Path) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<PathBuf, &'static Library>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        let _guard = exit::enter()?;
        if let Some(library) = open.get(path) {
            return Ok(library);
        }
        let unusable = |reason: String| error!(MissingLibrary, "cannot use {} as TensorRT: {reason}", path.display());
        let [get_version, create_runtime, create_builder] =
            entries(path, ["getInferLibVersion", "createInferRuntime_INTERNAL", "createInferBuilder_INTERNAL"])
                .map_err(unusable)?;
        if get_version == 0 || create_runtime == 0 {
            return Err(unusable("it is another library; point --tensorrt at TensorRT's lib folder".into()));
        }
        // SAFETY: this function has had this type in every release, and the library is never unloaded.
        let version = Version::of(unsafe {
            exit::guard(get_version as *const c_void);
            std::mem::transmute::<usize, unsafe extern "C" fn() -> i32>(get_version)()
        });
        let is_rtx = version.0[0] < 5;
        let (product, flavour) = if is_rtx { ("TensorRT-RTX", ffi::rtx()) } else { ("TensorRT", ffi::standard()) };
        // TensorRT is backward compatible within a major version. TensorRT-RTX must match the minor version too.
        let [major, minor, _] = version.0;
        let built_for = Version::of(flavour.header_version()).0;
        if major != built_for[0] || minor < built_for[1] || (is_rtx && minor != built_for[1]) {
            let needed =
                format!("{}.{}{}", built_for[0], built_for[1], if is_rtx { "" } else { " or a later minor version" });
            return Err(unusable(format!(
                "it is {product} {version}, but this Oarlock was built for {needed}; install that, or rebuild with TENSORRT_INCLUDE_DIR set to your headers"
            )));
        }

        let file = process::file_at(get_version as *const c_void).unwrap_or(path.into());
        let beside = |name: String| {
            file.parent().map(|folder| folder.join(&name)).filter(|near| near.exists()).unwrap_or(name.into())
        };
        let parser =
            beside(format!("{}.so.{major}", if is_rtx { "libtensorrt_onnxparser_rtx" } else { "libnvonnxparser" }));
        let create_parser = match create_builder {
            0 => Err("it is a runtime without a builder".into()),
            _ => match entries(&parser, ["createNvOnnxParser_INTERNAL"]) {
                Ok([0]) => Err(format!("{} is no parser", parser.display())),
                Ok([entry]) => Ok(entry),
                Err(reason) => Err(format!("its ONNX parser does not load: {reason}")),
            },
        };
        // The plugins are optional. A plan that needs a missing one reports that as it loads.
        let plugins = beside(format!("libnvinfer_plugin.so.{major}"));
        let [init_plugins] = if is_rtx { [0] } else { entries(&plugins, ["initLibNvInferPlugins"]).unwrap_or([0]) };
        let no_builder = create_parser.clone().err();
        let create_parser = create_parser.unwrap_or(0);
        let entries = Entries { create_runtime, create_builder, create_parser, init_plugins };
        let library = Self { name: format!("{product} {version}"), is_rtx, flavour, entries, no_builder };
        tracing::info!("using {} from {}", library.name, file.display());
        Ok(open.entry(path.into()).or_insert(Box::leak(Box::new(library))))
    }

    /// Names the class of GPUs that share a plan with `device`. Only TensorRT-RTX can build without a device.
    pub fn target(&self, device: Option<&Device>) -> String {
        match device {
            Some(device) if !self.is_rtx => {
                format!("{} (compute capability {})", device.name, device.capability as f32 / 10.0)
            }
            _ if is_turing(device) => "Turing GPUs".into(),
            _ => "RTX GPUs from Ampere on".into(),
        }
    }

    pub fn build(
        &self,
        onnx_file: &Path,
        profile: &[ShapeRange],
        workspace: Option<usize>,
        device: Option<&Device>,
        plan_file: &Path,
    ) -> Result<()> {
        if let Some(reason) = &self.no_builder {
            bail!(MissingLibrary, "{} cannot build a plan: {reason}; install all of TensorRT", self.name);
        }
        assert!(self.is_rtx || device.is_some(), "TensorRT builds on a GPU");
        let _guard = device.map_or_else(exit::enter, Device::enter)?;
        let range = |range: &ShapeRange| Range {
            name: range.name.to_string(),
            least: range.least.clone(),
            usual: range.usual.clone(),
            most: range.most.clone(),
        };
        let options = BuildOptions {
            onnx_file: onnx_file.as_os_str().as_bytes().into(),
            profile: profile.iter().map(range).collect(),
            workspace: workspace.unwrap_or(0),
            is_for_turing: is_turing(device),
        };
        let build = Build::new(plan_file);
        // SAFETY: `open` chose the flavour by the library's version, and found both entries.
        unsafe { self.flavour.build(&self.entries, &options, &build) }.map_err(|cause| self.error_from(&cause))?;
        build.written.into_inner().map_err(Error::file("write", plan_file))
    }

    pub(super) fn load(&self, plan: &[u8], device: &Device) -> Result<UniquePtr<Plan>> {
        let _guard = device.enter()?;
        // SAFETY: `open` chose the flavour by the library's version, and the device is current.
        unsafe { self.flavour.load(&self.entries, plan) }.map_err(|cause| self.error_from(&cause))
    }

    pub(super) fn error_from(&self, cause: &cxx::Exception) -> Error {
        error!(Engine, "{} said: {}", self.name, cause.what().trim().replace('\n', "\n    "))
    }
}

fn is_turing(device: Option<&Device>) -> bool {
    device.is_some_and(|device| device.capability == 75)
}

fn file_in(folder: &Path, start: &str) -> Option<PathBuf> {
    let files = fs::read_dir(folder).ok()?.flatten();
    files.filter(|file| file.file_name().as_bytes().starts_with(start.as_bytes())).map(|file| file.path()).min()
}

/// Loads a library for the life of the process, and returns these functions' addresses, with 0 for one that it lacks.
fn entries<const N: usize>(path: &Path, names: [&str; N]) -> Result<[usize; N], String> {
    // SAFETY: the user or the pinned hash vouches for the library, and nothing is called here.
    unsafe {
        let library = libloading::Library::new(path).map_err(|cause| loader_reason(&cause))?;
        let addresses = names.map(|name| library.get::<*const c_void>(name).map_or(0, |symbol| *symbol as usize));
        std::mem::forget(library);
        Ok(addresses)
    }
}
