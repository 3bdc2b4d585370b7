//! Reads a `Request` in brpc's JSON dialect, straight into tensor bytes.
//!
//! Keys are the field names; unknown keys and null fields are skipped; a number may come as a string.

use std::fmt;

use bytes::Bytes;
use serde::de::{MapAccess, Visitor};

use super::{
    field::{self, Draft},
    json_scan,
    json_values::{Context, Entry, Place, document, entries},
};
use crate::{
    base::{
        encoding::base64,
        error::{Result, bail, error, quote},
        request::{MOST_DIMENSIONS, MOST_OFFSETS, MOST_STRINGS, MOST_TENSORS, Request},
        tensor::{Buffer, Data},
    },
    codec::{self, budget::Charge, scanner::Scanner, too_many},
};

const FORM: &str = r#"{"tensor":[{"name":"x","elem_type":1,"shape":[1,2],"float_data":[0.5,1.5]}]}"#;

pub fn read(body: &Bytes, charge: &mut Charge) -> Result<Request> {
    match Scanner::whole(body, json_scan::request) {
        Some(request) => charge.add(request.memory()).map(|()| request),
        None => read_any(body, charge),
    }
}

/// What the scanner leaves.
pub fn read_any(body: &Bytes, charge: &mut Charge) -> Result<Request> {
    if body.is_empty() {
        bail!(Malformed, "the body is empty; POST a request such as {FORM}");
    }
    let context = Context::new(charge);
    let advice = format_args!("the form is {FORM}, and binary protobuf needs Content-Type: application/proto");
    document(&context, body, RequestReader(&context), advice)
}

struct RequestReader<'a, 'c>(&'a Context<'c>);

impl<'de> Visitor<'de> for RequestReader<'_, '_> {
    type Value = Request;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object with a `tensor` array")
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<Request, A::Error> {
        let mut request = Request::default();
        let skipped = entries(self.0, object, |entry| {
            match entry.key {
                "tensor" => entry.objects(TensorReader(self.0), |draft| match request.feeds.len() {
                    MOST_TENSORS => Err(too_many("tensors", MOST_TENSORS)),
                    _ => draft.finish().map(|feed| request.feeds.push(feed)),
                }),
                "fetch_var_names" => entry.read(Place::List, &"string", |value| {
                    let full = request.fetches.len() == MOST_TENSORS;
                    let name =
                        if full { Err(too_many("fetch names", MOST_TENSORS)) } else { codec::name(value.text()?) };
                    Some(name.map(|name| request.fetches.push(name)))
                }),
                "profile_server" => entry.set("true or false", &mut request.profile, |value| value.boolean().map(Ok)),
                "log_id" => {
                    entry.set("a whole number of 0 or more", &mut request.context.log_id, |value| value.whole().map(Ok))
                }
                _ => return entry.skip().map(|()| false),
            }
            .map(|()| true)
        })?;
        match skipped.filter(|_| request.feeds.is_empty()) {
            Some(key) => Err(self.0.refuse(error!(
                InvalidInput,
                "the request has no `tensor`, and the key {} is unknown; the form is {FORM}",
                quote(&key)
            ))),
            None => Ok(request),
        }
    }
}

#[derive(Clone, Copy)]
struct TensorReader<'a, 'c>(&'a Context<'c>);

impl<'de> Visitor<'de> for TensorReader<'_, '_> {
    type Value = Draft;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object for each tensor")
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<Draft, A::Error> {
        let mut draft = Draft::default();
        let skipped = entries(self.0, object, |entry| {
            match entry.key {
                "name" => entry.set("a string", &mut draft.name, |value| value.text().map(codec::name)),
                "alias_name" => entry.set("a string", &mut draft.alias, |value| value.text().map(codec::name)),
                "elem_type" => entry.set("a type's number", &mut draft.elem_type, |value| value.whole().map(Ok)),
                "shape" => entry.whole_numbers("dimensions in one shape", MOST_DIMENSIONS, &mut draft.shape),
                "lod" => entry.whole_numbers("offsets in one lod", MOST_OFFSETS, &mut draft.lod),
                key => {
                    match field::NUMERIC.into_iter().chain([field::STRINGS, field::RAW]).find(|field| field.name == key)
                    {
                        Some(field) => data(entry, field)
                            .map(|data| draft.data.extend((data.memory() > 0).then_some((field, data)))),
                        None => return entry.skip().map(|()| false),
                    }
                }
            }
            .map(|()| true)
        })?;
        match skipped.filter(|_| draft.data.is_empty() && !draft.shape.contains(&0)) {
            Some(key) => Err(self.0.refuse(error!(
                InvalidInput,
                "tensor {} has no data, and its key {} is unknown; the form is {FORM}",
                quote(&draft.name),
                quote(&key)
            ))),
            None => Ok(draft),
        }
    }
}

pub fn data<'de, A: MapAccess<'de>>(entry: Entry<A>, field: field::Field) -> Result<Data, A::Error> {
    let Entry { context, key, .. } = entry;
    let mut bytes = Buffer::default();
    let mut strings = Vec::new();
    match field {
        field::STRINGS => {
            entry.read(Place::List, &"string", |value| {
                let text = value.text()?;
                strings.push(Bytes::copy_from_slice(text.as_bytes()));
                let full = context.strings.replace(context.strings.get() + 1) == MOST_STRINGS;
                Some(if full {
                    Err(too_many("strings", MOST_STRINGS))
                } else {
                    context.charge(size_of::<Bytes>() + text.len())
                })
            })?;
            return Ok(Data::Strings(strings));
        }
        field::RAW => entry.read(Place::Single, &"a base64 string", |value| {
            let text = value.text()?.as_bytes();
            bytes = Buffer::with_capacity(base64::decoded_size(text));
            Some(base64::decode_into(text, &mut bytes).map_err(|cause| error!(InvalidInput, "`{key}`: {cause}")))
        })?,
        _ => entry.read(Place::List, &field.scalar, |value| {
            bytes.reserve_towards(64, 0);
            value.push_as(field.scalar, &mut bytes).map(|()| context.charge(field.scalar.size()))
        })?,
    }
    Ok(Data::Dense(bytes.freeze()))
}
