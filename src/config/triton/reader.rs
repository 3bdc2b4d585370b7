//! A model's config as it is being read. Each sibling file adds the methods for one part of the config.

use std::path::Path;

use crate::{
    base::{error::Report, proto::inference::ModelConfig},
    config::prototxt::Place,
};

/// A config being read. It is completed on the way, as clients will be shown it.
pub(super) struct Reader<'a> {
    pub config: ModelConfig,
    pub place: Place<'a>,
    pub folder: &'a Path,
    /// False while a config is checked alone, and no file that it names is read.
    pub has_files: bool,
    pub report: &'a mut Report,
    /// Whether the model's file may supply what the config lacks.
    pub completes: bool,
}
