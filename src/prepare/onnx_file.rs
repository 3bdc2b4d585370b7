//! Walks an ONNX file without reading its weights, to see that it is whole and which other files it names.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, BufReader, Read},
    path::{Component, Path, PathBuf},
};

use crate::error::{Error, Result, bail, error};

const DEEPEST: usize = 64;
const LONGEST_ENTRY: u64 = 4096;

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
}

/// The message in a field that can lead to a tensor, by the field numbers of ONNX's schema.
fn inner(message: Message, field: u64) -> Option<Message> {
    use Message::*;
    match (message, field) {
        (Model, 7) | (Attribute, 6 | 11) => Some(Graph),
        (Model, 25) => Some(Function),
        (Graph, 1) | (Function, 7) => Some(Node),
        (Node, 5) => Some(Attribute),
        (Graph, 15) | (Attribute, 22 | 23) => Some(SparseTensor),
        (Graph, 5) | (Attribute, 5 | 10) | (SparseTensor, 1 | 2) => Some(Tensor),
        (Tensor, 13) => Some(ExternalData),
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

/// The files that hold the model's external weights, relative to its folder.
pub fn external_files(path: &Path) -> Result<Vec<PathBuf>> {
    let file = File::open(path).map_err(Error::file("read", path))?;
    let length = file.metadata().map_err(Error::file("read", path))?.len();
    let mut walk = Walk { reader: BufReader::new(file), position: 0, found: BTreeSet::new() };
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
    if let Some(outside) = walk.found.iter().find(|file| !file.components().all(inside)) {
        bail!(
            Config,
            "{} keeps weights outside its folder, in {}; save it with them beside it",
            path.display(),
            outside.display()
        );
    }
    Ok(walk.found.into_iter().collect())
}

struct Walk {
    reader: BufReader<File>,
    position: u64,
    found: BTreeSet<PathBuf>,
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
                Some(Message::ExternalData) if length <= LONGEST_ENTRY => {
                    let mut bytes = vec![0; length as usize];
                    self.reader.read_exact(&mut bytes)?;
                    let entry = <Entry as prost::Message>::decode(&bytes[..])?;
                    self.found.extend((entry.key == "location").then(|| entry.value.into()));
                }
                Some(inner) => self.message(inner, stop, depth + 1)?,
                None => self.reader.seek_relative(length as i64)?,
            }
            self.position = stop;
        }
        Ok(())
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
