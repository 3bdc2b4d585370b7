//! Reads protobuf config files, text or binary, strictly and with a position for every field.

mod outline;

use std::path::Path;

use miette::Diagnostic;
use prost_reflect::{Cardinality, DynamicMessage, MessageDescriptor, ReflectMessage, Value, text_format::ParseError};

use self::outline::{Entry, outline};
use crate::base::{
    error::{Origin, Report, list, nearest},
    proto::{self, configure, inference},
    text,
};

/// A kind of file, as the name of its message and the name that users know it by.
type Kind = (&'static str, &'static str);

const KINDS: [Kind; 6] = [
    ("GeneralModelConfig", "general_model"),
    ("ModelToolkitConf", "model_toolkit"),
    ("WorkflowConf", "workflow"),
    ("InferServiceConf", "service"),
    ("ResourceConf", "resource"),
    ("ModelConfig", TRITON),
];

pub const TRITON: &str = "Triton model config";

/// Fields of older Paddle Serving releases, and what to do about each.
const OBSOLETE: [(&str, &str); 5] = [
    ("model_data_path", "is now `model_dir`; rename it"),
    ("enable_batch_align", "is obsolete; remove it, and shape batches with `allow_split_request` and `enable_overrun`"),
    ("static_optimization", "is now `trt_use_static`; rename or remove it"),
    ("force_update_static_cache", "is obsolete; remove it, since cached files follow the model's content"),
    ("cube_config_data", "is now `cube_config_path` and `cube_config_file`"),
];

pub fn descriptor(name: &str) -> MessageDescriptor {
    proto::descriptor(name).expect("a message of our schemas")
}

pub fn has_field(message: &str, field: &str) -> bool {
    descriptor(message).get_field_by_name(field).is_some()
}

/// Returns the first kind of file that has this top-level field.
fn kind_with(field: &str) -> Option<Kind> {
    KINDS.into_iter().find(|kind| has_field(kind.0, field))
}

/// Converts `message` to the type that was generated from its schema.
pub fn typed<M: TopLevel>(message: &DynamicMessage) -> M {
    message.transcode_to().expect("one schema made both types")
}

/// A message that is the whole of a config file.
pub trait TopLevel: prost::Message + Default {
    const NAME: &str;
}

macro_rules! top_level {
    ($($name:ident),+) => { $(impl TopLevel for configure::$name { const NAME: &str = stringify!($name); })+ };
}

top_level!(GeneralModelConfig, ModelToolkitConf, WorkflowConf, InferServiceConf, ResourceConf);

impl TopLevel for inference::ModelConfig {
    const NAME: &str = "ModelConfig";
}

pub struct Document {
    file: String,
    content: Content,
    root: Entry,
}

enum Content {
    Text(String),
    Binary(Vec<u8>),
}

/// The position of a field in a document. A field that is not written there gets the position of the message around it.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    document: &'a Document,
    entry: &'a Entry,
}

impl<'a> Place<'a> {
    pub fn nth(self, name: &str, index: usize) -> Self {
        let entry = self.entry.children.iter().filter(|child| child.name == name).nth(index);
        Self { entry: entry.unwrap_or(self.entry), ..self }
    }

    pub fn at(self, name: &str) -> Origin {
        self.nth(name, 0).origin()
    }

    /// Returns the line of the entry that has `key`, among the `count` entries of the field `map`.
    pub fn entry_at(self, map: &str, key: &str, count: usize) -> Origin {
        let has_key = |origin: &Origin| {
            let quoted = [format!("\"{key}\""), format!("'{key}'")];
            matches!(origin, Origin::Line { text, .. } if quoted.iter().any(|quoted| text.contains(quoted)))
        };
        (0..count).map(|index| self.nth(map, index).at("key")).find(has_key).unwrap_or_else(|| self.at(map))
    }

    /// Gives a notice that each of `fields` has no effect, if its condition holds.
    pub fn inert(self, fields: &[(&str, bool)], reason: &str, report: &mut Report) {
        for (field, _) in fields.iter().filter(|(_, is_set)| *is_set) {
            report.notice(&self.at(field), format!("`{field}` has no effect: {reason}"));
        }
    }

    pub fn origin(self) -> Origin {
        if self.entry.name.is_empty() {
            Origin::File(self.document.file.clone())
        } else {
            self.document.at(self.entry.offset)
        }
    }
}

/// Reads the file that the setting at `named_at` points to.
pub fn read<M: TopLevel>(path: &Path, named_at: &Origin, report: &mut Report) -> Option<(M, Document)> {
    let bytes = report.keep(text::read_bytes(path).map_err(|error| named_at.locate(error)))?;
    let document = Document::new(path, bytes, report);
    Some((typed(&document.parse(M::NAME, report)?), document))
}

/// Checks a file of any kind for syntax and schema, and returns the kind and the content.
pub fn check(path: &Path, bytes: Vec<u8>, report: &mut Report) -> Option<(&'static str, DynamicMessage, Document)> {
    let document = Document::new(path, bytes, report);
    let fits = |kind: &Kind| kind.1 != TRITON && document.parse(kind.0, &mut Report::default()).is_some();
    let kind = match &document.content {
        Content::Text(_) => document.kind_by_names(),
        Content::Binary(_) => KINDS.into_iter().find(fits),
    };
    let (message, kind) = kind.unwrap_or(KINDS[0]);
    Some((kind, document.parse(message, report)?, document))
}

impl Document {
    fn new(path: &Path, bytes: Vec<u8>, report: &mut Report) -> Self {
        let file = path.display().to_string();
        let Some(raw) = text::decode(&bytes) else {
            return Self { file, content: Content::Binary(bytes), root: Entry::default() };
        };
        let outline = outline(&raw);
        let document = Self { file, content: Content::Text(outline.text), root: outline.root };
        outline.damaged.iter().for_each(|&offset| report.error(&document.at(offset), text::NOT_UTF8));
        document
    }

    /// Returns a document without positions, for a config that did not come from a text file.
    pub fn blank(name: String) -> Self {
        Self { file: name, content: Content::Binary(Vec::new()), root: Entry::default() }
    }

    pub fn root(&self) -> Place<'_> {
        Place { document: self, entry: &self.root }
    }

    fn at(&self, offset: usize) -> Origin {
        match &self.content {
            Content::Text(text) => text::origin(&self.file, text, offset),
            Content::Binary(_) => Origin::File(self.file.clone()),
        }
    }

    /// Finds the kind from the top-level fields. If none is known, it guesses from the spelling of the first.
    fn kind_by_names(&self) -> Option<Kind> {
        let names = |message| descriptor(message).fields().map(|field| field.name().to_owned()).collect::<Vec<_>>();
        let meant = || nearest(&self.root.children.first()?.name, KINDS.iter().flat_map(|kind| names(kind.0)));
        self.root.children.iter().find_map(|entry| kind_with(&entry.name)).or_else(|| kind_with(&meant()?))
    }

    /// Parses the document as the message of this name.
    fn parse(&self, name: &str, report: &mut Report) -> Option<DynamicMessage> {
        let schema = descriptor(name);
        let mut found = Report::default();
        let message = match &self.content {
            Content::Text(text) => self.parse_text(text, &schema, &mut found),
            Content::Binary(bytes) => {
                let message = DynamicMessage::decode(schema, &bytes[..]).ok();
                let message = message.filter(|message| message.unknown_fields().next().is_none());
                if message.is_none() {
                    let problem = format!("this is neither text nor a binary {name} message");
                    found.error(&self.root().origin(), format!("{problem}; {}", text::why_not_text(bytes)));
                }
                message
            }
        };
        if let Some(message) = &message {
            require_fields(message, self.root(), &mut found);
        }
        let is_valid = found.errors.is_empty();
        found.errors.into_iter().for_each(|error| _ = report.keep::<()>(Err(error)));
        message.filter(|_| is_valid)
    }

    fn parse_text(&self, text: &str, schema: &MessageDescriptor, report: &mut Report) -> Option<DynamicMessage> {
        let error = match DynamicMessage::parse_text_format(schema.clone(), text) {
            Ok(message) => return Some(message),
            Err(error) => error,
        };
        let offset =
            error.labels().and_then(|mut labels| labels.next()).map_or(text.trim_end().len(), |at| at.offset());
        let mut unknown = Vec::new();
        self.find_unknown(&self.root, schema, &mut unknown);
        // After a syntax error the outline is guesswork, so unknown fields count only if the parser stopped at one.
        if unknown.iter().any(|(at, _)| *at == offset) {
            unknown.into_iter().for_each(|(at, problem)| report.error(&self.at(at), problem));
        } else {
            report.error(&self.at(offset), format!("{error}; {}", advice(&error, text.get(offset..).unwrap_or(""))));
        }
        None
    }

    fn find_unknown(&self, parent: &Entry, schema: &MessageDescriptor, found: &mut Vec<(usize, String)>) {
        for entry in &parent.children {
            match schema.get_field_by_name(&entry.name) {
                Some(field) => {
                    field.kind().as_message().into_iter().for_each(|inner| self.find_unknown(entry, inner, found))
                }
                None => found.push((entry.offset, self.explain_unknown(&entry.name, parent, schema))),
            }
        }
    }

    fn explain_unknown(&self, name: &str, parent: &Entry, schema: &MessageDescriptor) -> String {
        if let Some((_, advice)) = OBSOLETE.iter().find(|obsolete| obsolete.0 == name) {
            return format!("`{name}` {advice}");
        }
        let message = schema.name();
        match kind_with(name) {
            Some((_, kind)) if parent.name.is_empty() => {
                format!(
                    "`{name}` belongs in a {kind} file, but this one is read as {message}; check which file is named"
                )
            }
            _ if name == parent.name
                || (self.root.children.iter().any(|top| top.name == name) && !parent.name.is_empty())
                || (name, &*parent.name) == ("nodes", "dependencies") =>
            {
                format!("`{name}` cannot stand inside `{}`; a `}}` may be missing above it", parent.name)
            }
            _ => {
                let meant = nearest(name, schema.fields().map(|field| field.name().to_owned())).unwrap_or_default();
                format!("{message} has no field `{name}`; the nearest is `{meant}`")
            }
        }
    }
}

/// Returns advice for a syntax error that stands at the start of `rest`.
fn advice(error: &ParseError, rest: &str) -> String {
    let message = error.to_string();
    if let Some(help) = error.help() {
        return help.to_string();
    }
    if let Some(values) = message.split('\'').find_map(proto::enum_values).filter(|_| message.contains("enum")) {
        return format!("its values are {}", list(values));
    }
    match rest.chars().next() {
        Some('“' | '”' | '‘' | '’') => "write strings in plain \"quotes\"",
        Some('：' | '，' | '｛' | '｝' | '＃') => "write this mark in its ASCII form",
        Some('=') => "write `field: value`, with a colon",
        Some('/') => "a comment starts with #, and a path needs \"quotes\"",
        _ if message.contains("end of input") => "close the last `{` or finish the last field",
        _ if message.contains("already set") => "keep one of the two",
        _ if message.contains("escape") => "write a backslash as \\\\",
        _ if message.contains("string character") => "close the string on this line",
        _ if message.contains("expected a string") => "put the value in \"quotes\"",
        Some('"' | '\'') => {
            "numbers and true or false take no quotes, a list is written [0, 1], and a field needs its colon"
        }
        _ => "a field is written `name: value` or `name { ... }`",
    }
    .into()
}

fn require_fields(message: &DynamicMessage, place: Place, report: &mut Report) {
    let schema = message.descriptor();
    let missing =
        schema.fields().filter(|field| field.cardinality() == Cardinality::Required && !message.has_field(field));
    let missing: Vec<String> = missing.map(|field| format!("`{}`", field.name())).collect();
    if !missing.is_empty() {
        report.error(&place.origin(), format!("this {} lacks what is required; add {}", schema.name(), list(missing)));
    }
    for (field, value) in message.fields() {
        let values = value.as_list().unwrap_or(std::slice::from_ref(value));
        for (index, inner) in values.iter().filter_map(Value::as_message).enumerate() {
            require_fields(inner, place.nth(field.name(), index), report);
        }
    }
}
