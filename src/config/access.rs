//! Reads the flags for TLS and tokens.

use super::flags::{Flags, spelled};
use crate::base::{
    error::Report,
    spec::{CallerSpec, Identity, PortPlan, Secret, Spec, TlsSpec, TokenSpec},
};

/// The names of the flags for a caller's certificate authority, certificate, key and token.
type CallerFlags = [&'static str; 4];

pub const CLIENT_FLAGS: CallerFlags = ["tls_ca", "tls_cert", "tls_key", "token_file"];
const REMOTE_CALL_FLAGS: CallerFlags = ["remote_tls_ca", "remote_tls_cert", "remote_tls_key", "remote_token_file"];

/// Returns the file that `flag` names. An empty value is an error, so an unset variable cannot leave a server open.
fn secret(flags: &Flags, flag: &'static str, report: &mut Report) -> Option<Secret> {
    if flags.is_set(flag) && flags.text(flag).is_empty() {
        report.error(flags.at(flag), format!("--{} is empty; name a file, or remove the flag", spelled(flag)));
    }
    Some(Secret { path: flags.resolve(flags.given(flag)?), flag: spelled(flag) })
}

fn require(flags: &Flags, set: &str, needed: &[&str], report: &mut Report) {
    for name in needed.iter().filter(|name| flags.is_set(set) && !flags.is_set(name)) {
        report.error(flags.at(set), format!("--{} needs --{} too; add it", spelled(set), spelled(name)));
    }
}

fn identity(flags: &Flags, [chain, key]: [&'static str; 2], report: &mut Report) -> Option<Identity> {
    require(flags, chain, &[key], report);
    require(flags, key, &[chain], report);
    secret(flags, chain, report).zip(secret(flags, key, report)).map(|(chain, key)| Identity { chain, key })
}

pub fn tokens(flags: &Flags, report: &mut Report) -> TokenSpec {
    TokenSpec { client: secret(flags, "token_file", report), admin: secret(flags, "admin_token_file", report) }
}

/// Sets the TLS of each port. Oarlock's flags cover every port, and Triton's cover only those that speak gRPC.
pub fn secure(flags: &Flags, ports: &mut [PortPlan], report: &mut Report) {
    require(flags, "tls_client_ca", &["tls_cert"], report);
    let client_ca = secret(flags, "tls_client_ca", report);
    let own = identity(flags, ["tls_cert", "tls_key"], report).map(|identity| TlsSpec { identity, client_ca });
    let grpc_tls = read_grpc_tls(flags, report);
    if own.is_some() && grpc_tls.is_some() {
        report.error(flags.at("tls_cert"), "--tls_cert covers the gRPC port too; remove it, or --grpc-use-ssl");
    }
    if grpc_tls.is_some() && !ports.iter().any(|port| port.protocols.grpc) {
        report.notice(flags.at("grpc_server_cert"), "--grpc-use-ssl has no effect: no port speaks gRPC");
    }
    for port in ports {
        port.tls = own.clone().or_else(|| grpc_tls.clone().filter(|_| port.protocols.grpc));
    }
}

fn read_grpc_tls(flags: &Flags, report: &mut Report) -> Option<TlsSpec> {
    let is_mutual = flags.is_on("grpc_use_ssl_mutual");
    let is_on = is_mutual || flags.is_on("grpc_use_ssl");
    let identity_flags = ["grpc_server_cert", "grpc_server_key"];
    if is_on {
        require(flags, if is_mutual { "grpc_use_ssl_mutual" } else { "grpc_use_ssl" }, &identity_flags, report);
    } else {
        flags.notice(identity_flags, "has no effect without --grpc-use-ssl", report);
    }
    if is_mutual {
        require(flags, "grpc_use_ssl_mutual", &["grpc_root_cert"], report);
    } else {
        flags.notice(["grpc_root_cert"], "has no effect without --grpc-use-ssl-mutual", report);
    }
    if !is_on {
        return None;
    }
    let [chain, key] = identity_flags.map(|name| secret(flags, name, report));
    let client_ca = if is_mutual { secret(flags, "grpc_root_cert", report) } else { None };
    Some(TlsSpec { identity: Identity { chain: chain?, key: key? }, client_ca })
}

/// Reads the flags of a caller of another server. It uses TLS if they name a certificate authority.
pub fn caller(flags: &Flags, [ca, chain, key, token]: CallerFlags, report: &mut Report) -> CallerSpec {
    let ca = secret(flags, ca, report);
    let identity = identity(flags, [chain, key], report);
    CallerSpec { uses_tls: ca.is_some(), ca, identity, token: secret(flags, token, report) }
}

pub fn secure_remote_calls(flags: &Flags, spec: &mut Spec, report: &mut Report) {
    require(flags, "remote_tls_cert", &["remote_tls_ca"], report);
    let caller = caller(flags, REMOTE_CALL_FLAGS, report);
    let mut remotes = spec.services.iter_mut().flat_map(|service| service.remotes_mut()).peekable();
    if remotes.peek().is_none() {
        flags.notice(REMOTE_CALL_FLAGS, "has no effect: no op calls another server", report);
    }
    remotes.for_each(|remote| *remote.caller = caller.clone());
}
