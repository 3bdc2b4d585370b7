//! The one error type, and the helpers that make its messages say where and what to do.

use std::{any::Any, fmt, io, path::Path};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, as far as a caller can act on it. Each protocol maps these to its own codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Kind {
    /// A host program or an op passed an argument that the interface forbids.
    InvalidArgument,
    /// A flag, config file or model folder is wrong.
    Config,
    /// A library or tool that a model needs can be neither found nor fetched.
    MissingLibrary,
    /// The request's bytes cannot be parsed.
    Malformed,
    /// The request parses, but does not fit the model.
    InvalidInput,
    TooLarge,
    /// The request's bytes came too slowly.
    SlowClient,
    NoService,
    NoMethod,
    /// There is no model or output with the name that a host program gave.
    NotFound,
    /// The request uses a feature of its protocol that Oarlock lacks, or that the flags do not enable.
    Unsupported,
    AlreadyExists,
    /// The request came in plain text to a port that requires TLS.
    Unsecured,
    /// The request has no valid token.
    Unauthenticated,
    /// The client's token does not allow this action.
    Forbidden,
    /// A limit was reached. The same request may succeed later.
    Overloaded,
    DeadlineExceeded,
    Cancelled,
    /// The server is stopping or the model is not loaded; another replica may answer.
    Unavailable,
    /// The engine failed on this request.
    Engine,
    /// The engine fails whatever it is given.
    EngineBroken,
    /// A user-defined op failed on this request.
    Op,
    /// A pipeline's op failed with this `err_no`.
    Coded(i32),
    /// A Python model failed the request with this code of Triton's.
    Model(ModelCode),
    /// The process was forked while a runtime was open, so it has none of that runtime's threads.
    Forked,
    Internal,
}

/// The codes that a Python model chooses from, in the order of their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum ModelCode {
    Unknown,
    Internal,
    NotFound,
    InvalidArg,
    Unavailable,
    Unsupported,
    AlreadyExists,
    Cancelled,
}

impl Kind {
    /// The error kind of a pipeline's failed call to another server.
    pub const REMOTE: Self = Self::Coded(9000);

    /// Returns the `err_no` that Paddle's pipelines use for this kind.
    pub fn pipeline_code(self) -> i32 {
        match self {
            Self::Coded(code) => code,
            Self::Unsupported | Self::NoMethod => 3000,
            Self::Unavailable | Self::Overloaded | Self::EngineBroken | Self::MissingLibrary => 3001,
            Self::NoService | Self::NotFound => 3002,
            Self::Config => 4000,
            Self::InvalidInput | Self::TooLarge => 5000,
            Self::DeadlineExceeded | Self::SlowClient => 6000,
            Self::Malformed => 8000,
            _ => 10000,
        }
    }

    /// Returns the kind of the failure that an op reports with this `err_no`.
    pub fn of_pipeline_code(code: i32) -> Self {
        let mut meant = [Self::Op, Self::InvalidInput, Self::DeadlineExceeded].into_iter();
        meant.find(|kind| kind.pipeline_code() == code).unwrap_or(Self::Coded(code))
    }

    /// Returns whether an op chose this code itself, outside the codes that Paddle reserves.
    pub fn is_op_defined(self) -> bool {
        matches!(self, Self::Coded(code) if !(3000..=10000).contains(&code) || code % 1000 > 3)
    }
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Error {
    pub kind: Kind,
    pub message: String,
}

/// Makes an [`Error`] from a kind and a format string, as in `error!(Config, "cannot use {name}")`.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {{
        $crate::base::error::Error::format($crate::base::error::Kind::$kind, format_args!($($message)+))
    }};
}

/// Returns early with an [`Error`]. It takes the same arguments as `error!`.
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::base::error::error!($($error)+)) };
}

pub(crate) use {bail, error};

impl Error {
    /// Does the work of `error!`. Being cold, it moves the code of each failure away from that of a success.
    #[cold]
    #[inline(never)]
    pub fn format(kind: Kind, message: fmt::Arguments) -> Self {
        Self { kind, message: fmt::format(message) }
    }

    /// Returns the message without its advice.
    pub fn reason(&self) -> &str {
        self.message.split(';').next().unwrap_or("")
    }

    /// Puts `subject: ` before the message.
    #[cold]
    pub fn about(self, subject: impl fmt::Display) -> Self {
        Self { kind: self.kind, message: format!("{subject}: {}", self.message) }
    }

    /// Returns a `map_err` function for a file operation. Its message is "cannot `action` `path`: reason".
    pub fn file<'a>(action: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Self + 'a {
        move |cause| error!(Config, "cannot {action} {}: {cause}", path.display())
    }

    #[cold]
    pub fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        error!(Internal, "a bug in Oarlock stopped this work; please report it: {}", panic_text(&*payload))
    }

    /// Joins several errors into one, which takes the kind of the first.
    pub fn all(errors: Vec<Self>) -> Self {
        let messages: Vec<&str> = errors.iter().map(|error| &*error.message).collect();
        Self { kind: errors.first().map_or(Kind::Internal, |first| first.kind), message: messages.join("\n") }
    }
}

pub fn panic_text(payload: &(dyn Any + Send)) -> &str {
    payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str)).unwrap_or("panic")
}

/// Returns the dynamic loader's own message, without the wrapping that `libloading` adds.
pub fn loader_reason(cause: &libloading::Error) -> String {
    std::error::Error::source(cause).map_or(cause.to_string(), ToString::to_string)
}

/// Runs `work`, turning a panic into an error.
#[inline(always)]
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::from_panic(panic)))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// The place where a setting was written, for messages to point at.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Origin {
    #[default]
    CommandLine,
    /// A whole file, where no line can be shown.
    File(String),
    /// A position in a text file. The line and the column count from 1, and the column counts characters.
    Line { file: String, line: usize, column: usize, text: String },
}

impl Origin {
    /// Formats `message` on one line, as `file:line:column: message`.
    pub fn brief(&self, message: impl fmt::Display) -> String {
        match self {
            Self::CommandLine => message.to_string(),
            Self::File(file) => format!("{file}: {message}"),
            Self::Line { file, line, column, .. } => format!("{file}:{line}:{column}: {message}"),
        }
    }

    /// Adds the place to `error`, with the line itself and a caret under the column.
    pub fn locate(&self, error: Error) -> Error {
        const SHOWN: usize = 160;
        let mut message = self.brief(error.message);
        if let Self::Line { line, column, text, .. } = self {
            let skipped = column.saturating_sub(SHOWN * 3 / 4);
            let shown: String =
                text.chars().skip(skipped).take(SHOWN).map(|c| if c.is_control() { ' ' } else { c }).collect();
            message += &format!("\n{line:>5} | {shown}\n      | {:>1$}", "^", column - skipped);
        }
        Error { kind: error.kind, message }
    }

    pub fn error(&self, message: impl fmt::Display) -> Error {
        self.locate(error!(Config, "{message}"))
    }
}

/// The errors and notices of one pass over a config, collected so that a user can fix them all at once.
#[derive(Debug, Default)]
pub struct Report {
    pub errors: Vec<Error>,
    /// One-line warnings that do not stop serving, such as that a setting has no effect.
    pub notices: Vec<String>,
}

impl Report {
    pub fn error(&mut self, at: &Origin, message: impl fmt::Display) {
        self.keep::<()>(Err(at.error(message)));
    }

    pub fn notice(&mut self, at: &Origin, message: impl fmt::Display) {
        let notice = at.brief(message);
        if !self.notices.contains(&notice) {
            self.notices.push(notice);
        }
    }

    pub fn log_notices(&mut self) {
        self.notices.drain(..).for_each(|notice| tracing::warn!("{notice}"));
    }

    /// Returns the value of `result`, or records its error and returns `None`. A repeated error is recorded once.
    pub fn keep<T>(&mut self, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(error) if self.errors.contains(&error) => {}
            Err(error) => self.errors.push(error),
        }
        None
    }
}

/// Returns the candidate that is spelled most like `word`, however unlike. It is `None` only without candidates.
pub fn nearest<S: AsRef<str>>(word: &str, candidates: impl IntoIterator<Item = S>) -> Option<S> {
    let word: String = word.chars().take(100).collect::<String>().to_lowercase();
    let likeness = |candidate: &S| {
        let candidate = candidate.as_ref().to_lowercase();
        let edits = strsim::osa_distance(&word, &candidate) as f64 / word.len().max(candidate.len()).max(1) as f64;
        strsim::jaro_winkler(&word, &candidate) - edits
    };
    let scored = candidates.into_iter().map(|candidate| (likeness(&candidate), candidate));
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|best| best.1)
}

/// Formats `items` as `a, b, c`, or as `none` if there are none.
pub fn list<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}

/// Formats a count with its noun, as `1 row` or `2 rows`. The noun's plural must be regular.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Quotes a text from a client, and cuts it to a length that fits in a message.
pub fn quote(text: &str) -> String {
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
