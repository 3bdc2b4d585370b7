//! The op types and engines that a workflow may name.

use crate::config::flags::Flags;

pub const READER: &str = "GeneralReaderOp";
pub const INFER: &str = "GeneralInferOp";
pub const RESPONSE: &str = "GeneralResponseOp";
pub const BUILT_IN: [&str; 3] = [READER, INFER, RESPONSE];

/// The flags, engines and user-defined op types that a workflow can refer to.
#[derive(Clone, Copy)]
pub struct Known<'a> {
    pub flags: &'a Flags,
    /// The names of the engines, or `None` if they are not all known.
    pub engines: Option<&'a [&'a str]>,
    pub op_types: &'a [&'a str],
}
