//! Waiting on a thread that has no executor and, if it is a host's inside `exit`, no thread-local storage left.

use std::{
    cell::Cell,
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    time::Instant,
};

use tokio::sync::Notify;

/// Set once, and for good.
#[derive(Default)]
pub struct Flag {
    is_set: AtomicBool,
    changed: Notify,
}

impl Flag {
    pub fn set(&self) {
        self.is_set.store(true, SeqCst);
        self.changed.notify_waiters();
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(SeqCst)
    }

    pub async fn wait(&self) {
        // Made before the look, so that it hears of any `set` after it.
        let changed = self.changed.notified();
        if !self.is_set() {
            changed.await;
        }
    }
}

pub fn block_on<F: Future>(future: F) -> F::Output {
    Alarm::default().block_on(pin!(future))
}

/// A timer for one future on one blocked thread.
#[derive(Default)]
pub struct Alarm(Cell<Option<Instant>>);

impl Alarm {
    pub fn sleep_until(&self, time: Instant) -> impl Future<Output = ()> {
        poll_fn(move |_| {
            if Instant::now() >= time {
                return Poll::Ready(());
            }
            self.0.set(Some(time));
            Poll::Pending
        })
    }

    pub fn block_on<F: Future>(&self, future: Pin<&mut F>) -> F::Output {
        // A Rust host may call from a Tokio task, whose budget would otherwise run out here for good.
        let mut future = pin!(tokio::task::unconstrained(future));
        // Work that runs in place is done at the first poll, and needs nothing to wake it.
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return output;
        }
        let bell = Arc::new(Bell::default());
        let waker = Waker::from(bell.clone());
        loop {
            match future.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(output) => return output,
                Poll::Pending => bell.wait(self.0.take()),
            }
        }
    }
}

#[derive(Default)]
struct Bell {
    has_rung: Mutex<bool>,
    rings: Condvar,
}

impl Bell {
    /// May return early.
    fn wait(&self, until: Option<Instant>) {
        let has_rung = self.has_rung.lock().unwrap_or_else(PoisonError::into_inner);
        let mut has_rung = match until.map(|time| time.saturating_duration_since(Instant::now())) {
            _ if *has_rung => has_rung,
            Some(left) => self.rings.wait_timeout(has_rung, left).unwrap_or_else(PoisonError::into_inner).0,
            None => self.rings.wait(has_rung).unwrap_or_else(PoisonError::into_inner),
        };
        *has_rung = false;
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        *self.has_rung.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.rings.notify_one();
    }
}
