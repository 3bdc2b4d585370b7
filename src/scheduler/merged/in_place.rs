//! Remembers the input shapes that run so fast that handing them to a runtime thread would cost more than the run.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::base::tensor::{DType, Tensor};

const FAST: Duration = Duration::from_micros(50);
/// A run in place this long shows that the model's time depends on values after all, or that the machine paused.
const STALL: Duration = Duration::from_millis(20);
/// Nothing then runs in place for this many times as long.
const PENALTY: u32 = 100;
/// Fast runs in a row that a shape needs. The count shares a word with the shape's hash.
const STREAK: u64 = 7;

#[derive(Default)]
pub struct FastShapes {
    slots: [AtomicU64; 32],
    /// Whether `barred_until` is set.
    stalled: AtomicBool,
    barred_until: Mutex<Option<Instant>>,
}

impl FastShapes {
    pub fn contains(&self, inputs: &[Tensor]) -> bool {
        !(self.stalled.load(Relaxed) && self.is_barred(Instant::now()))
            && self.slot(inputs).is_some_and(|(slot, hash)| slot.load(Relaxed) == hash | STREAK)
    }

    fn is_barred(&self, now: Instant) -> bool {
        let mut until = self.barred_until.lock();
        until.take_if(|until| *until <= now);
        self.stalled.store(until.is_some(), Relaxed);
        until.is_some()
    }

    /// A batch's time is an upper bound for each request in it, so only a run `alone` can count against a shape.
    pub fn measured(&self, inputs: &[Tensor], time: Duration, alone: bool) {
        let Some((slot, hash)) = self.slot(inputs).filter(|_| time < FAST || alone) else { return };
        let old = slot.load(Relaxed);
        let streak = if old & !STREAK == hash { old & STREAK } else { 0 };
        let new = hash
            | match time {
                _ if time < FAST => (streak + 1).min(STREAK),
                // An interrupt costs about this much, and says little of the model.
                _ if time < FAST * 10 => streak.saturating_sub(2),
                _ => 0,
            };
        if new != old {
            slot.store(new, Relaxed);
        }
    }

    pub fn measured_in_place(&self, inputs: &[Tensor], time: Duration) {
        if time >= FAST {
            self.measured(inputs, time, true);
            self.held_caller_for(time);
        }
    }

    pub fn held_caller_for(&self, time: Duration) {
        if time >= STALL {
            let mut until = self.barred_until.lock();
            *until = Some(Instant::now() + time * PENALTY);
            self.stalled.store(true, Relaxed);
        }
    }

    /// `None` with strings, whose shape says nothing of their size.
    fn slot(&self, inputs: &[Tensor]) -> Option<(&AtomicU64, u64)> {
        let sizes = inputs.iter().flat_map(|input| input.shape().iter().copied().chain([input.items()]));
        let hash =
            sizes.fold(1_u64, |hash, size| (hash.rotate_left(23) ^ size as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let slot = &self.slots[(hash >> 32) as usize % self.slots.len()];
        inputs.iter().all(|input| input.dtype() != DType::String).then_some((slot, hash & !STREAK))
    }
}

/// Whether fast requests have been arriving together. Finding out costs a lone one a little, so it is seldom tried.
#[derive(Default)]
pub struct Arrivals {
    /// How many more requests run alone before the next try.
    alone: AtomicU64,
    /// Tries in a row that found no company.
    misses: AtomicU64,
}

impl Arrivals {
    pub fn may_have_company(&self) -> bool {
        self.alone.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err()
    }

    pub fn saw(&self, has_company: bool) {
        let misses = if has_company { 0 } else { (self.misses.load(Relaxed) + 1).min(7) };
        self.misses.store(misses, Relaxed);
        self.alone.store((1 << misses) / 2, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_is_fast_only_while_it_measures_so() {
        let zeros = |rows| [Tensor::from_values(DType::F32, &[rows, 2], std::iter::repeat(0.0))];
        let shapes = FastShapes::default();
        let learn = || (0..STREAK).for_each(|_| shapes.measured(&zeros(1), FAST / 2, true));
        learn();
        assert!(shapes.contains(&zeros(1)) && !shapes.contains(&zeros(2)));
        shapes.measured_in_place(&zeros(1), FAST * 2);
        assert!(!shapes.contains(&zeros(1)));
        learn();
        assert!(shapes.contains(&zeros(1)));
        shapes.measured_in_place(&zeros(1), STALL);
        learn();
        assert!(!shapes.contains(&zeros(1)));
        assert!(!shapes.is_barred(Instant::now() + STALL * PENALTY) && shapes.contains(&zeros(1)));
    }
}
