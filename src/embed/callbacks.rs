//! The one thread on which a runtime calls its host. It holds none of Oarlock's locks, so a callback may call anything.

use std::{
    sync::mpsc::{self, Sender},
    thread::JoinHandle,
};

use crate::{
    base::error::{Result, catch_panic},
    os::threads,
};

struct Message {
    work: Box<dyn FnOnce() + Send>,
    is_last: bool,
}

#[derive(Clone)]
pub struct Callbacks(Sender<Message>);

impl Callbacks {
    /// Queues `work` without waiting. Work that is queued after `finish_with` is dropped.
    pub fn post(&self, work: impl FnOnce() + Send + 'static) {
        _ = self.0.send(Message { work: Box::new(work), is_last: false });
    }

    pub fn finish_with(&self, work: Box<dyn FnOnce() + Send>) {
        _ = self.0.send(Message { work, is_last: true });
    }
}

/// The thread that runs callbacks. Dropping it waits for all the work that was posted.
pub struct CallbackThread {
    callbacks: Callbacks,
    thread: Option<JoinHandle<()>>,
}

impl CallbackThread {
    pub fn start() -> Result<Self> {
        let (sender, messages) = mpsc::channel();
        let thread = threads::spawn("callbacks", move || {
            for Message { work, is_last } in messages {
                _ = catch_panic(|| {
                    work();
                    Ok(())
                });
                if is_last {
                    return;
                }
            }
        })?;
        Ok(Self { callbacks: Callbacks(sender), thread: Some(thread) })
    }

    pub fn callbacks(&self) -> Callbacks {
        self.callbacks.clone()
    }
}

impl Drop for CallbackThread {
    fn drop(&mut self) {
        self.callbacks.finish_with(Box::new(|| {}));
        _ = self.thread.take().map(JoinHandle::join);
    }
}
