use std::fmt;

use crate::{
    base::error::{self, Kind},
    embed::abi::error::code_of,
};

/// An error, with a kind and a message that says what to do. A network client would get the same message.
#[derive(Clone, Debug)]
pub struct Error(pub(super) error::Error);

/// What went wrong, as far as a caller can act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A mistake in the calling code.
    InvalidArgument,
    /// A flag, config file or model folder is wrong.
    Config,
    /// An engine library or converter can be neither found nor fetched.
    MissingLibrary,
    /// The request does not fit the model.
    InvalidInput,
    /// The request is past a size limit.
    TooLarge,
    /// There is no service, model or tensor of that name.
    NotFound,
    /// A queue or `--max_concurrency` is full. The same request may succeed later.
    Overloaded,
    /// The request's time ran out.
    DeadlineExceeded,
    /// The request was cancelled.
    Cancelled,
    /// The runtime is closed, the process is exiting, or the model is not loaded.
    Unavailable,
    /// The engine failed on this request.
    EngineFailed,
    /// The engine fails whatever it is given. Reload the model or, after a GPU fault, restart the process.
    EngineBroken,
    /// A user-defined op failed on this request.
    OpFailed,
    /// The process was forked while a runtime was open.
    Forked,
    /// A bug in Oarlock was caught. Please report it.
    Internal,
}

/// An internal kind for each public one. Every other internal kind is shown like the one here that has its C code.
const KINDS: [(Kind, ErrorKind); 15] = [
    (Kind::InvalidArgument, ErrorKind::InvalidArgument),
    (Kind::Config, ErrorKind::Config),
    (Kind::MissingLibrary, ErrorKind::MissingLibrary),
    (Kind::InvalidInput, ErrorKind::InvalidInput),
    (Kind::TooLarge, ErrorKind::TooLarge),
    (Kind::NotFound, ErrorKind::NotFound),
    (Kind::Overloaded, ErrorKind::Overloaded),
    (Kind::DeadlineExceeded, ErrorKind::DeadlineExceeded),
    (Kind::Cancelled, ErrorKind::Cancelled),
    (Kind::Unavailable, ErrorKind::Unavailable),
    (Kind::Engine, ErrorKind::EngineFailed),
    (Kind::EngineBroken, ErrorKind::EngineBroken),
    (Kind::Op, ErrorKind::OpFailed),
    (Kind::Forked, ErrorKind::Forked),
    (Kind::Internal, ErrorKind::Internal),
];

impl Error {
    /// Makes an error for an [`Op`](crate::Op) to return. A client gets `InvalidInput`, `TooLarge`, `Overloaded`,
    /// `Unavailable` and `DeadlineExceeded` as they are, and `OpFailed` for any other kind.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let kind = KINDS.iter().find(|row| row.1 == kind).map_or(Kind::Internal, |row| row.0);
        Self(error::Error { kind, message: message.to_string() })
    }

    /// Returns what went wrong.
    pub fn kind(&self) -> ErrorKind {
        KINDS.iter().find(|row| code_of(row.0) == code_of(self.0.kind)).map_or(ErrorKind::Internal, |row| row.1)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Error {}
