//! A Python op as an engine, so that it gets a model's queue, batches, deadlines and metrics.
//!
//! Its requests are no tensors, so they wait at a [`Desk`], and the batcher handles their tickets.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::{StreamExt, future::BoxFuture, stream};
use parking_lot::Mutex;
use serde::Deserialize;

use super::{
    own_command,
    workers::{Failure, Launch, Session, Workers},
};
use crate::{
    base::{
        error::{Error, Kind, Result, error},
        record::Record,
        request::RequestContext,
        spec::PythonOpSpec,
        tensor::{DType, Data, Name, Signature, Tensor, TensorInfo, buffer::copy_of},
    },
    engine::{Engine, Executor, Traits},
    os::{libraries::Libraries, waiting::block_on},
};

/// Of the feeds that one worker sends at once, this many are in the model's queue together.
const CALLS_AT_ONCE: usize = 256;
/// The same traceback is logged once in this time.
const QUIET: Duration = Duration::from_secs(1);

/// What an op's code calls between its two halves.
pub trait Model: Send + Sync {
    /// No `fetch` means the op's own list.
    fn call<'a>(&'a self, feed: Record, fetch: Vec<Name>, context: RequestContext) -> BoxFuture<'a, Result<Record>>;
}

/// One request's work.
pub struct Errand {
    /// One for each of the op's sources.
    pub inputs: Vec<Record>,
    pub context: RequestContext,
    /// The version that the request began with.
    pub model: Option<Arc<dyn Model>>,
}

enum Slot {
    Waiting(Errand),
    Taken,
    Done(Result<Record>),
}

pub struct Desk {
    slots: Mutex<HashMap<u64, Slot>>,
    numbers: AtomicU64,
    /// The tensors that the op says that it takes and gives, for a workflow.
    pub declared: Signature,
}

/// Dropping it withdraws the errand.
pub struct Ticket<'a>(&'a Desk, u64);

impl Desk {
    pub fn hand_in(&self, errand: Errand) -> Ticket<'_> {
        let number = self.numbers.fetch_add(1, Relaxed);
        self.slots.lock().insert(number, Slot::Waiting(errand));
        Ticket(self, number)
    }

    /// What was in the slot; `None` if its request has left.
    fn replace(&self, number: u64, slot: Slot) -> Option<Slot> {
        self.slots.lock().get_mut(&number).map(|own| std::mem::replace(own, slot))
    }
}

impl Ticket<'_> {
    /// The engine's input.
    pub fn tensor(&self) -> Tensor {
        Tensor::new(DType::U64, [1][..].into(), Data::Dense(copy_of(&self.1.to_le_bytes()))).expect("one element")
    }

    /// Once the engine has run.
    pub fn outcome(self) -> Result<Record> {
        match self.0.replace(self.1, Slot::Taken) {
            Some(Slot::Done(outcome)) => outcome,
            _ => Err(error!(Internal, "the op's answer was lost; please report this")),
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let _freed_after_unlock = self.0.slots.lock().remove(&self.1);
    }
}

pub struct PythonOp {
    name: Name,
    workers: Workers,
    desk: Desk,
    signature: Signature,
    last_logged: Mutex<(String, Instant)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Message {
    /// For each record, the position of its request in the batch, and the names to fetch.
    Call(Vec<(usize, Vec<String>)>),
    Done(Vec<Option<Failure>>),
}

impl PythonOp {
    pub fn start(spec: &PythonOpSpec, count: usize, libraries: &Libraries) -> Result<Self> {
        let (command, folder) = match spec.script.clone() {
            Some((command, folder)) => (command, Some(folder)),
            None => (own_command("op", libraries)?, None),
        };
        let launch =
            Launch { name: spec.name.clone(), command, folder, settings: spec.settings.clone(), timeout: spec.timeout };
        let workers = Workers::start(launch, count).map_err(|error| Error { kind: Kind::Config, ..error })?;
        let declared = Signature {
            inputs: declared(&workers.greeting["inputs"])?,
            outputs: declared(&workers.greeting["outputs"])?,
        };
        let tickets = vec![TensorInfo::new("requests", DType::U64, Some(vec![None]))];
        Ok(Self {
            name: spec.name.clone(),
            workers,
            desk: Desk { slots: Mutex::default(), numbers: AtomicU64::new(0), declared },
            signature: Signature { inputs: tickets.clone(), outputs: tickets },
            last_logged: Mutex::new((String::new(), Instant::now())),
        })
    }

    /// Each request gets its own outcome, a crash included. As an error of the run, that would have them run again.
    fn run(&self, tickets: &Tensor) {
        let waiting = |number: &[u8; 8]| match self.desk.replace(u64::from_le_bytes(*number), Slot::Taken)? {
            Slot::Waiting(errand) => Some((u64::from_le_bytes(*number), errand)),
            _ => None,
        };
        let (numbers, errands): (Vec<u64>, Vec<Errand>) =
            tickets.bytes().as_chunks().0.iter().filter_map(waiting).unzip();
        if errands.is_empty() {
            return;
        }
        let outcomes = self.converse(&errands).unwrap_or_else(|error| vec![Err(error); errands.len()]);
        // They hold versions, which must not be what outlives the request.
        drop(errands);
        numbers
            .into_iter()
            .zip(outcomes)
            .for_each(|(number, outcome)| _ = self.desk.replace(number, Slot::Done(outcome)));
    }

    fn converse(&self, errands: &[Errand]) -> Result<Vec<Result<Record>>> {
        let ids: Vec<_> = errands.iter().map(|errand| (errand.context.data_id, errand.context.log_id)).collect();
        let (mut session, mut answer) = self.workers.begin(&ids, errands.iter().flat_map(|errand| &errand.inputs))?;
        // What the model's calls failed with, so that one that the op passes on keeps its kind.
        let mut passed = Vec::new();
        loop {
            match answer {
                (Message::Call(calls), feeds)
                    if calls.len() == feeds.len() && calls.iter().all(|call| call.0 < ids.len()) =>
                {
                    call_models(&mut session, errands, calls.into_iter().zip(feeds), &mut passed)?;
                    answer = session.receive()?;
                }
                (Message::Done(failures), results) if failures.len() == ids.len() && results.len() == ids.len() => {
                    session.finish();
                    let outcome = |((failure, result), errand): ((Option<Failure>, _), &Errand)| {
                        failure.map_or(Ok(result), |failure| Err(self.error(failure, errand.context.log_id, &passed)))
                    };
                    return Ok(failures.into_iter().zip(results).zip(errands).map(outcome).collect());
                }
                _ => return Err(session.garbled()),
            }
        }
    }

    fn error(&self, Failure(code, message, traceback): Failure, log_id: u64, passed: &[Error]) -> Error {
        if !traceback.is_empty() {
            let mut last = self.last_logged.lock();
            if last.0 != traceback || last.1.elapsed() >= QUIET {
                tracing::error!(op = %self.name, log_id, "the op raised an exception:\n{}", traceback.trim_end());
                *last = (traceback, Instant::now());
            }
        }
        let own = passed.iter().find(|error| error.message == message && error.kind.pipeline_code() == code);
        let mut meant = [Kind::Op, Kind::InvalidInput, Kind::DeadlineExceeded].into_iter();
        let kind = meant.find(|kind| kind.pipeline_code() == code).unwrap_or(Kind::Coded(code));
        own.cloned().unwrap_or(Error { kind, message })
    }
}

fn call_models(
    session: &mut Session,
    errands: &[Errand],
    calls: impl ExactSizeIterator<Item = ((usize, Vec<String>), Record)>,
    passed: &mut Vec<Error>,
) -> Result<()> {
    let lends_thread = calls.len() == 1;
    let call = |((position, fetch), feed): ((usize, Vec<String>), Record)| async move {
        let Errand { model, context, .. } = &errands[position];
        let none = || error!(Op, "the op has no model to call; give it a `local_service_conf` or `server_endpoints`");
        let fetch = fetch.into_iter().map(Into::into).collect();
        model.as_ref().ok_or_else(none)?.call(feed, fetch, RequestContext { lends_thread, ..*context }).await
    };
    let mut calls = calls.map(call);
    let outcomes: Vec<Result<Record>> = match lends_thread {
        true => calls.next().map(block_on).into_iter().collect(),
        false => block_on(stream::iter(calls).buffered(CALLS_AT_ONCE).collect()),
    };
    passed.extend(outcomes.iter().filter_map(|outcome| outcome.as_ref().err().cloned()));
    let failures: Vec<_> = outcomes
        .iter()
        .map(|outcome| outcome.as_ref().err().map(|error| (error.kind.pipeline_code(), &error.message)))
        .collect();
    let nothing = Record::default();
    session.send(&failures, outcomes.iter().map(|outcome| outcome.as_ref().unwrap_or(&nothing)))
}

fn declared(tensors: &serde_json::Value) -> Result<Vec<TensorInfo>> {
    let wrong = |cause: &dyn std::fmt::Display| {
        error!(Config, r#"its `inputs` or `outputs` cannot be read ({cause}); write {{"x": ("float32", [-1, 13])}}"#)
    };
    let all = Vec::<(String, String, Option<Vec<i64>>)>::deserialize(tensors).map_err(|cause| wrong(&cause))?;
    let info = |(name, kind, shape): (String, String, Option<Vec<i64>>)| {
        TensorInfo::declare(&name, DType::from_numpy(&kind).ok_or_else(|| wrong(&kind))?, shape.as_deref(), 0)
    };
    all.into_iter().map(info).collect()
}

impl Engine for PythonOp {
    fn describe(&self) -> String {
        "Python workers".into()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn traits(&self) -> Traits {
        Traits { has_side_effects: true, ..Traits::default() }
    }

    fn fault(&self) -> Option<Error> {
        self.workers.fault()
    }

    fn workers(&self) -> Option<serde_json::Value> {
        Some(self.workers.status())
    }

    fn dismiss_workers(&self) {
        self.workers.dismiss();
    }

    fn desk(&self) -> Option<&Desk> {
        Some(&self.desk)
    }

    fn executor(self: Arc<Self>, _slot: usize) -> Result<Box<dyn Executor>> {
        Ok(crate::engine::deferred(move |tickets| {
            self.run(&tickets[0]);
            Ok(tickets)
        }))
    }
}
