//! When to load a new version. Pure: the time, the marker and the files go in, an action comes out.

use std::time::{Duration, Instant};

use super::marker::Mark;
use crate::{
    base::spec::Trigger,
    engine::prepare::{Fingerprint, PARTIAL_SETTLE},
};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub enum Action {
    Rest,
    LookAgainAt(Instant),
    /// Load these files, then call [`Policy::finished`].
    Load(Fingerprint),
}

pub struct Policy {
    trigger: Trigger,
    settle: Duration,
    /// The marker when the live version was loaded; `None` outside when there is no live version.
    live: Option<Option<Mark>>,
    /// The live version's files, if its marker is one of them. Then a change to any asks for a reload.
    own_files: Option<Fingerprint>,
    pending: Option<Pending>,
}

struct Pending {
    mark: Option<Mark>,
    files: Fingerprint,
    due: Instant,
    failures: u32,
}

impl Policy {
    pub fn new(trigger: Trigger, settle: Duration, live: Option<Option<Mark>>) -> Self {
        Self { trigger, settle, live, own_files: None, pending: None }
    }

    /// Takes note of the files of a version that has gone live, if its marker is one of them.
    pub fn follow(&mut self, own_files: Option<Fingerprint>) {
        self.own_files = own_files;
    }

    /// `has_new_part` is whether one of the [followed](Self::follow) files has changed.
    pub fn next(
        &mut self,
        now: Instant,
        mark: Option<Mark>,
        has_new_part: bool,
        files: impl FnOnce() -> Fingerprint,
    ) -> Action {
        let superseded =
            |loaded: &Option<Mark>| mark.as_ref().is_some_and(|mark| mark.supersedes(loaded.as_ref(), self.trigger));
        if !has_new_part && !self.live.as_ref().is_none_or(superseded) {
            self.pending = None;
            return Action::Rest;
        }
        let files = files();
        let is_partial = self.own_files.as_ref().is_some_and(|live| files.is_partly_new(live));
        let settle = if is_partial { self.settle.max(PARTIAL_SETTLE) } else { self.settle };
        // New files, or a new request after a failure, start afresh. A marker touched again and again does not.
        let goes_on = |pending: &Pending| pending.files == files && (pending.failures == 0 || pending.mark == mark);
        let (due, failures) =
            self.pending.take().filter(goes_on).map_or((now + settle, 0), |pending| (pending.due, pending.failures));
        self.pending = Some(Pending { mark, files: files.clone(), due, failures });
        if now < due { Action::LookAgainAt(due) } else { Action::Load(files) }
    }

    /// For a load that the policy did not ask for.
    pub fn loaded(&mut self, mark: Option<Mark>) {
        self.live = Some(mark);
        self.pending = None;
    }

    /// After a failure, returns how long until the next try.
    pub fn finished(&mut self, now: Instant, succeeded: bool) -> Option<Duration> {
        if succeeded {
            self.live = self.pending.take().map(|pending| pending.mark);
        }
        let pending = self.pending.as_mut()?;
        let wait = (FIRST_RETRY * (1 << pending.failures.min(10))).min(LONGEST_RETRY);
        pending.due = now + wait;
        pending.failures = pending.failures + 1;
        Some(wait)
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;
    use crate::engine::prepare::Stamp;

    const SETTLE: Duration = Duration::from_millis(100);

    fn mark(millis: u64) -> Option<Mark> {
        Some(Mark::Time(UNIX_EPOCH + Duration::from_millis(millis)))
    }

    fn files(size: u64) -> Fingerprint {
        parts(&[size])
    }

    fn parts(sizes: &[u64]) -> Fingerprint {
        let stamp = |(&size, inode)| Stamp { file: "part".into(), state: Some((inode, size, 0, 0)) };
        Fingerprint::Files { parts: sizes.iter().zip(0..).map(stamp).collect(), others: Vec::new() }
    }

    #[test]
    fn a_graph_that_is_its_own_marker_waits_for_its_weights_and_follows_them() {
        let mut policy = Policy::new(Trigger::TimeDiffers, SETTLE, Some(mark(5)));
        policy.follow(Some(parts(&[1, 1])));
        let start = Instant::now();
        assert_eq!(policy.next(start, mark(6), true, || parts(&[2, 1])), Action::LookAgainAt(start + PARTIAL_SETTLE));
        assert_eq!(policy.next(start, mark(6), true, || parts(&[2, 2])), Action::LookAgainAt(start + SETTLE));
        assert_eq!(policy.next(start, mark(5), true, || parts(&[1, 2])), Action::LookAgainAt(start + PARTIAL_SETTLE));
        assert_eq!(policy.next(start + PARTIAL_SETTLE, mark(5), true, || parts(&[1, 2])), Action::Load(parts(&[1, 2])));
    }

    #[test]
    fn loads_once_the_files_have_stopped_changing() {
        let mut policy = Policy::new(Trigger::TimeDiffers, SETTLE, Some(mark(5)));
        let start = Instant::now();
        assert_eq!(policy.next(start, mark(5), false, || unreachable!()), Action::Rest);
        assert_eq!(policy.next(start, None, false, || unreachable!()), Action::Rest);
        assert_eq!(policy.next(start, mark(4), false, || files(1)), Action::LookAgainAt(start + SETTLE));
        assert_eq!(policy.next(start + SETTLE, mark(4), false, || files(2)), Action::LookAgainAt(start + 2 * SETTLE));
        assert_eq!(policy.next(start + 2 * SETTLE, mark(6), false, || files(2)), Action::Load(files(2)));
        assert_eq!(policy.finished(start + 2 * SETTLE, true), None);
        assert_eq!(policy.next(start + 2 * SETTLE, mark(6), false, || unreachable!()), Action::Rest);
    }

    #[test]
    fn timestamp_gt_ignores_an_earlier_time() {
        let mut policy = Policy::new(Trigger::TimeLater, Duration::ZERO, Some(mark(5)));
        let start = Instant::now();
        assert_eq!(policy.next(start, mark(4), false, || files(1)), Action::Rest);
        assert_eq!(policy.next(start, mark(6), false, || files(1)), Action::Load(files(1)));
    }

    #[test]
    fn failures_back_off_until_something_changes() {
        let mut policy = Policy::new(Trigger::Never, Duration::ZERO, None);
        let mut now = Instant::now();
        for seconds in [1, 2, 4, 8, 16, 32, 60, 60] {
            assert_eq!(policy.next(now, None, false, || files(1)), Action::Load(files(1)));
            assert_eq!(policy.finished(now, false), Some(Duration::from_secs(seconds)));
            let due = now + Duration::from_secs(seconds);
            assert_eq!(policy.next(now, None, false, || files(1)), Action::LookAgainAt(due));
            now = due;
        }
        policy.finished(now, false);
        assert_eq!(policy.next(now, None, false, || files(2)), Action::Load(files(2)));
    }
}
