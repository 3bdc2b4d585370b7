//! Checks bearer tokens, and finds the role that each grants.

use sha2::{Digest as _, Sha256};
use subtle::{Choice, ConstantTimeEq};

use super::{read, unusable};
use crate::base::{
    error::{Result, bail},
    spec::{Secret, TokenSpec},
    text::is_blank,
};

/// The hash of a token. Hashes are compared, so that timing reveals neither a token's bytes nor its length.
#[derive(Clone, Copy)]
pub struct Digest([u8; 32]);

impl Digest {
    /// Hashes a token, after removing an optional `Bearer ` prefix.
    pub fn of(credential: &[u8]) -> Self {
        let credential = credential.trim_ascii();
        let token = match credential.split_at_checked("Bearer ".len()) {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case(b"Bearer ") => token.trim_ascii(),
            _ => credential,
        };
        Self(Sha256::digest(token).into())
    }

    fn is_among(&self, all: &Option<Vec<Self>>) -> bool {
        all.iter().flatten().fold(Choice::from(0), |found, each| found | each.0.ct_eq(&self.0)).into()
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Role {
    /// A client without credentials on a server that requires them. It may ask only for health.
    #[default]
    Anonymous,
    Client,
    /// An administrator may also load, unload and use shared memory.
    Admin,
}

impl Role {
    pub fn check_admin(self, what: &str) -> Result<()> {
        if self != Self::Admin {
            bail!(
                Forbidden,
                "{what} needs a token of --admin_token_file; send that one as `Authorization: Bearer TOKEN`"
            );
        }
        Ok(())
    }
}

pub struct Tokens {
    clients: Option<Vec<Digest>>,
    admins: Option<Vec<Digest>>,
}

impl Tokens {
    pub fn read(spec: &TokenSpec) -> Result<Self> {
        let digests = |secret| Ok(lines(secret)?.iter().map(|token| Digest::of(token.as_bytes())).collect::<Vec<_>>());
        let clients = spec.client.as_ref().map(digests).transpose()?;
        let admins = spec.admin.as_ref().map(digests).transpose()?;
        match &spec.admin {
            Some(secret) if admins.iter().flatten().any(|admin| admin.is_among(&clients)) => {
                Err(unusable(secret, "has a token that --token_file has too; give each its own"))
            }
            _ => Ok(Self { clients, admins }),
        }
    }

    /// Returns the role that the token `shown` grants. `place` tells a refused client where its protocol puts a token.
    pub fn role(&self, shown: Option<Digest>, place: &str) -> Result<Role> {
        let [is_client, is_admin] = [&self.clients, &self.admins].map(|all| shown.is_some_and(|own| own.is_among(all)));
        match shown {
            _ if is_admin || (is_client && self.admins.is_none()) => Ok(Role::Admin),
            _ if is_client || self.clients.is_none() => Ok(Role::Client),
            Some(_) => bail!(Unauthenticated, "the token is not one of --token_file's; send one that is, as {place}"),
            None => bail!(Unauthenticated, "this server needs a token; send one of its --token_file as {place}"),
        }
    }
}

/// Reads the tokens of a file, one a line. A file with none is an error.
pub fn lines(secret: &Secret) -> Result<Vec<String>> {
    const MAKE_ONE: &str = "write one with `openssl rand -hex 32`";
    let text = read(secret)?.ok_or_else(|| unusable(secret, format!("is not text; {MAKE_ONE}")))?;
    let mut tokens = Vec::new();
    for (index, line) in text.lines().map(|line| line.trim_matches(is_blank)).enumerate() {
        match line {
            _ if line.is_empty() || line.starts_with('#') => {}
            _ if line.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"',".contains(&byte)) => {
                tokens.push(line.into())
            }
            _ => {
                let rule = "a line is one token, in ASCII, without spaces, quotes or commas";
                return Err(unusable(secret, format!("has no token on line {}; {rule}", index + 1)));
            }
        }
    }
    if tokens.is_empty() { Err(unusable(secret, format!("has no token; {MAKE_ONE}"))) } else { Ok(tokens) }
}
