//! Distinguishes a folder that is empty because its volume dropped out from one whose models were removed.

use std::collections::BTreeSet;

use crate::{base::tensor::Name, config::triton::Listing};

/// For each folder of the repository, its last trusted listing, and whether its volume has seemed lost since.
#[derive(Default)]
pub struct Volumes(Vec<(Listing, bool)>);

impl Volumes {
    /// Returns the models that are missing from `listings` only because their volume seems lost.
    pub fn unreachable(&mut self, listings: &[Listing]) -> BTreeSet<Name> {
        if self.0.is_empty() {
            self.0.extend(listings.iter().map(|listing| (listing.clone(), false)));
        }
        let mut names = BTreeSet::new();
        for ((known, was_lost), now) in self.0.iter_mut().zip(listings) {
            // An emptied folder is trusted if it had one model and keeps its device and inode. One that had several is
            // not, since a failed mount may keep those too.
            let is_suspect = known.names.len() > 1 || (known.names.len() == 1 && known.identity != now.identity);
            let is_lost = now.names.is_empty() && is_suspect;
            if is_lost && !*was_lost {
                let advice = "if it was emptied on purpose, restart the server";
                let root = now.root.display();
                tracing::error!("{root} has turned up empty, as when a volume drops out, so its models stay; {advice}");
            }
            *was_lost = is_lost;
            if is_lost { names.extend(known.names.iter().cloned()) } else { *known = now.clone() }
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how many models are unreachable after each listing, which is an inode and a letter for each model.
    fn unreachable<const N: usize>(listings: [(u64, &str); N]) -> [usize; N] {
        let mut volumes = Volumes::default();
        listings.map(|(inode, names)| {
            let names = names.chars().map(|letter| letter.to_string().into()).collect();
            volumes.unreachable(&[Listing { root: "models".into(), identity: (1, inode), names }]).len()
        })
    }

    #[test]
    fn models_that_go_one_at_a_time_were_removed() {
        assert_eq!(unreachable([(1, "ab"), (1, "a"), (1, ""), (2, "")]), [0; 4]);
    }

    #[test]
    fn an_empty_folder_is_not_believed_if_it_is_another_or_lost_several_models() {
        assert_eq!(unreachable([(1, "a"), (2, ""), (2, ""), (1, "a")]), [0, 1, 1, 0]);
        assert_eq!(unreachable([(1, "ab"), (1, ""), (3, "c")]), [0, 2, 0]);
    }
}
