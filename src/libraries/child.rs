//! Helper programs: run to their end, within a time limit, and never outliving this process.

use std::{
    io::{self, Read, Seek},
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

pub struct Finished {
    pub status: ExitStatus,
    /// Standard output and standard error together.
    pub output: String,
}

impl Finished {
    /// The last lines of output, indented for an error message.
    pub fn tail(&self) -> String {
        let lines: Vec<&str> = self.output.lines().filter(|line| !line.trim().is_empty()).collect();
        lines[lines.len().saturating_sub(8)..].iter().map(|line| format!("\n    {line}")).collect()
    }
}

/// Calls `tick` with the time so far, every few seconds. The output is held in a file under `scratch`.
pub fn run(
    command: &mut Command,
    scratch: &Path,
    limit: Duration,
    mut tick: impl FnMut(Duration),
) -> io::Result<Finished> {
    const TICK: Duration = Duration::from_secs(3);
    let mut log = tempfile::tempfile_in(scratch)?;
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    // SAFETY: the closure makes only system calls, which are safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            Ok(())
        });
    }
    let mut child = command.spawn()?;
    let (started, mut next_tick) = (Instant::now(), TICK);
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if started.elapsed() > limit {
            child.kill()?;
            child.wait()?;
            return Err(io::Error::new(io::ErrorKind::TimedOut, format!("it was stopped after {} s", limit.as_secs())));
        }
        if started.elapsed() > next_tick {
            tick(next_tick);
            next_tick += TICK;
        }
        thread::sleep(Duration::from_millis(10));
    };
    let mut output = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut output)?;
    Ok(Finished { status, output: String::from_utf8_lossy(&output).into_owned() })
}
