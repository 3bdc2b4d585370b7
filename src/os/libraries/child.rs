//! Runs helper programs to their end, within a time limit, and never lets them outlive this process.

use std::{
    io::{self, Read, Seek},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::Path,
    process::{Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

pub struct Finished {
    /// The exit status, or `None` if the host's SIGCHLD handling took it. Only the program's files then show success.
    pub status: Option<ExitStatus>,
    /// Standard output and standard error together.
    pub output: String,
}

impl Finished {
    pub fn has_failed(&self) -> bool {
        self.status.is_some_and(|status| !status.success())
    }

    /// Returns the last lines of output, indented for an error message.
    pub fn tail(&self) -> String {
        let lines: Vec<&str> = self.output.lines().filter(|line| !line.trim().is_empty()).collect();
        lines[lines.len().saturating_sub(8)..].iter().map(|line| format!("\n    {line}")).collect()
    }
}

/// Makes the program die with this thread, even after a SIGKILL. It also inherits no blocked signal and dumps no core.
pub fn tie_to_this_thread(command: &mut Command) {
    let parent = std::process::id();
    // SAFETY: the closure makes only system calls, which are safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            let mut none = std::mem::zeroed();
            libc::sigemptyset(&mut none);
            libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            // The parent may have ended before the death signal was set.
            if libc::getppid() as u32 == parent { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
        });
    }
}

/// Runs `command` for at most `limit`, with its output in a file under `scratch`. Calls `tick` every few seconds.
pub fn run(
    command: &mut Command,
    scratch: &Path,
    limit: Duration,
    mut tick: impl FnMut(Duration),
) -> io::Result<Finished> {
    const TICK: Duration = Duration::from_secs(3);
    let mut log = tempfile::tempfile_in(scratch)?;
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    tie_to_this_thread(command);
    let mut child = command.spawn()?;
    let started = Instant::now();
    let mut next_tick = TICK;
    let status = loop {
        match child.try_wait() {
            Ok(None) => {}
            Err(cause) if cause.raw_os_error() == Some(libc::ECHILD) => break None,
            ended => break ended?,
        }
        if started.elapsed() > limit {
            child.kill()?;
            _ = child.wait();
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

/// Returns two descriptors whose closing makes the kernel kill the process `group`, however this process ends.
/// They are the ends of a pipe, and each is set to send SIGKILL to the group when the other closes.
pub fn kill_at_exit(group: u32) -> io::Result<[OwnedFd; 2]> {
    const F_SETSIG: libc::c_int = 10;
    let ends: [OwnedFd; 2] = io::pipe().map(|(reader, writer)| [reader.into(), writer.into()])?;
    let settings = [(libc::F_SETOWN, -(group as i32)), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)];
    for (end, (command, value)) in ends.iter().flat_map(|end| settings.map(|setting| (end, setting))) {
        // SAFETY: the descriptor is open, and these commands take only a number.
        if unsafe { libc::fcntl(end.as_raw_fd(), command, value) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(ends)
}
