//! Finds a font for each character: the one that `--font` named, or the best installed font that has the character.

use std::{
    env,
    path::{Path, PathBuf},
};

use ab_glyph::{Font, FontArc};
use fontdb::{Database, FaceInfo, Source};
use parking_lot::Mutex;

use super::files;
use crate::base::error::{Error, Result, error};

/// The preferred font families, best first.
const FAVOURED: [&str; 5] = ["Noto Sans", "DejaVu Sans", "Liberation Sans", "Noto Sans CJK SC", "Source Han Sans SC"];

pub struct Fonts(Mutex<Vec<Face>>);

struct Face {
    path: PathBuf,
    /// The characters that the font has, sorted. They are known once the file has been read.
    characters: Option<Vec<char>>,
    /// The loaded font. It is kept in memory only once a character has been taken from it.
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
        let mut database = Database::new();
        folders.chain(home(".fonts")).for_each(|folder| database.load_fonts_dir(folder));
        // Only the first face of a font collection is used.
        let mut faces: Vec<&FaceInfo> = database.faces().filter(|face| face.index == 0).collect();
        faces.sort_by_key(|face| {
            let group = face.families.first().map_or("", |group| &group.0);
            let is_regular = (face.style, face.weight, face.stretch) == Default::default() && !face.monospaced;
            let favour = FAVOURED.iter().position(|name| *name == group).unwrap_or(FAVOURED.len());
            (!is_regular, favour, !group.contains("Sans"), group)
        });
        let unread = faces.into_iter().filter_map(|face| match &face.source {
            Source::File(path) => Some(Face { path: path.clone(), characters: None, font: None }),
            _ => None,
        });
        Self(Mutex::new(unread.collect()))
    }

    pub fn find(&self, character: char) -> Option<FontArc> {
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

/// Lists the characters that a font can draw. A font of bitmaps, such as emoji, can draw none.
fn characters(font: &FontArc) -> Vec<char> {
    if font.codepoint_ids().all(|(glyph, _)| font.outline(glyph).is_none()) {
        return Vec::new();
    }
    let mut all: Vec<char> = font.codepoint_ids().map(|(_, character)| character).collect();
    all.sort_unstable();
    all
}
