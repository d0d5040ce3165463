//! Finds the bytes and the end of a response's body (RFC 9112, sections 6.3 and 7.1).

use std::io;

use bytes::{Bytes, BytesMut};
use http::{
    Response, StatusCode, Version,
    header::{CONTENT_LENGTH, TRANSFER_ENCODING},
};
use httparse::Status;

use super::{head::list_items, malformed};

/// The limit for the line that has a chunk's size and extensions, and for all trailers together.
const MAX_LINE_BYTES: usize = 16 * 1024;

/// What comes next in a body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Framing {
    /// This many more bytes, and then the end.
    Length(u64),
    /// Everything until the server closes the connection.
    UntilClose,
    ChunkSize,
    /// This many more bytes of the current chunk.
    ChunkData(u64),
    /// The line break after a chunk.
    ChunkEnd,
    /// Lines that are ignored, up to an empty one.
    Trailers {
        bytes_so_far: usize,
    },
    Ended,
}

impl Framing {
    pub(super) fn of(response: &Response<()>) -> io::Result<Self> {
        if matches!(response.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
            return Ok(Self::Ended);
        }
        if let Some(coding) = list_items(response.headers(), TRANSFER_ENCODING).last() {
            if response.version() == Version::HTTP_10 {
                return Err(malformed("HTTP/1.0 has no Transfer-Encoding"));
            }
            return Ok(if coding.eq_ignore_ascii_case(b"chunked") { Self::ChunkSize } else { Self::UntilClose });
        }

        let mut lengths = list_items(response.headers(), CONTENT_LENGTH).map(parse_length);
        match lengths.next() {
            None => Ok(Self::UntilClose),
            Some(Some(length)) if lengths.all(|other| other == Some(length)) => Ok(Self::with_length(length)),
            Some(_) => Err(malformed("its Content-Length is not one number")),
        }
    }

    fn with_length(length: u64) -> Self {
        if length == 0 { Self::Ended } else { Self::Length(length) }
    }

    /// How many bytes are known to follow.
    pub(super) fn expected_bytes(self) -> u64 {
        if let Self::Length(length) | Self::ChunkData(length) = self { length } else { 0 }
    }

    /// Removes the next bytes of the body from `received`. Returns `None` if there are none yet, or no more.
    pub(super) fn take(&mut self, received: &mut BytesMut) -> io::Result<Option<Bytes>> {
        while !received.is_empty() {
            match *self {
                Self::Ended => break,
                Self::UntilClose => return Ok(Some(received.split().freeze())),
                Self::Length(length) => {
                    let (data, left) = take_up_to(received, length);
                    *self = Self::with_length(left);
                    return Ok(Some(data));
                }
                Self::ChunkData(length) => {
                    let (data, left) = take_up_to(received, length);
                    *self = if left == 0 { Self::ChunkEnd } else { Self::ChunkData(left) };
                    return Ok(Some(data));
                }
                Self::ChunkSize | Self::ChunkEnd | Self::Trailers { .. } => {
                    let Some(line) = take_line(received)? else { break };
                    *self = self.after_line(&line)?;
                }
            }
        }
        Ok(None)
    }

    fn after_line(self, line: &[u8]) -> io::Result<Self> {
        match self {
            Self::ChunkEnd if line == b"\r\n" => Ok(Self::ChunkSize),
            Self::ChunkEnd => Err(malformed("a chunk is longer than its size")),
            Self::Trailers { .. } if line == b"\r\n" => Ok(Self::Ended),
            Self::Trailers { bytes_so_far } if bytes_so_far <= MAX_LINE_BYTES => {
                Ok(Self::Trailers { bytes_so_far: bytes_so_far + line.len() })
            }
            Self::Trailers { .. } => Err(malformed("its trailers are too long")),
            // `httparse` would read a line without a digit as zero.
            _ => match httparse::parse_chunk_size(line) {
                Ok(Status::Complete((_, 0))) if line[0] == b'0' => Ok(Self::Trailers { bytes_so_far: 0 }),
                Ok(Status::Complete((_, size))) if size > 0 => Ok(Self::ChunkData(size)),
                _ => Err(malformed("a chunk has no size")),
            },
        }
    }
}

fn parse_length(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok().filter(|text| !text.starts_with('+'))?.parse().ok()
}

/// Removes at most `length` bytes, and returns them with the length that is left.
fn take_up_to(received: &mut BytesMut, length: u64) -> (Bytes, u64) {
    let taken = length.min(received.len() as u64);
    (received.split_to(taken as usize).freeze(), length - taken)
}

/// Removes one line with its line break, unless it is not complete yet.
fn take_line(received: &mut BytesMut) -> io::Result<Option<BytesMut>> {
    match memchr::memchr(b'\n', &received[..received.len().min(MAX_LINE_BYTES)]) {
        Some(end) => Ok(Some(received.split_to(end + 1))),
        None if received.len() < MAX_LINE_BYTES => Ok(None),
        None => Err(malformed("a line between its chunks is too long")),
    }
}
