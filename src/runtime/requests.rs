//! Admits a request, enforces its deadline, and counts how it ended.

use std::{
    panic::AssertUnwindSafe,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Poll, ready},
    time::Instant,
};

use futures_util::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
};

use super::{Routes, Runtime, Subject};
use crate::{
    base::{
        error::{Error, Kind, Result, bail, error},
        request::{Part, Request, Response},
        spec::DEFAULT_SERVICE,
        tensor::Tensor,
    },
    graph::{Service, direct::Direct, stream::until_last},
};

impl Runtime {
    /// Counts a request against `max_concurrency` and starts the clock, before a front end spends anything on decoding.
    pub fn admit(&self, deadline: Option<Instant>) -> Result<Admission> {
        let started = Instant::now();
        let routes = self.live_routes.routes.load_full();
        let permit =
            routes.spec.max_concurrency.map(|most| ConcurrencyPermit::take(&self.in_progress, most)).transpose()?;
        let deadline = deadline.or_else(|| Some(started + routes.spec.default_timeout?));
        Ok(Admission { deadline, started, routes: Some(routes), permit })
    }

    /// Runs a request and counts how it ended. Dropping the future cancels it. A deadline needs a Tokio timer.
    pub async fn infer(&self, admission: &Admission, service: &Service, request: &mut Request) -> Result<Response> {
        self.infer_with_timer(admission, service, request, |deadline| tokio::time::sleep_until(deadline.into())).await
    }

    /// Does what [`infer`](Self::infer) does, with the caller's own way to wait for the deadline.
    pub async fn infer_with_timer<F: Future<Output = ()>>(
        &self,
        admission: &Admission,
        service: &Service,
        request: &mut Request,
        sleep_until: impl FnOnce(Instant) -> F,
    ) -> Result<Response> {
        let &Admission { deadline, started, .. } = admission;
        let count = (!request.debug).then(|| service.count(started));
        request.context.deadline = deadline;
        let work = pin!(service.answer(request));
        let work = AssertUnwindSafe(work).catch_unwind();
        let outcome = match deadline {
            Some(deadline) if deadline <= Instant::now() => None,
            Some(deadline) => tokio::select! {
                biased;
                outcome = work => Some(outcome),
                () = sleep_until(deadline) => None,
            },
            None => Some(work.await),
        };
        let outcome = match outcome {
            Some(outcome) => outcome.unwrap_or_else(|panic| Err(Error::from_panic(panic))),
            None => Err(too_late(started)),
        };
        let Some(count) = count else { return outcome };
        let now = Instant::now();
        count.end(&outcome, now);
        match &outcome {
            Ok(response) => {
                self.metrics.count_success(now - started);
                if response.is_from_cache {
                    self.metrics.cache_hits.add(1);
                }
            }
            Err(error) => self.record_failure(error, Subject::of(&request.context, Some(service))),
        }
        self.metrics.nanos.add_time(now - started);
        outcome
    }

    /// Does what [`infer`](Self::infer) does, for a request that may get any number of answers.
    pub fn infer_in_parts<'a>(
        &'a self,
        admission: &Admission,
        service: &'a Service,
        request: &'a mut Request,
    ) -> BoxStream<'a, Part<Response>> {
        let &Admission { deadline, started, .. } = admission;
        request.context.deadline = deadline;
        let context = request.context.clone();
        let mut parts = AssertUnwindSafe(service.answers(request)).catch_unwind();
        let mut timer = deadline.map(|deadline| Box::pin(tokio::time::sleep_until(deadline.into())));
        let timed = stream::poll_fn(move |cx| match timer.as_mut().map(|timer| timer.poll_unpin(cx)) {
            Some(Poll::Ready(())) => Poll::Ready(Some(Part::last(Err(too_late(started))))),
            _ => parts
                .poll_next_unpin(cx)
                .map(|next| Some(next?.unwrap_or_else(|panic| Part::last(Err(Error::from_panic(panic)))))),
        });
        let mut parts = service.count(started).of_stream(until_last(timed.boxed()));
        let mut has_failed = false;
        let counted = stream::poll_fn(move |cx| {
            let next = ready!(parts.poll_next_unpin(cx));
            if let Some(Part { outcome: Err(error), .. }) = next.as_ref().filter(|_| !has_failed) {
                has_failed = true;
                self.record_failure(error, Subject::of(&context, Some(service)));
            }
            if next.as_ref().is_none_or(|part| part.is_last) {
                if !has_failed {
                    self.metrics.count_success(started.elapsed());
                }
                self.metrics.nanos.add_time(started.elapsed());
            }
            Poll::Ready(next)
        });
        until_last(counted.boxed())
    }

    /// Admits a request for a service that can be called directly, or for the default one, and gives that to `call`.
    /// It returns `None`, and counts nothing, if the request must go the usual way. So does `call`.
    #[inline]
    pub fn admit_direct<T>(&self, title: Option<&str>, call: impl FnOnce(&Direct) -> Option<T>) -> Option<T> {
        let routes = self.live_routes.load();
        let service = match title {
            Some(title) => routes.service(title).ok()?,
            None => routes.default.as_ref()?,
        };
        let direct = service.direct().filter(|_| routes.spec.default_timeout.is_none())?;
        let _permit = match routes.spec.max_concurrency {
            Some(most) => Some(ConcurrencyPermit::take(&self.in_progress, most).ok()?),
            None => None,
        };
        call(&direct)
    }

    /// Does what [`Direct::run`] does, and counts how the request ended.
    #[inline]
    pub fn infer_direct(&self, direct: &Direct, inputs: &[Tensor], log_id: u64) -> Option<Result<Vec<Tensor>>> {
        let (outcome, time) = direct.run(inputs)?;
        match &outcome {
            Ok(_) => self.metrics.count_success(time),
            Err(error) => {
                self.record_failure(error, Subject { log_id, ..Subject::default() }.in_service(direct.service))
            }
        }
        self.metrics.nanos.add_time(time);
        Some(outcome)
    }

    /// Finds a service as [`Routes::service`] does. If its model failed to load, the error says why.
    pub fn service<'a>(&self, routes: &'a Routes, title: &str) -> Result<&'a Arc<Service>> {
        routes.service(title).map_err(|error| {
            let default = routes.spec.default_service.as_deref().filter(|_| title.ends_with(DEFAULT_SERVICE));
            let failure =
                self.load_states.get(default.unwrap_or(title)).failure.filter(|_| error.kind == Kind::NoService);
            failure.map_or(error, |failure| error!(Unavailable, "service {title:?} did not load: {}", failure.error))
        })
    }
}

fn too_late(started: Instant) -> Error {
    let millis = started.elapsed().as_millis();
    error!(DeadlineExceeded, "the deadline passed after {millis} ms here; allow more time, or add capacity")
}

/// An admitted request, with the model versions that it will use.
pub struct Admission {
    pub deadline: Option<Instant>,
    pub started: Instant,
    /// The routes at admission. Drop them once the service is found, so that the request keeps no other model alive.
    pub routes: Option<Arc<Routes>>,
    pub permit: Option<ConcurrencyPermit>,
}

/// A guard that counts one request against `max_concurrency` until it is dropped.
pub struct ConcurrencyPermit(Arc<AtomicUsize>);

impl ConcurrencyPermit {
    fn take(count: &Arc<AtomicUsize>, most: usize) -> Result<Self> {
        match count.fetch_update(Relaxed, Relaxed, |count| (count < most).then_some(count + 1)) {
            Ok(_) => Ok(Self(count.clone())),
            Err(_) => bail!(Overloaded, "the requests in progress are at --max_concurrency of {most}; retry shortly"),
        }
    }
}

impl Drop for ConcurrencyPermit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
