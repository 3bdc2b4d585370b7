//! A queued request. It owns its reply channel, and is answered exactly once, whichever thread gets there first.

use std::{
    ops::Range,
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::rows::Work;
use crate::base::{error::Result, request::RequestContext, tensor::Tensor};

pub type Answer = Result<Vec<Tensor>>;

pub struct Job {
    pub work: Work,
    pub context: RequestContext,
    pub since: Instant,
    /// When a batch first took of it.
    pub started: OnceLock<Instant>,
    /// Whether the queue holds a rest of it that no batch has taken.
    pub has_rest: AtomicBool,
    progress: Mutex<Progress>,
}

struct Progress {
    reply: Option<oneshot::Sender<Answer>>,
    /// The outputs of the pieces that have run, each with its first item.
    pieces: Vec<(usize, Vec<Tensor>)>,
    items_done: usize,
}

/// What one batch takes of a job.
pub struct Piece {
    pub job: Arc<Job>,
    /// `None` for all of it.
    pub items: Option<Range<usize>>,
}

impl Job {
    pub fn new(work: Work, context: RequestContext, since: Instant) -> (Arc<Self>, oneshot::Receiver<Answer>) {
        let (reply, answer) = oneshot::channel();
        let progress = Mutex::new(Progress { reply: Some(reply), pieces: Vec::new(), items_done: 0 });
        (Arc::new(Self { work, context, since, started: OnceLock::new(), has_rest: false.into(), progress }), answer)
    }

    pub fn waited(&self) -> Duration {
        self.started.get().map_or(Duration::ZERO, |started| *started - self.since)
    }

    /// Whether someone still waits for its answer.
    pub fn is_wanted(&self) -> bool {
        self.progress.lock().reply.as_ref().is_some_and(|reply| !reply.is_closed())
    }

    pub fn is_late(&self, at: Instant) -> bool {
        self.context.deadline.is_some_and(|deadline| deadline <= at)
    }

    pub fn finish(&self, answer: Answer) {
        let reply = self.progress.lock().reply.take();
        // The caller may have left, which is no error.
        _ = reply.map(|reply| reply.send(answer));
    }

    /// Keeps one piece's outputs. For the last piece, returns those of all pieces in order.
    pub fn collect(&self, items: Range<usize>, outputs: Vec<Tensor>) -> Option<Vec<Vec<Tensor>>> {
        let mut progress = self.progress.lock();
        progress.items_done += items.len();
        progress.pieces.push((items.start, outputs));
        (Some(progress.items_done) == self.work.items).then(|| {
            progress.pieces.sort_unstable_by_key(|piece| piece.0);
            progress.pieces.drain(..).map(|piece| piece.1).collect()
        })
    }
}
