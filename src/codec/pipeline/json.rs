//! The pipeline's messages as JSON, for HTTP.

use std::fmt;

use bytes::Bytes;
use serde::de::{MapAccess, Visitor};

use super::{Call, Draft, Reply, TensorDraft};
use crate::{
    base::{
        error::{Result, error, quote},
        request::{MOST_DIMENSIONS, MOST_OFFSETS},
        tensor::Data,
    },
    codec::{
        self,
        budget::Charge,
        chunks::Chunks,
        json::{array_member, close, integer, key, string, text_member},
        paddle::{
            field,
            json_reader::data,
            json_values::{Context, Place, document, entries},
            json_writer,
        },
    },
};

const FORM: &str = r#"{"key": ["x"], "value": ["0.5, 1.5"]}"#;

pub fn read(body: &Bytes, charge: &mut Charge) -> Result<Call> {
    let context = Context::new(charge);
    let mut tensors = Vec::new();
    let mut draft =
        document(&context, body, RequestReader(&context, &mut tensors), format_args!("the form is {FORM}"))?;
    for tensor in tensors {
        draft.tensors.push(tensor.finish(charge)?);
        draft.check_counts()?;
    }
    draft.finish()
}

struct RequestReader<'a, 'c>(&'a Context<'c>, &'a mut Vec<TensorDraft>);

impl<'de> Visitor<'de> for RequestReader<'_, '_> {
    type Value = Draft;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object with `key` and `value` arrays")
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<Draft, A::Error> {
        let mut draft = Draft::default();
        let Self(context, tensors) = self;
        let skipped = entries(context, object, |entry| {
            match entry.key {
                "key" => entry.read(Place::List, &"string", |value| {
                    Some(codec::name(value.text()?).map(|key| draft.keys.push(key)).and_then(|()| draft.check_counts()))
                }),
                "value" => entry.read(Place::List, &"string", |value| {
                    let text = value.text()?;
                    draft.values.push(Bytes::copy_from_slice(text.as_bytes()));
                    Some(context.charge(text.len()).and_then(|()| draft.check_counts()))
                }),
                "tensors" => entry.objects(TensorReader(context), |draft| {
                    context.charge(size_of::<TensorDraft>()).map(|()| tensors.push(draft))
                }),
                "name" => entry.set("a string", &mut draft.name, |value| value.text().map(codec::name)),
                "logid" => {
                    entry.set("a whole number", &mut draft.log_id, |value| value.whole().map(|id: i64| Ok(id as u64)))
                }
                "method" | "clientip" => entry.skip(),
                _ => return entry.skip().map(|()| false),
            }
            .map(|()| true)
        })?;
        match skipped.filter(|_| draft.keys.is_empty() && tensors.is_empty()) {
            Some(key) => Err(context.refuse(error!(
                Malformed,
                "the request has no `key`, and {} is no field of it; the form is {FORM}",
                quote(&key)
            ))),
            None => Ok(draft),
        }
    }
}

#[derive(Clone, Copy)]
struct TensorReader<'a, 'c>(&'a Context<'c>);

impl<'de> Visitor<'de> for TensorReader<'_, '_> {
    type Value = TensorDraft;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object for each tensor")
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<TensorDraft, A::Error> {
        let mut draft = TensorDraft::default();
        entries(self.0, object, |entry| {
            // Protobuf's JSON allows `floatData` too.
            let is = |name: &str| name.replace('_', "").eq_ignore_ascii_case(&entry.key.replace('_', ""));
            let others = [("str_data", field::STRINGS), ("byte_data", field::RAW)];
            let carrier =
                field::NUMERIC.map(|field| (field.name, field)).into_iter().chain(others).find(|each| is(each.0));
            match (entry.key, carrier) {
                (_, Some((_, field))) => data(entry, field).map(|data| match data {
                    Data::Strings(strings) => draft.strings = strings,
                    Data::Dense(file) if field == field::RAW => draft.file = file,
                    Data::Dense(bytes) => draft.numbers.extend((!bytes.is_empty()).then_some((field, bytes))),
                }),
                ("name", _) => entry.set("a string", &mut draft.name, |value| value.text().map(codec::name)),
                ("elem_type" | "elemType", _) => {
                    entry.set("a type's number", &mut draft.elem_type, |value| value.whole().map(Ok))
                }
                ("shape", _) => entry.whole_numbers("dimensions in one shape", MOST_DIMENSIONS, &mut draft.shape),
                ("lod", _) => entry.whole_numbers("offsets in one lod", MOST_OFFSETS, &mut draft.lod),
                _ => entry.skip(),
            }
            .map(|()| true)
        })?;
        Ok(draft)
    }
}

/// Paddle's gateway writes every field of the reply, empty or not.
pub fn write(reply: Reply) -> Result<Chunks> {
    let mut out =
        Vec::with_capacity(128 + reply.values.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>());
    out.extend_from_slice(b"{\"err_no\":");
    integer(&mut out, reply.err_no);
    out.push(b',');
    text_member(&mut out, "err_msg", &reply.err_msg);
    array_member(&mut out, "key", reply.values.iter(), |out, (key, _)| string(out, key));
    array_member(&mut out, "value", reply.values.iter(), |out, (_, value)| string(out, value));
    array_member(&mut out, "tensors", reply.tensors.iter(), |out, (name, code, field, tensor)| {
        out.push(b'{');
        json_writer::numbers(out, *field, tensor.bytes());
        key(out, "elem_type");
        integer(out, *code);
        out.push(b',');
        array_member(out, "shape", tensor.shape().iter().copied(), integer);
        array_member(out, "lod", tensor.lod().levels().iter().flatten().copied(), integer);
        text_member(out, "name", name);
        close(out, b"}");
    });
    close(&mut out, b"}");
    Ok(out.into())
}
