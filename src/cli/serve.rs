//! The server's life: bind, load, announce, serve, drain.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    logging::say,
    registry,
    signals::{Held, Signals},
};
use crate::{
    config::Config,
    engine::user::OpTypes,
    error::{Error, error},
    libraries::Libraries,
    runtime::Runtime,
    server::{self, Bound},
    wire::paddle::example_request,
};

const ONE_SIGNAL: Duration = Duration::from_millis(500);

pub fn run(config: Config, op_types: OpTypes) -> Result<(), Vec<Error>> {
    let signals = Held::new().map_err(|cause| vec![error!(Config, "cannot handle signals: {cause}")])?;
    let tokio = server::threads(&config.server).build();
    let tokio = tokio.map_err(|cause| vec![error!(Config, "cannot start the network threads: {cause}")])?;
    let outcome = tokio.block_on(serve(config, op_types, signals));
    // The process is about to end; a model that is still loading must not hold that up.
    tokio.shutdown_background();
    outcome
}

async fn serve(Config { spec, server, tools }: Config, op_types: OpTypes, signals: Held) -> Result<(), Vec<Error>> {
    let one = |error| vec![error];
    let signals = Signals::new(signals).map_err(|cause| one(error!(Config, "cannot handle signals: {cause}")))?;
    let longest_stop = server.shutdown_grace + server.shutdown_timeout;
    let bound = Bound::new(server).map_err(one)?;
    let (address, metrics) = (bound.address, bound.metrics_address);
    let _registration = registry::register(&Libraries::new(tools.clone()), address.port(), longest_stop)
        .inspect_err(|error| tracing::warn!("`serving stop` will not find this server: {error}"));

    let runtime = Arc::new(Runtime::new(tools, op_types, None));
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
