//! Runs one request of a host, from its admission until the memory that it borrowed is released.

use std::{pin::pin, sync::Arc, time::Instant};

use futures_util::future::{Either, OptionFuture, select};

use super::{BorrowedInputs, Latch, OpenRuntime};
use crate::{
    base::{
        error::{Error, Result, error},
        request::{Request, Response},
        tensor::Name,
    },
    os::waiting::BlockingExecutor,
    runtime::{Admission, DEFAULT_SERVICE},
};

#[derive(Default)]
pub struct Call {
    /// The service to call, or `None` for the default.
    pub service: Option<Name>,
    pub request: Request,
    pub cancel: Option<Arc<Latch>>,
    pub borrowed: BorrowedInputs,
}

impl Call {
    pub(super) fn admit(&self, open: &OpenRuntime) -> Result<Admission> {
        let runtime = &open.serving.runtime;
        let request = &self.request;
        runtime
            .admit(request.context.deadline)
            .inspect_err(|error| runtime.record_failure(error, request.context.log_id))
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
        let Self { service, request, cancel, borrowed } = self;
        let mut outcome = if cancel.as_ref().is_some_and(|cancel| cancel.is_set()) {
            Err(cancelled())
        } else {
            let runtime = &open.serving.runtime;
            let routes = admission.routes.as_ref().expect("a host's call keeps its routes");
            match runtime.service(routes, service.as_deref().unwrap_or(DEFAULT_SERVICE)) {
                Ok(service) => {
                    let work = pin!(runtime.infer_with_timer(admission, service, request, sleep_until));
                    match select(work, pin!(interruption(cancel.as_deref(), &open.cut_off))).await {
                        Either::Left((outcome, _)) => outcome,
                        Either::Right((error, _)) => Err(error),
                    }
                }
                Err(error) => {
                    runtime.record_failure(&error, request.context.log_id);
                    Err(error)
                }
            }
        };
        if !borrowed.is_empty() {
            request.feeds.clear();
            std::mem::take(borrowed).wait_until_released(outcome.as_mut().ok()).await;
        }
        outcome
    }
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
