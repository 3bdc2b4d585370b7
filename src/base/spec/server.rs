//! Where tools come from, and how to listen.

use std::{fmt, path::PathBuf, time::Duration};

use super::{TlsSpec, TokenSpec};

/// Where engine libraries and tools come from.
#[derive(Clone, Debug, Default)]
pub struct ToolSpec {
    /// `None` when there is no home folder to put one in.
    pub cache_dir: Option<PathBuf>,
    /// Why a missing one may not be fetched, if it may not.
    pub no_fetch: Option<&'static str>,
    pub onnxruntime: Option<PathBuf>,
    pub paddle2onnx: Option<PathBuf>,
    pub paddle3: Option<PathBuf>,
    pub tensorrt: Option<PathBuf>,
    pub onnx_tools: Option<PathBuf>,
    pub python: Option<PathBuf>,
    /// Whether some model needs ONNX Runtime's build for GPUs, which then serves them all.
    pub needs_cuda: bool,
}

/// A port to listen on, with the flags that chose it.
#[derive(Clone, Debug)]
pub struct PortPlan {
    pub host: String,
    pub port: u16,
    pub host_flag: &'static str,
    pub port_flag: &'static str,
    pub speaks: Speaks,
    pub tls: Option<TlsSpec>,
}

/// One that speaks HTTP or gRPC speaks brpc too, and one that speaks neither has the metrics.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speaks {
    pub http: bool,
    pub grpc: bool,
}

impl Speaks {
    pub const METRICS: Self = Self { http: false, grpc: false };
}

impl fmt::Display for Speaks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (self.http, self.grpc) {
            (true, true) => "brpc, HTTP and gRPC",
            (true, false) => "brpc and HTTP",
            (false, true) => "brpc and gRPC",
            (false, false) => "metrics",
        })
    }
}

/// How to listen, and the bounds on what clients may send.
#[derive(Clone, Debug)]
pub struct ServerSpec {
    /// What KServe's clients are told that the server is called.
    pub name: String,
    pub ports: Vec<PortPlan>,
    pub tokens: TokenSpec,
    /// Whether clients may register shared memory.
    pub allows_shared_memory: bool,
    pub io_threads: usize,
    pub max_body_size: usize,
    pub max_buffered_bytes: usize,
    pub max_connections: usize,
    pub idle_timeout: Option<Duration>,
    pub read_timeout: Duration,
    /// How long serving goes on, unready, after a stop is asked for.
    pub shutdown_grace: Duration,
    /// How long accepted requests then have to finish.
    pub shutdown_timeout: Duration,
    /// Whether a brpc call that comes meanwhile ends its connection, rather than get code 2003.
    pub closes_brpc: bool,
}
