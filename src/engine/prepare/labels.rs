//! Reads the text for each of a model's classes: its labels, or the characters of a recogniser.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{folder_of, onnx_file};
use crate::{
    base::{
        error::{Error, Result, bail, error, list},
        spec::Labels,
        text,
    },
    config::yaml,
};

/// The file in which PaddleOCR 3 and PaddleX keep a model's labels.
const PADDLEX_FILE: &str = "inference.yml";

/// Reads the labels at `path`, which is a label file or a recogniser that comes with its dictionary.
pub fn read(path: &Path) -> Result<Labels> {
    let file = find(path)?;
    let labels = match ending(&file).as_str() {
        "onnx" => lines(&onnx_file::scan(&file)?.characters.ok_or_else(|| no_dictionary(path))?, &file)?,
        "yml" | "yaml" => of_paddlex(&file)?,
        ending => {
            let content = text::decode_exactly(&text::read_bytes(&file)?, &file)?;
            let name = file.display();
            match serde_json::from_str(&content) {
                Ok(json @ (Value::Array(_) | Value::Object(_))) => of_json(&json).map_err(|error| error.about(name))?,
                Err(cause) if ending == "json" || is_code(&content) => bail!(
                    Config,
                    r#"{name} is not JSON: {cause}; write ["a", "b"] or {{"0": "a", "1": "b"}}, or a text file with one a line"#
                ),
                _ => lines(&content, &file)?,
            }
        }
    };
    if labels.is_empty() {
        bail!(Config, "{} is empty; write a line for each of the model's classes", file.display());
    }
    Ok(labels.into())
}

/// Returns the file that [`read`] reads.
pub fn find(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() && !["pdmodel", "plan"].contains(&ending(path).as_str()) {
        return Ok(path.into());
    }
    let folder = if path.is_dir() { path } else { folder_of(path) };
    let files: Vec<PathBuf> =
        fs::read_dir(folder).map_err(Error::file("read", folder))?.flatten().map(|entry| entry.path()).collect();
    let named = |is_wanted: &dyn Fn(&str) -> bool| {
        let name = |file: &PathBuf| file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        files.iter().filter(|file| !name(file).starts_with('.') && is_wanted(&name(file))).collect::<Vec<_>>()
    };
    let candidates = [
        named(&|name| name.ends_with(".txt") && (name.contains("dict") || name.contains("keys"))),
        named(&|name| name == PADDLEX_FILE),
        named(&|name| name.ends_with(".onnx")),
    ];
    match candidates.iter().find(|files| !files.is_empty()).map(Vec::as_slice) {
        Some([file]) => Ok((*file).clone()),
        Some(several) => {
            let names = list(several.iter().map(|file| file.display()));
            bail!(Config, "the dictionary could be any of {names}; name one in the parameter `dictionary`")
        }
        None => Err(no_dictionary(path)),
    }
}

fn no_dictionary(model: &Path) -> Error {
    error!(
        Config,
        "{} comes with no dictionary; put its file, such as ppocr_keys_v1.txt, in the model's folder, or name it in the parameter `dictionary`",
        model.display()
    )
}

fn ending(file: &Path) -> String {
    file.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Returns whether the text starts like a JSON or Python list or map. A lone bracket or quote is only a character.
fn is_code(text: &str) -> bool {
    let is_name = |name: &str| name.trim_end().chars().all(|c| c.is_alphanumeric() || c == '_');
    let value = text.split_once('=').filter(|parts| is_name(parts.0)).map_or(text, |parts| parts.1);
    let Some(inner) = value.trim_start().strip_prefix(['[', '{']) else { return false };
    let first = inner.trim_start().lines().next().unwrap_or("").trim_end();
    first.len() > 1 && (first.starts_with(['"', '\'']) || numbered(first).is_some())
}

/// Splits a line such as `7 cat`, `7: cat`, `7. cat` or `7,"cat"` into its number and its label.
fn numbered(line: &str) -> Option<(usize, &str)> {
    let (number, label) = line.trim_start().split_once([' ', '\t', ':', ',']).filter(|parts| !parts.1.is_empty())?;
    let unquoted = label.trim().strip_prefix('"').and_then(|label| label.strip_suffix('"'));
    Some((number.trim_end_matches('.').parse().ok()?, unquoted.unwrap_or(label)))
}

/// Reads one label from each line. If all lines start with a number, as PaddleClas's do, that number is the class.
///
/// A line of spaces is the space character. Blank lines at the end are dropped, unless the first of them is one space,
/// since that is how PaddleOCR's dictionaries end.
fn lines(text: &str, file: &Path) -> Result<Vec<String>> {
    let all: Vec<&str> = text.lines().collect();
    let count = all.iter().rposition(|line| !line.trim_matches([' ', '\t']).is_empty()).map_or(0, |last| last + 1);
    let (all, blank) = all.split_at(count);
    let trimmed = |label: &str| match label.trim_matches([' ', '\t']) {
        "" => label.chars().take(1).collect(),
        label => String::from(label),
    };
    // If no line is numbered 0 or 1, the numbers are part of the labels, as in `30 mph`.
    let pairs = all.iter().map(|line| numbered(line)).collect::<Option<Vec<_>>>();
    let Some(pairs) = pairs.filter(|pairs| pairs.iter().any(|pair| pair.0 <= 1)) else {
        let space = blank.first().filter(|line| **line == " " && count > 0);
        return Ok(all.iter().chain(space).copied().map(trimmed).collect());
    };
    let by_number: BTreeMap<usize, &str> = pairs.into_iter().collect();
    let label = |class| {
        by_number.get(&class).map(|label| trimmed(label)).ok_or_else(|| {
            error!(
                Config,
                r#"the lines of {} are numbered, but none is {class}; number them from 0 without gaps, or if the numbers are a part of the labels, write ["1 star", "2 stars"]"#,
                file.display()
            )
        })
    };
    (0..all.len()).map(label).collect()
}

/// Reads a JSON list, or a map from class numbers. A Hugging Face config has such a map under `id2label`.
fn of_json(json: &Value) -> Result<Vec<String>> {
    let labels = json.get("id2label").unwrap_or(json);
    let count = labels.as_array().map(Vec::len).or(labels.as_object().map(serde_json::Map::len)).unwrap_or(0);
    let label = |index: usize| {
        let entry = labels.get(index).or_else(|| labels.get(index.to_string()));
        // In Keras's class index, each entry is a pair of an id and a name.
        let text = entry.and_then(|entry| entry.as_array().map_or(Some(entry), |pair| pair.last())?.as_str());
        text.map(String::from).ok_or_else(|| {
            error!(Config, r#"there is no text for class {index}; write ["a", "b"] or {{"0": "a", "1": "b"}}"#)
        })
    };
    (0..count).map(label).collect()
}

fn of_paddlex(file: &Path) -> Result<Vec<String>> {
    let document = yaml::Document::read(file)?;
    let post = document.root.get("PostProcess");
    let labels = post.and_then(|post| post.get("character_dict").or_else(|| post.get("Topk")?.get("label_list")));
    let Some(yaml::Value::List(labels)) = labels.map(|node| &node.value) else {
        let keys = "`PostProcess.character_dict` or `PostProcess.Topk.label_list`";
        bail!(Config, "{} has no {keys}; name a file with a line for each class", file.display());
    };
    let label = |node: &yaml::Node| {
        node.text().map(String::from).ok_or_else(|| document.origin(node).error("this is no text; put it in quotes"))
    };
    labels.iter().map(label).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blank_lines_at_the_end_are_no_labels() {
        let cases: [(&str, &[&str]); 6] = [
            ("a\nb\n  \n", &["a", "b"]),
            ("a\nb\n\t\n\n \n", &["a", "b"]),
            ("1 b\n0 a\n \n", &["a", "b"]),
            ("a\n \n\n", &["a", " "]),
            ("a\n \n\u{3000}\n", &["a", " ", "\u{3000}"]),
            (" \n", &[]),
        ];
        for (text, labels) in cases {
            assert_eq!(lines(text, Path::new("f")).unwrap(), labels, "{text:?}");
        }
    }
}
