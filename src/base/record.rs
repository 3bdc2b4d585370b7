//! Named values with no signature, which is what the ops of a pipeline pass on.

use bytes::Bytes;

use crate::base::{
    error::{Result, bail, error, quote},
    request::{Feed, Fetched},
    tensor::{DType, Data, Lod, Name, Shape, Tensor, shape_from},
};

const LOD: &str = ".lod";

#[derive(Clone, Debug)]
pub enum Value {
    /// Python's `str`, or its `bytes` if it is not UTF-8.
    Text(Bytes),
    Bytes(Bytes),
    /// Its offsets, if it has any, are a value of their own, `NAME.lod`.
    Tensor(Tensor),
    /// Made by one Python op for another. Nothing that a client sends becomes one.
    Pickled(Bytes),
}

#[derive(Clone, Debug, Default)]
pub struct Record(pub Vec<(Name, Value)>);

impl Value {
    /// A string is a scalar.
    pub fn to_tensor(&self) -> Result<Tensor> {
        match self {
            Self::Text(bytes) | Self::Bytes(bytes) => {
                Tensor::new(DType::String, Shape::new(), Data::Strings(vec![bytes.clone()]))
            }
            Self::Tensor(tensor) => Ok(tensor.clone()),
            Self::Pickled(_) => {
                Err(error!(Op, "it is no tensor; give a string, or numbers or strings in rows of equal length"))
            }
        }
    }
}

impl Record {
    /// One string, in whatever shape, is text.
    pub fn of_feeds(feeds: &[Feed]) -> Result<Self> {
        let mut record = Self::default();
        for feed in feeds {
            let name = feed.label();
            if record.get(name).is_some() {
                bail!(InvalidInput, "{} came twice; send it once", quote(name));
            }
            if let Data::Strings(strings) = &feed.data
                && let [text] = &strings[..]
            {
                record.0.push((name.into(), Value::Text(text.clone())));
                continue;
            }
            let shape = shape_from(&feed.shape).ok_or_else(|| error!(InvalidInput, "its shape has a negative size"));
            let tensor =
                shape.and_then(|shape| Tensor::new(feed.dtype, shape, feed.data.clone())?.with_lod(feed.lod.clone()));
            record.push(name.into(), tensor.map_err(|error| error.about(format_args!("tensor {}", quote(name))))?);
        }
        Ok(record)
    }

    /// Offsets go level after level, as Paddle's clients write them.
    pub fn push(&mut self, name: Name, mut tensor: Tensor) {
        let lod = tensor.take_lod();
        let offsets = (!lod.is_empty()).then(|| {
            let flat = lod.levels().concat();
            let offsets = Tensor::from_values(DType::I32, &[flat.len()], flat.iter().map(|&offset| offset as f64));
            (format!("{name}{LOD}").into(), Value::Tensor(offsets))
        });
        self.0.push((name, Value::Tensor(tensor)));
        self.0.extend(offsets);
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.iter().find(|entry| entry.0 == name).map(|entry| &entry.1)
    }

    /// The value that has the offsets of `name`.
    pub fn offsets(&self, name: &str) -> Option<&Value> {
        self.0.iter().find(|entry| entry.0.strip_suffix(LOD) == Some(name)).map(|entry| &entry.1)
    }

    /// Those that are not another's offsets.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.0
            .iter()
            .map(|entry| &entry.0)
            .filter(|name| name.strip_suffix(LOD).is_none_or(|own| self.get(own).is_none()))
    }

    /// As a response holds it.
    pub fn fetch(&self, name: &Name) -> Result<Fetched> {
        let tensor = self.get(name).expect("one of its names").to_tensor();
        let lod = self.offsets(name).map(|offsets| lod_of(&offsets.to_tensor()?)).transpose();
        let tensor = tensor.and_then(|tensor| tensor.with_lod(lod?.unwrap_or_default()));
        let tensor = tensor.map_err(|error| error!(Op, "the result {name:?} cannot be sent: {error}"))?;
        Ok(Fetched { name: name.clone(), alias: name.clone(), tensor })
    }
}

pub fn lod_of(offsets: &Tensor) -> Result<Lod> {
    if offsets.dtype() == DType::String || offsets.values().any(|offset| offset.fract() != 0.0) {
        bail!(InvalidInput, "its offsets must be whole numbers, such as [0, 2, 5]");
    }
    Lod::from_flat(offsets.values().map(|offset| offset as i64))
}
