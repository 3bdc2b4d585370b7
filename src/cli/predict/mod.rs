//! `serving predict`: sends files to a running server's `/predict` route, and prints a JSON line for each.

mod canvas;
mod client;
mod draw;
mod files;
mod fonts;

use std::{
    io::{self, ErrorKind, IsTerminal, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;
use tokio::task::{JoinError, spawn_blocking};

use self::{
    client::{Client, Failure},
    draw::Painter,
};
use crate::{
    base::error::{Error, Report, Result, bail, catch_panic, error},
    config::{
        access,
        flags::{Flags, table},
    },
};

/// How many files, for each request in flight, may be started while an earlier file's line is still unprinted.
const READ_AHEAD: usize = 4;

struct Job {
    file: PathBuf,
    /// The path to write the file's drawing to, and the painter that draws it.
    drawing: Option<(PathBuf, Arc<Painter>)>,
}

pub fn run(flags: &Flags, operands: &[String], report: &mut Report) -> Result<()> {
    report_unused(flags, report);
    report.log_notices();
    let concurrency = flags.number("concurrency");
    let caller = access::caller(flags, access::CLIENT_FLAGS, report);
    if !report.errors.is_empty() {
        return Ok(());
    }
    let client = Arc::new(Client::new(flags.text("url"), caller, concurrency, flags.seconds("timeout_s"))?);
    let folder = path(flags, "draw")?;
    let found = files::find(operands, folder.is_some())?;

    // Requests run on a worker thread, so they go on while this thread waits for a slow reader of its output.
    let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get() + 1);
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(1).max_blocking_threads(threads).enable_all().build();
    let runtime = runtime.map_err(|cause| error!(Internal, "cannot start the client's threads: {cause}"))?;
    let outcome = runtime.block_on(async {
        let service = client.describe().await?;
        let mut jobs: Vec<Job> = found.iter().map(|each| Job { file: each.path.clone(), drawing: None }).collect();
        if let Some(folder) = folder {
            if client.wants_raw {
                bail!(Config, "--draw reads results as lists; remove arrays=raw from --url");
            }
            let painter = Arc::new(Painter::new(&service, path(flags, "font")?)?);
            for (job, target) in jobs.iter_mut().zip(files::drawings(&found, folder)?) {
                job.drawing = target.map(|target| (target, painter.clone()));
            }
        }
        let bar = progress_bar(jobs.len());
        let outcome = print_all(jobs, &client, concurrency, &bar).await;
        bar.finish_and_clear();
        outcome
    });
    // A read or a name lookup that hangs must not keep the process alive.
    runtime.shutdown_timeout(Duration::from_secs(2));
    outcome
}

fn path<'a>(flags: &'a Flags, name: &str) -> Result<Option<&'a Path>> {
    if flags.is_set(name) && flags.text(name).is_empty() {
        bail!(Config, "--{name} is empty; give it a path");
    }
    Ok(flags.given(name).map(Path::new))
}

fn report_unused(flags: &Flags, report: &mut Report) {
    for name in flags.names() {
        let reason = match name {
            "font" if !flags.is_set("draw") => "it is for --draw",
            "host" | "port" => "`serving predict` finds its server by --url",
            "flagfile" | "undefok" | "log_level" | "log_format" | "output_dir" => continue,
            _ if access::CLIENT_FLAGS.contains(&name) => continue,
            _ if table::CLIENT_FLAGS.iter().any(|flag| flag.name == name) => continue,
            _ => "it is for a server, and `serving predict` is a client",
        };
        flags.notice([name], &format!("has no effect: {reason}"), report);
    }
}

/// Makes the progress bar, which is hidden unless standard error is a terminal.
fn progress_bar(total: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} files, {eta} left{msg}");
    let bar = ProgressBar::new(total as u64).with_style(style.expect("a valid template"));
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}

async fn print_all(jobs: Vec<Job>, client: &Arc<Client>, concurrency: usize, bar: &ProgressBar) -> Result<()> {
    let total = jobs.len();
    let mut failed = 0;
    let start = async |job: Job| {
        let file = Value::from(job.file.to_string_lossy());
        let task = tokio::spawn(answer(job, client.clone(), bar.clone()));
        (file, task.await.map_err(task_failure).flatten())
    };
    let mut answers = stream::iter(jobs).map(start).buffered(concurrency * READ_AHEAD);
    while let Some((file, outcome)) = answers.next().await {
        let line = match outcome {
            Ok(result) => format!("{{\"file\":{file},\"result\":{result}}}\n"),
            Err(Failure::File(message)) => {
                failed += 1;
                bar.set_message(format!(", {failed} failed"));
                format!("{{\"file\":{file},\"error\":{}}}\n", Value::from(message))
            }
            Err(Failure::Server(error)) => {
                return Err(error.about(format_args!("stopped after {} of {total} files", bar.position())));
            }
        };
        let print = || io::stdout().write_all(line.as_bytes());
        match if io::stdout().is_terminal() { bar.suspend(print) } else { print() } {
            Ok(()) => bar.inc(1),
            Err(cause) if cause.kind() == ErrorKind::BrokenPipe => return Ok(()),
            Err(cause) => bail!(Config, "cannot write the results: {cause}"),
        }
    }
    if failed > 0 {
        bail!(InvalidInput, "{failed} of {total} files failed; their lines have the reasons");
    }
    Ok(())
}

/// Sends one file, draws it if asked to, and returns its result as JSON on one line.
async fn answer(Job { file, drawing }: Job, client: Arc<Client>, bar: ProgressBar) -> Result<String, Failure> {
    // The file is read only after it has a permit, so that waiting files take no memory.
    let permit = client.acquire().await;
    let is_json = files::has_ending(&file, &["json"]);
    let body = blocking(move || files::read(&file)).await?;
    let result = client.post(body.clone(), is_json).await?;
    drop(permit);
    let Some((target, painter)) = drawing else { return Ok(result) };
    blocking(move || {
        let warn = |text: &str| bar.suspend(|| tracing::warn!("{text}"));
        let png = painter.draw(body, &result, &warn).map_err(|error| error.about("cannot draw it"))?;
        files::write_drawing(&target, &png).map(|()| result)
    })
    .await
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T, Failure> {
    spawn_blocking(|| catch_panic(work)).await.map_err(task_failure)?.map_err(|error| Failure::File(error.message))
}

fn task_failure(cause: JoinError) -> Failure {
    Failure::File(cause.try_into_panic().map_or("it was cancelled".into(), |panic| Error::from_panic(panic).message))
}
