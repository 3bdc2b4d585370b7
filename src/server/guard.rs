//! Who may connect, and what each request's sender may do.

use std::sync::Arc;

use rustls::ServerConfig;

use crate::{
    base::{
        error::{Result, bail},
        spec::{PortPlan, Protocols, ServerSpec, TokenSpec},
    },
    os::access::{Digest, Role, Tokens, Watched, tls},
};

/// What a port asks of a connection.
pub struct PortAccess {
    pub protocols: Protocols,
    pub tls: Option<Watched<ServerConfig>>,
    pub wants_certificate: bool,
}

/// What is known of a connection before its first request.
#[derive(Clone, Copy)]
pub struct Peer {
    pub protocols: Protocols,
    /// Whether the connection is kept only to be told that there are too many.
    pub over_limit: bool,
    pub missing: Option<Missing>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Missing {
    Tls,
    Certificate,
}

pub struct Guard(Option<Watched<Tokens>>);

impl PortAccess {
    fn new(plan: &PortPlan) -> Result<Arc<Self>> {
        let protocols = plan.protocols;
        // A kubelet has no certificate to show, so the metrics port lets it ask for health.
        let allows_anonymous = plan.protocols == Protocols::METRICS;
        let tls = plan.tls.clone().map(|spec| {
            let files = [&spec.identity.chain, &spec.identity.key].into_iter().chain(&spec.client_ca);
            Watched::follow(files.map(|file| file.path.clone()).collect(), move || tls::server(&spec, allows_anonymous))
        });
        let wants_certificate = plan.tls.as_ref().is_some_and(|spec| spec.client_ca.is_some());
        Ok(Arc::new(Self { protocols, tls: tls.transpose()?, wants_certificate }))
    }
}

impl Guard {
    /// Returns the guard, and the access rules of each port in `spec`.
    pub fn new(spec: &ServerSpec) -> Result<(Self, Vec<Arc<PortAccess>>)> {
        let ports = spec.ports.iter().map(PortAccess::new).collect::<Result<_>>()?;
        let TokenSpec { client, admin } = &spec.tokens;
        let tokens = spec.tokens.clone();
        let files: Vec<_> = client.iter().chain(admin).map(|file| file.path.clone()).collect();
        let tokens = (!files.is_empty()).then(|| Watched::follow(files, move || Tokens::read(&tokens)));
        Ok((Self(tokens.transpose()?), ports))
    }

    /// Returns the sender's role, or the reason why it has none. `place` says where its protocol carries a token.
    #[inline]
    pub fn role(&self, peer: Peer, shown: impl FnOnce() -> Option<Digest>, place: &str) -> Result<Role> {
        match (peer.missing, &self.0) {
            (None, None) => Ok(Role::Admin),
            (None, Some(tokens)) => tokens.get().role(shown(), place),
            (Some(Missing::Tls), _) => {
                bail!(Unsecured, "this port speaks only TLS; use https://, or turn on the client's TLS")
            }
            (Some(Missing::Certificate), _) => {
                bail!(
                    Forbidden,
                    "only /health and /ready need no certificate; show one that --tls_client_ca has signed"
                )
            }
        }
    }
}
