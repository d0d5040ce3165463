//! Writes the head of a request, and reads the head of a response (RFC 9112).

use std::{io, mem::MaybeUninit};

use bytes::{Buf, BytesMut};
use http::{
    HeaderMap, HeaderName, HeaderValue, Response, StatusCode, Version,
    header::{CONNECTION, CONTENT_LENGTH, HOST, PROXY_AUTHORIZATION, TRANSFER_ENCODING},
};
use httparse::{ParserConfig, Status};

use super::malformed;
use crate::request::Request;

const MAX_HEAD_BYTES: usize = 128 * 1024;
const MAX_HEADERS: usize = 100;

/// Where a request goes.
#[derive(Clone, Copy)]
pub(crate) struct Address<'a> {
    /// The scheme, host and port if the request line needs them, and otherwise empty.
    pub(crate) origin: &'a str,
    pub(crate) path: &'a str,
    pub(crate) host: &'a HeaderValue,
    pub(crate) proxy_credentials: Option<&'a HeaderValue>,
}

pub(super) fn write(request: &Request, address: Address, buffer: &mut BytesMut) {
    for part in [request.method.as_str(), " ", address.origin, address.path, " HTTP/1.1\r\n"] {
        buffer.extend_from_slice(part.as_bytes());
    }
    let mut add = |name: &HeaderName, value: &[u8]| {
        buffer.extend_from_slice(name.as_str().as_bytes());
        buffer.extend_from_slice(b": ");
        buffer.extend_from_slice(value);
        buffer.extend_from_slice(b"\r\n");
    };

    for (name, value) in [(HOST, Some(address.host)), (PROXY_AUTHORIZATION, address.proxy_credentials)] {
        if let Some(value) = value.filter(|_| request.given(&name).is_none()) {
            add(&name, value.as_bytes());
        }
    }
    request.for_each_header(|name, value| add(name, value.as_bytes()));
    if let Some(length) = request.stated_length() {
        add(&CONTENT_LENGTH, itoa::Buffer::new().format(length).as_bytes());
    }
    buffer.extend_from_slice(b"\r\n");
}

/// Removes a response's head from the start of `received`. Returns `None` if it is not complete yet.
///
/// The first `searched` bytes are known not to hold the head's end. They are parsed again only once that end has
/// arrived, so a head that trickles in costs no more than one that comes at once.
pub(super) fn take(received: &mut BytesMut, searched: usize) -> io::Result<Option<Response<()>>> {
    let new_bytes = &received[searched.saturating_sub(2)..];
    let has_empty_line =
        || new_bytes.windows(2).any(|it| it == b"\n\n") || new_bytes.windows(3).any(|it| it == b"\n\r\n");
    let may_be_complete = !received.is_empty() && (searched == 0 || has_empty_line());

    if may_be_complete && let Some((response, length)) = parse(received)? {
        received.advance(length);
        return Ok(Some(response));
    }
    if received.len() > MAX_HEAD_BYTES {
        return Err(io::Error::other(format!("the response's head is larger than {} KiB", MAX_HEAD_BYTES / 1024)));
    }
    Ok(None)
}

/// The head at the start of `bytes`, and its length.
fn parse(bytes: &[u8]) -> io::Result<Option<(Response<()>, usize)>> {
    let mut room = [const { MaybeUninit::uninit() }; MAX_HEADERS];
    let mut parsed = httparse::Response::new(&mut []);
    let status = ParserConfig::default().parse_response_with_uninit_headers(&mut parsed, bytes, &mut room);
    let length = match status {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) => return Ok(None),
        Err(httparse::Error::TooManyHeaders) => {
            return Err(io::Error::other(format!("the response has more than {MAX_HEADERS} headers")));
        }
        Err(error) => return Err(malformed(error)),
    };

    let mut response = Response::new(());
    *response.status_mut() = StatusCode::from_u16(parsed.code.unwrap_or_default()).map_err(malformed)?;
    *response.version_mut() = if parsed.version == Some(0) { Version::HTTP_10 } else { Version::HTTP_11 };
    for header in parsed.headers {
        let name = HeaderName::from_bytes(header.name.as_bytes()).map_err(malformed)?;
        response.headers_mut().append(name, HeaderValue::from_bytes(header.value).map_err(malformed)?);
    }
    Ok(Some((response, length)))
}

/// Whether the connection may carry another request after this response.
pub(super) fn allows_reuse(response: &Response<()>) -> bool {
    let headers = response.headers();
    // Whatever is between us and the server may have found the end of such a body somewhere else.
    let has_two_lengths = headers.contains_key(TRANSFER_ENCODING) && headers.contains_key(CONTENT_LENGTH);
    let stays_open = response.version() == Version::HTTP_11 || has_connection_option(headers, "keep-alive");
    stays_open && !has_two_lengths && !has_connection_option(headers, "close")
}

fn has_connection_option(headers: &HeaderMap, option: &str) -> bool {
    list_items(headers, CONNECTION).any(|item| item.eq_ignore_ascii_case(option.as_bytes()))
}

/// The comma-separated items of all headers with this name.
pub(super) fn list_items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}
