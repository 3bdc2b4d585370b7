//! From a user's model files, which are only ever read, to a loaded engine.

mod layout;
mod onnx_file;
mod paddle;
mod paddle_parameters;

use std::{fs, os::unix::fs::MetadataExt, path::Path, sync::Arc};

use self::layout::Layout;
pub use self::layout::folder_of;
use crate::{
    engine::{Engine, companion, onnx::OnnxEngine},
    error::{Error, Result},
    libraries::Libraries,
    spec::ModelSpec,
};

pub fn load(path: &Path, spec: &ModelSpec, libraries: &Libraries) -> Result<Arc<dyn Engine>> {
    let (model, survey) = match Layout::of(path)? {
        Layout::Onnx(model, survey) => (model, survey),
        Layout::Paddle(files) => {
            let model = paddle::to_onnx(&files, libraries)?;
            onnx_file::survey(&model).map(|survey| (model, survey))?
        }
    };
    let open = |file: &Path| OnnxEngine::load(libraries, file, spec.intra_op_threads, !survey.open_ended);
    let engine = if survey.external.is_empty() {
        open(&model)?
    } else {
        // The engine maps external weights instead of reading them, so overwriting the user's files would change
        // live answers. It gets private copies, which stay mapped after their names are gone.
        let copy = tempfile::tempdir().or_else(|_| libraries.shelf("converted")?.scratch())?;
        let name = Path::new(model.file_name().unwrap_or_default());
        for file in survey.external.iter().map(AsRef::as_ref).chain([name]) {
            let (from, to) = (folder_of(&model).join(file), copy.path().join(file));
            fs::create_dir_all(folder_of(&to))
                .and_then(|()| fs::copy(&from, &to))
                .map_err(Error::file("copy", &from))?;
        }
        open(&copy.path().join(name))?
    };
    companion::wrap(Arc::new(engine))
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
    pub fn of(path: &Path) -> Self {
        let stamp =
            |file| fs::metadata(file).ok().map(|meta| (meta.ino(), meta.len(), meta.ctime(), meta.ctime_nsec()));
        match Layout::of(path) {
            Ok(layout) => Self::Files(layout.files().into_iter().map(stamp).collect()),
            Err(error) => Self::Unusable(error.message),
        }
    }
}
