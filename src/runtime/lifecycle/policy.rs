//! Decides when a change is loaded. The policy is pure: the time and the changes go in, and what is due comes out.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// A model that does not serve as its source says it should.
pub struct Change<S> {
    /// The state of the model's files. Whenever it differs from the last, the wait starts afresh.
    pub stamp: S,
    /// How long the stamp must stay the same before the model is loaded.
    pub settle: Duration,
    /// Whether a load that the policy did not ask for has already failed on these files.
    pub has_failed: bool,
}

/// A change that is to be loaded now.
pub struct Due<S> {
    pub stamp: S,
    /// The time until the next try, should this one fail.
    pub retry_in: Duration,
}

struct Waiting<S> {
    stamp: S,
    settle: Duration,
    /// The time at which the stamp was first seen, or at which its last load failed.
    since: Instant,
    failures: u32,
}

impl<S> Waiting<S> {
    fn due_at(&self) -> Instant {
        self.since + if self.failures == 0 { self.settle } else { backoff(self.failures) }
    }
}

fn backoff(failures: u32) -> Duration {
    (FIRST_RETRY * (1 << (failures - 1).min(10))).min(LONGEST_RETRY)
}

pub struct Policy<K, S>(BTreeMap<K, Waiting<S>>);

impl<K: Ord + Clone, S: PartialEq + Clone> Policy<K, S> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Takes all of a source's changes, and returns those that are due. It forgets any change that is not in the list.
    pub fn due(&mut self, now: Instant, changes: Vec<(K, Change<S>)>) -> BTreeMap<K, Due<S>> {
        let mut before = std::mem::take(&mut self.0);
        for (key, Change { stamp, settle, has_failed }) in changes {
            let same = before.remove(&key).filter(|waiting| waiting.stamp == stamp);
            let (since, failures) = same.map_or((now, 0), |waiting| (waiting.since, waiting.failures));
            self.0.insert(key, Waiting { stamp, settle, since, failures: failures.max(has_failed.into()) });
        }
        let due = |waiting: &Waiting<S>| Due { stamp: waiting.stamp.clone(), retry_in: backoff(waiting.failures + 1) };
        let ready = self.0.iter().filter(|(_, waiting)| waiting.due_at() <= now);
        ready.map(|(key, waiting)| (key.clone(), due(waiting))).collect()
    }

    /// Returns the models whose files may still be being written.
    pub fn settling(&self, now: Instant) -> BTreeSet<K> {
        let unsettled = self.0.iter().filter(|(_, waiting)| waiting.failures == 0 && now < waiting.due_at());
        unsettled.map(|(key, _)| key.clone()).collect()
    }

    /// Records how a load ended.
    pub fn finished(&mut self, key: &K, now: Instant, succeeded: bool) {
        if succeeded {
            self.0.remove(key);
        } else if let Some(waiting) = self.0.get_mut(key) {
            waiting.since = now;
            waiting.failures += 1;
        }
    }

    /// Returns the first time after `now` at which a change becomes due.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.0.values().map(Waiting::due_at).filter(|&time| time > now).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTLE: Duration = Duration::from_millis(100);

    /// Reports each change as a name and a stamp, and returns the names that are due.
    fn check(policy: &mut Policy<char, u32>, now: Instant, changes: &[(char, u32)]) -> String {
        let change = |&(name, stamp)| (name, Change { stamp, settle: SETTLE, has_failed: false });
        policy.due(now, changes.iter().map(change).collect()).into_keys().collect()
    }

    #[test]
    fn each_model_is_due_once_its_own_files_have_stopped_changing() {
        let mut policy = Policy::new();
        let start = Instant::now();
        assert_eq!(check(&mut policy, start, &[('a', 1), ('b', 1)]), "");
        assert_eq!(check(&mut policy, start + SETTLE, &[('a', 1), ('b', 2)]), "a");
        assert_eq!(policy.settling(start + SETTLE), ['b'].into());
        assert_eq!(policy.next_due(start + SETTLE), Some(start + 2 * SETTLE));
        // A load that was put off stays due.
        assert_eq!(check(&mut policy, start + 2 * SETTLE, &[('a', 1), ('b', 2)]), "ab");
    }

    #[test]
    fn a_change_that_was_loaded_or_withdrawn_settles_anew_when_it_comes_back() {
        let mut policy = Policy::new();
        let start = Instant::now();
        check(&mut policy, start, &[('a', 1), ('b', 1)]);
        assert_eq!(check(&mut policy, start + SETTLE, &[('a', 1)]), "a");
        policy.finished(&'a', start + SETTLE, true);
        assert_eq!(check(&mut policy, start + SETTLE, &[('a', 1), ('b', 1)]), "");
    }

    #[test]
    fn failures_back_off_until_something_changes() {
        let mut policy = Policy::new();
        let mut now = Instant::now();
        let change = |stamp| vec![('a', Change { stamp, settle: Duration::ZERO, has_failed: false })];
        for wait in [1, 2, 4, 8, 16, 32, 60, 60].map(Duration::from_secs) {
            assert_eq!(policy.due(now, change(1))[&'a'].retry_in, wait);
            policy.finished(&'a', now, false);
            assert!(policy.due(now, change(1)).is_empty() && policy.settling(now).is_empty());
            assert_eq!(policy.next_due(now), Some(now + wait));
            now += wait;
        }
        policy.finished(&'a', now, false);
        assert_eq!(policy.due(now, change(2))[&'a'].retry_in, FIRST_RETRY);
    }

    #[test]
    fn a_failure_from_elsewhere_waits_for_the_first_retry() {
        let mut policy = Policy::new();
        let start = Instant::now();
        assert!(
            policy.due(start, vec![('a', Change { stamp: 1, settle: Duration::ZERO, has_failed: true })]).is_empty()
        );
        assert_eq!(policy.next_due(start), Some(start + FIRST_RETRY));
    }
}
