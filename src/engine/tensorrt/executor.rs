//! One batch at a time through a context: gather into pinned memory, copy in, run, copy out.
//!
//! Copies have a stream of their own, tied to the context's by events, so they overlap the run of the thread's other executor.

use std::sync::Arc;

use super::Worker;
use crate::{
    base::{
        error::{Error, Result, bail, error},
        tensor::{Buffer, DType, Data, Gather, Shape, Tensor, element_count, shape_from},
    },
    engine::{
        Executor,
        cuda::{Device, Event, Mirror, Stream},
    },
};

pub struct PlanExecutor {
    inputs: Vec<Mirror>,
    outputs: Outputs,
    copies: Stream,
    event: Event,
    /// Whether the device may be using the buffers.
    is_busy: bool,
    worker: Arc<Worker>,
}

/// Where one run's outputs go. The shim asks for room as their sizes become known.
pub struct Outputs {
    each: Vec<Output>,
    /// Buffers that were outgrown during this run, which it may still be using.
    outgrown: Vec<Mirror>,
    device: &'static Device,
    failure: Option<Error>,
}

struct Output {
    dtype: DType,
    mirror: Mirror,
    shape: Option<Shape>,
}

impl Output {
    fn size(&self) -> Option<usize> {
        Some(element_count(self.shape.as_ref()?)? * self.dtype.size())
    }
}

impl Outputs {
    /// An address on the device, or 0 for none.
    pub(super) fn room(&mut self, output: usize, bytes: u64) -> u64 {
        let Some(Output { mirror, .. }) = self.each.get_mut(output) else { return 0 };
        let bytes = bytes as usize;
        let capacity = mirror.capacity();
        if bytes > capacity || capacity == 0 {
            self.outgrown.push(std::mem::replace(mirror, Mirror::new(self.device)));
            if let Err(error) = mirror.reserve(bytes.max(2 * capacity)) {
                self.failure = Some(error);
                return 0;
            }
        }
        mirror.address()
    }

    pub(super) fn shaped(&mut self, output: usize, shape: &[i64]) {
        self.each.get_mut(output).into_iter().for_each(|output| output.shape = shape_from(shape));
    }

    pub(super) fn room_for(&mut self, output: usize, shape: &[i64]) -> u64 {
        self.shaped(output, shape);
        self.each.get(output).and_then(Output::size).map_or(0, |size| self.room(output, size as u64))
    }
}

impl PlanExecutor {
    pub(super) fn new(worker: Arc<Worker>) -> Result<Self> {
        let device = worker.loaded.device;
        let signature = &worker.loaded.signature;
        let _pass = device.enter()?;
        let each =
            signature.outputs.iter().map(|info| Output { dtype: info.dtype, mirror: Mirror::new(device), shape: None });
        Ok(Self {
            inputs: signature.inputs.iter().map(|_| Mirror::new(device)).collect(),
            outputs: Outputs { each: each.collect(), outgrown: Vec::new(), device, failure: None },
            copies: Stream::new(device)?,
            event: Event::new(device)?,
            is_busy: false,
            worker,
        })
    }

    fn start(&mut self, inputs: &[Gather]) -> Result<()> {
        let Self { inputs: mirrors, outputs, copies, event, worker, .. } = self;
        let library = worker.loaded.library;
        for (input, mirror) in inputs.iter().zip(&mut *mirrors) {
            mirror.reserve(input.byte_len())?;
            input.write_to(&mut mirror.host());
            // SAFETY: `is_busy` keeps the buffers untouched until the stream has finished.
            unsafe { copies.upload(mirror, input.byte_len()) }?;
        }
        outputs.each.iter_mut().for_each(|output| output.shape = None);

        let mut context = worker.context.lock();
        for (index, (input, mirror)) in inputs.iter().zip(&*mirrors).enumerate() {
            context
                .0
                .pin_mut()
                .bind_input(index, input.shape(), mirror.address())
                .map_err(|cause| library.said(&cause))?;
        }
        worker.stream.follow(copies, event)?;
        // SAFETY: as above, since the copies' stream goes on only after the run.
        let enqueued = unsafe { context.0.pin_mut().enqueue(worker.stream.raw(), outputs) };
        outputs.failure.take().map_or_else(|| enqueued.map_err(|cause| library.said(&cause)), Err)?;
        copies.follow(&worker.stream, event)?;
        drop(context);

        for (output, info) in outputs.each.iter().zip(&worker.loaded.signature.outputs) {
            let size = output.size().filter(|&size| size <= output.mirror.capacity());
            let size =
                size.ok_or_else(|| error!(Engine, "{} gave no usable shape for the output {info}", library.name))?;
            // SAFETY: as above.
            unsafe { copies.download(&output.mirror, size) }?;
        }
        Ok(())
    }

    /// Whatever failed, the buffers are free again afterwards.
    fn recover(&mut self, error: Error) -> Error {
        self.is_busy = false;
        self.worker.loaded.device.recover(&[&self.worker.stream, &self.copies], error)
    }
}

impl Executor for PlanExecutor {
    fn run(&mut self, inputs: &[Gather]) -> Result<Vec<Tensor>> {
        let signature = &self.worker.loaded.signature;
        assert_eq!(inputs.len(), signature.inputs.len(), "one tensor for each input");
        if let Some((input, info)) =
            inputs.iter().zip(&signature.inputs).find(|(input, info)| !info.fits(input.shape()))
        {
            bail!(InvalidInput, "the plan takes {info}, but {:?} came", input.shape());
        }
        let _pass = self.worker.loaded.device.enter()?;
        if self.is_busy {
            // Only a panic leaves a run behind.
            self.recover(error!(Engine, "a run was abandoned"));
        }
        self.is_busy = true;
        self.start(inputs).and_then(|()| self.copies.finish(&mut self.event)).map_err(|error| self.recover(error))?;
        self.is_busy = false;
        self.outputs.outgrown.clear();
        // Copied, so that no answer holds on to pinned memory, of which there is little.
        let tensor = |output: &mut Output| {
            let size = output.size().unwrap_or_default();
            let mut bytes = Buffer::with_capacity(size);
            bytes.extend_from_slice(&output.mirror.host()[..size]);
            Tensor::new(output.dtype, output.shape.take().unwrap_or_default(), Data::Dense(bytes.freeze()))
        };
        self.outputs.each.iter_mut().map(tensor).collect()
    }
}
