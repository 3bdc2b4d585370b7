//! Passes one runtime's log lines to its host as plain text.

use std::{fmt, sync::Arc};

use tracing::{
    Dispatch, Event, Level, Metadata, Subscriber,
    field::Field,
    span::{Attributes, Id, Record},
    subscriber::Interest,
};

use super::callbacks::Callbacks;
use crate::config::{flags::Flags, settings};

pub type Log = dyn Fn(Level, &str) + Send + Sync;

pub fn dispatch(log: Arc<Log>, flags: &Flags, callbacks: Callbacks) -> Dispatch {
    Dispatch::new(HostLog { log, level: settings::log_level(flags), callbacks })
}

struct HostLog {
    log: Arc<Log>,
    level: Level,
    callbacks: Callbacks,
}

impl Subscriber for HostLog {
    /// Never answers "always": `tracing` caches the answer for the process, and runtimes may have different levels.
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if is_ours(metadata) { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        is_ours(metadata) && *metadata.level() <= self.level
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = String::new();
        let mut fields = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => message = format!("{value:?}"),
            name => fields += &format!(" {name}={value:?}"),
        });
        let log = self.log.clone();
        let level = *event.metadata().level();
        self.callbacks.post(move || log(level, &(message + &fields)));
    }

    // No span is enabled, so the methods below are never called.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn is_ours(metadata: &Metadata<'_>) -> bool {
    metadata.is_event() && metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
}
