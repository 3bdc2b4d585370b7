//! The files to send, and the places of their drawings.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, Permissions},
    io::Write,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use bytes::Bytes;

use crate::error::{Error, Result, bail, error};

const PICTURES: [&str; 5] = ["jpg", "jpeg", "png", "webp", "bmp"];
const DATA: [&str; 2] = ["npy", "json"];

pub struct Found {
    pub path: PathBuf,
    /// Below the folder that was named, or else the file's own name.
    name: PathBuf,
}

/// A device and an inode, which are the same through every link.
type Identity = (u64, u64);

fn identity(path: &Path) -> Option<Identity> {
    fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

pub fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|ending| endings.iter().any(|each| ending.eq_ignore_ascii_case(each)))
}

/// What cannot be read is listed too, to fail in its turn. No walk goes down into `skipped`.
pub fn find(operands: &[String], skipped: Option<&Path>) -> Result<Vec<Found>> {
    if operands.is_empty() {
        bail!(Config, "predict needs files or folders to send, as in `serving predict photo.jpg`");
    }
    let mut found = Vec::new();
    for path in operands.iter().map(PathBuf::from) {
        let before = found.len();
        if path.is_dir() {
            walk(Found { path: path.clone(), name: PathBuf::new() }, &mut vec![skipped.and_then(identity)], &mut found);
        } else {
            found.push(Found { name: path.file_name().unwrap_or_default().into(), path: path.clone() });
        }
        if found.len() == before {
            let endings = [&PICTURES[..], &DATA].concat().join(", .");
            bail!(Config, "{} has no file that ends in .{endings}; name other files directly", path.display());
        }
    }
    Ok(found)
}

/// `closed` has the folders above this one, so that a link cannot lead in a circle.
fn walk(folder: Found, closed: &mut Vec<Option<Identity>>, found: &mut Vec<Found>) {
    let names = fs::read_dir(&folder.path).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let Ok::<Vec<_>, _>(mut names) = names else { return found.push(folder) };
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    closed.push(identity(&folder.path));
    for name in names {
        let entry = Found { path: folder.path.join(&name), name: folder.name.join(&name) };
        if entry.path.is_dir() {
            if !closed.contains(&identity(&entry.path)) {
                walk(entry, closed, found);
            }
        } else if has_ending(&entry.path, &PICTURES) || has_ending(&entry.path, &DATA) {
            found.push(entry);
        }
    }
    closed.pop();
}

pub fn read(path: &Path) -> Result<Bytes> {
    let unreadable = |cause| error!(Config, "cannot read it: {cause}");
    let metadata = fs::metadata(path).map_err(unreadable)?;
    // Reading a folder gives the reason why it was not walked.
    if !metadata.is_file() && !metadata.is_dir() {
        bail!(Config, "it is a pipe or a device, which may never end; save it as a file");
    }
    Ok(fs::read(path).map_err(unreadable)?.into())
}

/// For each picture, a path in `folder` that is neither an input nor another picture's.
pub fn drawings(found: &[Found], folder: &Path) -> Result<Vec<Option<PathBuf>>> {
    fs::create_dir_all(folder).map_err(Error::file("make the --draw folder", folder))?;
    if found.iter().any(|each| has_ending(&each.path, &DATA)) {
        tracing::warn!("--draw has no effect on .npy and .json files: they are not pictures");
    }
    let inputs: HashSet<Identity> = found.iter().filter_map(|each| identity(&each.path)).collect();
    // The last number that each name was tried with, so that many files of one name take no longer than others.
    let (mut taken, mut numbers) = (HashSet::new(), HashMap::new());
    let mut place = |each: &Found| {
        let plain = folder.join(each.name.with_file_name(each.name.file_stem()?)).into_os_string();
        let number = numbers.entry(plain.clone()).or_insert(0);
        loop {
            *number += 1;
            let mut path = plain.clone();
            path.push(if *number == 1 { ".png".into() } else { format!("-{number}.png") });
            if identity(path.as_ref()).is_none_or(|file| !inputs.contains(&file)) && taken.insert(path.clone()) {
                return Some(path.into());
            }
        }
    };
    Ok(found.iter().map(|each| if has_ending(&each.path, &DATA) { None } else { place(each) }).collect())
}

/// The file appears whole or not at all.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let (folder, unwritable) = (path.parent().expect("it is in the --draw folder"), Error::file("write", path));
    fs::create_dir_all(folder).map_err(&unwritable)?;
    let scratch = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    let mut scratch = scratch.map_err(&unwritable)?;
    scratch.write_all(bytes).map_err(&unwritable)?;
    scratch.persist(path).map(drop).map_err(|failure| unwritable(failure.error))
}
