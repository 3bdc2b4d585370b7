//! Reads the marker file, whose change asks for a reload.

use std::{fs, time::SystemTime};

use crate::{
    base::{
        encoding,
        spec::{ReloadSpec, Trigger},
    },
    os::libraries::cache::sha256,
};

/// The part of the marker file's state that the trigger compares.
#[derive(Clone, Debug, PartialEq)]
pub enum MarkerState {
    Time(SystemTime),
    Content(Vec<u8>),
}

impl MarkerState {
    /// Reads the marker. Returns `None`, which never asks for a reload, if it is missing, unreadable or not watched.
    pub fn read(spec: &ReloadSpec) -> Option<Self> {
        let metadata = fs::metadata(&spec.marker).ok().filter(fs::Metadata::is_file)?;
        Some(match spec.trigger {
            Trigger::Never => return None,
            Trigger::TimeDiffers | Trigger::TimeLater => Self::Time(metadata.modified().ok()?),
            Trigger::Content => Self::Content(sha256([&spec.marker]).ok()?.into()),
            Trigger::Text => {
                let bytes = fs::read(&spec.marker).ok()?;
                let text = encoding::text(&bytes);
                // Two revisions in an unknown encoding could decode to the same text, so their bytes are compared.
                let revision = if text.is_lossy { &bytes } else { text.content.as_bytes() };
                Self::Content(revision.trim_ascii().into())
            }
        })
    }

    /// Returns whether this state asks for a reload of a version that was loaded when the state was `loaded`.
    pub fn supersedes(&self, loaded: Option<&Self>, trigger: Trigger) -> bool {
        match (self, loaded) {
            (Self::Time(now), Some(Self::Time(then))) if trigger == Trigger::TimeLater => now > then,
            _ => Some(self) != loaded,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn any_other_time_asks_for_a_reload_unless_it_must_be_later() {
        let mark = |seconds| MarkerState::Time(UNIX_EPOCH + Duration::from_secs(seconds));
        let asks = |trigger| [4, 5, 6].map(|now| mark(now).supersedes(Some(&mark(5)), trigger));
        assert_eq!(asks(Trigger::TimeDiffers), [true, false, true]);
        assert_eq!(asks(Trigger::TimeLater), [false, false, true]);
        assert!(mark(4).supersedes(None, Trigger::TimeLater));
    }
}
