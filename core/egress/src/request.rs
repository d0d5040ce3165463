//! A request on its way to a connection. It borrows its headers, because building a `HeaderMap` for each request would
//! cost more than writing them.

use bytes::Bytes;
use http::{
    HeaderName, HeaderValue, Method, Uri,
    header::{ACCEPT, ACCEPT_ENCODING, CONTENT_LENGTH, COOKIE, TRANSFER_ENCODING, USER_AGENT},
};

/// One header of a request.
pub type Header<'a> = (&'a HeaderName, &'a HeaderValue);

/// These are added unless the request has a header of the same name.
static DEFAULTS: [(HeaderName, HeaderValue); 2] = [
    (ACCEPT, HeaderValue::from_static("*/*")),
    (USER_AGENT, HeaderValue::from_static(concat!("toolway/", env!("CARGO_PKG_VERSION")))),
];
/// Without this header a server may compress as it likes (RFC 9110, section 12.5.3).
static NO_COMPRESSION: (HeaderName, HeaderValue) = (ACCEPT_ENCODING, HeaderValue::from_static("identity"));

pub(crate) struct Request<'a> {
    pub(crate) method: &'a Method,
    pub(crate) headers: &'a [Header<'a>],
    /// The request's own cookies together with the stored ones, if any are stored.
    pub(crate) cookies: Option<HeaderValue>,
    pub(crate) body: &'a Bytes,
}

impl Request<'_> {
    /// The value that the caller has given for this header.
    pub(crate) fn given(&self, name: &HeaderName) -> Option<&HeaderValue> {
        self.headers.iter().find(|(given, _)| *given == name).map(|(_, value)| *value)
    }

    /// Passes on the headers to send, except the body's length. That always comes from the body itself, so that no
    /// configured header can make one request pass for two.
    pub(crate) fn for_each_header(&self, mut each: impl FnMut(&HeaderName, &HeaderValue)) {
        for &(name, value) in self.headers {
            let is_replaced = name == ACCEPT_ENCODING || (name == COOKIE && self.cookies.is_some());
            if !is_replaced && name != CONTENT_LENGTH && name != TRANSFER_ENCODING {
                each(name, value);
            }
        }
        for (name, value) in DEFAULTS.iter().filter(|(name, _)| self.given(name).is_none()) {
            each(name, value);
        }
        each(&NO_COMPRESSION.0, &NO_COMPRESSION.1);
        if let Some(cookies) = &self.cookies {
            each(&COOKIE, cookies);
        }
    }

    /// The `Content-Length` to send. A request without a body has one only if its method usually has a body.
    pub(crate) fn stated_length(&self) -> Option<usize> {
        let is_stated = !self.body.is_empty() || matches!(*self.method, Method::POST | Method::PUT | Method::PATCH);
        is_stated.then_some(self.body.len())
    }

    /// The request as `h2` takes it.
    pub(crate) fn for_http2(&self, uri: &Uri) -> http::Request<Bytes> {
        let mut request = http::Request::new(self.body.clone());
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = uri.clone();
        let headers = request.headers_mut();
        self.for_each_header(|name, value| {
            headers.append(name, value.clone());
        });
        headers.extend(self.stated_length().map(|length| (CONTENT_LENGTH, length.into())));
        request
    }
}
