//! The benchmark's load generator and its two baselines. bench/load.py runs them.

mod bare;
mod engine;
mod load;

use std::{
    io::{Read, Write},
    net::TcpListener,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["load", protocol, port, connections, depth, seconds, file] => {
            let plan = load::Plan::read(protocol, port.parse()?, depth.parse()?, file)?;
            tokio.block_on(load::run(plan, connections.parse()?, seconds.parse()?))
        }
        ["bare", port, protocol, way, library, model] => {
            let engine = engine::Linear::load(library, model)?;
            tokio.block_on(bare::serve(port.parse()?, protocol == "grpc", way == "in-place", engine))
        }
        ["echo", port, bytes] => echo(port.parse()?, bytes.parse()?),
        _ => Err("bin/bench runs this program".into()),
    }
}

/// Reads each message whole into one reused buffer, and writes it back.
fn echo(port: u16, bytes: usize) -> Result<()> {
    let mut buffer = vec![0; bytes];
    for stream in TcpListener::bind(("127.0.0.1", port))?.incoming() {
        let mut stream = stream?;
        stream.set_nodelay(true)?;
        while stream.read_exact(&mut buffer).and_then(|()| stream.write_all(&buffer)).is_ok() {}
    }
    Ok(())
}
