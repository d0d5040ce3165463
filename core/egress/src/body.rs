//! A response's body as a stream of bytes, over HTTP/1 or HTTP/2.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::Stream;

use crate::{Error, http2::Http2Body, pool::PooledConnection};

pub(crate) enum Body {
    Http1(PooledConnection),
    /// Boxed, so that it does not enlarge every response.
    Http2(Box<Http2Body>),
}

impl Body {
    /// The `Content-Length`, or zero if the response has none.
    pub(crate) fn declared_length(&self) -> u64 {
        match self {
            Self::Http1(connection) => connection.declared_length(),
            Self::Http2(body) => body.declared_length,
        }
    }
}

impl Stream for Body {
    type Item = Result<Bytes, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        match self.get_mut() {
            Self::Http1(connection) => connection
                .poll_chunk(context)
                .map(|chunk| chunk.map_err(|error| Error::interrupted(&error)).transpose()),
            Self::Http2(body) => body.poll_chunk(context),
        }
    }
}
