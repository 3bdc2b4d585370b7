//! One request of a host, from admission to the return of its memory.

use std::{pin::pin, sync::Arc, time::Instant};

use futures_util::future::{Either, OptionFuture, select};

use super::{Flag, Loans, Open};
use crate::{
    base::{
        error::{Error, Result, error},
        request::{Request, Response},
        tensor::Name,
    },
    os::waiting::Alarm,
    runtime::{Admission, DEFAULT_SERVICE},
};

#[derive(Default)]
pub struct Call {
    /// `None` for the default.
    pub service: Option<Name>,
    pub request: Request,
    pub cancel: Option<Arc<Flag>>,
    pub loans: Loans,
}

impl Call {
    pub(super) fn admit(&self, open: &Open) -> Result<Admission> {
        let runtime = &open.serving.runtime;
        let request = &self.request;
        runtime
            .admit(request.context.deadline)
            .inspect_err(|error| runtime.record_failure(error, request.context.log_id))
    }

    pub(super) fn run_here(&mut self, open: &Open) -> Result<Response> {
        self.request.context.lends_thread = self.cancel.is_none();
        let admission = self.admit(open)?;
        let alarm = Alarm::default();
        alarm.block_on(pin!(self.run(open, &admission, |deadline| alarm.sleep_until(deadline))))
    }

    pub(super) async fn run_as_task(&mut self, open: &Open, admission: &Admission) -> Result<Response> {
        self.run(open, admission, |deadline| tokio::time::sleep_until(deadline.into())).await
    }

    async fn run<F: Future<Output = ()>>(
        &mut self,
        open: &Open,
        admission: &Admission,
        sleep_until: impl FnOnce(Instant) -> F,
    ) -> Result<Response> {
        let Self { service, request, cancel, loans } = self;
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
        if !loans.is_empty() {
            request.feeds.clear();
            std::mem::take(loans).settle(outcome.as_mut().ok()).await;
        }
        outcome
    }
}

async fn interruption(cancel: Option<&Flag>, cut_off: &Flag) -> Error {
    tokio::select! {
        biased;
        Some(()) = OptionFuture::from(cancel.map(Flag::wait)) => cancelled(),
        () = cut_off.wait() => {
            error!(Unavailable, "the runtime closed before the request was answered; raise --shutdown_timeout_s")
        }
    }
}

fn cancelled() -> Error {
    error!(Cancelled, "the request was cancelled")
}
