//! A model through its life: the first load, and a thread that swaps in each later version or keeps the old one.

mod history;
mod marker;
mod notifier;
mod policy;
mod reloader;

pub use self::{
    history::Attempt,
    reloader::{FirstLoad, Model, OnReload, ReloadEvent, Reloader, SharedResources},
};
