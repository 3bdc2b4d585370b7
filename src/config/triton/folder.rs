//! A model's folder: its versions, what has changed in it, and names that must stay inside it.

use std::{
    collections::BTreeSet,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use tempfile::TempDir;

use crate::base::error::{Error, Result, bail, error, quote};

pub const CONFIG: &str = "config.pbtxt";

/// What a client sends in place of the repository's files.
#[derive(Default)]
pub struct Upload {
    /// As JSON.
    pub config: Option<String>,
    /// By their paths in the model's folder. With any, the repository's folder is not read.
    pub files: Vec<(String, Vec<u8>)>,
}

impl Upload {
    /// A private folder with the files, if there are any.
    pub(super) fn write(&self) -> Result<Option<TempDir>> {
        if self.files.is_empty() {
            return Ok(None);
        }
        if self.config.is_none() {
            bail!(Config, "a load with `file:` parameters needs a `config` parameter too");
        }
        let folder = TempDir::with_prefix("oarlock-upload-").map_err(|cause| {
            error!(Config, "cannot make a folder for the files: {cause}; set TMPDIR to a writable one")
        })?;
        for (name, bytes) in &self.files {
            let file = inside(folder.path(), name)?;
            let written = file.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&file, bytes));
            written.map_err(Error::file("write", name.as_ref()))?;
        }
        Ok(Some(folder))
    }
}

/// An error unless `name` is one visible entry of a folder.
pub fn check_name(name: &str) -> Result<()> {
    if name.is_empty() || name.len() > 255 || name.starts_with('.') || name.contains(['/', '\0']) {
        bail!(Config, "{} is no name: one has 1 to 255 bytes, no slash, and no dot at its start", quote(name));
    }
    Ok(())
}

/// `name` below `folder`, which it cannot leave except by a link that someone has put there.
pub fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if name.is_empty() || !Path::new(name).components().all(stays) {
        bail!(Config, "{} would reach outside the model's folder; write a path inside it, without `..`", quote(name));
    }
    Ok(folder.join(name))
}

/// The versions that `folder` has, and the folders that look like one but are none.
pub fn versions(folder: &Path) -> Result<(BTreeSet<u64>, BTreeSet<String>)> {
    let (mut versions, mut odd) = (BTreeSet::new(), BTreeSet::new());
    for entry in
        fs::read_dir(folder).map_err(Error::file("list", folder))?.flatten().filter(|entry| entry.path().is_dir())
    {
        let name = entry.file_name().to_string_lossy().into_owned();
        match name.parse::<i64>() {
            Ok(number) if number >= 0 && number.to_string() == name => _ = versions.insert(number as u64),
            _ if name.trim_start_matches(['v', 'V']).starts_with(|c: char| c.is_ascii_digit()) => _ = odd.insert(name),
            _ => {}
        }
    }
    Ok((versions, odd))
}

pub fn stamp(folders: impl IntoIterator<Item = PathBuf>) -> u64 {
    /// Links may go in a circle.
    const DEEPEST: usize = 5;
    fn add(path: &Path, depth: usize, hasher: &mut DefaultHasher) {
        let Ok(meta) = fs::metadata(path) else { return };
        path.file_name().hash(hasher);
        if !meta.is_dir() {
            return (meta.ino(), meta.len(), meta.ctime(), meta.ctime_nsec()).hash(hasher);
        }
        let entries = fs::read_dir(path).into_iter().flatten().flatten().filter(|_| depth < DEEPEST);
        let visible = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        visible
            .map(|entry| entry.path())
            .collect::<BTreeSet<_>>()
            .iter()
            .for_each(|inner| add(inner, depth + 1, hasher));
    }
    let mut hasher = DefaultHasher::new();
    folders.into_iter().for_each(|folder| add(&folder, 0, &mut hasher));
    hasher.finish()
}
