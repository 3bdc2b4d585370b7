//! The specs that say which files hold the certificates and tokens.

use std::path::PathBuf;

/// A file with a key, certificates or tokens, and the flag that named it.
#[derive(Clone, Debug, PartialEq)]
pub struct Secret {
    pub path: PathBuf,
    /// The flag's name as users spell it, for messages.
    pub flag: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub chain: Secret,
    pub key: Secret,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TlsSpec {
    pub identity: Identity,
    /// The certificate authorities for mutual TLS. One of them must have signed each client's certificate.
    pub client_ca: Option<Secret>,
}

#[derive(Clone, Debug, Default)]
pub struct TokenSpec {
    /// The file of client tokens. Without it, anyone may do whatever needs no admin token.
    pub client: Option<Secret>,
    /// The file of admin tokens. Without it, every client may do everything.
    pub admin: Option<Secret>,
}

/// The credentials that Oarlock presents to another server, and the authorities by which it verifies that server.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CallerSpec {
    pub uses_tls: bool,
    /// The certificate authorities to trust, or `None` for the system's.
    pub ca: Option<Secret>,
    pub identity: Option<Identity>,
    pub token: Option<Secret>,
}
