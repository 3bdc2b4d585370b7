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
    examine::Findings,
    in_place::FastShapes,
    rows::{Rows, Work},
    sample::Outline,
};
use crate::{
    base::{
        error::{Error, Kind, Result, catch_panic, error},
        metrics::{Closed, ModelMetrics, Spent},
        tensor::{Name, Tensor},
    },
    engine::Executor,
    scheduler::job::Piece,
};

/// After this many lone requests fail in a row, the engine itself is tested.
const SUSPICIOUS_FAILURES: u32 = 3;
const RECENT_SHAPES: usize = 4;
/// A request in more pieces is not audited, since running it whole could take more memory than the config allows for.
const MOST_AUDITED_PIECES: usize = 4;

pub struct Runner {
    pub rows: Rows,
    pub fast_shapes: FastShapes,
    /// Why requests run whole and alone, if they do. It can be set while serving, but never cleared.
    pub unmerged: OnceLock<String>,
    /// Set when the engine fails its trial input, cleared by any success.
    pub broken: AtomicBool,
    pub recent: Mutex<VecDeque<Outline>>,
    /// Set if merging rests on the probe alone.
    pub audit: Option<Audit>,
    trial: Option<Vec<Tensor>>,
    failures: AtomicU32,
    model: Name,
    metrics: Arc<ModelMetrics>,
}

impl Runner {
    pub fn new(model: Name, findings: Findings, audit: Option<Audit>, metrics: Arc<ModelMetrics>) -> Self {
        Self {
            rows: findings.rows,
            fast_shapes: FastShapes::default(),
            unmerged: findings.unmerged.map_or_else(OnceLock::new, OnceLock::from),
            broken: AtomicBool::new(false),
            recent: Mutex::default(),
            audit,
            trial: findings.trial.ok(),
            failures: AtomicU32::new(0),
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

    /// Whether the engine takes `work` as it is.
    pub fn runs_as_is(&self, work: &Work) -> bool {
        work.items.is_none() || self.rows.fixed.is_none_or(|size| work.items == Some(size))
    }

    /// A thread that `is_lent` expects nothing of the run's time.
    pub fn run_in_place(
        &self,
        executor: &mut dyn Executor,
        work: &Work,
        since: Instant,
        is_lent: bool,
        spent: &Spent,
    ) -> Result<Vec<Tensor>> {
        self.metrics.closed.count(Closed::InPlace);
        self.metrics.queue_time.record(0);
        self.metrics.batch_size.record(work.size() as u64);
        let answer = catch_panic(|| executor.run_whole(&work.inputs));
        let time = since.elapsed();
        self.metrics.latency.record_time(time);
        if !is_lent {
            self.fast_shapes.measured_in_place(&work.inputs, time);
        }
        let outputs = answer.map_err(|error| self.diagnose(executor, error, 1))?;
        self.succeeded(work.size(), time);
        spent.run_nanos.add_time(time);
        Ok(outputs)
    }

    /// Answers every piece, or records its share of an answer. Returns how long that took.
    pub fn run_batch(&self, executor: &mut dyn Executor, batch: &[Piece<Work>]) -> Duration {
        let started = Instant::now();
        let outcome = catch_panic(|| {
            let slices: Vec<Option<Work>> =
                batch.iter().map(|piece| piece.items.clone().map(|items| piece.job.work.slice(items))).collect();
            let parts: Vec<Part> = batch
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

    /// After `parts` failed together, halves them until the error belongs to one. At most two runs a part.
    fn bisect(&self, executor: &mut dyn Executor, parts: &[Part], error: Error) {
        if parts.len() == 1 || error.kind == Kind::EngineBroken {
            return parts.iter().for_each(|part| part.piece.job.finish(Err(error.clone())));
        }
        let (front, back) = parts.split_at(parts.len() / 2);
        for half in [front, back] {
            let now = Instant::now();
            let wanted: Vec<Part> = half.iter().filter(|part| part.is_live(now)).copied().collect();
            if !wanted.is_empty() {
                self.metrics.reruns.add(1);
                if let Err(error) = self.attempt(executor, &wanted) {
                    self.bisect(executor, &wanted, error);
                }
            }
        }
    }

    /// One engine run. On success every part is delivered; on failure none is.
    fn attempt(&self, executor: &mut dyn Executor, parts: &[Part]) -> Result<()> {
        // These were queued before merging stopped.
        if self.unmerged.get().is_some() && parts[0].work.items.is_some() {
            self.run_each_whole(executor, parts);
            return Ok(());
        }
        let started = Instant::now();
        let answers = catch_panic(|| match parts {
            [only] if only.piece.items.is_none() && self.runs_as_is(only.work) => {
                Ok(Some(vec![executor.run_whole(&only.work.inputs)?]))
            }
            _ => self.rows.run(executor, &parts.iter().map(|part| part.work).collect::<SmallVec<[_; 8]>>()),
        })?;
        let time = started.elapsed();
        self.succeeded(parts.iter().map(|part| part.work.size()).sum(), time);
        let Some(answers) = answers else {
            if self.rows.is_ordinary(parts[0].work) {
                self.stop_merging("an output's size did not follow the rows of a batch".into());
            }
            self.run_each_whole(executor, parts);
            return Ok(());
        };
        self.remember(parts);
        if let Some(audit) = self.audit.as_ref().filter(|_| parts.len() > 1) {
            let member = fastrand::usize(..parts.len());
            // Padding may change an answer, which whoever asks for it accepts.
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
            if let Some(pieces) = job.collect(items, outputs) {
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

    /// Offers the audit a request that ran in pieces, if the engine takes it whole. `time` is that of its last piece.
    fn offer_split(&self, work: &Work, answer: &[Tensor], pieces: usize, time: Duration) {
        let is_fit = pieces <= MOST_AUDITED_PIECES && work.size() <= self.rows.most() && self.rows.crops.is_empty();
        if let Some(audit) = self.audit.as_ref().filter(|_| is_fit) {
            audit.offer(work, answer, time * pieces as u32);
        }
    }

    /// For a runtime thread to call once a batch's answers have left.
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

    /// For outputs that cannot be divided among their requests: they are never sliced by guesswork.
    fn run_each_whole(&self, executor: &mut dyn Executor, parts: &[Part]) {
        for part in parts.iter().filter(|part| part.is_live(Instant::now())) {
            self.metrics.reruns.add(1);
            part.piece.job.finish(catch_panic(|| executor.run_whole(&part.piece.job.work.inputs)));
        }
    }

    fn succeeded(&self, size: usize, time: Duration) {
        self.metrics.runs.record(time);
        self.audit.iter().for_each(|audit| audit.earn(time));
        self.metrics.runs_by_size.record(size, time);
        if self.failures.load(Relaxed) > 0 {
            self.failures.store(0, Relaxed);
            self.broken.store(false, Relaxed);
        }
    }

    /// Tells a broken engine from a bad request, by whether the input that passed at load still does.
    fn diagnose(&self, executor: &mut dyn Executor, error: Error, requests: usize) -> Error {
        if error.kind == Kind::Unavailable {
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

    /// With no trial input there is nothing to hold against the engine.
    pub fn passes_trial(&self, executor: &mut dyn Executor) -> bool {
        let Some(trial) = &self.trial else { return true };
        self.metrics.reruns.add(1);
        let passed = catch_panic(|| executor.run_whole(trial)).is_ok();
        if passed {
            self.failures.store(0, Relaxed);
            self.broken.store(false, Relaxed);
        }
        passed
    }

    /// Keeps the shapes, never the values, that the next version warms up with.
    fn remember(&self, parts: &[Part]) {
        let inputs = &parts[0].work.inputs;
        if let Some(mut recent) =
            self.recent.try_lock().filter(|recent| !recent.iter().any(|outline| outline.matches(inputs)))
        {
            recent.truncate(RECENT_SHAPES - 1);
            recent.push_front(Outline::of(inputs));
        }
    }
}

/// A piece with the inputs that it stands for.
#[derive(Clone, Copy)]
struct Part<'a> {
    piece: &'a Piece<Work>,
    work: &'a Work,
}

impl Part<'_> {
    /// Answers a late one, so that it reaches the engine no more.
    fn is_live(&self, now: Instant) -> bool {
        let job = &self.piece.job;
        if job.is_late(now) {
            job.finish(Err(error!(
                DeadlineExceeded,
                "the deadline passed before the request could run again; allow more time"
            )));
        }
        job.is_wanted()
    }
}
