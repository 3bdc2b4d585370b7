//! Reads a `Request` in brpc's JSON dialect, straight into tensor bytes.
//!
//! Keys are the field names; unknown keys and null fields are skipped; a number may come as a string.

use bytes::Bytes;

use super::{
    field::{self, Draft},
    json_fields as fields,
};
use crate::{
    base::{
        error::{Result, bail, error, quote},
        request::{Feed, MOST_DIMENSIONS, MOST_OFFSETS, MOST_TENSORS, Request},
    },
    codec::{
        self,
        budget::Charge,
        json::{Dialect, Reader, as_utf8},
        too_many,
    },
};

const FORM: &str = r#"{"tensor":[{"name":"x","elem_type":1,"shape":[1,2],"float_data":[0.5,1.5]}]}"#;
const DIALECT: Dialect = Dialect {
    allows_bare_non_finite: false,
    allows_control_characters: false,
    malformed: |cause| {
        let advice = "binary protobuf needs Content-Type: application/proto";
        error!(Malformed, "the body is not a JSON Request: {cause}; the form is {FORM}, and {advice}")
    },
};

pub fn read(body: &Bytes, charge: &mut Charge) -> Result<Request> {
    if body.is_empty() {
        bail!(Malformed, "the body is empty; POST a request such as {FORM}");
    }
    let body = as_utf8(body, charge)?;
    let mut reader = Reader::from_bytes(&body, &DIALECT)?;
    let mut request = Request::default();
    let mut string_count = 0;
    let unknown = reader.fields("an object with a `tensor` array", |reader, key| {
        match key {
            "tensor" => fields::repeated(reader, "an array of objects", |reader, _| {
                if request.feeds.len() == MOST_TENSORS {
                    return Err(too_many("tensors", MOST_TENSORS));
                }
                tensor(reader, &mut string_count, charge).map(|feed| request.feeds.push(feed))
            })?,
            "fetch_var_names" => fields::strings(reader, |text| {
                if request.fetches.len() == MOST_TENSORS {
                    return Err(too_many("fetch names", MOST_TENSORS));
                }
                codec::name(&text.decode()).map(|name| request.fetches.push(name))
            })?,
            "profile_server" => request.profile = fields::scalar(reader, "true or false", fields::boolean)?,
            "log_id" => {
                request.context.log_id = fields::scalar(reader, "a whole number of 0 or more", fields::integer)?
            }
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    if let Some(key) = unknown.filter(|_| request.feeds.is_empty()) {
        bail!(InvalidInput, "the request has no `tensor`, and the key {} is unknown; the form is {FORM}", quote(&key));
    }
    reader.finish().map(|()| request)
}

fn tensor(reader: &mut Reader, string_count: &mut usize, charge: &mut Charge) -> Result<Feed> {
    let mut draft = Draft::default();
    let unknown = reader.fields("an object for each tensor", |reader, key| {
        match key {
            "name" => draft.name = fields::name(reader)?,
            "alias_name" => draft.alias = fields::name(reader)?,
            "elem_type" => draft.elem_type = fields::scalar(reader, "a type's number", fields::integer)?,
            "shape" => draft.shape = fields::sizes(reader, "dimensions in one shape", MOST_DIMENSIONS, charge)?,
            "lod" => draft.lod = fields::sizes(reader, "offsets in one lod", MOST_OFFSETS, charge)?,
            _ => {
                let mut data_fields = field::NUMERIC.iter().chain([&field::STRINGS, &field::RAW]);
                let Some(&field) = data_fields.find(|field| field.name == key) else { return Ok(false) };
                let data = fields::data(reader, field, string_count, charge)?;
                if data.memory() > 0 {
                    draft.data.push((field, data));
                }
            }
        }
        Ok(true)
    })?;
    if let Some(key) = unknown.filter(|_| draft.data.is_empty() && !draft.shape.contains(&0)) {
        let name = quote(&draft.name);
        bail!(InvalidInput, "tensor {name} has no data, and its key {} is unknown; the form is {FORM}", quote(&key));
    }
    draft.finish()
}
