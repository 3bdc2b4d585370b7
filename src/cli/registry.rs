//! `serving stop` and `serving kill`, and the records by which they find servers.
//!
//! A server holds a lock on its record for as long as it lives. The process to signal is the one that the kernel
//! names as the lock's holder, never a number read from a file, so a stale record cannot hit a stranger.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tempfile::TempPath;

use super::logging::say;
use crate::{
    base::error::{Error, Result, bail, error, list},
    os::libraries::Libraries,
};

#[derive(Serialize, Deserialize)]
struct Record {
    /// Never empty.
    ports: Vec<u16>,
    home: String,
    /// The longest that a graceful stop can take.
    stop_seconds: u64,
}

/// Removes the record when dropped.
pub struct Registration {
    _path: TempPath,
    _locked: File,
}

/// As in Paddle, `$SERVING_HOME` or else the working directory groups the servers that one `stop` ends.
fn home() -> String {
    let home = env::var_os("SERVING_HOME").filter(|home| !home.is_empty()).map_or(PathBuf::from("."), PathBuf::from);
    home.canonicalize().unwrap_or(home).to_string_lossy().into_owned()
}

pub fn register(libraries: &Libraries, ports: Vec<u16>, longest_stop: Duration) -> Result<Registration> {
    let shelf = libraries.cache_folder("servers")?;
    shelf.create()?;
    // Clears away the records of killed servers.
    drop(running(shelf.path()));
    let write = || {
        let (mut file, path) = tempfile::Builder::new().prefix("server-").tempfile_in(shelf.path())?.into_parts();
        lock(&file, libc::F_SETLK)?;
        file.write_all(&serde_json::to_vec(&Record { ports, home: home(), stop_seconds: longest_stop.as_secs() })?)?;
        Ok(Registration { _path: path, _locked: file })
    };
    write().map_err(Error::file("write in", shelf.path()))
}

/// Takes (`F_SETLK`) or asks about (`F_GETLK`) a write lock on the whole file.
fn lock(file: &File, command: libc::c_int) -> io::Result<libc::flock> {
    // SAFETY: all zeros is a valid `flock`, and means the whole file; `fcntl` gets a live descriptor and that struct.
    unsafe {
        let mut range: libc::flock = std::mem::zeroed();
        range.l_type = libc::F_WRLCK as _;
        if libc::fcntl(file.as_raw_fd(), command, &mut range) == 0 {
            Ok(range)
        } else {
            Err(io::Error::last_os_error())
        }
    }
}

/// The process that holds the file's lock; 0 or less if it is in another PID namespace or on another machine.
fn holder(file: &File) -> Option<libc::pid_t> {
    lock(file, libc::F_GETLK).ok().filter(|range| i32::from(range.l_type) != libc::F_UNLCK).map(|range| range.l_pid)
}

struct Running {
    pid: libc::pid_t,
    record: Record,
    file: File,
    path: PathBuf,
}

fn running(folder: &Path) -> Vec<Running> {
    let find = |entry: fs::DirEntry| {
        let path = entry.path();
        let file = File::open(entry.path()).ok()?;
        // A record is written after it is locked, so one that can be read but has no holder is stale.
        let record = serde_json::from_reader(&file).ok()?;
        let Some(pid) = holder(&file) else { return fs::remove_file(path).ok().and(None) };
        (pid > 0).then_some(Running { pid, record, file, path })
    };
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(find).collect()
}

impl Running {
    /// The descriptor pins the process, and the lock is checked after that, so its number cannot have been reused.
    fn signal(&self, signal: libc::c_int) -> io::Result<()> {
        // SAFETY: these system calls take only numbers, and a new descriptor is ours to close.
        let sent = unsafe {
            let descriptor = libc::syscall(libc::SYS_pidfd_open, self.pid, 0);
            let pinned = (descriptor >= 0).then(|| OwnedFd::from_raw_fd(descriptor as i32));
            match pinned {
                _ if holder(&self.file) != Some(self.pid) => 0,
                Some(process) => libc::syscall(libc::SYS_pidfd_send_signal, process.as_raw_fd(), signal, 0_usize, 0),
                // Linux before 5.3.
                None => libc::kill(self.pid, signal).into(),
            }
        };
        if sent == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

/// Signals the server on `port`, or else all of this home, and waits until they have ended.
pub fn stop(libraries: &Libraries, port: Option<u16>, signal: libc::c_int) -> Result<()> {
    let all = running(libraries.cache_folder("servers")?.path());
    let home = home();
    let (chosen, others): (Vec<_>, Vec<_>) = all
        .into_iter()
        .partition(|each| port.map_or(each.record.home == home, |port| each.record.ports.contains(&port)));
    if chosen.is_empty() {
        let place = port.map_or(format!("was started in {home}"), |port| format!("is on port {port}"));
        let others = list(
            others.iter().map(|each| format!("--port {} (started in {})", each.record.ports[0], each.record.home)),
        );
        bail!(Config, "no running server {place}; others of this user and cache: {others}");
    }
    for server in &chosen {
        server.signal(signal).map_err(|cause| error!(Config, "cannot signal process {}: {cause}", server.pid))?;
    }
    let started = Instant::now();
    for Running { pid, record, file, path } in chosen {
        while holder(&file).is_some() {
            if started.elapsed().as_secs() > record.stop_seconds + 5 {
                bail!(
                    Unavailable,
                    "process {pid} on port {} has not stopped; `serving kill` ends it at once",
                    record.ports[0]
                );
            }
            thread::sleep(Duration::from_millis(10));
        }
        _ = fs::remove_file(path);
        say(format_args!("stopped process {pid} on port {}", record.ports[0]));
    }
    Ok(())
}
