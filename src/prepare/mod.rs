//! From a user's model files, which are only ever read, to a loaded engine: convert, change precision, build a plan.

mod layout;
mod onnx_file;
mod paddle;
mod paddle_parameters;
mod plan;
mod precision;
mod predictor;
mod profile;
pub mod scores;
pub mod words;

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use self::{layout::folder_of, plan::record_source};
use self::{
    layout::{Contents, Layout, PaddleFiles},
    onnx_file::Survey,
};
use crate::{
    engine::{
        Engine, Traits, companion, cuda, one_by_one::OneByOne, onnx::OnnxEngine, spread::Spread, tensorrt::Library,
    },
    error::{Error, Kind, Result, bail},
    libraries::{Libraries, cache},
    spec::{Backend, ModelSpec, Precision},
};

/// An ONNX file that is whole.
pub struct Onnx {
    pub file: PathBuf,
    survey: Survey,
}

impl Onnx {
    fn read(file: PathBuf) -> Result<Self> {
        onnx_file::survey(&file).map(|survey| Self { file, survey })
    }

    /// Its own file first, then those of its external weights, all relative to its folder.
    fn names(&self) -> impl Iterator<Item = &Path> {
        [Path::new(self.file.file_name().unwrap_or_default())]
            .into_iter()
            .chain(self.survey.external.iter().map(AsRef::as_ref))
    }

    fn files(&self) -> Vec<PathBuf> {
        self.names().map(|name| folder_of(&self.file).join(name)).collect()
    }

    fn digest(&self) -> Result<String> {
        cache::sha256(self.files())
    }

    /// Returns the copy of its own file.
    pub fn copy_to(&self, folder: &Path) -> Result<PathBuf> {
        for (name, from) in self.names().zip(self.files()) {
            let to = folder.join(name);
            fs::create_dir_all(folder_of(&to))
                .and_then(|()| fs::copy(&from, &to))
                .map_err(Error::file("copy", &from))?;
        }
        Ok(folder.join(self.file.file_name().unwrap_or_default()))
    }

    /// On the CPU, or on one GPU.
    pub fn load(&self, spec: &ModelSpec, gpu: Option<u32>, libraries: &Libraries) -> Result<Arc<dyn Engine>> {
        let Survey { open_ended, needs_still_floats, .. } = self.survey;
        let traits =
            Traits { time_follows_shape: !open_ended, bears_changing_floats: !needs_still_floats, ..Traits::default() };
        let open = |file: &Path| OnnxEngine::load(libraries, file, spec, gpu, traits);
        if self.survey.external.is_empty() {
            return companion::wrap(Arc::new(open(&self.file)?));
        }
        // The engine maps external weights instead of reading them, so overwriting the user's files would change
        // live answers. It gets private copies, which stay mapped after their names are gone.
        let copy = tempfile::tempdir().or_else(|_| libraries.shelf("converted")?.scratch())?;
        companion::wrap(Arc::new(open(&self.copy_to(copy.path())?)?))
    }
}

/// A model as ONNX, in the precision that is asked for.
pub struct Graph {
    pub onnx: Onnx,
    /// What it was rewritten from, if it was.
    pub original: Option<Onnx>,
}

impl Graph {
    fn of(layout: &Layout, spec: &ModelSpec, libraries: &Libraries) -> Result<Self> {
        let onnx = Onnx::read(match layout {
            Layout::Onnx(onnx) => onnx.file.clone(),
            Layout::Paddle(files) => paddle::to_onnx(files, libraries)?,
        })?;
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
            let (graph, mut sessions) = (Graph::required(contents, spec, libraries)?, BTreeMap::new());
            for &id in &gpu.ids {
                if let std::collections::btree_map::Entry::Vacant(place) = sessions.entry(id) {
                    place.insert(graph.onnx.load(spec, Some(id), libraries)?);
                }
            }
            Ok((Arc::new(Spread(gpu.ids.iter().map(|id| sessions[id].clone()).collect())), Some(graph)))
        }
        Backend::TensorRt(gpu, plan) => {
            let source = || contents.source()?.map(|layout| Graph::of(layout, spec, libraries)).transpose();
            let (engine, graph) = plan::load(&plan::current(contents)?, source, (gpu, plan), spec, libraries)?;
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

/// Differs whenever a file of the model has been written, replaced, added or removed.
#[derive(Clone, Debug, PartialEq)]
pub enum Fingerprint {
    /// The inode, size and change time of each file.
    Files(Vec<Option<(u64, u64, i64, i64)>>),
    /// Why the files are no model.
    Unusable(String),
}

impl Fingerprint {
    pub fn of(path: &Path, spec: &ModelSpec) -> Self {
        let stamp =
            |file| fs::metadata(file).ok().map(|meta| (meta.ino(), meta.len(), meta.ctime(), meta.ctime_nsec()));
        match Contents::of(path, spec).and_then(|contents| contents.files()) {
            Ok(files) => {
                let word_lists = spec.word_lists.iter().filter_map(|path| words::find(path).ok());
                Self::Files(files.into_iter().chain(word_lists).map(stamp).collect())
            }
            Err(error) => Self::Unusable(error.message),
        }
    }
}
