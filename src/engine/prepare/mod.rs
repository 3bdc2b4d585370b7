//! From a user's model files, which are only ever read, to a loaded engine: convert, change precision, build a plan.

mod edits;
mod fingerprint;
pub mod labels;
mod layout;
mod onnx_file;
mod paddle;
mod paddle_operators;
mod paddle_parameters;
mod plan;
mod precision;
mod predictor;
mod profile;
pub mod scores;

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    io::{self, Write},
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::fs::PermissionsExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use self::{
    edits::InMemory,
    layout::{Contents, Layout, PaddleFiles},
    onnx_file::Survey,
};
pub use self::{
    fingerprint::{Fingerprint, PARTIAL_SETTLE, Stamp},
    layout::folder_of,
    plan::record_source,
};
use crate::{
    base::{
        error::{Error, Kind, Result, bail},
        spec::{Backend, ModelSpec, Precision},
    },
    engine::{
        Engine, Traits, companion, cuda,
        multi_gpu::MultiGpu,
        one_by_one::OneByOne,
        onnx::{Model, OnnxEngine},
        tensorrt::Library,
    },
    os::libraries::{Libraries, cache},
};

/// An ONNX file that is whole, or a model in ONNX Runtime's own format.
pub struct Onnx {
    /// The graph that serves. An edited one is a file in memory, whose path holds while this value lives.
    pub file: PathBuf,
    /// The file on disk, beside which its external weights are.
    pub source: PathBuf,
    edited: Option<File>,
    survey: Survey,
}

impl Onnx {
    fn read(file: PathBuf) -> Result<Self> {
        onnx_file::survey(&file).map(|survey| Self { source: file.clone(), file, edited: None, survey })
    }

    /// The file with the [`edits`] that it needs.
    fn read_edited(file: PathBuf) -> Result<Self> {
        let onnx = Self::read(file)?;
        let Some(bytes) = edits::apply(&onnx)? else { return Ok(onnx) };
        let edited = file_in_memory(&bytes).map_err(Error::file("hold an edited copy of", &onnx.source))?;
        let path = format!("/proc/self/fd/{}", edited.as_raw_fd());
        Ok(Self { source: onnx.source, edited: Some(edited), ..Self::read(path.into())? })
    }

    /// Its own file first, then those of its external weights, all relative to its folder.
    fn names(&self) -> impl Iterator<Item = &Path> {
        [Path::new(self.source.file_name().unwrap_or_default())]
            .into_iter()
            .chain(self.survey.external.iter().map(AsRef::as_ref))
    }

    fn files(&self) -> Vec<PathBuf> {
        let weights = self.survey.external.iter().map(|name| folder_of(&self.source).join(name));
        [self.file.clone()].into_iter().chain(weights).collect()
    }

    fn digest(&self) -> Result<String> {
        cache::sha256(self.files())
    }

    /// The ending by which a folder's file is known to be of this format.
    pub fn extension(&self) -> &'static str {
        if self.survey.is_ort_format { "ort" } else { "onnx" }
    }

    /// Returns the copy of its own file.
    pub fn copy_to(&self, folder: &Path) -> Result<PathBuf> {
        for (name, from) in self.names().zip(self.files()) {
            let to = folder.join(name);
            fs::create_dir_all(folder_of(&to))
                .and_then(|()| fs::copy(&from, &to))
                .map_err(Error::file("copy", &from))?;
        }
        Ok(folder.join(self.source.file_name().unwrap_or_default()))
    }

    /// On the CPU, or on one GPU.
    pub fn load(&self, spec: &ModelSpec, gpu: Option<u32>, libraries: &Libraries) -> Result<Arc<dyn Engine>> {
        let Survey { open_ended, needs_still_floats, is_ort_format, .. } = self.survey;
        let traits = Traits {
            time_follows_shape: !open_ended && spec.session.op_libraries.is_empty(),
            bears_changing_floats: !needs_still_floats,
            ..Traits::default()
        };
        let open = |model: Model| companion::wrap(Arc::new(OnnxEngine::load(libraries, model, spec, gpu, traits)?));
        if self.survey.external.is_empty() {
            return open(if is_ort_format { Model::OrtFile(&self.file) } else { Model::File(&self.file) });
        }
        // The engine maps external weights instead of reading them, so overwriting the user's files would change
        // live answers. It gets private copies, which stay mapped after their names are gone.
        let copy = tempfile::tempdir().or_else(|_| libraries.cache_folder("converted")?.scratch());
        match copy.and_then(|folder| Ok((self.copy_to(folder.path())?, folder))) {
            Ok((file, _folder)) => open(Model::File(&file)),
            Err(_) => {
                let InMemory { graph, weights } = edits::read_with_weights(self)?;
                tracing::info!(
                    "no copy of {} can be written, so its weights are held in memory",
                    self.source.display()
                );
                open(Model::Memory { graph: &graph, weights: &weights })
            }
        }
    }
}

fn file_in_memory(bytes: &[u8]) -> io::Result<File> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"edited.onnx".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    // Its copies get these too.
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.write_all(bytes).map(|()| file)
}

/// A model as ONNX, in the precision that is asked for.
pub struct Graph {
    pub onnx: Onnx,
    /// What it was rewritten from, if it was.
    pub original: Option<Onnx>,
}

impl Graph {
    fn of(layout: &Layout, spec: &ModelSpec, libraries: &Libraries) -> Result<Self> {
        let onnx = Onnx::read_edited(match layout {
            Layout::Onnx(onnx) => onnx.file.clone(),
            Layout::Paddle(files) => paddle::to_onnx(files, libraries)?,
        })?;
        if onnx.survey.is_ort_format
            && (spec.precision != Precision::Own || matches!(spec.backend, Backend::TensorRt(..)))
        {
            let problem = "is in ONNX Runtime's own format, which neither TensorRT nor --precision can read";
            bail!(Config, "{} {problem}; serve the .onnx file that it was made from", onnx.source.display());
        }
        Ok(match precision::rewrite(&onnx, spec, libraries)? {
            Some(rewritten) => Self { onnx: rewritten, original: Some(onnx) },
            None => Self { onnx, original: None },
        })
    }

    fn required(contents: &Contents, spec: &ModelSpec, libraries: &Libraries) -> Result<Self> {
        let Some(layout) = contents.source()? else {
            let advice = match spec.backend {
                Backend::TensorRt(..) => "there is nothing to prepare",
                _ => "set `use_trt: true` or --use_trt to run it",
            };
            bail!(
                Config,
                "{} is a TensorRT plan with no ONNX or Paddle model beside it; {advice}",
                contents.plans[0].display()
            );
        };
        Self::of(layout, spec, libraries)
    }
}

/// The engine, and the graph that it was made from, unless it was made from none.
pub fn load(path: &Path, spec: &ModelSpec, libraries: &Libraries) -> Result<(Arc<dyn Engine>, Option<Graph>)> {
    let contents = Contents::of(path, spec)?;
    let unconverted = match load_graph(&contents, spec, libraries) {
        Err(error) if error.kind == Kind::Unsupported => Error { kind: Kind::Config, ..error },
        Ok((engine, Some(graph))) if contents.source()?.is_some_and(takes_one_image) => {
            return Ok((Arc::new(OneByOne::new(engine)), Some(graph)));
        }
        loaded => return loaded,
    };
    let Some(Layout::Paddle(files @ PaddleFiles { is_json: false, .. })) = contents.source()? else {
        return Err(unconverted);
    };
    let reason = unconverted.message.split(';').next().unwrap_or("");
    if spec.backend != Backend::Cpu || spec.precision != Precision::Own {
        bail!(
            Config,
            "{reason}, and Paddle's own predictor runs here only on the CPU and in the model's precision; ask for those"
        );
    }
    tracing::info!("{reason}, so Paddle's own predictor runs it");
    Ok((predictor::load(files, spec, libraries).map_err(|error| error.about(reason))?, None))
}

fn takes_one_image(layout: &Layout) -> bool {
    matches!(layout, Layout::Paddle(files) if files.operators.iter().any(|name| name.starts_with("multiclass_nms")))
}

fn load_graph(
    contents: &Contents,
    spec: &ModelSpec,
    libraries: &Libraries,
) -> Result<(Arc<dyn Engine>, Option<Graph>)> {
    match &spec.backend {
        Backend::Cpu => {
            let graph = Graph::required(contents, spec, libraries)?;
            Ok((graph.onnx.load(spec, None, libraries)?, Some(graph)))
        }
        Backend::Cuda(gpu) => {
            let needs = |cause: Error| Error {
                message: format!(
                    "{} asks for a GPU, but {cause}; to run on the CPU instead, {}",
                    gpu.asked_by, gpu.cpu_edit
                ),
                ..cause
            };
            gpu.ids.iter().try_for_each(|&id| cuda::check_id(id)).map_err(needs)?;
            let graph = Graph::required(contents, spec, libraries)?;
            let mut sessions = BTreeMap::new();
            for &id in &gpu.ids {
                if let std::collections::btree_map::Entry::Vacant(place) = sessions.entry(id) {
                    place.insert(graph.onnx.load(spec, Some(id), libraries)?);
                }
            }
            Ok((Arc::new(MultiGpu(gpu.ids.iter().map(|id| sessions[id].clone()).collect())), Some(graph)))
        }
        Backend::TensorRt(gpu, plan) => {
            let source = || contents.source()?.map(|layout| Graph::of(layout, spec, libraries)).transpose();
            let (engine, graph) = plan::load(plan::current(contents)?, source, (gpu, plan), spec, libraries)?;
            Ok((companion::wrap(Arc::new(engine))?, graph))
        }
    }
}

/// Does what [`load`] would cache, and returns the graph and its plans.
pub fn ahead(path: &Path, spec: &ModelSpec, libraries: &Libraries) -> Result<(Graph, Vec<PathBuf>)> {
    let graph = || Graph::required(&Contents::of(path, spec)?, spec, libraries);
    let Backend::TensorRt(gpu, plan) = &spec.backend else { return Ok((graph()?, Vec::new())) };
    let library = Library::find(libraries)?;
    let source = plan::Source::new(graph()?, plan, spec)?;
    let plans = source.build_ahead(library, gpu, libraries)?;
    Ok((source.graph, plans))
}
