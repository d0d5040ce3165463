//! A response's body as a stream of bytes, over HTTP/1 or HTTP/2.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::Stream;
use http_body::Body as _;
use hyper::body::Incoming;

use crate::{Error, http2::Http2Body, pool::PooledConnection};

pub(crate) enum Body {
    /// Fields drop in this order, so hyper has released the body before the connection tries to return to the pool.
    Http1(Incoming, PooledConnection),
    /// Boxed, so that it does not enlarge every response.
    Http2(Box<Http2Body>),
}

impl Body {
    /// The `Content-Length`, or zero if the response has none.
    pub(crate) fn declared_length(&self) -> u64 {
        match self {
            Self::Http1(body, _) => body.size_hint().lower(),
            Self::Http2(body) => body.declared_length,
        }
    }
}

impl Stream for Body {
    type Item = Result<Bytes, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let frame = match self.get_mut() {
            Self::Http1(body, pooled) => {
                pooled.connection().poll_until(context, |context| Pin::new(&mut *body).poll_frame(context))
            }
            Self::Http2(body) => return body.poll_chunk(context),
        };

        Poll::Ready(match ready!(frame) {
            // A frame without data holds trailers, which end the body.
            Some(Ok(frame)) => frame.into_data().ok().map(Ok),
            Some(Err(error)) => Some(Err(Error::interrupted(&error))),
            None => None,
        })
    }
}
