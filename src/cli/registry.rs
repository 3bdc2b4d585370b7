//! `serving stop` and `serving kill`, and the records by which they find servers.
//!
//! A server holds a lock on its record for as long as it lives. The process to signal is the one that the kernel
//! names as the lock's holder, never a number read from a file, so a stale record cannot hit an unrelated process.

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

use super::logging::print_line;
use crate::{
    base::error::{Error, Result, bail, error, list},
    os::libraries::Libraries,
};

#[derive(Serialize, Deserialize)]
struct Record {
    /// The ports that the server takes requests on. There is at least one.
    ports: Vec<u16>,
    home: String,
    /// The longest that a graceful stop can take.
    stop_seconds: u64,
}

/// A server's locked record. Dropping it removes the record.
pub struct Registration {
    _path: TempPath,
    _locked: File,
}

/// Returns the folder by which `stop` picks its servers. As in Paddle, it is `$SERVING_HOME` or else `.`.
fn home() -> String {
    let home = env::var_os("SERVING_HOME").filter(|home| !home.is_empty()).map_or(PathBuf::from("."), PathBuf::from);
    home.canonicalize().unwrap_or(home).to_string_lossy().into_owned()
}

pub fn register(libraries: &Libraries, ports: Vec<u16>, longest_stop: Duration) -> Result<Registration> {
    let cache_folder = libraries.cache_folder("servers")?;
    cache_folder.create()?;
    // Listing the running servers removes the records of killed ones.
    drop(running(cache_folder.path()));
    let write = || {
        let (mut file, path) =
            tempfile::Builder::new().prefix("server-").tempfile_in(cache_folder.path())?.into_parts();
        lock(&file, libc::F_SETLK)?;
        file.write_all(&serde_json::to_vec(&Record { ports, home: home(), stop_seconds: longest_stop.as_secs() })?)?;
        Ok(Registration { _path: path, _locked: file })
    };
    write().map_err(Error::file("write in", cache_folder.path()))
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

/// Returns the process that holds the file's lock. The id is 0 or less for another PID namespace or machine.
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
    /// Signals the server. A pidfd pins the process before the lock is checked, so its id cannot have been reused.
    fn signal(&self, signal: libc::c_int) -> io::Result<()> {
        // SAFETY: these system calls take only numbers, and a new descriptor is ours to close.
        let sent = unsafe {
            let descriptor = libc::syscall(libc::SYS_pidfd_open, self.pid, 0);
            let pinned = (descriptor >= 0).then(|| OwnedFd::from_raw_fd(descriptor as i32));
            match pinned {
                _ if holder(&self.file) != Some(self.pid) => 0,
                Some(process) => libc::syscall(libc::SYS_pidfd_send_signal, process.as_raw_fd(), signal, 0_usize, 0),
                // Linux before 5.3 has no pidfd.
                None => libc::kill(self.pid, signal).into(),
            }
        };
        if sent == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

/// Signals the server on `port`, or else all that have this process's [`home`], and waits until they have ended.
pub fn stop(libraries: &Libraries, port: Option<u16>, signal: libc::c_int) -> Result<()> {
    let all = running(libraries.cache_folder("servers")?.path());
    let home = home();
    let is_chosen = |each: &Running| port.map_or(each.record.home == home, |port| each.record.ports.contains(&port));
    let (chosen, others): (Vec<_>, Vec<_>) = all.into_iter().partition(is_chosen);
    if chosen.is_empty() {
        let place = port.map_or(format!("was started in {home}"), |port| format!("is on port {port}"));
        let describe = |each: &Running| format!("--port {} (started in {})", each.record.ports[0], each.record.home);
        let others = list(others.iter().map(describe));
        bail!(Config, "no running server {place}; others of this user and cache: {others}");
    }
    for server in &chosen {
        server.signal(signal).map_err(|cause| error!(Config, "cannot signal process {}: {cause}", server.pid))?;
    }
    let started = Instant::now();
    for Running { pid, record, file, path } in chosen {
        let port = record.ports[0];
        while holder(&file).is_some() {
            if started.elapsed().as_secs() > record.stop_seconds + 5 {
                bail!(Unavailable, "process {pid} on port {port} has not stopped; `serving kill` ends it at once");
            }
            thread::sleep(Duration::from_millis(10));
        }
        _ = fs::remove_file(path);
        print_line(format_args!("stopped process {pid} on port {port}"));
    }
    Ok(())
}
