//! Walks an ONNX file without reading its weights, to see that it is whole and what it needs.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, BufReader, Read},
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
};

use super::edits;
use crate::{
    base::{
        error::{Error, Result, bail, error},
        tensor::Name,
    },
    engine::analysis::onnx::Port,
};

const DEEPEST: usize = 64;
const LONGEST_ENTRY: u64 = 4096;
const LONGEST_METADATA: u64 = 1 << 20;
/// The encoding of `dim { dim_param: "?" }`.
const PLACEHOLDER: &[u8] = b"\x0a\x03\x12\x01?";

/// The facts that one scan of a model's file finds.
#[derive(Default)]
pub struct Summary {
    /// The files that hold external weights, relative to the model's folder.
    pub external: BTreeSet<PathBuf>,
    pub is_quantised: bool,
    /// Whether the model has an operator that [`edits`] may change.
    pub may_need_edits: bool,
    /// Whether the file is in ONNX Runtime's own format. The other fields are then empty.
    pub is_ort_format: bool,
    /// The precision that Oarlock rewrote the model in, if it did.
    pub precision: Option<String>,
    /// A recogniser's dictionary, with a character on each line, from the metadata where RapidOCR's exports keep it.
    pub characters: Option<String>,
    /// The graph's inputs, without those that are also weights.
    pub inputs: Vec<Input>,
    /// The file offset of the key of each field that names an input's dimension "?".
    pub placeholders: Vec<u64>,
}

pub struct Input {
    pub name: Name,
    /// The dimensions, with `None` for each that varies. The whole is `None` if even the rank is unknown.
    pub dims: Option<Vec<Option<usize>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    SparseTensor,
    Tensor,
    ExternalData,
    Input,
    Metadata,
    /// `OperatorType` and `TensorName` are strings, not messages.
    OperatorType,
    TensorName,
}

/// Returns what a field of `message` holds, if the scan needs it. The numbers are those of ONNX's schema.
fn inner(message: Message, field: u64) -> Option<Message> {
    use Message::*;
    match (message, field) {
        (Model, 7) | (Attribute, 6 | 11) => Some(Graph),
        (Model, 25) => Some(Function),
        (Graph, 1) | (Function, 7) => Some(Node),
        (Node, 4) => Some(OperatorType),
        (Node, 5) | (Function, 11) => Some(Attribute),
        (Graph, 15) | (Attribute, 22 | 23) => Some(SparseTensor),
        (Graph, 5) | (Attribute, 5 | 10) | (SparseTensor, 1 | 2) => Some(Tensor),
        (Tensor, 13) => Some(ExternalData),
        (Tensor, 8) => Some(TensorName),
        (Graph, 11) => Some(Input),
        (Model, 14) => Some(Metadata),
        _ => None,
    }
}

#[derive(prost::Message)]
struct Entry {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
}

/// Scans the file. It fails if the file is cut short, or keeps weights outside its folder.
pub fn scan(path: &Path) -> Result<Summary> {
    let file = File::open(path).map_err(Error::file("read", path))?;
    let length = file.metadata().map_err(Error::file("read", path))?.len();
    let mut identifier = [0; 4];
    if file.read_exact_at(&mut identifier, 4).is_ok() && identifier == *b"ORTM" {
        return Ok(Summary { is_ort_format: true, ..Summary::default() });
    }
    let mut walk =
        Walk { reader: BufReader::new(file), position: 0, found: Summary::default(), weights: BTreeSet::new() };
    let walked =
        if length == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { walk.message(Message::Model, length, 0) };
    walked.map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidData => error!(
            Config,
            "{} ({length} bytes) is cut short or is not an ONNX file; copy it again, or run `git lfs pull` if it is a pointer",
            path.display()
        ),
        _ => Error::file("read", path)(cause),
    })?;
    let inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if let Some(outside) = walk.found.external.iter().find(|file| !file.components().all(inside)) {
        let [path, outside] = [path, outside].map(Path::display);
        bail!(Config, "{path} keeps weights outside its folder, in {outside}; save it with them beside it");
    }
    walk.found.inputs.retain(|input| !walk.weights.contains(input.name.as_bytes()));
    Ok(walk.found)
}

struct Walk {
    reader: BufReader<File>,
    position: u64,
    found: Summary,
    weights: BTreeSet<Vec<u8>>,
}

impl Walk {
    fn message(&mut self, message: Message, end: u64, depth: usize) -> io::Result<()> {
        while self.position < end {
            let key = self.varint()?;
            let length = match key & 7 {
                0 => self.varint().map(|_| 0)?,
                1 => 8,
                2 => self.varint()?,
                5 => 4,
                _ => return Err(io::ErrorKind::InvalidData.into()),
            };
            let stop = self.position.checked_add(length).filter(|&stop| stop <= end && key >= 8 && depth < DEEPEST);
            let stop = stop.ok_or(io::ErrorKind::InvalidData)?;
            match inner(message, key >> 3).filter(|_| key & 7 == 2) {
                Some(Message::ExternalData) => {
                    let entry = <Entry as prost::Message>::decode(&self.short_bytes(length)?[..])?;
                    self.found.external.extend((entry.key == "location").then(|| entry.value.into()));
                }
                Some(Message::OperatorType) => {
                    let name = self.short_bytes(length)?;
                    self.found.is_quantised |= name.ends_with(b"uantizeLinear");
                    self.found.may_need_edits |= edits::OPERATORS.iter().any(|known| known.as_bytes() == name);
                }
                // The main graph's inputs are at depth 1, and the names of its weights at depth 2.
                Some(Message::Input) if depth == 1 => {
                    let bytes = self.bytes(length)?;
                    let places = (self.position..).zip(bytes.windows(PLACEHOLDER.len()));
                    let placeholders = places.filter(|place| place.1 == PLACEHOLDER).map(|place| place.0 + 2);
                    self.found.placeholders.extend(placeholders);
                    let port: Port = prost::Message::decode(&bytes[..])?;
                    let dims = port.shape().map(|shape| shape.iter().map(|dim| dim.0?.try_into().ok()).collect());
                    self.found.inputs.push(Input { name: port.name.into(), dims });
                }
                Some(Message::TensorName) if depth == 2 => {
                    let name = self.bytes(length)?;
                    self.weights.insert(name);
                }
                Some(Message::Metadata) if length <= LONGEST_METADATA => {
                    let entry = <Entry as prost::Message>::decode(&self.bytes(length)?[..]).unwrap_or_default();
                    match &*entry.key {
                        "oarlock.precision" => self.found.precision = Some(entry.value),
                        "character" => self.found.characters = Some(entry.value),
                        _ => {}
                    }
                }
                None | Some(Message::Input | Message::TensorName | Message::Metadata) => {
                    self.reader.seek_relative(length as i64)?
                }
                Some(inner) => self.message(inner, stop, depth + 1)?,
            }
            self.position = stop;
        }
        Ok(())
    }

    fn short_bytes(&mut self, length: u64) -> io::Result<Vec<u8>> {
        if length > LONGEST_ENTRY {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.bytes(length)
    }

    /// Reads `length` bytes. The caller has checked that the file has that many.
    fn bytes(&mut self, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.reader.read_exact(&mut bytes).map(|()| bytes)
    }

    fn varint(&mut self) -> io::Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let mut byte = [0];
            self.reader.read_exact(&mut byte)?;
            self.position += 1;
            value |= u64::from(byte[0] & 0x7f) << shift;
            if byte[0] < 0x80 {
                return Ok(value);
            }
        }
        Err(io::ErrorKind::InvalidData.into())
    }
}
