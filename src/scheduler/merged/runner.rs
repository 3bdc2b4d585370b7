//! Runs batches so that each request gets what it would get alone, even when the batch fails.

use std::{
    collections::VecDeque,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{
    audit::Audit,
    in_place::FastShapes,
    rows::{Rows, Work},
    sample::InputShapes,
    trial::Findings,
};
use crate::{
    base::{
        error::{Error, Kind, Result, catch_panic, error},
        metrics::{Closed, ModelMetrics, Spent},
        tensor::{Name, Tensor},
        trace::failure_of,
    },
    engine::{Executor, preferring_device, stopping},
    scheduler::{
        dispatcher::UNUSUAL,
        job::{Piece, trace_run},
        spans::Run,
    },
};

/// After this many failures in a row, the engine itself is tested on its trial input.
const SUSPICIOUS_FAILURES: u32 = 3;
/// A batch that one of its callers has left is not stopped before this time, since most are about to end anyway.
const SHORTEST_RUNAWAY: Duration = Duration::from_secs(1);
const RECENT_SHAPES: usize = 4;
/// A request in more pieces than this is not audited, since running it whole could take too much memory.
const MOST_AUDITED_PIECES: usize = 4;

pub struct Runner {
    pub rows: Rows,
    pub fast_shapes: FastShapes,
    /// The reason that requests run whole and alone, if they do. It can be set while serving, but never cleared.
    pub unmerged: OnceLock<String>,
    /// Whether the engine has failed on its trial input. Any success clears it.
    pub broken: AtomicBool,
    pub recent: Mutex<VecDeque<InputShapes>>,
    /// The auditor of live batches, which exists only if merging rests on the probe alone.
    pub audit: Option<Audit>,
    trial: Option<Vec<Tensor>>,
    failures: AtomicU32,
    max_engine_bytes: usize,
    model: Name,
    metrics: Arc<ModelMetrics>,
}

impl Runner {
    pub fn new(
        model: Name,
        findings: Findings,
        audit: Option<Audit>,
        max_engine_bytes: usize,
        metrics: Arc<ModelMetrics>,
    ) -> Self {
        Self {
            rows: findings.rows,
            fast_shapes: FastShapes::default(),
            unmerged: findings.unmerged.map_or_else(OnceLock::new, OnceLock::from),
            broken: AtomicBool::new(false),
            recent: Mutex::default(),
            audit,
            trial: findings.trial.ok(),
            failures: AtomicU32::new(0),
            max_engine_bytes,
            model,
            metrics,
        }
    }

    pub fn has_trial(&self) -> bool {
        self.trial.is_some()
    }

    pub fn classify(&self, inputs: Vec<Tensor>) -> Work {
        if self.unmerged.get().is_some() { Work::whole(inputs) } else { self.rows.classify(inputs) }
    }

    /// Returns whether the engine takes `work` without filling or splitting.
    pub fn runs_as_is(&self, work: &Work) -> bool {
        work.items.is_none() || self.rows.fixed.is_none_or(|size| work.items == Some(size))
    }

    /// Runs one request of `size` items on the caller's thread, and also returns the time from `since` to the end. If
    /// the thread `is_lent`, a slow run does not count against the shape.
    #[inline]
    pub fn run_in_place(
        &self,
        executor: &mut dyn Executor,
        inputs: &[Tensor],
        size: usize,
        since: Instant,
        is_lent: bool,
        spent: &Spent,
    ) -> (Result<Vec<Tensor>>, Duration) {
        self.metrics.closed.count(Closed::InPlace);
        self.metrics.queue_time.record(0);
        self.metrics.batch_size.record(size as u64);
        let answer = catch_panic(|| executor.run_whole(inputs));
        let time = since.elapsed();
        self.metrics.record_end(time, answer.as_ref().err());
        if !is_lent {
            self.fast_shapes.measured_in_place(inputs, time);
        }
        if answer.is_ok() {
            self.succeeded(size, time);
            spent.add_run(time);
        }
        (answer.map_err(|error| self.diagnose(executor, error, 1)), time)
    }

    /// Runs a batch and answers each job, or stores a split job's partial answer. Returns how long that took.
    pub fn run_batch(&self, executor: &mut dyn Executor, batch: &[Piece<Work>]) -> Duration {
        let started = Instant::now();
        let outcome = catch_panic(|| {
            let slices: SmallVec<[Option<Work>; 1]> =
                batch.iter().map(|piece| piece.items.clone().map(|items| piece.job.work.slice(items))).collect();
            let parts: SmallVec<[Part; 8]> = batch
                .iter()
                .zip(&slices)
                .map(|(piece, slice)| Part { piece, work: slice.as_ref().unwrap_or(&piece.job.work) })
                .collect();
            self.metrics.batch_size.record(parts.iter().map(|part| part.work.size() as u64).sum());
            if let Err(error) = self.attempt(executor, &parts) {
                let error = self.diagnose(executor, error, parts.len());
                self.bisect(executor, &parts, error);
            }
            Ok(())
        });
        if let Err(panic) = outcome {
            batch.iter().for_each(|piece| piece.job.finish(Err(panic.clone())));
        }
        started.elapsed()
    }

    /// Halves `parts`, which failed together, until each error is traced to one part. That takes at most two runs each.
    fn bisect(&self, executor: &mut dyn Executor, parts: &[Part], error: Error) {
        if parts.len() == 1 || error.kind == Kind::EngineBroken {
            return parts.iter().for_each(|part| part.piece.job.finish(Err(error.clone())));
        }
        let (front, back) = parts.split_at(parts.len() / 2);
        for half in [front, back] {
            let now = Instant::now();
            let wanted: Vec<Part> = half.iter().filter(|part| part.piece.job.is_live(now)).copied().collect();
            if !wanted.is_empty() {
                self.metrics.reruns.add(1);
                if let Err(error) = self.attempt(executor, &wanted) {
                    self.bisect(executor, &wanted, error);
                }
            }
        }
    }

    /// Runs `parts` as one batch. On success it delivers every part's answer, and on failure none.
    fn attempt(&self, executor: &mut dyn Executor, parts: &[Part]) -> Result<()> {
        // Parts that were queued before merging stopped must now run whole too.
        if self.unmerged.get().is_some() && parts[0].work.items.is_some() {
            self.run_each_whole(executor, parts);
            return Ok(());
        }
        let started = Instant::now();
        let stop = || self.should_stop(parts, started);
        let answers = catch_panic(|| {
            let mut plain = stopping(executor, &stop);
            let mut on_device;
            let executor: &mut dyn Executor = if parts.iter().all(|part| part.prefers_device()) {
                on_device = preferring_device(&mut plain);
                &mut on_device
            } else {
                &mut plain
            };
            match parts {
                [only] if only.piece.items.is_none() && self.runs_as_is(only.work) => {
                    Ok(Some(vec![executor.run_whole(&only.work.inputs)?]))
                }
                _ => self.rows.run(executor, &parts.iter().map(|part| part.work).collect::<SmallVec<[_; 8]>>()),
            }
        });
        trace_run(parts.iter().map(|part| part.piece), || {
            let rows = parts.iter().map(|part| part.work.size()).sum();
            Run { start: started, end: Instant::now(), requests: parts.len(), rows, failure: failure_of(&answers) }
        });
        let answers = answers.inspect_err(|error| self.metrics.count_if_stopped(error.kind))?;
        let time = started.elapsed();
        self.succeeded(parts.iter().map(|part| part.work.size()).sum(), time);
        let Some(answers) = answers else {
            if self.rows.is_ordinary(parts[0].work) {
                self.stop_merging("an output's size did not follow the rows of a batch".into());
            }
            self.run_each_whole(executor, parts);
            return Ok(());
        };
        self.record_shapes(parts);
        if let Some(audit) = self.audit.as_ref().filter(|_| parts.len() > 1) {
            let member = fastrand::usize(..parts.len());
            // A padded request is not audited, since padding may change its answer and the config accepts that.
            if !parts.iter().any(|other| self.rows.pads(parts[member].work, other.work)) {
                audit.offer(parts[member].work, &answers[member], time);
            }
        }
        for (part, outputs) in parts.iter().zip(answers) {
            let job = &part.piece.job;
            let Some(items) = part.piece.items.clone() else {
                self.fast_shapes.measured(&job.work.inputs, time, parts.len() == 1);
                job.finish(Ok(outputs));
                continue;
            };
            // The pieces' outputs are all kept until the last has run, and are then copied into one.
            let bytes: usize = outputs.iter().map(|output| Tensor::OVERHEAD + output.data().memory()).sum();
            if job.kept_bytes.fetch_add(bytes, Relaxed) + bytes > self.max_engine_bytes / 2 {
                job.finish(Err(error!(
                    TooLarge,
                    "the outputs take more than half of --max_engine_bytes, {}; send fewer rows, or raise that flag",
                    self.max_engine_bytes
                )));
            } else if let Some(pieces) = job.collect(items, outputs) {
                match self.rows.rejoin(&pieces.iter().map(Vec::as_slice).collect::<Vec<_>>()) {
                    Some(outputs) => {
                        self.offer_split(&job.work, &outputs, pieces.len(), time);
                        job.finish(Ok(outputs));
                    }
                    None => {
                        if self.rows.is_ordinary(part.work) {
                            self.stop_merging("the outputs of a split request had unlike shapes".into());
                        }
                        self.run_each_whole(executor, &[*part]);
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns whether a run should end: if all its callers have left, or if it is unusually long and one has, which
    /// may be the one whose values keep it going. The others then run again without that one.
    fn should_stop(&self, parts: &[Part], started: Instant) -> bool {
        let live = parts.iter().filter(|part| part.piece.job.is_awaited()).count();
        let mean = self.metrics.runs.mean();
        live == 0 || (live < parts.len() && !mean.is_zero() && started.elapsed() > SHORTEST_RUNAWAY.max(mean * UNUSUAL))
    }

    /// Offers a split request for auditing, if the engine can take it whole. `time` is the run time of its last piece.
    fn offer_split(&self, work: &Work, answer: &[Tensor], pieces: usize, time: Duration) {
        let is_fit = pieces <= MOST_AUDITED_PIECES && work.size() <= self.rows.most() && self.rows.crops.is_empty();
        if let Some(audit) = self.audit.as_ref().filter(|_| is_fit) {
            audit.offer(work, answer, time * pieces as u32);
        }
    }

    /// Runs a pending audit, and stops merging if it fails. A runtime thread calls this after a batch is answered.
    pub fn audit(&self, executor: &mut dyn Executor) {
        if let Some(reason) = self.audit.as_ref().and_then(|audit| audit.run(&self.rows, executor)) {
            self.stop_merging(reason);
        }
    }

    fn stop_merging(&self, reason: String) {
        if self.unmerged.set(reason.clone()).is_ok() {
            tracing::warn!(model = %self.model, "requests now run unmerged: {reason}; set `row_independence` to DEPENDENT to keep it so");
        }
    }

    /// Runs each part's whole request alone, for when a batch's outputs cannot be divided without guessing.
    fn run_each_whole(&self, executor: &mut dyn Executor, parts: &[Part]) {
        for piece in parts.iter().map(|part| part.piece).filter(|piece| piece.job.is_live(Instant::now())) {
            let job = &piece.job;
            self.metrics.reruns.add(1);
            let stop = || !job.is_awaited();
            let start = Instant::now();
            let answer = catch_panic(|| stopping(executor, &stop).run_whole(&job.work.inputs));
            let failure = failure_of(&answer);
            trace_run([piece], || Run { start, end: Instant::now(), requests: 1, rows: job.work.size(), failure });
            job.finish(answer);
        }
    }

    fn succeeded(&self, size: usize, time: Duration) {
        self.metrics.runs.record(time);
        self.audit.iter().for_each(|audit| audit.add_credit(time));
        self.metrics.runs_by_size.record(size, time);
        if self.failures.load(Relaxed) > 0 {
            self.failures.store(0, Relaxed);
            self.broken.store(false, Relaxed);
        }
    }

    /// Tells a broken engine from a bad request by rerunning the trial input, and returns the error to report.
    fn diagnose(&self, executor: &mut dyn Executor, error: Error, requests: usize) -> Error {
        if says_nothing_of_engine(&error) {
            return error;
        }
        let suspicious = self.failures.fetch_add(1, Relaxed) + 1 >= SUSPICIOUS_FAILURES || requests > 1;
        if error.kind != Kind::EngineBroken && (!suspicious || self.passes_trial(executor)) {
            return error;
        }
        if !self.broken.swap(true, Relaxed) {
            tracing::error!(model = %self.model, "the engine is broken, so /ready answers 503; reload the model or restart");
        }
        error!(EngineBroken, "the engine fails even on input that it took before, so try another replica: {error}")
    }

    /// Returns whether the engine still runs its trial input. An engine without a trial input passes.
    pub fn passes_trial(&self, executor: &mut dyn Executor) -> bool {
        let Some(trial) = &self.trial else { return true };
        self.metrics.reruns.add(1);
        let outcome = catch_panic(|| executor.run_whole(trial));
        let passed = outcome.is_ok();
        if passed {
            self.failures.store(0, Relaxed);
            self.broken.store(false, Relaxed);
        }
        passed || outcome.is_err_and(|error| says_nothing_of_engine(&error))
    }

    /// Records a request's shapes, but never its values, for the next version to warm up with.
    fn record_shapes(&self, parts: &[Part]) {
        let inputs = &parts[0].work.inputs;
        if let Some(mut recent) =
            self.recent.try_lock().filter(|recent| !recent.iter().any(|shapes| shapes.matches(inputs)))
        {
            recent.truncate(RECENT_SHAPES - 1);
            recent.push_front(InputShapes::of(inputs));
        }
    }
}

/// A piece of a job, with the slice of the inputs that it covers.
#[derive(Clone, Copy)]
struct Part<'a> {
    piece: &'a Piece<Work>,
    work: &'a Work,
}

impl Part<'_> {
    /// The pieces of a split request are joined on the host, so they gain nothing by staying on the GPU.
    fn prefers_device(&self) -> bool {
        self.piece.job.context.prefers_device && self.piece.items.is_none()
    }
}

/// Returns whether a run failed on a limit or for lack of a worker, and so does not show the engine to be broken.
fn says_nothing_of_engine(error: &Error) -> bool {
    matches!(error.kind, Kind::Unavailable | Kind::Overloaded | Kind::Cancelled | Kind::TooLarge)
}
