//! One loaded engine's queue and runtime threads.
//!
//! The contract: a request gets the answer that it would get alone, or an error that says why not.

use std::{
    ops::RangeInclusive,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Poll,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use super::{
    audit::Audit, executors::Executors, in_place::Crowd, job::Job, policy::Policy, queue::Queue, rows::Cut,
    runner::Runner,
};
use super::{
    examine::{self, TrialPlan},
    proof::Independence,
    sample::Outline,
};
use crate::{
    base::{
        error::{Error, Result, bail, error},
        metrics::{ModelMetrics, Spent},
        request::RequestContext,
        spec::BatchSpec,
        tensor::{Name, Signature, Tensor},
    },
    engine::Engine,
    os::threads,
};

/// The most batches that one request is split into, since each one's outputs are kept until the last has run.
const MOST_PIECES: usize = 1 << 19;

/// Dropping it waits for its threads, so that belongs off the request path.
pub struct Batcher {
    pub(super) shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    engine: Arc<dyn Engine>,
    /// Whether a shape that has measured quick may run on its caller's thread.
    may_run_in_place: bool,
    /// Whether such requests may wait for the others that their thread has ready, and merge with them.
    may_gather: bool,
    crowd: Crowd,
    /// Whether any request may run on a thread that is lent, since it would merge with no other anyway.
    may_borrow_threads: bool,
    /// The engine's signature, but with any number of rows where a fixed batch is filled and split.
    pub signature: Signature,
    /// Why no trial run could be made, if none could.
    pub untried: Option<Error>,
    pub padding_deviation: Option<f64>,
    pub independence: Independence,
}

pub(super) struct Shared {
    pub queue: Queue,
    pub runner: Runner,
    pub executors: Executors,
    policy: Policy,
    metrics: Arc<ModelMetrics>,
}

impl Batcher {
    pub fn start(
        model: &Name,
        engine: Arc<dyn Engine>,
        spec: &BatchSpec,
        trial_plan: TrialPlan,
        metrics: Arc<ModelMetrics>,
    ) -> Result<Self> {
        let traits = engine.traits();
        let mut signature = engine.signature().clone();
        let slots = 0..spec.threads * traits.lanes;
        let mut executors = slots.clone().map(|slot| engine.clone().executor(slot)).collect::<Result<Vec<_>>>()?;
        let warmups = if traits.is_on_gpu { trial_plan.warmups.clone() } else { Vec::new() };
        let findings = match traits.has_side_effects {
            false => examine::examine(spec, &signature, &mut *executors[0], trial_plan)?,
            true => examine::leave_alone(spec, &signature)?,
        };
        if let Some(trial) = findings.trial.as_ref().ok().filter(|_| traits.is_on_gpu) {
            let more = warmups.into_iter().skip(1).map(|inputs| findings.rows.fit(inputs));
            for inputs in [trial.clone()].into_iter().chain(more) {
                executors[1..].iter_mut().try_for_each(|executor| executor.run_whole(&inputs).map(drop))?;
            }
        }
        engine.fault().map_or(Ok(()), Err)?;
        let fixed = findings.rows.fixed.filter(|_| findings.unmerged.is_none());
        if fixed.is_some() {
            let batched = signature.inputs.iter_mut().zip(&findings.rows.shared).filter(|(_, shared)| !**shared);
            batched.filter_map(|(info, _)| info.limits.first_mut()).for_each(|rows| *rows = 1..=usize::MAX);
            let inputs = signature
                .inputs
                .iter_mut()
                .zip(&findings.rows.shared)
                .filter(|(_, shared)| !**shared)
                .map(|(info, _)| info);
            inputs.filter_map(|info| info.dims.as_mut()).for_each(|dims| dims[0] = None);
            for (info, cut) in
                signature.outputs.iter_mut().zip(&findings.rows.cuts).filter(|(_, cut)| **cut != Cut::Whole)
            {
                let axis = if let Cut::Along(axis) = cut { *axis } else { 0 };
                info.dims.iter_mut().filter_map(|dims| dims.get_mut(axis)).for_each(|size| *size = None);
            }
        }
        // A batch must stay within the rows that the engine takes, and so must the last piece of a split request.
        let (least_rows, most_rows) = findings.rows.range.clone().map_or((0, usize::MAX), RangeInclusive::into_inner);
        let overrun = spec.overrun && findings.rows.range.is_none();
        let policy = Policy {
            max_items: fixed.or(findings.probed_items).or(spec.max_items).unwrap_or(usize::MAX).min(most_rows),
            merge: spec.max_items.is_some() && !spec.alone,
            preferred: spec.preferred.clone(),
            split: spec.split && overrun == spec.overrun && least_rows <= 1,
            overrun,
            hard_limit: fixed.is_some(),
            delay: spec.delay,
        };
        if findings.unmerged.is_none() && findings.rows.range.is_some() && policy.splits_long_requests() {
            let batched = signature.inputs.iter_mut().zip(&findings.rows.shared).filter(|(_, shared)| !**shared);
            let limits =
                batched.filter(|(info, _)| info.lod_levels == 0).filter_map(|(info, _)| info.limits.first_mut());
            limits.for_each(|rows| *rows = *rows.start()..=usize::MAX);
        }
        let untried = findings.trial.as_ref().err().filter(|_| !traits.has_side_effects).cloned();
        let padding_deviation = findings.padding_deviation;
        let independence = findings.independence.clone();
        let outputs = || signature.outputs.iter().map(|info| info.name.clone()).collect();
        let audit = findings.probed_items.map(|_| Audit::new(outputs(), spec.is_rough));
        // Gathering must not be what fills a small queue, and only runtime threads audit.
        let may_gather =
            policy.merge && audit.is_none() && spec.levels.least_bound().min(spec.max_queue) / 4 >= policy.max_items;
        let shared = Arc::new(Shared {
            queue: Queue::new(policy.clone(), spec, executors.len(), metrics.clone()),
            runner: Runner::new(model.clone(), findings, audit, metrics.clone()),
            executors: Executors::new(executors, spec.threads),
            policy: policy.clone(),
            metrics,
        });
        let mut batcher = Self {
            shared,
            threads: Vec::new(),
            may_run_in_place: traits.time_follows_shape && spec.delay.is_zero(),
            may_gather,
            crowd: Crowd::default(),
            may_borrow_threads: !(traits.has_side_effects || traits.is_on_gpu || policy.merge),
            engine,
            signature,
            untried,
            padding_deviation,
            independence,
        };
        for slot in slots {
            let shared = batcher.shared.clone();
            batcher.threads.push(threads::spawn(&format!("runtime-{slot}"), move || shared.serve(slot))?);
        }
        if spec.levels.have_timeouts() {
            let shared = batcher.shared.clone();
            batcher.threads.push(threads::spawn("queue-timer", move || shared.queue.watch_timeouts())?);
        }
        Ok(batcher)
    }

    /// `inputs` are in the signature's order. Dropping the future takes the request out of the queue.
    pub async fn infer(&self, inputs: Vec<Tensor>, context: RequestContext, spent: &Spent) -> Result<Vec<Tensor>> {
        let Shared { queue, runner, policy, metrics, .. } = &*self.shared;
        let work = runner.classify(inputs);
        let since = Instant::now();
        // A run in place cannot be left at a deadline, so with one it has to be quick.
        let is_lent = self.may_borrow_threads && context.lends_thread && context.deadline.is_none();
        let may_stay = (is_lent || self.may_run_in_place)
            && context.deadline.is_none_or(|deadline| since < deadline)
            && runner.runs_as_is(&work)
            && work.items.is_none_or(|items| items <= policy.max_items)
            && (is_lent || runner.quick.contains(&work.inputs));
        let gathers =
            may_stay && self.may_gather && work.items.is_some() && (queue.len() > 0 || self.crowd.is_likely());
        if may_stay
            && !gathers
            && queue.len() == 0
            && let Some(turn) = queue.try_turn()
        {
            let mut executor = self.shared.executors.take(0, &turn);
            return runner.run_in_place(&mut **executor, &work, since, is_lent, spent);
        }
        if policy.splits_long_requests() && work.items.is_some_and(|items| items / policy.max_items > MOST_PIECES) {
            let rows = work.size();
            let size = policy.max_items;
            bail!(
                TooLarge,
                "{rows} rows are more than {MOST_PIECES} batches of {size}; send fewer, or raise `batch_infer_size`"
            );
        }
        let (job, answer) = Job::new(work, context, since);
        let lead = if gathers { queue.push_quietly(job.clone())? } else { queue.push(job.clone()).map(|()| None)? };
        let mut ticket = Ticket { queue, job: Some(job) };
        if let Some(_lead) = lead {
            let_others_go_first().await;
            let count = queue.len();
            let is_answered = ticket.job.as_ref().is_some_and(|job| !job.is_wanted());
            self.crowd.saw(count > 1 || is_answered);
            // Other threads may go on adding, and must not keep this one here.
            _ = (0..count).all(|_| queue.len() > 0 && self.shared.run_quick_batch());
        } else if gathers && queue.len() >= policy.max_items {
            self.shared.run_quick_batch();
        }
        let answer = answer
            .await
            .unwrap_or_else(|_| Err(error!(Internal, "the request was lost in the queue; please report this")));
        let job = ticket.job.take().expect("held until here");
        // A split request can be answered before all of it has run.
        if job.has_rest.load(Relaxed) {
            queue.remove(&job);
        }
        let time = since.elapsed();
        let waited = job.waited();
        metrics.latency.record_time(time);
        answer.inspect(|_| {
            spent.queue_nanos.add_time(waited);
            spent.run_nanos.add_time(time.saturating_sub(waited));
        })
    }

    /// Whether different requests share batches.
    pub fn merges(&self) -> bool {
        self.shared.policy.merge && self.unmerged().is_none()
    }

    /// Why requests run whole and alone, if they do.
    pub fn unmerged(&self) -> Option<&str> {
        self.shared.runner.unmerged.get().map(String::as_str)
    }

    /// How many live requests were run again alone; `None` if merging does not rest on such audits.
    pub fn audits(&self) -> Option<u64> {
        self.shared.runner.audit.as_ref().map(|audit| audit.count.load(Relaxed))
    }

    /// The only batch size that the engine takes, where requests are filled and split to it.
    pub fn fixed_batch(&self) -> Option<usize> {
        self.shared.policy.hard_limit.then_some(self.shared.policy.max_items)
    }

    pub fn engine(&self) -> &dyn Engine {
        &*self.engine
    }

    pub fn metrics(&self) -> &ModelMetrics {
        &self.shared.metrics
    }

    pub fn queued(&self) -> usize {
        self.shared.queue.len()
    }

    pub fn recent_shapes(&self) -> Vec<Outline> {
        self.shared.runner.recent.lock().iter().cloned().collect()
    }

    /// The most items in a merged batch.
    pub fn max_items(&self) -> usize {
        self.shared.policy.max_items
    }

    pub fn is_broken(&self) -> bool {
        self.shared.runner.broken.load(Relaxed) || self.fault().is_some()
    }

    pub fn fault(&self) -> Option<Error> {
        self.engine.fault()
    }

    /// Gives a broken engine another trial, since an unready server gets no requests to show that it has recovered.
    pub fn retry_if_broken(&self) {
        if self.is_broken()
            && self.shared.runner.has_trial()
            && let Some(turn) = self.shared.queue.try_turn()
        {
            self.shared.runner.passes_trial(&mut **self.shared.executors.take(0, &turn));
        }
    }
}

impl Shared {
    fn serve(&self, slot: usize) {
        let mut last_run = Duration::ZERO;
        while let Some((batch, turn)) = self.queue.next_batch(&self.runner.rows, last_run) {
            last_run = self.runner.run_batch(&mut self.executors.lease(slot, &turn), &batch);
            // A host's call ends only when its inputs are let go, so that must not wait for an audit.
            drop(batch);
            self.runner.audit(&mut self.executors.lease(slot, &turn));
            turn.end_quietly();
        }
    }

    /// On the caller's thread. Returns whether there was one.
    fn run_quick_batch(&self) -> bool {
        let quick = &self.runner.quick;
        let Some((batch, turn)) = self.queue.try_batch(&self.runner.rows, |job| quick.contains(&job.work.inputs))
        else {
            return false;
        };
        quick.held_caller_for(self.runner.run_batch(&mut self.executors.lease(0, &turn), &batch));
        true
    }
}

impl Drop for Batcher {
    fn drop(&mut self) {
        self.shared.queue.close();
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

/// Goes to the back of what this thread has ready, without a look at the network, which Tokio's own yield would take.
async fn let_others_go_first() {
    let mut has_waited = false;
    std::future::poll_fn(|cx| match std::mem::replace(&mut has_waited, true) {
        true => Poll::Ready(()),
        false => {
            cx.waker().wake_by_ref();
            Poll::Pending
        }
    })
    .await
}

/// Withdraws its job if the caller leaves before the answer.
struct Ticket<'a> {
    queue: &'a Queue,
    job: Option<Arc<Job>>,
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.job.iter().for_each(|job| self.queue.withdraw(job));
    }
}
