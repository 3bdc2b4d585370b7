//! Which requests run together, and on which thread. A [`Version`] is a loaded engine with its scheduler.

mod audit;
mod batcher;
mod drift;
mod examine;
mod executors;
mod in_place;
mod job;
mod padding;
mod policy;
mod probe;
mod proof;
mod queue;
mod rows;
mod runner;
mod sample;
#[cfg(test)]
mod tests;
mod version;
mod warmup;

pub use self::version::{Version, describe_drift};
