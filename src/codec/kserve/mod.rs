//! KServe v2's inference messages, with Triton's extensions, as JSON with binary tensors and as protobuf.

pub mod classify;
pub mod generate;
mod json_data;
pub mod json_reader;
pub mod json_writer;
pub mod protobuf_reader;
pub mod protobuf_writer;
pub mod refusal;

use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::{body_id, budget::Charge, name};
use crate::base::{
    details::{self, RequestDetails, SequenceId},
    error::{Error, Result, bail, error, list, quote},
    request::{Feed, MOST_STRINGS, MOST_TENSORS, Request},
    tensor::{DType, Data, Lod, Name, Tensor, element_count, shape_from},
};

/// An inference request, before any shared memory has been read.
#[derive(Debug, Default, PartialEq)]
pub struct Infer {
    pub model: Name,
    /// An empty version asks for the highest.
    pub version: Name,
    pub id: Name,
    pub request: Request,
    /// These feeds, given by their positions, have their data in shared memory.
    pub shared_feeds: Vec<(usize, Span)>,
    /// There is one entry for each of the request's fetches.
    pub output_options: SmallVec<[OutputOptions; 2]>,
    /// Whether outputs are sent as binary when the request names none.
    pub is_binary: bool,
    /// Whether a stream gets a message when the request ends without a last answer.
    pub wants_empty_final: bool,
}

/// The form in which the client wants an output.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OutputOptions {
    pub is_binary: bool,
    /// If this is above 0, that many top classes are sent in place of the output.
    pub classes: usize,
    pub span: Option<Box<Span>>,
}

/// A part of a region of shared memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub region: Name,
    pub offset: u64,
    pub size: u64,
}

pub struct Reply {
    pub model: Name,
    pub version: u64,
    pub id: Name,
    pub outputs: Vec<Output>,
    pub parameters: details::Parameters,
}

pub struct Output {
    pub name: Name,
    pub tensor: Tensor,
    pub options: OutputOptions,
}

#[derive(Clone, Copy)]
enum Parameter<'a> {
    Bool(bool),
    Whole(i128),
    Float(f64),
    Text(&'a str),
}

impl Parameter<'_> {
    fn to_json(self) -> serde_json::Value {
        match self {
            Self::Bool(value) => value.into(),
            Self::Whole(number) => serde_json::Number::from_i128(number).into(),
            Self::Float(number) => number.into(),
            Self::Text(text) => text.into(),
        }
    }
}

/// The parameters of a request, an input or an output that the server acts on.
#[derive(Default)]
struct Parameters {
    priority: Option<u64>,
    timeout: Option<u64>,
    binary_data_output: Option<bool>,
    binary_data: Option<bool>,
    binary_data_size: Option<u64>,
    classification: Option<u64>,
    region: Option<Name>,
    region_offset: Option<u64>,
    region_size: Option<u64>,
    wants_empty_final: bool,
    /// A request's sequence, and its parameters that are meant for the model.
    details: Option<Box<RequestDetails>>,
}

impl Parameters {
    /// Records a known parameter. An unknown one is kept for the model.
    fn set(&mut self, key: &str, value: Parameter) -> Result<()> {
        let wrong = |expected| error!(InvalidInput, "the parameter '{key}' must be {expected}");
        let whole = || {
            let number = if let Parameter::Whole(number) = value { u64::try_from(number).ok() } else { None };
            number.map(Some).ok_or_else(|| wrong("a whole number of 0 or more"))
        };
        let switch = || if let Parameter::Bool(is_on) = value { Ok(Some(is_on)) } else { Err(wrong("true or false")) };
        match (key, value) {
            ("priority", _) => self.priority = whole()?,
            ("timeout", _) => self.timeout = whole()?,
            ("binary_data_output", _) => self.binary_data_output = switch()?,
            ("binary_data", _) => self.binary_data = switch()?,
            ("binary_data_size", _) => self.binary_data_size = whole()?,
            ("classification", _) => self.classification = whole()?,
            ("shared_memory_offset", _) => self.region_offset = whole()?,
            ("shared_memory_byte_size", _) => self.region_size = whole()?,
            ("shared_memory_region", Parameter::Text(text)) => self.region = Some(name(text)?),
            ("shared_memory_region", _) => return Err(wrong("a string")),
            ("triton_enable_empty_final_response", _) => {
                self.wants_empty_final = matches!(value, Parameter::Bool(true))
            }
            ("sequence_id", Parameter::Text(text)) => {
                self.details().sequence.id = SequenceId::Text(name(text)?).if_set()
            }
            ("sequence_id", _) => self.details().sequence.id = whole()?.and_then(|id| SequenceId::Number(id).if_set()),
            ("sequence_start", _) => self.details().sequence.is_start = switch()? == Some(true),
            ("sequence_end", _) => self.details().sequence.is_end = switch()? == Some(true),
            _ if key.starts_with("triton_") => {
                bail!(InvalidInput, "parameter keys starting with 'triton_' are reserved; rename {}", quote(key))
            }
            _ if self.details().parameters.len() == MOST_TENSORS => {
                return Err(super::too_many("parameters", MOST_TENSORS));
            }
            _ => _ = self.details().parameters.insert(key.into(), value.to_json()),
        }
        Ok(())
    }

    fn details(&mut self) -> &mut RequestDetails {
        self.details.get_or_insert_default()
    }

    fn span(&self) -> Result<Option<Span>> {
        match (&self.region, self.region_size, self.region_offset) {
            (Some(region), Some(size), offset) => {
                Ok(Some(Span { region: region.clone(), offset: offset.unwrap_or(0), size }))
            }
            (None, None, None) => Ok(None),
            _ => bail!(InvalidInput, "shared memory needs both 'shared_memory_region' and 'shared_memory_byte_size'"),
        }
    }
}

impl Infer {
    /// Looks for the id in a body whose decoding has ended in `error`, unless that had come to it.
    #[cold]
    pub fn find_id(&mut self, body: &Bytes, place: body_id::Place, error: &Error, charge: &mut Charge) {
        if self.id.is_empty() {
            self.id = body_id::find_text(body, place, error, charge).unwrap_or_default().into();
        }
    }

    /// Takes the request's parameters, once its id has been read.
    fn take_parameters(&mut self, parameters: Parameters, charge: &mut Charge) -> Result<()> {
        let narrow = |number: Option<u64>| number.unwrap_or(0).min(u32::MAX.into()) as u32;
        self.request.context.priority = narrow(parameters.priority);
        self.request.context.queue_micros = narrow(parameters.timeout);
        self.is_binary = parameters.binary_data_output == Some(true);
        self.wants_empty_final = parameters.wants_empty_final;
        if parameters.details.is_none() && self.id.is_empty() {
            return Ok(());
        }
        let details = RequestDetails { id: self.id.clone(), ..*parameters.details.unwrap_or_default() };
        charge.add(details::memory_of(&details.parameters))?;
        self.request.context.details = Some(Arc::new(details));
        Ok(())
    }

    /// Adds a feed with no data yet, and returns whether its data is in shared memory.
    fn add_input(
        &mut self,
        own_name: &str,
        datatype: &str,
        shape: SmallVec<[i64; 4]>,
        parameters: &Parameters,
    ) -> Result<bool> {
        let Some(dtype) = DType::from_kserve(datatype) else {
            let known = list(DType::of_kserve().map(DType::kserve_name));
            bail!(
                InvalidInput,
                "invalid datatype {} for input {}; the types are {known}",
                quote(datatype),
                quote(own_name)
            );
        };
        let data = if dtype == DType::String { Data::Strings(Vec::new()) } else { Data::Dense(Bytes::new()) };
        let name = name(own_name)?;
        let alias = Name::default();
        let lod = Lod::default();
        let span = parameters.span().map_err(|error| error.about(format_args!("input '{name}'")))?;
        self.shared_feeds.extend(span.clone().map(|span| (self.request.feeds.len(), span)));
        self.request.feeds.push(Feed { name, alias, dtype, shape, short_shape: false, data, lod });
        Ok(span.is_some())
    }

    fn add_output(&mut self, own_name: &str, parameters: &Parameters) -> Result<()> {
        let name = name(own_name)?;
        let span = parameters.span().map_err(|error| error.about(format_args!("output '{name}'")))?.map(Box::new);
        let options = OutputOptions {
            is_binary: parameters.binary_data == Some(true),
            classes: parameters.classification.unwrap_or(0) as usize,
            span,
        };
        if options.span.is_some() && (options.is_binary || options.classes > 0) {
            bail!(
                InvalidInput,
                "output '{name}' can't set both 'shared_memory_region' and 'binary_data' or 'classification'"
            );
        }
        self.request.fetches.push(name);
        self.output_options.push(options);
        Ok(())
    }
}

/// Gives `feed` its data from raw bytes.
pub fn fill(feed: &mut Feed, bytes: Bytes, charge: &mut Charge) -> Result<()> {
    if feed.dtype != DType::String {
        feed.data = Data::Dense(bytes);
        return Ok(());
    }
    let room = shape_from(&feed.shape).and_then(|shape| element_count(&shape)).unwrap_or(0);
    if room > MOST_STRINGS {
        return Err(super::too_many("strings in one input", MOST_STRINGS));
    }
    charge.add(room.min(bytes.len() / 4) * size_of::<Bytes>())?;
    feed.data =
        Data::unpack_strings(bytes, room).map_err(|error| error.about(format_args!("input '{}'", feed.name)))?;
    Ok(())
}
