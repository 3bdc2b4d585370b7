//! The server's life: bind, load, announce, serve, drain.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{logging::say, registry};
use crate::{
    config::Config,
    error::{Error, error},
    libraries::Libraries,
    runtime::Runtime,
    server::{Bound, REFUSED_AT_ONCE},
    spec::ServerSpec,
    wire::paddle::example_request,
};

const ONE_SIGNAL: Duration = Duration::from_millis(500);

pub fn run(mut config: Config) -> Result<(), Vec<Error>> {
    fit_descriptors(&mut config.server);
    let threads = config.server.io_threads;
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(threads).max_blocking_threads(threads.max(2)).thread_name("network").enable_all();
    let tokio = builder.build().map_err(|cause| vec![error!(Config, "cannot start the network threads: {cause}")])?;
    let outcome = tokio.block_on(serve(config));
    // The process is about to end; a model that is still loading must not hold that up.
    tokio.shutdown_background();
    outcome
}

async fn serve(Config { spec, server, tools }: Config) -> Result<(), Vec<Error>> {
    let one = |error| vec![error];
    let mut signals = Signals::new().map_err(|cause| one(error!(Config, "cannot handle signals: {cause}")))?;
    let longest_stop = server.shutdown_grace + server.shutdown_timeout;
    let bound = Bound::new(server).map_err(one)?;
    let (address, metrics) = (bound.address, bound.metrics_address);
    let _registration = registry::register(&Libraries::new(tools.clone()), address.port(), longest_stop)
        .inspect_err(|error| tracing::warn!("`serving stop` will not find this server: {error}"));

    let runtime = Arc::new(Runtime::new(tools));
    // Never dropped, because that would wait for a reload in progress.
    std::mem::forget(runtime.clone());
    let loader = runtime.clone();
    tokio::select! {
        loaded = tokio::task::spawn_blocking(move || loader.apply(spec)) => {
            loaded.map_err(|cause| one(error!(Internal, "loading stopped on a bug; please report it: {cause}")))??;
        }
        () = signals.next() => return Ok(()),
    }
    let server = bound.listen(runtime.clone()).map_err(one)?;
    announce(&runtime, address, metrics);

    let (stop, stopped) = tokio::sync::oneshot::channel();
    let second_signal = async {
        signals.next().await;
        _ = stop.send(());
        // Wrappers such as `timeout` signal the process and then its group, which is one request to stop.
        let first = Instant::now();
        while first.elapsed() < ONE_SIGNAL {
            signals.next().await;
        }
    };
    tokio::select! {
        served = server.serve(async { _ = stopped.await }) => served.map_err(one),
        () = second_signal => Err(one(error!(Unavailable, "a second signal ended the server before it had drained"))),
    }
}

struct Signals([Signal; 2]);

impl Signals {
    fn new() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

/// Raises the limit on open files, and keeps connections from using up those that a reload needs.
fn fit_descriptors(server: &mut ServerSpec) {
    const RESERVED: usize = 128 + REFUSED_AT_ONCE;
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each call gets a valid `rlimit`.
    let files = unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        let wanted = limit.rlim_cur.max((server.max_connections + RESERVED) as u64).min(limit.rlim_max);
        if libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: wanted, ..limit }) == 0 {
            wanted
        } else {
            limit.rlim_cur
        }
    };
    let room = (files as usize).saturating_sub(RESERVED).max(1);
    if room < server.max_connections {
        tracing::warn!(
            "--max_connections is lowered to {room}, since only {files} files may be open; raise `ulimit -Hn`"
        );
        server.max_connections = room;
    }
}

fn announce(runtime: &Runtime, address: SocketAddr, metrics: Option<SocketAddr>) {
    let local = if address.ip().is_unspecified() {
        SocketAddr::new(Ipv4Addr::LOCALHOST.into(), address.port())
    } else {
        address
    };
    let request = runtime.example().and_then(|(service, inputs)| Some((service, example_request(&inputs)?)));
    let try_it = request.map_or(format!("curl http://{local}/status"), |(service, request)| {
        format!("curl http://{local}/{service}/inference -d '{}'", request.replace('\'', r"'\''"))
    });
    let metrics = metrics.map(|address| format!("Metrics on http://{address}/metrics\n")).unwrap_or_default();
    // Scripts written for Paddle Serving wait for the last line.
    say(format_args!(
        "Listening on {address} (brpc, HTTP and gRPC)\n{metrics}Try:\n  {try_it}\nC++ Serving service started successfully!"
    ));
}
