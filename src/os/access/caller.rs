//! Opens connections to another server, with TLS if the spec asks for it.

use std::{io, sync::Arc};

use rustls::{ClientConfig, pki_types::ServerName};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{Stream, tls, tokens};
use crate::base::{error::Result, spec::CallerSpec};

/// The contents of a [`CallerSpec`]'s files. They are read once and never reloaded.
pub struct Caller {
    tls: Option<Arc<ClientConfig>>,
    /// The token to send, which is the first in the token file.
    pub token: Option<String>,
}

impl Caller {
    pub fn read(spec: &CallerSpec) -> Result<Self> {
        let token = spec.token.as_ref().map(tokens::lines).transpose()?.map(|mut all| all.swap_remove(0));
        Ok(Self { tls: spec.uses_tls.then(|| tls::client(spec)).transpose()?, token })
    }

    pub async fn connect(&self, host: &str, port: u16) -> io::Result<Stream> {
        let host = host.trim_matches(['[', ']']);
        let stream = TcpStream::connect((host, port)).await?;
        stream.set_nodelay(true)?;
        let Some(config) = self.tls.clone() else { return Ok(Stream::Plain(stream)) };
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let secured = TlsConnector::from(config).connect(name, stream).await;
        let stream = secured.map_err(|cause| io::Error::other(tls::explain(&cause)))?;
        Ok(Stream::Tls(Box::new(stream.into())))
    }
}
