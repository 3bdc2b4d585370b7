//! The usual inference request over HTTP, by the [`Scanner`].

use bytes::Bytes;
use smallvec::SmallVec;

use super::{Infer, Parameters, Value};
use crate::{
    base::{
        request::{MOST_DIMENSIONS, MOST_TENSORS},
        tensor::{DType, Data},
    },
    codec::scanner::{Scanner, once},
};

/// `binary` is what follows the JSON, in `body`.
pub fn request(scanner: &mut Scanner, body: &Bytes, mut binary: &[u8]) -> Option<Infer> {
    let mut infer = Infer::default();
    let mut id = None;
    let mut own = None;
    let mut inputs = None;
    let mut outputs = None;
    scanner.object(|scanner, key| match key {
        "inputs" => once(&mut inputs, scanner.array(|scanner| input(scanner, &mut infer, body, &mut binary))),
        "outputs" => once(&mut outputs, scanner.array(|scanner| output(scanner, &mut infer))),
        "id" => once(&mut id, scanner.text().map(|id| infer.id = id.into())),
        "parameters" => once(&mut own, parameters(scanner).map(|own| infer.take_parameters(&own))),
        _ => None,
    })?;
    let count = infer.request.feeds.len().max(infer.output_options.len());
    (inputs.is_some() && binary.is_empty() && count <= MOST_TENSORS).then_some(infer)
}

fn input(scanner: &mut Scanner, infer: &mut Infer, body: &Bytes, binary: &mut &[u8]) -> Option<()> {
    let (mut name, mut datatype, mut shape, mut own, mut data) = Default::default();
    let mut sizes = SmallVec::new();
    scanner.object(|scanner, key| match key {
        "name" => once(&mut name, scanner.text()),
        "datatype" => once(&mut datatype, scanner.text()),
        "shape" => once(&mut shape, scanner.array(|scanner| scanner.integer().map(|size| sizes.push(size)))),
        "parameters" => once(&mut own, parameters(scanner)),
        "data" => {
            let dtype = DType::from_kserve(datatype?)?;
            let mut bytes = scanner.room();
            scanner.elements(dtype, MOST_DIMENSIONS, &mut bytes)?;
            once(&mut data, Some(bytes).filter(|bytes| !bytes.is_empty()))
        }
        _ => None,
    })?;
    let own = own.unwrap_or_default();
    shape.filter(|()| sizes.len() <= MOST_DIMENSIONS)?;
    let is_shared = infer.add_input(name?, datatype?, sizes, &own).ok()?;
    let feed = infer.request.feeds.last_mut().filter(|feed| feed.dtype != DType::String && !is_shared)?;
    feed.data = Data::Dense(match (data, own.binary_data_size) {
        (Some(bytes), None) => bytes.into(),
        (None, Some(size)) => body.slice_ref(binary.split_off(..size as usize)?),
        _ => return None,
    });
    Some(())
}

fn output(scanner: &mut Scanner, infer: &mut Infer) -> Option<()> {
    let (mut name, mut own) = (None, None);
    scanner.object(|scanner, key| match key {
        "name" => once(&mut name, scanner.text()),
        "parameters" => once(&mut own, parameters(scanner)),
        _ => None,
    })?;
    infer.add_output(name?, &own.unwrap_or_default()).ok()
}

fn parameters(scanner: &mut Scanner) -> Option<Parameters> {
    let mut all = Parameters::default();
    scanner.object(|scanner, key| {
        let value = match scanner.peek() {
            b'"' => Value::Text(scanner.text()?),
            b't' | b'f' => Value::Bool(scanner.boolean()?),
            _ => Value::Whole(scanner.integer()?.into()),
        };
        all.set(key, value).ok()
    })?;
    Some(all)
}
