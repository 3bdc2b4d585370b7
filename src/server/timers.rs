//! A connection's drain and idle timers. Its task wakes for every request, so they are polled only once one has fired.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{self, Poll, Wake, Waker},
};

use tokio::time::{Interval, MissedTickBehavior};

use super::state::ServerState;

pub enum Timer {
    /// This fires again and again while the server drains.
    DrainCheck,
    /// It is time to check whether the connection is idle or too slow.
    IdleCheck,
}

/// Only the task that made the timers may poll them.
pub struct Timers<'a> {
    server: &'a ServerState,
    drain_grace_over: Pin<Box<dyn Future<Output = ()> + Send + 'a>>,
    idle_checks: Interval,
    waker: Arc<TimerWaker>,
}

struct TimerWaker {
    has_fired: AtomicBool,
    task: Waker,
}

impl Wake for TimerWaker {
    fn wake(self: Arc<Self>) {
        self.has_fired.store(true, SeqCst);
        self.task.wake_by_ref();
    }
}

impl<'a> Timers<'a> {
    pub async fn new(server: &'a ServerState) -> Self {
        let task = std::future::poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let mut idle_checks = tokio::time::interval(server.check_interval());
        // Each tick counts as time that has passed, so missed ones are not made up.
        idle_checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            server,
            drain_grace_over: Box::pin(server.drain_grace_over()),
            idle_checks,
            waker: Arc::new(TimerWaker { has_fired: true.into(), task }),
        }
    }

    pub async fn next(&mut self) -> Timer {
        std::future::poll_fn(|_| self.poll_next()).await
    }

    pub fn poll_next(&mut self) -> Poll<Timer> {
        if self.waker.has_fired.load(SeqCst) { self.poll() } else { Poll::Pending }
    }

    #[cold]
    fn poll(&mut self) -> Poll<Timer> {
        self.waker.has_fired.store(false, SeqCst);
        let waker = self.waker.clone().into();
        let cx = &mut task::Context::from_waker(&waker);
        let timer = if self.drain_grace_over.as_mut().poll(cx).is_ready() {
            self.drain_grace_over = Box::pin(self.server.drain_grace_over());
            Timer::DrainCheck
        } else {
            task::ready!(self.idle_checks.poll_tick(cx));
            Timer::IdleCheck
        };
        // The next call must poll both timers, or the one that fired would have no waker.
        self.waker.has_fired.store(true, SeqCst);
        Poll::Ready(timer)
    }
}
