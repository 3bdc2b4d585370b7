//! The op types and engines that a workflow may name.

use crate::config::flags::Flags;

pub const READER: &str = "GeneralReaderOp";
pub const INFER: &str = "GeneralInferOp";
pub const RESPONSE: &str = "GeneralResponseOp";
pub const BUILT_IN: [&str; 3] = [READER, INFER, RESPONSE];

/// What a workflow can refer to.
#[derive(Clone, Copy)]
pub struct Known<'a> {
    pub flags: &'a Flags,
    /// `None` when the engines' names are not all known.
    pub engines: Option<&'a [&'a str]>,
    pub op_types: &'a [&'a str],
}
