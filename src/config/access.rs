//! Reads the flags for TLS and tokens.

use super::flags::{Flags, spelled};
use crate::base::{
    error::{Origin, Report},
    spec::{CallerSpec, Identity, PortPlan, Secret, Spec, TlsSpec, TokenSpec},
};

/// The names of the flags for a caller's certificate authority, certificate, key and token.
type CallerFlags = [&'static str; 4];

pub const CLIENT_FLAGS: CallerFlags = ["tls_ca", "tls_cert", "tls_key", "token_file"];
const REMOTE_CALL_FLAGS: CallerFlags = ["remote_tls_ca", "remote_tls_cert", "remote_tls_key", "remote_token_file"];

fn at<'a>(flags: &'a Flags, name: &str) -> &'a Origin {
    flags.origin(name).unwrap_or(&Origin::CommandLine)
}

/// Returns the file that `flag` names. An empty value is an error, so an unset variable cannot leave a server open.
fn secret(flags: &Flags, flag: &'static str, report: &mut Report) -> Option<Secret> {
    let origin = flags.origin(flag)?;
    if flags.text(flag).is_empty() {
        report.error(origin, format!("--{} is empty; name a file, or remove the flag", spelled(flag)));
        return None;
    }
    Some(Secret { path: flags.resolve(flags.text(flag)), flag: spelled(flag) })
}

fn require(flags: &Flags, set: &str, needed: &[&str], report: &mut Report) {
    for name in needed.iter().filter(|name| flags.origin(set).is_some() && flags.origin(name).is_none()) {
        report.error(at(flags, set), format!("--{} needs --{} too; add it", spelled(set), spelled(name)));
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
        report.error(at(flags, "tls_cert"), "--tls_cert covers the gRPC port too; remove it, or --grpc-use-ssl");
    }
    if grpc_tls.is_some() && !ports.iter().any(|port| port.protocols.grpc) {
        report.notice(at(flags, "grpc_server_cert"), "--grpc-use-ssl has no effect: no port speaks gRPC");
    }
    for port in ports {
        port.tls = own.clone().or_else(|| grpc_tls.clone().filter(|_| port.protocols.grpc));
    }
}

fn read_grpc_tls(flags: &Flags, report: &mut Report) -> Option<TlsSpec> {
    let is_mutual = flags.is_on("grpc_use_ssl_mutual");
    let is_on = is_mutual || flags.is_on("grpc_use_ssl");
    for (name, is_used, switch) in [
        ("grpc_server_cert", is_on, "grpc-use-ssl"),
        ("grpc_server_key", is_on, "grpc-use-ssl"),
        ("grpc_root_cert", is_mutual, "grpc-use-ssl-mutual"),
    ] {
        match (flags.origin(name), is_used) {
            (Some(origin), false) => {
                report.notice(origin, format!("--{} has no effect without --{switch}", spelled(name)))
            }
            (None, true) => {
                require(flags, if is_mutual { "grpc_use_ssl_mutual" } else { "grpc_use_ssl" }, &[name], report)
            }
            _ => {}
        }
    }
    let mut file = |name, is_used: bool| is_used.then(|| secret(flags, name, report)).flatten();
    let chain = file("grpc_server_cert", is_on);
    let key = file("grpc_server_key", is_on);
    let client_ca = file("grpc_root_cert", is_mutual);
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
    let mut is_used = false;
    for remote in spec.services.iter_mut().flat_map(|service| service.remotes_mut()) {
        *remote.caller = caller.clone();
        is_used = true;
    }
    for name in REMOTE_CALL_FLAGS.into_iter().filter(|name| !is_used && flags.origin(name).is_some()) {
        report.notice(at(flags, name), format!("--{name} has no effect: no op calls another server"));
    }
}
