//! Runs a scheduler: owns its queue and its runtime threads, and lets a caller wait for an answer.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{
    Scheduler,
    job::{Job, Payload, Receiver},
    policy::Policy,
    queue::Queue,
};
use crate::{
    base::{
        error::{Result, error},
        metrics::{ModelMetrics, Spent},
        spec::BatchSpec,
    },
    os::threads::JoinOnDrop,
};

/// A scheduler with its queue and threads. Dropping it joins the threads, so that must happen off the request path.
pub(super) struct Dispatcher<S: Scheduler> {
    pub scheduler: Arc<S>,
    pub queue: Arc<Queue<S::Payload>>,
    threads: Vec<JoinOnDrop>,
}

impl<S: Scheduler> Dispatcher<S> {
    /// Starts `slots` runtime threads, and a timer thread if any priority level has a timeout.
    pub fn start(
        scheduler: S,
        policy: Policy,
        spec: &BatchSpec,
        slots: usize,
        metrics: Arc<ModelMetrics>,
    ) -> Result<Self> {
        let queue = Arc::new(Queue::new(policy, spec, slots, metrics));
        let mut dispatcher = Self { scheduler: Arc::new(scheduler), queue, threads: Vec::new() };
        for slot in 0..slots {
            let scheduler = dispatcher.scheduler.clone();
            let queue = dispatcher.queue.clone();
            let serve = move || {
                let mut last_run = Duration::ZERO;
                while let Some((batch, permit)) = queue.next_batch(|a, b| scheduler.joins(a, b), last_run) {
                    last_run = scheduler.run(batch, slot, &permit);
                    permit.release_without_waking();
                }
            };
            dispatcher.threads.push(JoinOnDrop::spawn(&format!("runtime-{slot}"), serve)?);
        }
        if spec.levels.have_timeouts() {
            let queue = dispatcher.queue.clone();
            dispatcher.threads.push(JoinOnDrop::spawn("queue-timer", move || queue.watch_timeouts())?);
        }
        Ok(dispatcher)
    }
}

impl<S: Scheduler> Drop for Dispatcher<S> {
    fn drop(&mut self) {
        self.queue.close();
        self.threads.clear();
    }
}

/// A caller's handle on a queued job. Dropping it before the answer comes withdraws the job.
pub struct Pending<'a, P: Payload> {
    queue: &'a Queue<P>,
    job: Option<Arc<Job<P>>>,
}

impl<'a, P: Payload> Pending<'a, P> {
    pub fn new(queue: &'a Queue<P>, job: Arc<Job<P>>) -> Self {
        Self { queue, job: Some(job) }
    }

    pub fn is_answered(&self) -> bool {
        self.job.as_ref().is_some_and(|job| !job.is_wanted())
    }

    /// Waits for the answer, and records the time spent in the queue and in the engine.
    pub async fn answer(mut self, receiver: Receiver<P>, spent: &Spent) -> Result<P::Answer> {
        let answer = receiver
            .await
            .unwrap_or_else(|_| Err(error!(Internal, "the request was lost in the queue; please report this")));
        let job = self.job.take().expect("it is held until here");
        // A split request is answered early if one piece fails or it is rerun whole, so the rest must leave the queue.
        if job.is_partly_queued.load(Relaxed) {
            self.queue.remove(&job);
        }
        let time = job.since.elapsed();
        let waited = job.waited();
        self.queue.metrics.latency.record_time(time);
        answer.inspect(|_| {
            spent.queue_nanos.add_time(waited);
            spent.run_nanos.add_time(time.saturating_sub(waited));
        })
    }
}

impl<P: Payload> Drop for Pending<'_, P> {
    fn drop(&mut self) {
        self.job.iter().for_each(|job| self.queue.withdraw(job));
    }
}
