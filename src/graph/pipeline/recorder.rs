//! A pipeline's periodic summary in the log, and its Chrome trace. One thread writes both, so no request waits for it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::json;

use crate::{
    base::{
        error::{Result, list},
        request::{RequestContext, Span, epoch_micros},
        spec::PipelineSpec,
        tensor::Name,
    },
    os::threads,
};

const TICK: Duration = Duration::from_millis(200);
/// Requests that wait to be written. Past this the disk is too slow, and the rest are left out of the trace.
const MOST_UNWRITTEN: usize = 1 << 16;
/// Then the file becomes `NAME.1`, and a new one begins.
const LARGEST_TRACE: u64 = 64 << 20;

pub struct Recorder {
    notes: Arc<Mutex<Notes>>,
    keeps_spans: bool,
    /// Dropping the sender ends the thread.
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

#[derive(Default)]
struct Notes {
    requests: Times,
    failures: u64,
    ops: BTreeMap<Name, Times>,
    unwritten: Vec<(RequestContext, Vec<Span>)>,
}

/// In microseconds.
#[derive(Default)]
struct Times {
    count: i64,
    sum: i64,
    most: i64,
}

impl Times {
    fn add(&mut self, time: i64) {
        *self = Self { count: self.count + 1, sum: self.sum + time, most: self.most.max(time) };
    }
}

impl std::fmt::Display for Times {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "mean {:.2} ms, most {:.2} ms", self.sum as f64 / self.count as f64 / 1e3, self.most as f64 / 1e3)
    }
}

impl Recorder {
    /// `None` if nothing is to be recorded.
    pub fn start(spec: &PipelineSpec) -> Result<Option<Self>> {
        let interval = spec.summary_interval;
        let mut trace = spec.trace_file.clone().map(|path| Trace { path, open: None });
        if interval.is_none() && trace.is_none() {
            return Ok(None);
        }
        let notes = Arc::<Mutex<Notes>>::default();
        let (stop, stopped) = mpsc::channel();
        let keeps_spans = trace.is_some();
        let shared = notes.clone();
        let work = move || {
            let mut since = Instant::now();
            let mut goes_on = true;
            while goes_on {
                goes_on = stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout);
                let requests = std::mem::take(&mut shared.lock().unwritten);
                if let Some((own, Err(cause))) = trace.as_mut().map(|own| (own.path.clone(), own.write(&requests))) {
                    tracing::error!("`use_profile` ends here, since {} cannot be written: {cause}", own.display());
                    trace = None;
                }
                if interval.is_some_and(|interval| since.elapsed() >= interval) {
                    summarise(&shared, std::mem::replace(&mut since, Instant::now()).elapsed());
                }
            }
        };
        Ok(Some(Self { notes, keeps_spans, thread: Some((stop, threads::spawn("recorder", work)?)) }))
    }

    pub fn note(&self, context: RequestContext, start: i64, spans: &[Span], is_success: bool) {
        let end = epoch_micros();
        let mut notes = self.notes.lock();
        notes.requests.add(end - start);
        notes.failures += u64::from(!is_success);
        spans.iter().for_each(|span| notes.ops.entry(span.node.clone()).or_default().add(span.end - span.start));
        if self.keeps_spans && notes.unwritten.len() < MOST_UNWRITTEN {
            let description = if is_success { String::new() } else { "failed".into() };
            notes
                .unwritten
                .push((context, [&[Span { node: "request".into(), start, end, description }], spans].concat()));
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            _ = thread.join();
        }
    }
}

fn summarise(notes: &Mutex<Notes>, time: Duration) {
    let Notes { requests, failures, ops, .. } = {
        let notes = &mut *notes.lock();
        let unwritten = std::mem::take(&mut notes.unwritten);
        std::mem::replace(notes, Notes { unwritten, ..Notes::default() })
    };
    if requests.count > 0 {
        let count = requests.count;
        let rate = requests.count as f64 / time.as_secs_f64();
        let ops = list(ops.iter().map(|(name, times)| format!("{name} ({times})")));
        tracing::info!("tracer: {count} request(s), {rate:.1} a second, {failures} failed; {requests}; ops: {ops}");
    }
}

struct Trace {
    path: PathBuf,
    /// With where the bracket that closes it is.
    open: Option<(File, u64)>,
}

impl Trace {
    /// Each request is a track of its own. The file is whole JSON after every write.
    fn write(&mut self, requests: &[(RequestContext, Vec<Span>)]) -> io::Result<()> {
        if requests.is_empty() {
            return Ok(());
        }
        let (file, end) = match self.open.take().filter(|open| open.1 < LARGEST_TRACE) {
            Some(open) => self.open.insert(open),
            None => {
                self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
                _ = fs::rename(&self.path, self.path.with_added_extension("1"));
                self.open.insert((File::create(&self.path)?, 0))
            }
        };
        let mut text = String::new();
        for (context, span) in
            requests.iter().flat_map(|(context, spans)| spans.iter().map(move |span| (context, span)))
        {
            let event = json!({
                "name": &*span.node, "ph": "X", "ts": span.start, "dur": span.end - span.start,
                "pid": std::process::id(), "tid": context.data_id, "args": {"log_id": context.log_id, "note": span.description},
            });
            text += &format!("{}\n{event}", if *end == 0 && text.is_empty() { '[' } else { ',' });
        }
        file.write_all_at(format!("{text}]").as_bytes(), *end)?;
        *end += text.len() as u64;
        Ok(())
    }
}
