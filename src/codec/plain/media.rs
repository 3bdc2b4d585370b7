//! Tells from the headers which format a request's body has, and which its reply should have.

use crate::base::error::{Result, bail, quote};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Format {
    #[default]
    Json,
    Msgpack,
    Bson,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    Map(Format),
    Form {
        boundary: String,
    },
    /// The header names no format, so the content decides: it is a JSON object or one file.
    Bare,
}

impl Format {
    pub const ALL: [Self; 3] = [Self::Json, Self::Msgpack, Self::Bson];

    /// Returns the format's media types, with the usual one first.
    pub fn media_types(self) -> &'static [&'static str] {
        match self {
            Self::Json => &["application/json"],
            Self::Msgpack => &["application/msgpack", "application/x-msgpack", "application/vnd.msgpack"],
            Self::Bson => &["application/bson"],
        }
    }

    pub fn named(header: &str) -> Option<Self> {
        let is_named = |name: &&str| essence(header).eq_ignore_ascii_case(name);
        Self::ALL.into_iter().find(|format| format.media_types().iter().any(is_named))
    }

    /// Picks the format that `Accept` weighs highest. A tie goes to a format that is named rather than matched by a
    /// wildcard, and then to the request's own format.
    pub fn of_reply(accept: &str, content_type: &str) -> Self {
        let own = Self::named(content_type).unwrap_or(Self::Json);
        let rank = |format: Self| {
            let matches = accept.split(',').filter_map(|range| {
                let wildcard =
                    ["*/*", "application/*"].iter().position(|each| essence(range).eq_ignore_ascii_case(each));
                let precision = if Self::named(range) == Some(format) { 2 } else { wildcard? };
                let weight = parameter(range, "q").map_or(Some(1.0), |weight| weight.parse::<f32>().ok())?;
                Some((precision, (weight * 1000.0) as u16))
            });
            let (precision, weight) = matches.max().filter(|best| best.1 > 0).unwrap_or_default();
            (weight, precision, format == own)
        };
        Self::ALL.into_iter().rev().max_by_key(|&format| rank(format)).unwrap_or(own)
    }
}

impl Body {
    pub fn of(content_type: &str) -> Result<Self> {
        if let Some(format) = Format::named(content_type) {
            return Ok(Self::Map(format));
        }
        match &*essence(content_type).to_ascii_lowercase() {
            "multipart/form-data" => match parameter(content_type, "boundary") {
                Some(boundary) if (1..=200).contains(&boundary.len()) => Ok(Self::Form { boundary: boundary.into() }),
                _ => bail!(
                    Malformed,
                    "multipart/form-data needs a boundary of 1 to 200 bytes; let the HTTP client set Content-Type"
                ),
            },
            "" | "application/x-www-form-urlencoded" | "application/octet-stream" => Ok(Self::Bare),
            "text/plain" | "application/x-npy" => Ok(Self::Bare),
            other if other.starts_with("image/") => Ok(Self::Bare),
            other => bail!(
                Malformed,
                "the Content-Type {} is not read here; send application/json, application/msgpack, application/bson, \
                 multipart/form-data, or one file as application/octet-stream",
                quote(other)
            ),
        }
    }
}

/// Returns a header's value without its parameters.
fn essence(header: &str) -> &str {
    header.split(';').next().unwrap_or("").trim()
}

/// Returns the value of one of a header's parameters, without its quotes.
pub fn parameter<'a>(header: &'a str, name: &str) -> Option<&'a str> {
    let mut is_quoted = false;
    let parts = header.split(|each| {
        is_quoted ^= each == '"';
        each == ';' && !is_quoted
    });
    let mut pairs = parts.skip(1).filter_map(|part| part.split_once('='));
    pairs.find(|pair| pair.0.trim().eq_ignore_ascii_case(name)).map(|pair| pair.1.trim().trim_matches('"'))
}
