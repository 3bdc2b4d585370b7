//! A value that is made again when its files change.

use std::{
    fs,
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread::JoinHandle,
    time::Duration,
};

use arc_swap::{ArcSwap, Guard};

use crate::{
    base::{
        error::{Result, list},
        text,
    },
    os::threads,
};

/// Files must be the same at two looks in a row, so that none is taken while it is being written.
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);

pub struct Live<T> {
    current: Arc<ArcSwap<T>>,
    /// Dropping the sender ends the thread.
    watcher: Option<(Sender<()>, JoinHandle<()>)>,
}

impl<T: Send + Sync + 'static> Live<T> {
    /// The first value must be sound. Later, an unsound one is logged, and the last sound one stays.
    pub fn follow(files: Vec<PathBuf>, make: impl Fn() -> Result<T> + Send + 'static) -> Result<Self> {
        let mut taken = contents(&files);
        let current = Arc::new(ArcSwap::from_pointee(make()?));
        let shared = current.clone();
        let (stop, stopped) = mpsc::channel();
        let thread = threads::spawn("secrets", move || {
            let mut seen = taken.clone();
            while stopped.recv_timeout(BETWEEN_LOOKS) == Err(RecvTimeoutError::Timeout) {
                let before = std::mem::replace(&mut seen, contents(&files));
                if seen != before || seen == taken {
                    continue;
                }
                match make() {
                    _ if contents(&files) != seen => continue,
                    Ok(value) => {
                        shared.store(Arc::new(value));
                        tracing::info!("reloaded {}", list(files.iter().map(|file| file.display())));
                    }
                    Err(error) => tracing::error!("what was loaded before stays in force: {error}"),
                }
                taken = seen.clone();
            }
        })?;
        Ok(Self { current, watcher: Some((stop, thread)) })
    }

    pub fn get(&self) -> Guard<Arc<T>> {
        self.current.load()
    }
}

impl<T> Drop for Live<T> {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.watcher.take() {
            drop(stop);
            _ = thread.join();
        }
    }
}

/// Contents rather than times, which a swapped link or a restored copy may leave unchanged. A pipe is left unread.
fn contents(files: &[PathBuf]) -> Vec<Option<Vec<u8>>> {
    let read = |file: &PathBuf| fs::metadata(file).ok()?.is_file().then(|| text::read_bytes(file).ok())?;
    files.iter().map(read).collect()
}
