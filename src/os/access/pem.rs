//! Reads certificates and keys from PEM files.

use std::sync::Arc;

use rustls::{
    CertificateError,
    Error::InvalidCertificate,
    RootCertStore,
    client::verify_server_cert_signed_by_trust_anchor,
    crypto::ring,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::{CertifiedKey, SingleCertAndKey},
};

use super::{read, unusable};
use crate::base::{
    error::Result,
    spec::{Identity, Secret},
};

/// Reads a PEM file, and strips the indent that pasting from YAML leaves on each line.
fn text(secret: &Secret, converter: &str) -> Result<String> {
    let binary = || unusable(secret, format!("is not PEM text; if it is DER, convert it with `openssl {converter}`"));
    let text = read(secret)?.ok_or_else(binary)?;
    Ok(text.lines().flat_map(|line| [line.trim_matches(crate::base::text::is_blank), "\n"]).collect())
}

fn certificates(secret: &Secret) -> Result<Vec<CertificateDer<'static>>> {
    let text = text(secret, "x509 -inform der")?;
    match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(all) if all.is_empty() => Err(unusable(secret, "has no `BEGIN CERTIFICATE` block; check the path")),
        Ok(all) => Ok(all),
        Err(_) => Err(unusable(secret, "has a certificate that is cut short or damaged; copy it again")),
    }
}

fn key(secret: &Secret) -> Result<PrivateKeyDer<'static>> {
    let text = text(secret, "pkey -inform der")?;
    if text.contains("BEGIN ENCRYPTED") || text.contains("4,ENCRYPTED") {
        return Err(unusable(secret, "has a pass phrase; write a copy without one, with `openssl pkey`"));
    }
    PrivateKeyDer::from_pem_slice(text.as_bytes())
        .map_err(|_| unusable(secret, "has no whole `BEGIN PRIVATE KEY` block; check the path, or copy it again"))
}

pub fn identity(Identity { chain, key: key_file }: &Identity) -> Result<Arc<SingleCertAndKey>> {
    let certificates = certificates(chain)?;
    let signer = ring::sign::any_supported_type(&key(key_file)?).map_err(|_| {
        unusable(key_file, "has an unsupported key; use RSA of 2048 to 4096 bits, ECDSA P-256 or P-384, or Ed25519")
    })?;
    let identity = CertifiedKey::new(certificates, signer);
    let (file, fault) = match identity.keys_match() {
        Ok(()) if has_expired(&identity.cert[0]) => {
            (chain, "has expired; renew it, or correct this machine's clock".into())
        }
        Ok(()) => return Ok(Arc::new(identity.into())),
        Err(rustls::Error::InconsistentKeys(_)) => {
            let chain = chain.path.display();
            (key_file, format!("is not the key of the first certificate in {chain}; put yours first there"))
        }
        Err(cause) => match common_fault(&cause) {
            Some(fault) => (chain, format!("cannot be used: {fault}")),
            None => (chain, format!("cannot be used ({cause}); issue it again")),
        },
    };
    Err(unusable(file, fault))
}

/// Returns whether `certificate` has expired. No authority is needed, because rustls checks the dates first.
fn has_expired(certificate: &CertificateDer) -> bool {
    let checked = ParsedCertificate::try_from(certificate).and_then(|parsed| {
        verify_server_cert_signed_by_trust_anchor(&parsed, &RootCertStore::empty(), &[], UnixTime::now(), &[])
    });
    matches!(checked, Err(InvalidCertificate(CertificateError::Expired | CertificateError::ExpiredContext { .. })))
}

/// Explains the two faults that OpenSSL's defaults cause, for which rustls gives only a name.
pub fn common_fault(error: &rustls::Error) -> Option<&'static str> {
    let InvalidCertificate(CertificateError::Other(cause)) = error else { return None };
    let cause = cause.to_string();
    if cause.contains("UnsupportedCertVersion") {
        Some("the certificate is of X.509 version 1; issue it again with an extension, such as subjectAltName")
    } else if cause.contains("CaUsedAsEndEntity") {
        Some("the certificate is an authority's; issue it again with `-addext basicConstraints=CA:FALSE`")
    } else {
        None
    }
}

pub fn authorities(secret: &Secret) -> Result<RootCertStore> {
    let mut store = RootCertStore::empty();
    for (index, certificate) in certificates(secret)?.into_iter().enumerate() {
        let wrong =
            |cause| unusable(secret, format!("has an unusable certificate ({cause}); remove number {}", index + 1));
        store.add(certificate).map_err(wrong)?;
    }
    Ok(store)
}
