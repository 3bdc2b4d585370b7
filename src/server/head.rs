//! The heads of an HTTP request and of its reply, whichever reader and writer carry them.

use http::{HeaderName, HeaderValue, Method, Response, StatusCode, Version, request::Parts};
use httparse::Header;
use smallvec::SmallVec;

use super::body::ReplyBody;
use crate::{
    base::{request_id, tensor::Name},
    os::access::SiteHeaders,
};

pub struct Head<'a> {
    pub method: &'a Method,
    pub path: &'a str,
    pub query: &'a str,
    pub is_http2: bool,
    pub headers: &'a [Header<'a>],
}

/// The storage for the headers that a [`Head`] borrows.
pub type Headers<'a> = SmallVec<[Header<'a>; 12]>;

impl<'a> Head<'a> {
    pub fn of<'p: 'a>(parts: &'p Parts, headers: &'a mut Headers<'p>) -> Self {
        // HTTP/2's `:authority` and the host of an absolute URL overrule a `Host` header, so they come first.
        if let Some(authority) = parts.uri.authority() {
            headers.push(Header { name: "host", value: authority.as_str().as_bytes() });
        }
        for (name, value) in &parts.headers {
            headers.push(Header { name: name.as_str(), value: value.as_bytes() });
        }
        let path = parts.uri.path();
        let query = parts.uri.query().unwrap_or("");
        Self { method: &parts.method, path, query, is_http2: parts.version == Version::HTTP_2, headers }
    }

    /// Returns the first header of this name, as a replacement character if it is not ASCII.
    #[inline(never)]
    pub fn header(&self, name: &str) -> Option<&'a str> {
        Some(str::from_utf8(self.find(name)?).ok().filter(|text| text.is_ascii()).unwrap_or("\u{fffd}"))
    }

    /// Returns the client's id for the request, or an empty one.
    #[inline]
    pub fn request_id(&self) -> Name {
        self.find(request_id::HEADER).map(request_id::clean).unwrap_or_default()
    }

    /// Returns the value of the first header of this name. A request has so few that a search is quicker than a hash.
    #[inline(never)]
    fn find(&self, name: &str) -> Option<&'a [u8]> {
        Some(self.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?.value.trim_ascii())
    }

    /// Finds the first header of each of the three names in one pass, since every request needs them.
    pub fn site_headers(&self) -> SiteHeaders<'a> {
        let mut found = SiteHeaders::default();
        for Header { name, value } in self.headers {
            let slot = match name {
                _ if name.eq_ignore_ascii_case("host") => &mut found.host,
                _ if name.eq_ignore_ascii_case("origin") => &mut found.origin,
                _ if name.eq_ignore_ascii_case("sec-fetch-site") => &mut found.fetch_site,
                _ => continue,
            };
            slot.get_or_insert(value.trim_ascii());
        }
        found
    }
}

#[derive(Default)]
pub struct Reply {
    pub status: StatusCode,
    pub headers: SmallVec<[(HeaderName, HeaderValue); 2]>,
    /// The value of `X-Request-Id`. It is kept apart from the other headers, so that `direct` needs no allocation for it.
    pub request_id: Name,
    pub body: ReplyBody,
}

impl Reply {
    #[inline(never)]
    pub fn set(&mut self, name: HeaderName, value: HeaderValue) {
        match self.headers.iter_mut().find(|header| header.0 == name) {
            Some(header) => header.1 = value,
            None => self.headers.push((name, value)),
        }
    }

    pub fn into_parts(self) -> (Response<()>, ReplyBody) {
        let mut response = Response::new(());
        *response.status_mut() = self.status;
        self.headers.into_iter().for_each(|(name, value)| _ = response.headers_mut().insert(name, value));
        if let Ok(mut id) = HeaderValue::from_str(&self.request_id) {
            // HTTP/2 then keeps it out of its table of repeated headers, from which each new id would push a useful one.
            id.set_sensitive(true);
            response.headers_mut().insert(const { HeaderName::from_static(request_id::HEADER) }, id);
        }
        (response, self.body)
    }
}
