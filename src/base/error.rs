//! The one error type, and the helpers that make its messages say where and what to do.

use std::{any::Any, fmt, io, path::Path};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, as far as a caller can act on it. Each protocol maps these to its own codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A host or an op passed what its interface rules out.
    InvalidArgument,
    /// A flag, config file or model folder is wrong.
    Config,
    /// A library or tool that a model needs is not to be had.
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
    /// There is no model or output of the name that a host gave.
    NotFound,
    /// The protocol has it, but Oarlock does not, or has not been told to allow it.
    Unsupported,
    AlreadyExists,
    /// The request came without TLS to a port that has it.
    Unsecured,
    /// The request has no valid token.
    Unauthenticated,
    /// Its sender may not do that.
    Forbidden,
    /// A bound was reached; the same request may succeed later.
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
    /// The runtime's threads stayed behind in a parent process.
    Forked,
    Internal,
}

impl Kind {
    /// A pipeline's call of another server failed.
    pub const REMOTE: Self = Self::Coded(9000);

    /// As `err_no` in Paddle's pipelines.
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

    /// Whether an op chose the code itself, outside those that have a meaning to Paddle.
    pub fn is_products(self) -> bool {
        matches!(self, Self::Coded(code) if !(3000..=10000).contains(&code) || code % 1000 > 3)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Error {
    pub kind: Kind,
    pub message: String,
}

/// `error!(Config, "format {args}")` makes an [`Error`].
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::base::error::Error { kind: $crate::base::error::Kind::$kind, message: format!($($message)+) }
    };
}

/// `bail!(Config, "format {args}")` returns an [`Error`].
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::base::error::error!($($error)+)) };
}

pub(crate) use {bail, error};

impl Error {
    /// Puts `subject: ` before the message.
    pub fn about(self, subject: impl fmt::Display) -> Self {
        Self { kind: self.kind, message: format!("{subject}: {}", self.message) }
    }

    /// For `map_err` on a file operation: "cannot `action` `path`: reason".
    pub fn file<'a>(action: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Self + 'a {
        move |cause| error!(Config, "cannot {action} {}: {cause}", path.display())
    }

    pub fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        error!(Internal, "a bug in Oarlock stopped this work; please report it: {}", panic_text(&*payload))
    }

    /// Several errors as one, of the first one's kind.
    pub fn all(errors: Vec<Self>) -> Self {
        let messages: Vec<&str> = errors.iter().map(|error| &*error.message).collect();
        Self { kind: errors.first().map_or(Kind::Internal, |first| first.kind), message: messages.join("\n") }
    }
}

pub fn panic_text(payload: &(dyn Any + Send)) -> &str {
    payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str)).unwrap_or("panic")
}

/// The dynamic loader's own words.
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

/// Where a setting was written.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Origin {
    #[default]
    CommandLine,
    /// A file that has no line to show.
    File(String),
    /// Line and column count from 1, in characters.
    Line { file: String, line: usize, column: usize, text: String },
}

impl Origin {
    /// `file:line:column: message`, on one line.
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

/// Everything found wrong in one pass, so that a user can mend it all at once.
#[derive(Debug, Default)]
pub struct Report {
    pub errors: Vec<Error>,
    /// One line each: settings without effect, and doubts that do not stop serving.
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

    /// The value, or `None` after recording the error.
    pub fn keep<T>(&mut self, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(error) if self.errors.contains(&error) => {}
            Err(error) => self.errors.push(error),
        }
        None
    }
}

/// The candidate that is spelled most like `word`.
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

/// `a, b, c`, or `none`.
pub fn list<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}

/// A client's own text, quoted and cut to a length that fits in a message.
pub fn quote(text: &str) -> String {
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
