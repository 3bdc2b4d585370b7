//! Schedules merged rows: joins the tensors of several requests into one run, and divides its outputs among them.
//!
//! A request gets the answer that it would get alone, or an error that says why not. Where `proof` and `probe` do not
//! allow merging, each request runs whole and alone.

mod audit;
pub mod drift;
mod executors;
mod in_place;
mod padding;
mod probe;
mod proof;
mod rows;
mod runner;
mod sample;
#[cfg(test)]
mod tests;
mod trial;

use std::{
    ops::RangeInclusive,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Poll,
    time::{Duration, Instant},
};

use self::{
    audit::Audit,
    executors::Executors,
    in_place::Arrivals,
    rows::{Cut, Rows, Work},
    runner::Runner,
    sample::InputShapes,
    trial::Findings,
};
pub use self::{
    proof::{Graph, Independence, may_join_rows},
    sample::{deviation, made_up_requests},
    trial::TrialPlan,
};
use super::{
    Scheduler,
    dispatcher::{Dispatcher, Pending},
    job::{Job, Piece},
    policy::Policy,
    queue::Permit,
    spans::{self, BatchFacts, Run},
};
use crate::{
    base::{
        error::{Error, Result, bail},
        metrics::{Closed, ModelMetrics, Spent},
        request::RequestContext,
        spec::BatchSpec,
        tensor::{Leeway, Name, Signature, Tensor, TensorInfo},
        trace::failure_of,
    },
    engine::{
        Engine,
        containment::{Stop, Supervisor},
    },
};

/// The most batches that one request is split into, since each one's outputs are kept until the last has run.
const MOST_PIECES: usize = 1 << 19;

struct MergedRows {
    runner: Runner,
    executors: Executors,
}

impl Scheduler for MergedRows {
    type Payload = Work;
    const IS_LIMITED: bool = true;

    fn joins(&self, first: &Work, other: &Work) -> bool {
        self.runner.rows.joins(first, other)
    }

    fn run(&self, batch: Vec<Piece<Work>>, slot: usize, permit: &Permit<Work>) -> Duration {
        let time = self.runner.run_batch(&mut self.executors.on_demand(slot, permit), &batch);
        // An embedding host's call ends only when its inputs are dropped, so drop them before the audit.
        drop(batch);
        self.runner.audit(&mut self.executors.on_demand(slot, permit));
        time
    }
}

/// The queue and the runtime threads of an [`Engine`].
pub struct Batcher {
    dispatcher: Dispatcher<MergedRows>,
    engine: Arc<dyn Engine>,
    /// Whether a shape that has measured fast may run on its caller's thread.
    may_run_in_place: bool,
    /// Whether a fast request may wait for the other ready tasks of its thread, and merge with their requests.
    may_coalesce: bool,
    arrivals: Arrivals,
    /// Whether even a slow request may run on a lent thread. It needs a CPU engine, no merging and no side effects.
    may_borrow_threads: bool,
    has_leeway: bool,
    /// The engine's signature, but with any number of rows where requests are filled or split.
    pub signature: Signature,
    /// The reason that no trial run could be made, or `None` if one was made.
    pub trial_error: Option<Error>,
    /// How far padding moved the probe's answer, as a share of its largest value.
    pub padding_deviation: Option<f64>,
    pub independence: Independence,
}

impl Batcher {
    /// Decides whether rows may merge, and warms the engine up. `stop` says when that is no longer needed.
    pub fn start(
        model: &Name,
        engine: Arc<dyn Engine>,
        spec: &BatchSpec,
        plan: TrialPlan,
        metrics: Arc<ModelMetrics>,
        supervisor: &Supervisor,
        stop: Stop,
    ) -> Result<Self> {
        let traits = engine.traits();
        let slots = spec.threads * traits.batches_in_flight;
        let mut executors = (0..slots).map(|slot| engine.clone().executor(slot)).collect::<Result<Vec<_>>>()?;
        let warmups = if traits.is_on_gpu { plan.warmups.clone() } else { Vec::new() };
        let findings = match traits.has_side_effects {
            false => trial::run(spec, engine.signature(), &mut *executors[0], plan, stop)?,
            true => trial::skip(spec, engine.signature())?,
        };
        if let Some(trial) = findings.trial.as_ref().ok().filter(|_| traits.is_on_gpu) {
            let more = warmups.into_iter().skip(1).map(|inputs| findings.rows.fit(inputs));
            for inputs in [trial.clone()].into_iter().chain(more) {
                executors[1..].iter_mut().try_for_each(|executor| executor.run_whole(&inputs).map(drop))?;
            }
        }
        engine.fault().map_or(Ok(()), Err)?;
        engine.end_trial()?;
        let traits = engine.traits();

        let policy = policy(spec, &findings);
        let mut signature = engine.signature().clone();
        if policy.hard_limit {
            open_fixed_batch(&mut signature, &findings.rows);
        }
        if findings.unmerged.is_none() && findings.rows.range.is_some() && policy.splits_long_requests() {
            let batched = signature.inputs.iter_mut().zip(&findings.rows.shared).filter(|(_, shared)| !**shared);
            let limits =
                batched.filter(|(info, _)| info.lod_levels == 0).filter_map(|(info, _)| info.limits.first_mut());
            limits.for_each(|rows| *rows = *rows.start()..=usize::MAX);
        }
        let outputs = || signature.outputs.iter().map(|info| info.name.clone()).collect();
        let audit = findings.probed_items.map(|_| Audit::new(outputs(), spec.is_low_precision));
        // Coalescing must not fill a small queue, and must not bypass audits, which only runtime threads run.
        let may_coalesce =
            policy.merge && audit.is_none() && spec.levels.least_bound().min(spec.max_queue) / 4 >= policy.max_items;
        Ok(Self {
            engine,
            may_run_in_place: traits.time_follows_shape && spec.delay.is_zero(),
            may_coalesce,
            arrivals: Arrivals::default(),
            may_borrow_threads: !(traits.has_side_effects || traits.is_on_gpu || policy.merge),
            has_leeway: signature.inputs.iter().any(|info| info.leeway != Leeway::None),
            signature,
            trial_error: findings.trial.as_ref().err().filter(|_| !traits.has_side_effects).cloned(),
            padding_deviation: findings.padding_deviation,
            independence: findings.independence.clone(),
            dispatcher: {
                let runner = Runner::new(model.clone(), findings, audit, supervisor.max_bytes(), metrics.clone());
                let scheduler = MergedRows { runner, executors: Executors::new(executors, spec.threads) };
                Dispatcher::new(scheduler, policy, spec, slots, metrics, &supervisor.spawner)
            },
        })
    }

    /// Runs one request, whose `inputs` are in the signature's order. Dropping the future takes it out of the queue.
    pub async fn infer(&self, inputs: Vec<Tensor>, context: &RequestContext, spent: &Spent) -> Result<Vec<Tensor>> {
        let MergedRows { runner, executors } = &*self.dispatcher.scheduler;
        let queue = &*self.dispatcher.queue;
        let policy = &queue.policy;
        let work = if self.has_leeway { self.classify_any_shape(inputs) } else { runner.classify(inputs) };
        if self.has_leeway
            && let Some(ready) = self.engine.prepare_for(&work.inputs)
        {
            ready.wait().await;
        }
        let since = Instant::now();
        // A run in place cannot be abandoned at a deadline, so a request with a deadline runs in place only if fast.
        let is_lent = self.may_borrow_threads && context.lends_thread && context.deadline.is_none();
        let may_stay = (is_lent || self.may_run_in_place)
            && context.deadline.is_none_or(|deadline| since < deadline)
            && runner.runs_as_is(&work)
            && work.items.is_none_or(|items| items <= policy.max_items)
            && (is_lent || runner.fast_shapes.contains(&work.inputs));
        let coalesces = may_stay
            && self.may_coalesce
            && work.items.is_some()
            && (queue.len() > 0 || self.arrivals.may_be_concurrent());
        if may_stay
            && !coalesces
            && queue.len() == 0
            && let Some(permit) = queue.try_permit()
        {
            let executor = &mut **executors.take(0, &permit);
            let (answer, time) = runner.run_in_place(executor, &work.inputs, work.size(), since, is_lent, spent);
            if let Some(parent) = &context.span {
                let failure = failure_of(&answer);
                let run = Run { start: since, end: since + time, requests: 1, rows: work.size(), failure };
                spans::queued_and_ran(parent, since, BatchFacts::new(1, Closed::InPlace.text()), run);
            }
            return answer;
        }
        if policy.splits_long_requests() && work.items.is_some_and(|items| items / policy.max_items > MOST_PIECES) {
            let rows = work.size();
            let size = policy.max_items;
            bail!(
                TooLarge,
                "{rows} rows are more than {MOST_PIECES} batches of {size}; send fewer, or raise `batch_infer_size`"
            );
        }
        let (job, receiver) = Job::new(work, context.clone(), since);
        let guard =
            if coalesces { queue.push_without_waking(job.clone())? } else { queue.push(job.clone()).map(|()| None)? };
        let pending = Pending::new(queue, job);
        if let Some(_guard) = guard {
            yield_to_ready_tasks().await;
            let count = queue.len();
            self.arrivals.record(count > 1 || pending.is_answered());
            // The loop is bounded, since other threads may keep adding requests.
            _ = (0..count).all(|_| queue.len() > 0 && self.run_batch_in_place());
        } else if coalesces && queue.len() >= policy.max_items {
            self.run_batch_in_place();
        }
        pending.answer(receiver, spent).await
    }

    /// Returns whether [`run_directly`](Self::run_directly) may be used.
    pub fn may_run_directly(&self) -> bool {
        self.may_borrow_threads && self.may_run_in_place
    }

    /// Runs inputs that have their declared shapes on this thread, and also returns the time from `since` to the end.
    /// It returns `None`, and does nothing, if they would have to wait, be filled or be split.
    #[inline]
    pub fn run_directly(
        &self,
        inputs: &[Tensor],
        since: Instant,
        spent: &Spent,
    ) -> Option<(Result<Vec<Tensor>>, Duration)> {
        let MergedRows { runner, executors } = &*self.dispatcher.scheduler;
        let queue = &*self.dispatcher.queue;
        let rows = inputs.iter().map(Tensor::rows).max()?.max(1);
        if rows > queue.policy.max_items || queue.len() > 0 || rows != inputs[0].rows().max(1) {
            return None;
        }
        if runner.rows.fixed.is_some_and(|size| inputs.iter().any(|input| input.rows() != size)) {
            return None;
        }
        let permit = queue.try_permit()?;
        Some(runner.run_in_place(&mut **executors.take(0, &permit), inputs, rows, since, true, spent))
    }

    /// Classifies inputs that may not have their declared shapes. What is known of rows holds only for those.
    fn classify_any_shape(&self, inputs: Vec<Tensor>) -> Work {
        let infos = &self.signature.inputs;
        let declared = |(input, info): (Tensor, &TensorInfo)| match info.flattened(input.shape()) {
            Some(shape) if input.lod().is_empty() => input.reshaped(shape).expect("it has as many elements"),
            _ => input,
        };
        let inputs: Vec<Tensor> = inputs.into_iter().zip(infos).map(declared).collect();
        let all_fit = inputs.iter().zip(infos).all(|(input, info)| info.fits(input.shape()));
        if all_fit { self.runner().classify(inputs) } else { Work::whole(inputs) }
    }

    /// Runs the next batch on the caller's thread if all its shapes are fast. Returns whether it did.
    fn run_batch_in_place(&self) -> bool {
        let MergedRows { runner, executors } = &*self.dispatcher.scheduler;
        let is_fast = |job: &Job<Work>| runner.fast_shapes.contains(&job.work.inputs);
        let Some((batch, permit)) = self.dispatcher.queue.try_batch(|a, b| runner.rows.joins(a, b), is_fast) else {
            return false;
        };
        runner.fast_shapes.record_stall(runner.run_batch(&mut executors.on_demand(0, &permit), &batch));
        true
    }

    fn runner(&self) -> &Runner {
        &self.dispatcher.scheduler.runner
    }

    /// Returns whether different requests share batches.
    pub fn merges(&self) -> bool {
        self.dispatcher.queue.policy.merge && self.unmerged().is_none()
    }

    /// Returns why requests run whole and alone, if they do.
    pub fn unmerged(&self) -> Option<&str> {
        self.runner().unmerged.get().map(String::as_str)
    }

    /// Returns how many live requests were run again alone, or `None` if merging does not rest on such audits.
    pub fn audits(&self) -> Option<u64> {
        self.runner().audit.as_ref().map(|audit| audit.count.load(Relaxed))
    }

    /// Returns the only batch size that the engine takes, if requests are filled and split to it.
    pub fn fixed_batch(&self) -> Option<usize> {
        self.dispatcher.queue.policy.hard_limit.then(|| self.max_items())
    }

    /// Returns the most items in a merged batch.
    pub fn max_items(&self) -> usize {
        self.dispatcher.queue.policy.max_items
    }

    pub fn engine(&self) -> &dyn Engine {
        &*self.engine
    }

    pub fn queued(&self) -> usize {
        self.dispatcher.queue.len()
    }

    pub fn stall(&self) -> Option<Duration> {
        self.dispatcher.stall()
    }

    pub fn recent_shapes(&self) -> Vec<InputShapes> {
        self.runner().recent.lock().iter().cloned().collect()
    }

    pub fn is_broken(&self) -> bool {
        self.runner().broken.load(Relaxed) || self.engine.fault().is_some()
    }

    /// Gives a broken engine another trial, since an unready server gets no requests to show that it has recovered.
    pub fn retry_if_broken(&self) {
        if self.is_broken()
            && self.runner().has_trial()
            && let Some(permit) = self.dispatcher.queue.try_permit()
        {
            self.runner().passes_trial(&mut **self.dispatcher.scheduler.executors.take(0, &permit));
        }
    }
}

fn policy(spec: &BatchSpec, findings: &Findings) -> Policy {
    let fixed = findings.rows.fixed.filter(|_| findings.unmerged.is_none());
    // A batch must stay within the rows that the engine takes, and so must the last piece of a split request.
    let (least_rows, most_rows) = findings.rows.range.clone().map_or((0, usize::MAX), RangeInclusive::into_inner);
    let overrun = spec.overrun && findings.rows.range.is_none();
    Policy {
        max_items: fixed.or(findings.probed_items).or(spec.max_items).unwrap_or(usize::MAX).min(most_rows),
        merge: spec.max_items.is_some() && !spec.alone,
        preferred: spec.preferred.clone(),
        split: spec.split && overrun == spec.overrun && least_rows <= 1,
        overrun,
        hard_limit: fixed.is_some(),
        delay: spec.delay,
        closes_at_other_shape: spec.closes_at_other_shape,
    }
}

/// Makes the row dimensions variable, for an engine whose fixed batch is reached by filling and splitting requests.
fn open_fixed_batch(signature: &mut Signature, rows: &Rows) {
    for (info, _) in signature.inputs.iter_mut().zip(&rows.shared).filter(|(_, shared)| !**shared) {
        info.limits.iter_mut().take(1).for_each(|rows| *rows = 1..=usize::MAX);
        info.dims.iter_mut().for_each(|dims| dims[0] = None);
    }
    for (info, cut) in signature.outputs.iter_mut().zip(&rows.cuts).filter(|(_, cut)| **cut != Cut::Whole) {
        let axis = if let Cut::Along(axis) = cut { *axis } else { 0 };
        info.dims.iter_mut().filter_map(|dims| dims.get_mut(axis)).for_each(|size| *size = None);
    }
}

/// Moves the task behind this thread's other ready tasks. Tokio's `yield_now` is slower, as it also polls the network.
async fn yield_to_ready_tasks() {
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
