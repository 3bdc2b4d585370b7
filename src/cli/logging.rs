//! Sends log lines to standard error and a command's results to standard output.

use std::io::{self, Write};

use crate::config::{flags::Flags, settings};

pub fn start(flags: &Flags) {
    // A closed standard error must not stop the server, so failures to log are not reported.
    let logger = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(settings::log_level(flags))
        .with_target(false)
        .log_internal_errors(false);
    if flags.text("log_format") == "json" { logger.json().flatten_event(true).init() } else { logger.init() }
}

/// Prints a line to standard output. Unlike `println!`, it does not panic when the reader has gone.
pub fn print_line(text: impl std::fmt::Display) {
    _ = writeln!(io::stdout(), "{text}");
}

pub fn print_error(text: impl std::fmt::Display) {
    _ = writeln!(io::stderr(), "{text}");
}
