//! Holds a protobuf message as a list of fields, so that part of an ONNX file can change while the rest keeps its
//! bytes.

use bytes::{Buf, Bytes};
use prost::encoding::{decode_varint, encode_varint};

use crate::base::error::{Error, Result, error};

const VARINT: u64 = 0;
const DELIMITED: u64 = 2;

#[derive(Clone, Default)]
pub struct Message(Vec<Field>);

#[derive(Clone)]
struct Field {
    /// The field's number and wire type.
    key: u64,
    /// The field's encoded value, without the length prefix of a delimited field.
    content: Bytes,
}

fn malformed() -> Error {
    error!(Config, "it is not a well-formed ONNX file; copy it again")
}

impl Message {
    pub fn parse(mut bytes: Bytes) -> Result<Self> {
        let mut fields = Vec::new();
        while bytes.has_remaining() {
            let key = decode_varint(&mut bytes).map_err(|_| malformed())?;
            let length = match key & 7 {
                VARINT => bytes.iter().position(|&byte| byte < 0x80).ok_or_else(malformed)? + 1,
                1 => 8,
                DELIMITED => decode_varint(&mut bytes).map_err(|_| malformed())? as usize,
                5 => 4,
                _ => return Err(malformed()),
            };
            if length > bytes.len() {
                return Err(malformed());
            }
            fields.push(Field { key, content: bytes.split_to(length) });
        }
        Ok(Self(fields))
    }

    pub fn encode(&self) -> Bytes {
        let mut bytes = Vec::with_capacity(self.0.iter().map(|field| field.content.len() + 6).sum());
        for Field { key, content } in &self.0 {
            encode_varint(*key, &mut bytes);
            if key & 7 == DELIMITED {
                encode_varint(content.len() as u64, &mut bytes);
            }
            bytes.extend_from_slice(content);
        }
        bytes.into()
    }

    /// Returns each string, or encoded message, in the field `number`.
    pub fn all(&self, number: u64) -> impl Iterator<Item = &Bytes> {
        self.0.iter().filter(move |field| field.key == number << 3 | DELIMITED).map(|field| &field.content)
    }

    /// Returns the string in a field that is not repeated, or an empty one. As in protobuf, the last value counts.
    pub fn text(&self, number: u64) -> &[u8] {
        self.all(number).last().map_or(&[], |text| text)
    }

    pub fn messages(&self, number: u64) -> Result<Vec<Self>> {
        self.all(number).cloned().map(Self::parse).collect()
    }

    /// Returns the whole numbers in the field `number`, packed or not.
    pub fn integers(&self, number: u64) -> Vec<i64> {
        let contents = self.0.iter().filter(|field| field.key >> 3 == number).map(|field| field.content.clone());
        let values = contents.flat_map(|mut content| std::iter::from_fn(move || decode_varint(&mut content).ok()));
        values.map(|value| value as i64).collect()
    }

    pub fn with(mut self, number: u64, content: impl AsRef<[u8]>) -> Self {
        self.0.push(Field { key: number << 3 | DELIMITED, content: Bytes::copy_from_slice(content.as_ref()) });
        self
    }

    pub fn with_message(self, number: u64, message: &Self) -> Self {
        self.with(number, message.encode())
    }

    pub fn with_integer(mut self, number: u64, value: i64) -> Self {
        let mut content = Vec::new();
        encode_varint(value as u64, &mut content);
        self.0.push(Field { key: number << 3 | VARINT, content: content.into() });
        self
    }

    pub fn remove(&mut self, number: u64) {
        self.0.retain(|field| field.key >> 3 != number);
    }

    /// Replaces all values of the field `number` with `contents`.
    pub fn set(&mut self, number: u64, contents: impl IntoIterator<Item = Bytes>) {
        self.remove(number);
        self.0.extend(contents.into_iter().map(|content| Field { key: number << 3 | DELIMITED, content }));
    }

    /// Applies `edit` to each message in the field `number`. Like `edit`, it returns whether anything changed.
    pub fn edit(&mut self, number: u64, mut edit: impl FnMut(&mut Self) -> Result<bool>) -> Result<bool> {
        let mut has_changed = false;
        for field in self.0.iter_mut().filter(|field| field.key == number << 3 | DELIMITED) {
            let mut inner = Self::parse(field.content.clone())?;
            if edit(&mut inner)? {
                field.content = inner.encode();
                has_changed = true;
            }
        }
        Ok(has_changed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_changes_one_field_and_keeps_every_other_byte() {
        let original = Bytes::from_static(b"\x08\xac\x02\x12\x03\x0a\x01a\x1d1234\x22\x02\x01\x02");
        let mut message = Message::parse(original.clone()).unwrap();
        assert_eq!(message.encode(), original);
        assert_eq!([message.integers(1), message.integers(4)], [vec![300], vec![1, 2]]);
        let rename = |inner: &mut Message| {
            inner.set(1, ["bc".into()]);
            Ok(true)
        };
        assert!(message.edit(2, rename).unwrap());
        assert_eq!(message.encode(), b"\x08\xac\x02\x12\x04\x0a\x02bc\x1d1234\x22\x02\x01\x02"[..]);
        assert!(Message::parse(original.slice(..6)).is_err());
    }
}
