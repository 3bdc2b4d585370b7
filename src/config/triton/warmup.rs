//! `model_warmup`.

use std::fs;

use bytes::Bytes;

use super::{model::Reader, tensors};
use crate::{
    error::{Error, Origin, Result, bail},
    proto::inference::model_warmup::{Input, input::InputDataType},
    request::MOST_STRINGS,
    spec::{InterfaceSpec, Warmup, WarmupInput},
    tensor::{DType, Data, element_count, shape_from},
};

const MOST_RUNS: u32 = 100_000;

impl Reader<'_> {
    pub fn warmups(&mut self, interface: &InterfaceSpec) -> Vec<Warmup> {
        let mut all = Vec::new();
        for (index, warmup) in self.config.model_warmup.clone().iter().enumerate() {
            let (place, mut inputs) = (self.place.nth("model_warmup", index), Vec::new());
            if warmup.count > MOST_RUNS {
                self.report.error(&place.at("count"), format!("`count` is over {MOST_RUNS}; lower it"));
            }
            // Triton wants these given too, but here they are always worked out.
            for (name, input) in
                warmup.inputs.iter().filter(|(name, _)| interface.made_inputs.iter().all(|made| made.name != **name))
            {
                let at = place.entry_at("inputs", name, warmup.inputs.len());
                let read = self
                    .warmup_input(name, input, &at)
                    .map_err(|error| at.locate(error.about(format_args!("`model_warmup` input {name:?}"))));
                inputs.extend(self.report.keep(read).flatten());
            }
            all.push(Warmup { inputs, rows: warmup.batch_size.max(1) as usize, count: warmup.count.max(1) as usize });
        }
        all
    }

    fn warmup_input(&mut self, name: &str, input: &Input, at: &Origin) -> Result<Option<WarmupInput>> {
        let sized = shape_from(&input.dims).and_then(|shape| Some((element_count(&shape)?, shape)));
        let (Some(dtype), Some((count, shape))) = (tensors::dtype(input.data_type()), sized) else {
            bail!(Config, "it needs a `data_type`, and `dims` with the real size of every dimension");
        };
        let mut made = WarmupInput {
            name: name.into(),
            dtype: Some(dtype),
            shape,
            strings: vec![Bytes::new()],
            ..WarmupInput::default()
        };
        match &input.input_data_type {
            Some(InputDataType::ZeroData(_)) => made.values = vec![0.0],
            Some(InputDataType::RandomData(_)) => {
                // Whole numbers stay 0 or 1, which every table of embeddings has.
                let mut random = fastrand::Rng::with_seed(1);
                made.values =
                    (0..1021).map(|_| if dtype.is_float() { random.f64() } else { random.f64().round() }).collect();
            }
            Some(InputDataType::InputDataFile(name)) => {
                let Some(file) = self.file("warmup", name, at) else { return Ok(None) };
                let mut bytes = Bytes::from(fs::read(&file).map_err(Error::file("read", &file))?);
                // As in Triton, a file may hold more than is needed.
                made.data = Some(if dtype == DType::String {
                    Data::unpack_strings(bytes, count.min(MOST_STRINGS))?
                } else {
                    bytes.truncate(count * dtype.size());
                    Data::Dense(bytes)
                });
            }
            None => bail!(Config, "it needs one of `zero_data`, `random_data` and `input_data_file`"),
        }
        Ok(Some(made))
    }
}
