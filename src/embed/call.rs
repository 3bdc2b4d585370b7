//! One request of a host, from admission to the return of its memory.

use std::{future::pending, sync::Arc, time::Instant};

use super::{Flag, Loans, Open, waiting::Alarm};
use crate::{
    error::{Error, Result, error},
    request::{Request, Response},
    runtime::DEFAULT_SERVICE,
    tensor::Name,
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
    pub(super) fn run_here(mut self, open: &Open) -> Result<Response> {
        self.request.urgency.lends_thread = self.cancel.is_none();
        let alarm = Alarm::default();
        alarm.block_on(self.run(open, |deadline| alarm.sleep_until(deadline)))
    }

    pub(super) async fn run_as_task(self, open: &Open) -> Result<Response> {
        self.run(open, |deadline| tokio::time::sleep_until(deadline.into())).await
    }

    async fn run<F: Future<Output = ()>>(
        self,
        open: &Open,
        sleep_until: impl FnOnce(Instant) -> F,
    ) -> Result<Response> {
        let (Self { service, request, cancel, loans }, runtime) = (self, &open.runtime);
        let work = async {
            if cancel.as_ref().is_some_and(|cancel| cancel.is_set()) {
                drop(request);
                return Err(cancelled());
            }
            let admission = runtime
                .admit(request.urgency.deadline)
                .inspect_err(|error| runtime.record_failure(error, request.log_id))?;
            runtime
                .infer_with_timer(&admission, service.as_deref().unwrap_or(DEFAULT_SERVICE), request, sleep_until)
                .await
        };
        let cancellation = async {
            match &cancel {
                Some(cancel) => cancel.wait().await,
                None => pending().await,
            }
        };
        let mut outcome = tokio::select! {
            biased;
            outcome = work => outcome,
            () = cancellation => Err(cancelled()),
            () = open.cut_off.wait() => {
                Err(error!(Unavailable, "the runtime closed before the request was answered; raise --shutdown_timeout_s"))
            }
        };
        loans.settle(outcome.as_mut().ok()).await;
        outcome
    }
}

fn cancelled() -> Error {
    error!(Cancelled, "the request was cancelled")
}
