//! Wakes a model's reloader when a folder that concerns it changes. Polling covers whatever this misses.
//!
//! One watcher serves every model, because Linux allows a user only 128 inotify instances by default.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender, SyncSender},
    },
    time::Duration,
};

use notify::{
    Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher,
    event::{AccessKind, AccessMode},
};
use parking_lot::Mutex;

use crate::os::threads;

/// Each subscriber's folders, and how to wake it.
type Subscribers = BTreeMap<usize, (BTreeSet<PathBuf>, SyncSender<()>)>;

#[derive(Default)]
pub struct Notifier {
    /// The subscribers. They have their own lock, because changing a watch waits for the thread that reads them.
    subscribers: Arc<Mutex<Subscribers>>,
    watches: Mutex<Watches>,
    /// The watcher's thread. It must drop after `watches`, whose watcher tells the thread to end but does not wait.
    thread: WatcherThread,
}

/// A guard whose drop waits for the watcher's thread, so that a closed runtime leaves no thread or descriptor behind.
#[derive(Default)]
struct WatcherThread(Mutex<Option<Receiver<libc::pid_t>>>);

/// A guard that sends the id of the thread that drops it.
struct ExitNotice(Sender<libc::pid_t>);

impl Drop for ExitNotice {
    fn drop(&mut self) {
        _ = self.0.send(threads::id());
    }
}

impl Drop for WatcherThread {
    fn drop(&mut self) {
        const TIMEOUT: Duration = Duration::from_secs(5);
        if let Some(id) = self.0.get_mut().take().and_then(|notice| notice.recv_timeout(TIMEOUT).ok()) {
            threads::wait_for_end(id, TIMEOUT);
        }
    }
}

#[derive(Default)]
struct Watches {
    /// The watcher, which is created on first use. It is `Some(None)` if that failed.
    watcher: Option<Option<RecommendedWatcher>>,
    /// The inode of each watched path. A watch follows an inode, so a path needs a new watch when its inode changes.
    inodes: BTreeMap<PathBuf, u64>,
}

impl Notifier {
    /// Signals `wake` on every later change to `paths`, or to the folders and links that lead to them.
    pub fn follow(&self, subscriber: usize, paths: &[&Path], wake: &SyncSender<()>) {
        let folders = paths.iter().flat_map(|path| folders_leading_to(path)).collect();
        self.subscribers.lock().insert(subscriber, (folders, wake.clone()));
        self.update();
    }

    pub fn forget(&self, subscriber: usize) {
        self.subscribers.lock().remove(&subscriber);
        self.update();
    }

    fn update(&self) {
        let Watches { watcher, inodes } = &mut *self.watches.lock();
        let folders: Vec<PathBuf> =
            self.subscribers.lock().values().flat_map(|(folders, _)| folders).cloned().collect();
        let inode =
            |folder: PathBuf| Some((fs::metadata(&folder).ok()?.ino(), folder)).map(|(inode, folder)| (folder, inode));
        let wanted: BTreeMap<PathBuf, u64> = folders.into_iter().filter_map(inode).collect();
        let Some(watcher) = watcher.get_or_insert_with(|| self.start()) else { return };
        let alive: BTreeSet<PathBuf> =
            watcher.watched_paths().into_iter().flatten().map(|watched| watched.path).collect();
        for (folder, _) in inodes.iter().filter(|(folder, inode)| wanted.get(*folder) != Some(inode)) {
            _ = watcher.unwatch(folder);
        }
        for (folder, inode) in &wanted {
            let new = inodes.get(folder) != Some(inode);
            if (new || !alive.contains(folder))
                && let Err(cause) = watcher.watch(folder, RecursiveMode::NonRecursive)
                && new
            {
                tracing::info!("cannot watch {}, so it is only polled: {cause}", folder.display());
            }
        }
        *inodes = wanted;
    }

    fn start(&self) -> Option<RecommendedWatcher> {
        let subscribers = self.subscribers.clone();
        let (notice, heard) = mpsc::channel();
        let notice = ExitNotice(notice);
        let handle = move |event: notify::Result<Event>| {
            let _dropped_by_the_watchers_thread = &notice;
            // Reads are ignored, or the reloader would wake itself by reading the files.
            let changes = |event: &Event| {
                !event.kind.is_access() || event.kind == EventKind::Access(AccessKind::Close(AccessMode::Write))
            };
            let Some(event) = event.ok().filter(changes) else { return };
            for (folders, wake) in subscribers.lock().values() {
                let concerns = |path: &PathBuf| path.ancestors().take(2).any(|folder| folders.contains(folder));
                if event.paths.is_empty() || event.paths.iter().any(concerns) {
                    _ = wake.try_send(());
                }
            }
        };
        notify::recommended_watcher(handle)
            .inspect(|_| *self.thread.0.lock() = Some(heard))
            .inspect_err(|cause| tracing::warn!("no file events, so markers are only polled: {cause}"))
            .ok()
    }
}

/// Returns the folders to watch for `path`: its folder, that folder's parent, and the folder of each link on the way.
fn folders_leading_to(path: &Path) -> Vec<PathBuf> {
    let path = std::path::absolute(path).unwrap_or_default();
    let real = path.canonicalize().unwrap_or_default();
    let links = path.ancestors().filter(|each| each.is_symlink()).filter_map(Path::parent);
    let depth = if path.is_dir() { 2 } else { 3 };
    let folders = path.ancestors().take(depth).chain(real.ancestors().take(2)).chain(links);
    folders.filter(|folder| folder.is_dir()).filter_map(|folder| folder.canonicalize().ok()).collect()
}
