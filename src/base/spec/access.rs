//! Where certificates and tokens are kept.

use std::path::PathBuf;

/// A file, with the flag that named it.
#[derive(Clone, Debug, PartialEq)]
pub struct Secret {
    pub path: PathBuf,
    /// As its users spell it.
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
    /// The authorities, one of which must have signed each client's certificate.
    pub client_ca: Option<Secret>,
}

#[derive(Clone, Debug, Default)]
pub struct TokenSpec {
    /// Without it, anyone may do all that needs no `admin`.
    pub client: Option<Secret>,
    /// Without it, every client may do everything.
    pub admin: Option<Secret>,
}

/// What we show to another server, and what we ask of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CallerSpec {
    pub uses_tls: bool,
    /// `None` for the system's authorities.
    pub ca: Option<Secret>,
    pub identity: Option<Identity>,
    pub token: Option<Secret>,
}
