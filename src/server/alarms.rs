//! A connection's two timers. Its task wakes for every request, so they are polled only after one of them has woken it.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{self, Poll, Wake, Waker},
};

use tokio::time::{Interval, MissedTickBehavior};

use super::context::Context;

pub enum Alarm {
    /// Comes again and again while the server drains.
    LastCall,
    /// Time to check for being idle or too slow.
    Patrol,
}

/// It belongs to one task.
pub struct Alarms<'a> {
    context: &'a Context,
    last_call: Pin<Box<dyn Future<Output = ()> + Send + 'a>>,
    patrols: Interval,
    bell: Arc<Bell>,
}

struct Bell {
    has_rung: AtomicBool,
    task: Waker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, SeqCst);
        self.task.wake_by_ref();
    }
}

impl<'a> Alarms<'a> {
    pub async fn new(context: &'a Context) -> Self {
        let task = std::future::poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let mut patrols = tokio::time::interval(context.patrol());
        // Each tick counts as time that has passed, so missed ones are not made up.
        patrols.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            context,
            last_call: Box::pin(context.last_call()),
            patrols,
            bell: Arc::new(Bell { has_rung: true.into(), task }),
        }
    }

    pub async fn next(&mut self) -> Alarm {
        std::future::poll_fn(|_| if self.bell.has_rung.load(SeqCst) { self.poll() } else { Poll::Pending }).await
    }

    #[cold]
    fn poll(&mut self) -> Poll<Alarm> {
        self.bell.has_rung.store(false, SeqCst);
        let waker = self.bell.clone().into();
        let cx = &mut task::Context::from_waker(&waker);
        let alarm = if self.last_call.as_mut().poll(cx).is_ready() {
            self.last_call = Box::pin(self.context.last_call());
            Alarm::LastCall
        } else {
            task::ready!(self.patrols.poll_tick(cx));
            Alarm::Patrol
        };
        // The timers have yet to be set again.
        self.bell.has_rung.store(true, SeqCst);
        Poll::Ready(alarm)
    }
}
