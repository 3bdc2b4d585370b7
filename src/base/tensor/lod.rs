//! Level-of-detail (LoD) offsets: how a tensor's rows group into sequences.

use std::ops::Range;

use crate::base::error::{Result, bail};

/// Levels of offsets, outermost first. Each indexes the level below it, and the last indexes rows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Lod(Vec<Vec<usize>>);

impl Lod {
    pub const MAX_LEVELS: usize = 8;

    /// Wraps `levels` unchecked. Call [`check`](Self::check) before using them with a tensor.
    pub fn new(levels: Vec<Vec<usize>>) -> Self {
        Self(levels)
    }

    /// Reads levels written one after another. A 0 opens a level only after an offset above 0, so a level may
    /// start with empty sequences.
    pub fn from_flat(offsets: impl IntoIterator<Item = i64>) -> Result<Self> {
        let mut levels: Vec<Vec<usize>> = Vec::new();
        for offset in offsets {
            let Ok(offset) = usize::try_from(offset) else {
                bail!(InvalidInput, "lod has the negative offset {offset}; offsets count rows from 0");
            };
            let depth = levels.len();
            match levels.last_mut() {
                Some(level) if offset != 0 || level.last() == Some(&0) => level.push(offset),
                _ if depth == Self::MAX_LEVELS => {
                    bail!(InvalidInput, "lod has more than {} levels; every 0 opens one", Self::MAX_LEVELS)
                }
                _ => levels.push(vec![offset]),
            }
        }
        Ok(Self(levels))
    }

    pub fn check(&self, rows: usize) -> Result<()> {
        for (depth, level) in self.0.iter().enumerate() {
            let (Some(0), Some(&end)) = (level.first(), level.last()) else {
                bail!(
                    InvalidInput,
                    "lod level {depth} must start at 0, but starts with {:?}",
                    &level[..level.len().min(4)]
                );
            };
            if let Some(pair) = level.windows(2).find(|pair| pair[0] > pair[1]) {
                bail!(InvalidInput, "lod level {depth} must not decrease, but {} follows {}", pair[1], pair[0]);
            }
            let (below, unit) = match self.0.get(depth + 1) {
                Some(next) => (next.len().saturating_sub(1), "sequences of the next level"),
                None => (rows, "rows of the tensor"),
            };
            if end != below {
                bail!(InvalidInput, "lod level {depth} must end at {below}, the {unit}, but ends at {end}");
            }
        }
        Ok(())
    }

    pub fn levels(&self) -> &[Vec<usize>] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the offsets of the outer sequences in `range`, rebased to 0, and the rows that they cover.
    pub fn slice(&self, mut range: Range<usize>) -> (Self, Range<usize>) {
        let levels = self.0.iter().map(|level| {
            let part = &level[range.start..=range.end];
            range = part[0]..part[part.len() - 1];
            part.iter().map(|offset| offset - part[0]).collect()
        });
        (Self(levels.collect()), range)
    }

    /// Appends the sequences of `other`, which must have as many levels.
    pub fn append(&mut self, other: &Self) {
        for (level, added) in self.0.iter_mut().zip(&other.0) {
            let base = level[level.len() - 1];
            level.extend(added[1..].iter().map(|offset| base + offset));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_zero_is_an_empty_sequence_not_a_level() {
        assert_eq!(Lod::from_flat([0, 0, 2]).unwrap().levels(), [vec![0, 0, 2]]);
        assert_eq!(Lod::from_flat([0, 2, 3, 0, 0, 4, 6]).unwrap().levels(), [vec![0, 2, 3], vec![0, 0, 4, 6]]);
    }

    #[test]
    fn slices_rebase_and_append_back() {
        let whole = Lod::from_flat([0, 2, 3, 0, 1, 4, 6]).unwrap();
        let ((mut head, head_rows), (tail, tail_rows)) = (whole.slice(0..1), whole.slice(1..2));
        assert_eq!((head_rows, tail_rows), (0..4, 4..6));
        assert_eq!(tail.levels(), [vec![0, 1], vec![0, 2]]);
        head.append(&tail);
        assert_eq!(head, whole);
    }
}
