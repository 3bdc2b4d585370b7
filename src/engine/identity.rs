//! An engine with no model: each output is an input. It shows what everything around an engine costs.

use std::{collections::VecDeque, sync::Arc, thread, time::Duration};

use super::{Engine, Executor, Traits};
use crate::base::{
    error::{Result, bail, list},
    spec::{InterfaceSpec, PortSpec},
    tensor::{Gather, Signature, Tensor, TensorInfo},
};

pub struct Identity {
    signature: Signature,
    /// For each output, its input.
    sources: Vec<usize>,
    delay: Duration,
}

impl Identity {
    /// `OUTPUTn` is `INPUTn` if there is one, and otherwise the input in the same position.
    pub fn new(interface: &InterfaceSpec, delay: Duration) -> Result<Self> {
        let info = |port: &PortSpec| match port.is_ragged {
            true => port.info_with(&[-1], false),
            false => port.info_with(port.engine_dims(), interface.max_batch > 0),
        };
        let mut inputs: Vec<TensorInfo> = interface.inputs.iter().map(info).collect();
        inputs.extend(interface.made_inputs.iter().map(|made| TensorInfo::new(&made.name, made.dtype, None)));
        let (mut outputs, mut sources) = (Vec::new(), Vec::new());
        for (position, port) in interface.outputs.iter().enumerate() {
            let namesake = port.name.replacen("OUTPUT", "INPUT", 1);
            let source = inputs.iter().position(|input| input.name == namesake).unwrap_or(position);
            let Some(input) = inputs.get(source) else {
                bail!(Config, "output {:?} has no input to repeat; the inputs are {}", port.name, list(&inputs));
            };
            outputs.push(TensorInfo { name: port.name.clone(), ..input.clone() });
            sources.push(source);
        }
        Ok(Self { signature: Signature { inputs, outputs }, sources, delay })
    }
}

impl Engine for Identity {
    fn describe(&self) -> String {
        "the identity backend".into()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn traits(&self) -> Traits {
        Traits { time_follows_shape: true, ..Traits::default() }
    }

    fn executor(self: Arc<Self>, _slot: usize) -> Result<Box<dyn Executor>> {
        Ok(Box::new(Repeater { engine: self, submitted: VecDeque::new() }))
    }
}

struct Repeater {
    engine: Arc<Identity>,
    submitted: VecDeque<Vec<Tensor>>,
}

impl Executor for Repeater {
    fn submit(&mut self, inputs: &[Gather]) -> Result<()> {
        self.submitted.push_back(self.engine.sources.iter().map(|&source| inputs[source].to_view()).collect());
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<Tensor>> {
        thread::sleep(self.engine.delay);
        Ok(self.submitted.pop_front().expect("a run is submitted before it is waited for"))
    }
}
