//! Says which field of Paddle's `Tensor` message carries which type, in protobuf and JSON alike.

use bytes::Bytes;
use serde_json::json;
use smallvec::SmallVec;

use crate::base::{
    error::{Result, bail, error, quote},
    request::{Feed, Fetched, Response},
    tensor::{DType, Data, Lod, Name, TensorInfo},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Field {
    pub number: u32,
    pub name: &'static str,
    /// The type of one value in the field. A complex element takes two values.
    pub scalar: DType,
    pub carries: Option<DType>,
}

const fn field(number: u32, name: &'static str, scalar: DType, carries: Option<DType>) -> Field {
    Field { number, name, scalar, carries }
}

pub const STRINGS: Field = field(9, "data", DType::String, Some(DType::String));
/// This field can carry any type but strings, and must carry those that have no field of their own.
pub const RAW: Field = field(15, "tensor_content", DType::U8, None);

pub const NUMERIC: [Field; 8] = [
    field(1, "int64_data", DType::I64, Some(DType::I64)),
    field(2, "float_data", DType::F32, Some(DType::F32)),
    field(3, "int_data", DType::I32, Some(DType::I32)),
    field(4, "float64_data", DType::F64, Some(DType::F64)),
    field(5, "uint32_data", DType::U32, None),
    field(6, "bool_data", DType::Bool, Some(DType::Bool)),
    field(7, "complex64_data", DType::F32, Some(DType::Complex64)),
    field(8, "complex128_data", DType::F64, Some(DType::Complex128)),
];

pub fn field_of(dtype: DType) -> Field {
    *NUMERIC.iter().chain([&STRINGS]).find(|field| field.carries == Some(dtype)).unwrap_or(&RAW)
}

/// Collects the fields of a `Tensor` message, which may come in any order.
#[derive(Default)]
pub struct Draft {
    pub name: Name,
    pub alias: Name,
    pub elem_type: i64,
    pub shape: SmallVec<[i64; 4]>,
    pub lod: Vec<i64>,
    /// The data fields that are not empty.
    pub data: SmallVec<[(Field, Data); 1]>,
}

impl Draft {
    pub fn finish(mut self) -> Result<Feed> {
        let (dtype, data, lod) = self.take_contents().map_err(|error| {
            error.about(format_args!("tensor {}", quote(if self.name.is_empty() { &self.alias } else { &self.name })))
        })?;
        let short_shape = matches!(dtype, DType::F16 | DType::U8 | DType::I8 | DType::String);
        Ok(Feed { name: self.name, alias: self.alias, dtype, shape: self.shape, short_shape, data, lod })
    }

    fn take_contents(&mut self) -> Result<(DType, Data, Lod)> {
        if self.name.is_empty() && self.alias.is_empty() {
            bail!(InvalidInput, "it has neither `name` nor `alias_name`; give it one");
        }
        let code = self.elem_type;
        let Some(dtype) = code.try_into().ok().and_then(DType::from_paddle) else {
            bail!(InvalidInput, "elem_type {code} is no type; the types are {}", DType::paddle_codes());
        };
        if let [(first, _), (second, _), ..] = &self.data[..] {
            bail!(InvalidInput, "it has both {} and {}; fill one data field, once", first.name, second.name);
        }
        let data = match self.data.pop() {
            Some((field, data)) if field == field_of(dtype) || (field == RAW && dtype != DType::String) => data,
            Some((Field { name: came, carries, .. }, _)) => {
                let own = field_of(dtype).name;
                let other = carries.and_then(DType::to_paddle);
                let fix =
                    other.map_or("move the data".into(), |code| format!("move the data, or set elem_type to {code}"));
                bail!(InvalidInput, "elem_type {code} ({dtype}) is carried in {own}, but {came} came; {fix}")
            }
            None if dtype == DType::String => Data::Strings(Vec::new()),
            None => Data::Dense(Bytes::new()),
        };
        Ok((dtype, data, Lod::from_flat(self.lod.iter().copied())?))
    }
}

pub fn elem_type(fetched: &Fetched) -> Result<i32> {
    let dtype = fetched.tensor.dtype();
    dtype.to_paddle().ok_or_else(|| {
        error!(InvalidInput, "output {:?} is {dtype}, for which Paddle's protocol has no type; fetch only the others, or add a Cast to the model", fetched.alias)
    })
}

/// Returns the values of `lod` and `inner_lod`: the outer level, and the levels below it one after another.
pub fn lod_fields(lod: &Lod) -> (&[usize], Vec<usize>) {
    lod.levels().split_first().map_or((&[], Vec::new()), |(outer, inner)| (outer, inner.concat()))
}

/// Returns the values of `profile_time`: the start and end of each span, and then of the whole call.
pub fn profile_time(response: &Response, call: [i64; 2]) -> impl Iterator<Item = i64> + Clone {
    response.spans.iter().flat_map(|span| [span.start, span.end]).chain(call)
}

/// Returns a JSON request that fills these inputs with ones, unless it would be too long to print.
pub fn example_request(inputs: &[TensorInfo]) -> Option<String> {
    use base64::Engine;
    let tensor = |info: &TensorInfo| {
        let shape: Vec<usize> = info.dims.as_ref()?.iter().map(|dim| dim.unwrap_or(1)).collect();
        let count = Some(shape.iter().product()).filter(|&count| count <= 64)?;
        let field = field_of(info.dtype);
        let data = match field {
            RAW => json!(base64::prelude::BASE64_STANDARD.encode(info.dtype.encode(1.0).repeat(count))),
            STRINGS => json!(vec!["text"; count]),
            _ => json!(vec![1; count]),
        };
        let offsets = json!([0, 1].repeat(info.lod_levels));
        let lod = if info.lod_levels > 0 { format!(r#","lod":{offsets}"#) } else { String::new() };
        let name = json!(&*info.name);
        let code = info.dtype.to_paddle()?;
        Some(format!(r#"{{"name":{name},"elem_type":{code},"shape":{}{lod},"{}":{data}}}"#, json!(shape), field.name))
    };
    Some(format!(r#"{{"tensor":[{}]}}"#, inputs.iter().map(tensor).collect::<Option<Vec<_>>>()?.join(",")))
}
