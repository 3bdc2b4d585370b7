//! Runs one request of a host, from its admission until the memory that it borrowed is released.

use std::{pin::pin, sync::Arc, time::Instant};

use futures_util::future::{Either, OptionFuture, select};

use super::{BorrowedInputs, Latch, OpenRuntime};
use crate::{
    base::{
        error::{Error, Result, error},
        request::{Fetched, Request, Response},
        spec::DEFAULT_SERVICE,
        tensor::{DType, Name},
    },
    engine::cuda::{self, Device},
    graph::Service,
    os::waiting::BlockingExecutor,
    runtime::{Admission, Subject},
};

#[derive(Default)]
pub struct Call {
    /// The service to call, or `None` for the default.
    pub service: Option<Name>,
    pub request: Request,
    pub cancel: Option<Arc<Latch>>,
    pub borrowed: BorrowedInputs,
    /// The GPU that the outputs must be on, or `None` for the host.
    pub output_device: Option<&'static Device>,
}

impl Call {
    pub(super) fn admit(&self, open: &OpenRuntime) -> Result<Admission> {
        let runtime = &open.serving.runtime;
        let request = &self.request;
        runtime
            .admit(request.context.deadline)
            .inspect_err(|error| runtime.record_failure(error, Subject::of(&request.context, None)))
    }

    pub(super) fn run_blocking(&mut self, open: &OpenRuntime) -> Result<Response> {
        self.request.context.lends_thread = self.cancel.is_none();
        let admission = self.admit(open)?;
        let executor = BlockingExecutor::default();
        executor.block_on(pin!(self.run(open, &admission, |deadline| executor.sleep_until(deadline))))
    }

    pub(super) async fn run_as_task(&mut self, open: &OpenRuntime, admission: &Admission) -> Result<Response> {
        self.run(open, admission, |deadline| tokio::time::sleep_until(deadline.into())).await
    }

    async fn run<F: Future<Output = ()>>(
        &mut self,
        open: &OpenRuntime,
        admission: &Admission,
        sleep_until: impl FnOnce(Instant) -> F,
    ) -> Result<Response> {
        let Self { service, request, cancel, borrowed, output_device } = self;
        let mut outcome = if cancel.as_ref().is_some_and(|cancel| cancel.is_set()) {
            Err(cancelled())
        } else {
            let runtime = &open.serving.runtime;
            let routes = admission.routes.as_ref().expect("a host's call keeps its routes");
            let has_default = routes.default.is_some() || routes.spec.default_service.is_some();
            let service = match service.as_deref() {
                None if !has_default && open.serving.repository.is_none() => Err(error!(
                    NoService,
                    "there is no default model; load it, or name another as the request's service"
                )),
                title => runtime.service(routes, title.unwrap_or(DEFAULT_SERVICE)),
            };
            match service.and_then(|service| place_inputs(request, service, output_device.is_some()).map(|()| service))
            {
                Ok(service) => {
                    let work = pin!(runtime.infer_with_timer(admission, service, request, sleep_until));
                    match select(work, pin!(interruption(cancel.as_deref(), &open.cut_off))).await {
                        Either::Left((outcome, _)) => outcome,
                        Either::Right((error, _)) => Err(error),
                    }
                }
                Err(error) => {
                    runtime.record_failure(&error, Subject::of(&request.context, None));
                    Err(error)
                }
            }
        };
        if !borrowed.is_empty() {
            request.feeds.clear();
            std::mem::take(borrowed).wait_until_released(outcome.as_mut().ok()).await;
        }
        if let (Some(device), Ok(response)) = (output_device, &mut outcome) {
            place_outputs(response, device)?;
        }
        outcome
    }
}

/// Copies the inputs that are on a GPU to the host, unless the service reads them there.
fn place_inputs(request: &mut Request, service: &Service, prefers_device: bool) -> Result<()> {
    request.context.prefers_device = prefers_device && service.may_answer_on_device();
    request.feeds.iter_mut().filter(|_| !service.takes_device_inputs).try_for_each(|feed| feed.data.download())
}

/// Copies the outputs of numbers that are not on `device` there.
fn place_outputs(response: &mut Response, device: &'static Device) -> Result<()> {
    for Fetched { tensor, .. } in response.outputs.iter_mut().flat_map(|output| &mut output.tensors) {
        if tensor.dtype() != DType::String && tensor.on_device().is_none_or(|bytes| bytes.gpu() != device.id) {
            *tensor = cuda::copy_to_device(tensor, device)?;
        }
    }
    Ok(())
}

async fn interruption(cancel: Option<&Latch>, cut_off: &Latch) -> Error {
    tokio::select! {
        biased;
        Some(()) = OptionFuture::from(cancel.map(Latch::wait)) => cancelled(),
        () = cut_off.wait() => {
            error!(Unavailable, "the runtime closed before the request was answered; raise --shutdown_timeout_s")
        }
    }
}

fn cancelled() -> Error {
    error!(Cancelled, "the request was cancelled")
}
