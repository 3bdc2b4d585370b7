//! A YAML file as a tree in which every value knows its place.

use std::{collections::BTreeMap, path::Path};

use saphyr_parser::{Event, Marker, Parser, ScalarStyle};

use super::text;
use crate::error::{Origin, Result, bail};

const DEEPEST: usize = 64;
/// Aliases can make a small file stand for any number of values.
const MOST_VALUES: usize = 1 << 20;

pub struct Document {
    pub root: Node,
    source: Source,
}

#[derive(Clone)]
pub struct Node {
    pub value: Value,
    start: Marker,
    /// How many of a map's entries came by `<<`.
    merged: usize,
}

#[derive(Clone)]
pub enum Value {
    Null,
    Scalar(String),
    List(Vec<Node>),
    /// Merged in with `<<` first, then its own. As in Python's reader, the last entry of a key counts.
    Map(Vec<(Node, Node)>),
}

impl Node {
    pub fn text(&self) -> Option<&str> {
        if let Value::Scalar(text) = &self.value { Some(text) } else { None }
    }

    pub fn entries(&self) -> &[(Node, Node)] {
        if let Value::Map(entries) = &self.value { entries } else { &[] }
    }

    pub fn is_merged(&self, key: &str) -> bool {
        self.entries()[..self.merged].iter().any(|entry| entry.0.text() == Some(key))
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries().iter().rfind(|entry| entry.0.text() == Some(key)).map(|entry| &entry.1)
    }
}

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = text::read_bytes(path)?;
        let Some(content) = text::decode(&bytes) else {
            bail!(Config, "{} is not a text file; {}", path.display(), text::why_not_text(&bytes));
        };
        Self::parse(Source {
            file: path.display().to_string(),
            content,
            has_lines: true,
            is_utf8: str::from_utf8(&bytes).is_ok(),
        })
    }

    /// For settings that were never in a file. `name` says where they are from.
    pub fn of_json(name: String, json: &serde_json::Value) -> Result<Self> {
        Self::parse(Source { file: name, content: json.to_string(), has_lines: false, is_utf8: true })
    }

    fn parse(source: Source) -> Result<Self> {
        Ok(Self { root: source.parse()?, source })
    }

    pub fn origin(&self, node: &Node) -> Origin {
        self.source.origin(node.start)
    }
}

struct Source {
    file: String,
    content: String,
    has_lines: bool,
    is_utf8: bool,
}

/// A list or a map that has yet to end.
struct Open {
    start: Marker,
    anchor: usize,
    items: Vec<Node>,
    /// The count of values when it began.
    count: usize,
}

impl Source {
    fn origin(&self, at: Marker) -> Origin {
        if !self.has_lines {
            return Origin::File(self.file.clone());
        }
        let text = self.content.lines().nth(at.line().saturating_sub(1)).unwrap_or("").into();
        Origin::Line { file: self.file.clone(), line: at.line(), column: at.col() + 1, text }
    }

    fn parse(&self) -> Result<Node> {
        let (mut open, mut root, mut count) = (Vec::<Open>::new(), None, 0);
        let mut anchors: BTreeMap<usize, (Node, usize)> = BTreeMap::new();
        for event in Parser::new_from_str(&self.content) {
            let (event, span) = event.map_err(|cause| {
                let advice = "check the indentation, which must be of spaces, and the quotes";
                self.origin(*cause.marker()).error(format_args!("this is not YAML: {}; {advice}", cause.info()))
            })?;
            let (start, before) = (span.start, count);
            let (node, anchor, before) = match event {
                Event::Scalar(text, ..) if !self.is_utf8 && text.contains('\u{fffd}') => {
                    return Err(self.origin(start).error(text::NOT_UTF8));
                }
                Event::Scalar(text, style, anchor, _) => {
                    let is_null = style == ScalarStyle::Plain && ["", "~", "null", "Null", "NULL"].contains(&&*text);
                    (
                        Node {
                            value: if is_null { Value::Null } else { Value::Scalar(text.into()) },
                            start,
                            merged: 0,
                        },
                        anchor,
                        before,
                    )
                }
                Event::Alias(anchor) => {
                    let circle = || self.origin(start).error("this alias is inside its own anchor; remove it");
                    let (node, size) = anchors.get(&anchor).ok_or_else(circle)?;
                    count += size;
                    (node.clone(), 0, before)
                }
                Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) if open.len() < DEEPEST => {
                    open.push(Open { start, anchor, items: Vec::new(), count });
                    continue;
                }
                Event::SequenceStart(..) | Event::MappingStart(..) => {
                    return Err(self
                        .origin(start)
                        .error(format_args!("this is nested over {DEEPEST} deep; flatten it")));
                }
                Event::SequenceEnd | Event::MappingEnd => {
                    let Some(Open { start, anchor, items, count }) = open.pop() else { continue };
                    let (value, merged) =
                        if event == Event::SequenceEnd { (Value::List(items), 0) } else { map(items) };
                    (Node { value, start, merged }, anchor, count)
                }
                _ => continue,
            };
            count += 1;
            if count > MOST_VALUES {
                return Err(self
                    .origin(start)
                    .error(format_args!("there are over {MOST_VALUES} values; check the path")));
            }
            if anchor > 0 {
                anchors.insert(anchor, (node.clone(), count - before));
            }
            match open.last_mut() {
                Some(parent) => parent.items.push(node),
                None if matches!(node.value, Value::Null) => {}
                None if root.is_none() => root = Some(node),
                None => return Err(self.origin(node.start).error("a second document starts here; keep only one")),
            }
        }
        Ok(root.unwrap_or(Node { value: Value::Null, start: Marker::new(0, 1, 0), merged: 0 }))
    }
}

/// `items` are keys and values in turn. Also returns how many entries were merged in.
fn map(items: Vec<Node>) -> (Value, usize) {
    let (mut merged, mut own, mut items) = (Vec::new(), Vec::new(), items.into_iter());
    while let (Some(key), Some(node)) = (items.next(), items.next()) {
        match &node.value {
            Value::Map(entries) if key.text() == Some("<<") => merged.extend_from_slice(entries),
            Value::List(maps) if key.text() == Some("<<") => {
                maps.iter().rev().for_each(|map| merged.extend_from_slice(map.entries()))
            }
            _ => own.push((key, node)),
        }
    }
    let count = merged.len();
    merged.append(&mut own);
    (Value::Map(merged), count)
}
