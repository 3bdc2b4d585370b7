//! Checks that a combined Paddle parameter file is whole. The converter would fill a short one with zeros.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek},
    path::Path,
};

use prost::Message;

use crate::base::proto::paddle_program::Elements;

/// Checks that the file holds at least `expected` tensors. An error completes the sentence "the parameters ...".
pub fn check_whole(path: &Path, expected: usize) -> Result<(), String> {
    match count_tensors(path) {
        Ok(count) if count >= expected => Ok(()),
        Ok(count) => Err(format!("are {count} tensors, but the program has {expected}")),
        Err(cause) => Err(format!("are cut short or damaged ({cause})")),
    }
}

/// Counts the tensors. Each is a version, its LoD levels, another version, a protobuf head, and its elements.
fn count_tensors(path: &Path) -> io::Result<usize> {
    let mut reader = BufReader::new(File::open(path)?);
    let length = reader.get_ref().metadata()?.len();
    let skip = |reader: &mut BufReader<File>, bytes: Option<u64>| match bytes {
        Some(bytes) if bytes <= length.saturating_sub(reader.stream_position()?) => reader.seek_relative(bytes as i64),
        _ => Err(io::Error::other("a tensor ends past the end of the file")),
    };
    let mut count = 0;
    while reader.stream_position()? < length {
        skip(&mut reader, Some(4))?;
        for _ in 0..number::<8>(&mut reader)? {
            let level = number::<8>(&mut reader)?;
            skip(&mut reader, Some(level))?;
        }
        skip(&mut reader, Some(4))?;
        let mut head = vec![0; number::<4>(&mut reader)?.min(4096) as usize];
        reader.read_exact(&mut head)?;
        let head = Elements::decode(&head[..])?;
        let element: u64 = match head.code() {
            0 | 20 | 21 | 32 | 33 => 1,
            1 | 4 | 22 => 2,
            2 | 5 => 4,
            3 | 6 | 23 => 8,
            24 => 16,
            other => return Err(io::Error::other(format!("a tensor has the unknown type {other}"))),
        };
        skip(&mut reader, head.dims.iter().try_fold(element, |bytes, &size| bytes.checked_mul(size.try_into().ok()?)))?;
        count += 1;
    }
    Ok(count)
}

fn number<const BYTES: usize>(reader: &mut impl Read) -> io::Result<u64> {
    let mut bytes = [0; 8];
    reader.read_exact(&mut bytes[..BYTES])?;
    Ok(u64::from_le_bytes(bytes))
}
