//! Writes the head of a request, and reads the head of a response (RFC 9112).

use std::{io, mem::MaybeUninit};

use bytes::{Buf, Bytes, BytesMut};
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Version,
    header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING},
};
use httparse::{ParserConfig, Status};

use super::malformed;

const MAX_HEAD_BYTES: usize = 128 * 1024;
const MAX_HEADERS: usize = 100;

/// The length always comes from the body itself, so that no configured header can make one request pass for two.
pub(super) fn write(request: &Request<Bytes>, buffer: &mut BytesMut) {
    let mut put = |parts: &[&[u8]]| parts.iter().for_each(|part| buffer.extend_from_slice(part));

    let uri = request.uri();
    put(&[request.method().as_str().as_bytes(), b" "]);
    if let Some((scheme, authority)) = uri.scheme_str().zip(uri.authority()) {
        put(&[scheme.as_bytes(), b"://", authority.as_str().as_bytes()]);
    }
    put(&[uri.path_and_query().map_or("/", |path| path.as_str()).as_bytes(), b" HTTP/1.1\r\n"]);

    for (name, value) in request.headers() {
        if name != CONTENT_LENGTH && name != TRANSFER_ENCODING {
            put(&[name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"]);
        }
    }
    let length = request.body().len();
    if length > 0 || matches!(*request.method(), Method::POST | Method::PUT | Method::PATCH) {
        put(&[b"content-length: ", itoa::Buffer::new().format(length).as_bytes(), b"\r\n"]);
    }
    put(&[b"\r\n"]);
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
        return Err(malformed(format_args!("its head is larger than {} KiB", MAX_HEAD_BYTES / 1024)));
    }
    Ok(None)
}

/// The head at the start of `bytes`, and its length.
fn parse(bytes: &[u8]) -> io::Result<Option<(Response<()>, usize)>> {
    let mut room = [const { MaybeUninit::uninit() }; MAX_HEADERS];
    let mut parsed = httparse::Response::new(&mut []);
    let status = ParserConfig::default().parse_response_with_uninit_headers(&mut parsed, bytes, &mut room);
    let Status::Complete(length) = status.map_err(malformed)? else { return Ok(None) };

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

pub(super) fn has_connection_option(headers: &HeaderMap, option: &str) -> bool {
    list_items(headers, CONNECTION).any(|item| item.eq_ignore_ascii_case(option.as_bytes()))
}

/// The comma-separated items of all headers with this name.
pub(super) fn list_items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}
