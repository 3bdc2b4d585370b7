//! The marker file, whose change asks for a reload.

use std::{fs, time::SystemTime};

use crate::{
    base::{
        encoding,
        spec::{ReloadSpec, Trigger},
    },
    os::libraries::cache::sha256,
};

/// What the trigger looks at.
#[derive(Clone, Debug, PartialEq)]
pub enum Mark {
    Time(SystemTime),
    Content(Vec<u8>),
}

impl Mark {
    /// `None` while the marker is missing or unreadable, which never asks for anything.
    pub fn read(spec: &ReloadSpec) -> Option<Self> {
        let metadata = fs::metadata(&spec.marker).ok().filter(fs::Metadata::is_file)?;
        Some(match spec.trigger {
            Trigger::Never => return None,
            Trigger::TimeDiffers | Trigger::TimeLater => Self::Time(metadata.modified().ok()?),
            Trigger::Content => Self::Content(sha256([&spec.marker]).ok()?.into()),
            Trigger::Text => {
                let bytes = fs::read(&spec.marker).ok()?;
                let text = encoding::text(&bytes);
                // Two revisions in another encoding could decode to the same text.
                let revision = if text.is_lossy { &bytes } else { text.content.as_bytes() };
                Self::Content(revision.trim_ascii().into())
            }
        })
    }

    /// Whether this asks for a reload of the version that was loaded at `loaded`.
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
        let mark = |seconds| Mark::Time(UNIX_EPOCH + Duration::from_secs(seconds));
        let asks = |trigger| [4, 5, 6].map(|now| mark(now).supersedes(Some(&mark(5)), trigger));
        assert_eq!(asks(Trigger::TimeDiffers), [true, false, true]);
        assert_eq!(asks(Trigger::TimeLater), [false, false, true]);
        assert!(mark(4).supersedes(None, Trigger::TimeLater));
    }
}
