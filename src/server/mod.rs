//! Listeners: one port for brpc, HTTP and gRPC, and one for metrics.

mod body;
mod brpc;
mod call;
mod connection;
mod context;
mod http;
mod routes;

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::OptionFuture;
use tokio::{
    net::{TcpListener, TcpSocket},
    task::JoinSet,
};

use self::{context::Context, routes::Port};
use crate::{
    error::{Error, Result, bail, error},
    process,
    runtime::Runtime,
    spec::ServerSpec,
};

/// Connections past `max_connections` that are kept long enough to be refused in their own protocol.
const REFUSED_AT_ONCE: usize = 64;
const BACKLOG: u32 = 4096;

/// Ports that are ours but refuse connections, so that a clash shows before the models load and no probe passes early.
pub struct Bound {
    spec: ServerSpec,
    main: TcpSocket,
    metrics: Option<TcpSocket>,
    pub address: SocketAddr,
    pub metrics_address: Option<SocketAddr>,
}

pub struct Server {
    context: Arc<Context>,
    main: TcpListener,
    metrics: Option<TcpListener>,
}

impl Bound {
    pub fn new(mut spec: ServerSpec) -> Result<Self> {
        fit_descriptors(&mut spec);
        let (main, metrics) = addresses(&spec)?;
        let (main, address) = bind(main, "--host", "--port")?;
        let metrics = metrics.map(|address| bind(address, "--prometheus_host", "--prometheus_port"));
        let (metrics, metrics_address) = metrics.transpose()?.unzip();
        Ok(Self { spec, main, metrics, address, metrics_address })
    }

    /// Needs a Tokio runtime.
    pub fn listen(self, runtime: Arc<Runtime>) -> Result<Server> {
        let listen = |socket: TcpSocket, flag| {
            let address = socket.local_addr().unwrap_or(self.address);
            socket.listen(BACKLOG).map_err(|cause| cannot_listen(address, &cause, "--host", flag))
        };
        let (main, metrics) =
            (listen(self.main, "--port")?, self.metrics.map(|socket| listen(socket, "--prometheus_port")).transpose()?);
        Ok(Server { context: Arc::new(Context::new(runtime, self.spec)), main, metrics })
    }
}

/// The Tokio runtime that a server needs.
pub fn threads(spec: &ServerSpec) -> tokio::runtime::Builder {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(spec.io_threads).max_blocking_threads(spec.io_threads.max(2));
    builder.thread_name("network").enable_all();
    builder
}

/// Keeps connections from using up the files that a reload needs.
fn fit_descriptors(spec: &mut ServerSpec) {
    const RESERVED: usize = 128 + REFUSED_AT_ONCE;
    let files = process::open_files_limit(spec.max_connections + RESERVED);
    let room = files.saturating_sub(RESERVED).max(1);
    if room < spec.max_connections {
        tracing::warn!(
            "--max_connections is lowered to {room}, since only {files} files may be open; raise `ulimit -n`"
        );
        spec.max_connections = room;
    }
}

/// The serving address and that of the metrics, checked as far as they can be without taking them.
pub fn addresses(spec: &ServerSpec) -> Result<(SocketAddr, Option<SocketAddr>)> {
    let main = resolve(&spec.host, spec.port, "--host")?;
    let Some((host, port)) = &spec.prometheus else { return Ok((main, None)) };
    if *port == spec.port && *port != 0 {
        bail!(Config, "--prometheus_port is {port}, the serving port; give it one of its own");
    }
    Ok((main, Some(resolve(host, *port, "--prometheus_host")?)))
}

fn resolve(host: &str, port: u16, host_flag: &str) -> Result<SocketAddr> {
    // IPv4 first, because that is where `localhost` leads Paddle's clients.
    let address = (host.trim_matches(['[', ']']), port)
        .to_socket_addrs()
        .ok()
        .and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    address.ok_or_else(|| {
        error!(
            Config,
            "{host_flag} {host:?} is not an address or a known name; use one such as 127.0.0.1, with no port"
        )
    })
}

fn bind(address: SocketAddr, host_flag: &str, port_flag: &str) -> Result<(TcpSocket, SocketAddr)> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.local_addr().map(|bound| (socket, bound))
    };
    bind().map_err(|cause| cannot_listen(address, &cause, host_flag, port_flag))
}

fn cannot_listen(address: SocketAddr, cause: &io::Error, host_flag: &str, port_flag: &str) -> Error {
    let advice = match cause.kind() {
        io::ErrorKind::AddrInUse => format!("stop what listens there, or choose another {port_flag}"),
        io::ErrorKind::PermissionDenied => format!("choose a {port_flag} of 1024 or more"),
        _ => format!("{host_flag} must be an address of this machine"),
    };
    error!(Config, "cannot listen on {address}: {cause}; {advice}")
}

impl Server {
    /// Serves until `stop`; then drops readiness, serves through the grace time, and lets accepted requests finish.
    pub async fn serve(self, stop: impl Future<Output = ()>) -> Result<()> {
        let context = &self.context;
        let wind_down = async {
            stop.await;
            context.unready.store(true, Relaxed);
            tracing::info!("stopping: unready now, draining in {} s", context.spec.shutdown_grace.as_secs());
            tokio::time::sleep(context.spec.shutdown_grace).await;
            context.start_draining();
        };
        let metrics = OptionFuture::from(self.metrics.map(|listener| accept(listener, context, Port::Metrics)));
        let ((), mut connections, _) = tokio::join!(wind_down, accept(self.main, context, Port::Main), metrics);
        let limit = context.spec.shutdown_timeout;
        let drained = tokio::time::timeout(limit, async { while connections.join_next().await.is_some() {} }).await;
        drained.map_err(|_| {
            let (count, seconds) = (connections.len(), limit.as_secs());
            error!(
                Unavailable,
                "{count} connection(s) were still busy after {seconds} s and were cut off; raise --shutdown_timeout_s"
            )
        })
    }
}

/// Accepts until the last call of a drain, and returns the connections that are still open.
async fn accept(listener: TcpListener, context: &Arc<Context>, port: Port) -> JoinSet<()> {
    let (mut connections, mut last_call) = (JoinSet::new(), std::pin::pin!(context.last_call()));
    loop {
        tokio::select! {
            biased;
            () = &mut last_call => return connections,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) if connections.len() < context.spec.max_connections + REFUSED_AT_ONCE => {
                    // Metrics are not counted, so that they can be read while the main port is full.
                    let counted = port == Port::Main;
                    let over_limit = counted && context.connections.load(Relaxed) >= context.spec.max_connections;
                    let place = (counted && !over_limit).then(|| Place::take(context));
                    let context = context.clone();
                    connections.spawn(async move {
                        connection::serve(stream, &context, port, over_limit).await;
                        drop(place);
                    });
                }
                Ok(_) => _ = context.admit(true).map_err(|error| context.refused(error, 0)),
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(cause) => {
                    tracing::error!("cannot accept a connection: {cause}; if files ran out, raise `ulimit -n`");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            },
        }
    }
}

/// One place under `max_connections`.
struct Place(Arc<Context>);

impl Place {
    fn take(context: &Arc<Context>) -> Self {
        context.connections.fetch_add(1, Relaxed);
        Self(context.clone())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Relaxed);
    }
}
