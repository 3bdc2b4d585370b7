//! What tells one state of a model's files from another, without reading their weights.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use super::{labels, layout::Contents};
use crate::base::spec::ModelSpec;

/// How long files must stay unchanged when only some of a model's have changed, and no marker says that the copy is
/// done. A new graph must not go live on the old weights while those are still on their way.
pub const PARTIAL_SETTLE: Duration = Duration::from_secs(10);

/// Differs whenever a file of the model has been written, replaced, added or removed.
#[derive(Clone, Debug, PartialEq)]
pub enum Fingerprint {
    Files {
        /// The graph and its weights, which are right only together.
        parts: Vec<Stamp>,
        /// Plans and word lists.
        others: Vec<Stamp>,
    },
    /// Why the files are no model.
    Unusable(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stamp {
    pub file: PathBuf,
    /// The inode, the size and the change time; `None` while the file is missing.
    pub state: Option<(u64, u64, i64, i64)>,
}

impl Stamp {
    pub fn of(file: PathBuf) -> Self {
        let state = fs::metadata(&file).ok().map(|meta| (meta.ino(), meta.len(), meta.ctime(), meta.ctime_nsec()));
        Self { file, state }
    }
}

impl Fingerprint {
    pub fn of(path: &Path, spec: &ModelSpec) -> Self {
        match Contents::of(path, spec).and_then(|contents| Ok((contents.source_files()?, contents.plans))) {
            Ok((parts, plans)) => {
                let label_files = spec.label_files.iter().filter_map(|path| labels::find(path).ok());
                let others = plans.into_iter().chain(label_files).map(Stamp::of).collect();
                Self::Files { parts: parts.into_iter().map(Stamp::of).collect(), others }
            }
            Err(error) => Self::Unusable(error.message),
        }
    }

    pub fn parts(&self) -> &[Stamp] {
        if let Self::Files { parts, .. } = self { parts } else { &[] }
    }

    /// Whether some of the model's parts are as they were `before`, and others are not.
    pub fn is_partly_new(&self, before: &Self) -> bool {
        let kept = self.parts().iter().filter(|part| before.parts().contains(part)).count();
        (1..self.parts().len()).contains(&kept)
    }
}
