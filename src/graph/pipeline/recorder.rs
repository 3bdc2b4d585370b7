//! Writes a pipeline's periodic log summary and its Chrome trace, on one thread so that no request waits for them.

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
    os::threads::JoinOnDrop,
};

const TICK: Duration = Duration::from_millis(200);
/// The most requests that wait to be written. If the disk is too slow for that, the rest are left out of the trace.
const MOST_UNWRITTEN: usize = 1 << 16;
/// At this size the trace file is renamed to `NAME.1`, and a new one begins.
const LARGEST_TRACE: u64 = 64 << 20;

pub struct Recorder {
    stats: Arc<Mutex<Stats>>,
    keeps_spans: bool,
    /// Dropping this sender ends the writing thread, so it is declared first.
    _stop: mpsc::Sender<()>,
    _thread: JoinOnDrop,
}

#[derive(Default)]
struct Stats {
    requests: Times,
    failures: u64,
    ops: BTreeMap<Name, Times>,
    unwritten: Vec<(RequestContext, Vec<Span>)>,
}

/// The count, sum and maximum of some durations, in microseconds.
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
    /// Starts the writing thread. Returns `None` if nothing is to be recorded.
    pub fn start(spec: &PipelineSpec) -> Result<Option<Self>> {
        let interval = spec.summary_interval;
        let mut trace = spec.trace_file.clone().map(|path| Trace { path, open: None });
        if interval.is_none() && trace.is_none() {
            return Ok(None);
        }
        let stats = Arc::<Mutex<Stats>>::default();
        let (stop, stopped) = mpsc::channel();
        let keeps_spans = trace.is_some();
        let shared = stats.clone();
        let work = move || {
            let mut since = Instant::now();
            let mut is_running = true;
            while is_running {
                is_running = stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout);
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
        Ok(Some(Self { stats, keeps_spans, _stop: stop, _thread: JoinOnDrop::spawn("recorder", work)? }))
    }

    pub fn record(&self, context: RequestContext, start: i64, spans: &[Span], is_success: bool) {
        let end = epoch_micros();
        let mut stats = self.stats.lock();
        stats.requests.add(end - start);
        stats.failures += u64::from(!is_success);
        spans.iter().for_each(|span| stats.ops.entry(span.node.clone()).or_default().add(span.end - span.start));
        if self.keeps_spans && stats.unwritten.len() < MOST_UNWRITTEN {
            let description = if is_success { String::new() } else { "failed".into() };
            let whole = Span { node: "request".into(), start, end, description };
            stats.unwritten.push((context, [&[whole], spans].concat()));
        }
    }
}

fn summarise(stats: &Mutex<Stats>, time: Duration) {
    let Stats { requests, failures, ops, .. } = {
        let stats = &mut *stats.lock();
        let unwritten = std::mem::take(&mut stats.unwritten);
        std::mem::replace(stats, Stats { unwritten, ..Stats::default() })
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
    /// The open file, with the offset of its closing bracket.
    open: Option<(File, u64)>,
}

impl Trace {
    /// Appends the requests' spans, with a track for each request. The file is valid JSON after every write.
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
        let spans = requests.iter().flat_map(|(context, spans)| spans.iter().map(move |span| (context, span)));
        for (context, span) in spans {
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
