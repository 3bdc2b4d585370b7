//! One model's executors, and which of them a run takes.

use parking_lot::{Mutex, MutexGuard};

use super::queue::Turn;
use crate::{
    base::{
        error::Result,
        tensor::{Gather, Tensor},
    },
    engine::Executor,
};

type Held<'a> = MutexGuard<'a, Box<dyn Executor>>;

pub struct Executors {
    /// Each is locked while it runs, so that an idle one can be borrowed for a run in place.
    all: Vec<Mutex<Box<dyn Executor>>>,
    /// Runtime threads. Each has an equal share of the executors, as its lanes.
    threads: usize,
}

impl Executors {
    pub fn new(all: Vec<Box<dyn Executor>>, threads: usize) -> Self {
        Self { all: all.into_iter().map(Mutex::new).collect(), threads }
    }

    /// Whether the thread that `slot` belongs to runs nothing, in any lane.
    pub fn is_idle(&self, slot: usize) -> bool {
        self.all[slot % self.threads..].iter().step_by(self.threads).all(|lane| !lane.is_locked())
    }

    /// The one in `slot` if it is free, but one of an idle thread before a busy one's spare lane.
    /// A turn means that some one is free.
    pub fn take<'a>(&'a self, slot: usize, _: &'a Turn) -> Held<'a> {
        let all = &self.all;
        let lanes = if all.len() > self.threads { slot..slot + all.len() } else { 0..0 };
        let idle = lanes.filter(|&slot| self.is_idle(slot)).find_map(|slot| all[slot % all.len()].try_lock());
        idle.or_else(|| all.iter().cycle().skip(slot).find_map(Mutex::try_lock)).expect("there are executors")
    }

    pub fn lease<'a>(&'a self, slot: usize, turn: &'a Turn) -> Lease<'a> {
        Lease { executors: self, slot, turn, held: None }
    }
}

/// Takes an executor for each run and frees it before the answers leave, so that a caller's next request finds it idle.
/// One that fails is kept, so that the trial which follows is of the same one.
pub struct Lease<'a> {
    executors: &'a Executors,
    slot: usize,
    turn: &'a Turn<'a>,
    held: Option<Held<'a>>,
}

impl Lease<'_> {
    fn held(&mut self) -> &mut dyn Executor {
        &mut ***self.held.get_or_insert_with(|| self.executors.take(self.slot, self.turn))
    }
}

impl Executor for Lease<'_> {
    fn submit(&mut self, inputs: &[Gather]) -> Result<()> {
        self.held().submit(inputs)
    }

    fn wait(&mut self) -> Result<Vec<Tensor>> {
        self.held().wait().inspect(|_| self.held = None)
    }

    fn run(&mut self, inputs: &[Gather]) -> Result<Vec<Tensor>> {
        self.held().run(inputs).inspect(|_| self.held = None)
    }
}
