//! A font for each character: the one that was named, or the best of those installed that has it.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use ab_glyph::{Font, FontArc};
use parking_lot::Mutex;

use super::files::{self, has_ending};
use crate::base::error::{Error, Result, error};

const DEEPEST_FOLDER: usize = 6;
/// Starts of file names, the best first.
const FAVOURED: [&str; 7] =
    ["notosans-", "dejavusans.", "liberationsans-", "notosanscjk", "notosanssc", "sourcehansans", "wqy"];
const STYLES: [&str; 9] = ["bold", "italic", "oblique", "light", "thin", "black", "medium", "condensed", "mono"];

pub struct Fonts(Mutex<Vec<Face>>);

struct Face {
    path: PathBuf,
    /// In order; known once the file has been read.
    characters: Option<Vec<char>>,
    /// Kept once a character has come from it.
    font: Option<FontArc>,
}

impl Fonts {
    pub fn named(path: &Path) -> Result<Self> {
        Ok(Self(Mutex::new(vec![Face { path: path.into(), characters: None, font: Some(load(path)?) }])))
    }

    pub fn installed() -> Self {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let home = |folder| Some(env::home_dir()?.join(folder));
        let own = variable("XDG_DATA_HOME").map(PathBuf::from).or_else(|| home(".local/share"));
        let shared = variable("XDG_DATA_DIRS").unwrap_or_else(|| "/usr/local/share:/usr/share".into());
        let folders = own.into_iter().chain(env::split_paths(&shared)).map(|data| data.join("fonts"));
        let mut paths = Vec::new();
        folders.chain(home(".fonts")).for_each(|folder| collect(&folder, DEEPEST_FOLDER, &mut paths));
        paths.sort_by_cached_key(|path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            let favour = FAVOURED.iter().position(|start| name.starts_with(start)).unwrap_or(FAVOURED.len());
            (STYLES.iter().any(|style| name.contains(style)), favour, !name.contains("sans"), name)
        });
        Self(Mutex::new(paths.into_iter().map(|path| Face { path, characters: None, font: None }).collect()))
    }

    pub fn having(&self, character: char) -> Option<FontArc> {
        self.0.lock().iter_mut().find_map(|face| {
            if face.characters.as_ref().is_some_and(|all| all.binary_search(&character).is_err()) {
                return None;
            }
            let font = face.font.clone().or_else(|| load(&face.path).ok());
            let all = face.characters.get_or_insert_with(|| font.as_ref().map(characters).unwrap_or_default());
            all.binary_search(&character).ok()?;
            face.font.clone_from(&font);
            font
        })
    }
}

fn load(path: &Path) -> Result<FontArc> {
    let about = |error: Error| error.about(format_args!("--font {}", path.display()));
    let font = FontArc::try_from_vec(files::read(path).map_err(about)?.into());
    font.map_err(|_| about(error!(Config, "it is not a font; name a .ttf, .otf or .ttc file")))
}

/// None for a font of bitmaps, such as emoji, which has no outlines to draw.
fn characters(font: &FontArc) -> Vec<char> {
    if font.codepoint_ids().all(|(glyph, _)| font.outline(glyph).is_none()) {
        return Vec::new();
    }
    let mut all: Vec<char> = font.codepoint_ids().map(|(_, character)| character).collect();
    all.sort_unstable();
    all
}

fn collect(folder: &Path, depth: usize, paths: &mut Vec<PathBuf>) {
    for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if has_ending(&path, &["ttf", "otf", "ttc"]) {
            paths.push(path);
        } else if depth > 0 {
            collect(&path, depth - 1, paths);
        }
    }
}
