//! A request's way in: admission, its deadline, and the count of how it ended.

use std::{
    panic::AssertUnwindSafe,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use futures_util::FutureExt;

use super::{DEFAULT_SERVICE, Routes, Runtime};
use crate::{
    base::{
        error::{Error, Kind, Result, bail, error},
        request::{Request, Response},
    },
    graph::Service,
};

/// The service that a request is for.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// As [`Routes::service`] takes it.
    Titled(&'a str),
    /// In the routes of the request's admission.
    Found(&'a Service),
}

impl Runtime {
    /// Takes a place under `max_concurrency` and starts the clock, before a front end spends anything on decoding.
    pub fn admit(&self, deadline: Option<Instant>) -> Result<Admission> {
        let started = Instant::now();
        let routes = self.live_routes.routes.load_full();
        let place = routes.spec.max_concurrency.map(|most| Place::take(&self.in_progress, most)).transpose()?;
        let deadline = deadline.or_else(|| Some(started + routes.spec.default_timeout?));
        Ok(Admission { deadline, started, routes: Some(routes), place })
    }

    /// Dropping the future cancels the request. It needs a Tokio timer if there is a deadline.
    pub async fn infer(&self, admission: &Admission, target: Target<'_>, request: &mut Request) -> Result<Response> {
        self.infer_with_timer(admission, target, request, |deadline| tokio::time::sleep_until(deadline.into())).await
    }

    pub async fn infer_with_timer<F: Future<Output = ()>>(
        &self,
        admission: &Admission,
        target: Target<'_>,
        request: &mut Request,
        sleep_until: impl FnOnce(Instant) -> F,
    ) -> Result<Response> {
        let &Admission { deadline, started, ref routes, .. } = admission;
        let service = match target {
            Target::Titled(title) => {
                self.service(routes.as_ref().expect("kept until a service is found"), title).map(|service| &**service)
            }
            Target::Found(service) => Ok(service),
        };
        let service = service.inspect_err(|error| self.record_failure(error, request.context.log_id))?;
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
            None => Err(error!(
                DeadlineExceeded,
                "the deadline passed after {} ms here; allow more time, or add capacity",
                started.elapsed().as_millis()
            )),
        };
        let (Some(count), now) = (count, Instant::now()) else { return outcome };
        count.end(&outcome, now);
        match &outcome {
            Ok(response) => {
                self.metrics.successes.add(1);
                if response.is_from_cache {
                    self.metrics.cache_hits.add(1);
                }
            }
            Err(error) => self.record_failure(error, request.context.log_id),
        }
        self.metrics.nanos.add_time(now - started);
        outcome
    }

    /// As [`Routes::service`], but it also knows why a model did not load.
    pub fn service<'a>(&self, routes: &'a Routes, title: &str) -> Result<&'a Arc<Service>> {
        routes.service(title).map_err(|error| {
            let default = routes.spec.default_service.as_deref().filter(|_| title.ends_with(DEFAULT_SERVICE));
            let failure =
                self.load_states.get(default.unwrap_or(title)).failure.filter(|_| error.kind == Kind::NoService);
            failure.map_or(error, |failure| error!(Unavailable, "service {title:?} did not load: {}", failure.error))
        })
    }
}

/// A request that has been let in, with the model versions that it will get.
pub struct Admission {
    pub deadline: Option<Instant>,
    pub started: Instant,
    /// Whoever has found its service may take them out, so that the request keeps no other model from being freed.
    pub routes: Option<Arc<Routes>>,
    pub place: Option<Place>,
}

impl Admission {
    pub fn take_routes(&mut self) -> Arc<Routes> {
        self.routes.take().expect("taken once")
    }
}

/// One place under `max_concurrency`.
pub struct Place(Arc<AtomicUsize>);

impl Place {
    fn take(count: &Arc<AtomicUsize>, most: usize) -> Result<Self> {
        match count.fetch_update(Relaxed, Relaxed, |count| (count < most).then_some(count + 1)) {
            Ok(_) => Ok(Self(count.clone())),
            Err(_) => bail!(Overloaded, "{most} requests are in progress, which is --max_concurrency; retry shortly"),
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
