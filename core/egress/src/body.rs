//! A response's bytes, whichever way they come.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::Stream;
use http_body::Body as _;
use hyper::body::Incoming;

use crate::{Error, pool::Loan};

pub(crate) enum Body {
    /// In this order, so that hyper has let go of the body when the loan ends.
    Http1(Incoming, Loan),
    Http2(Incoming),
    Proxied(reqwest::Body),
}

impl Body {
    /// Zero if it has none.
    pub(crate) fn declared_length(&self) -> u64 {
        match self {
            Self::Http1(body, _) | Self::Http2(body) => body.size_hint().lower(),
            Self::Proxied(body) => body.size_hint().lower(),
        }
    }
}

impl Stream for Body {
    type Item = Result<Bytes, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let frame = match self.get_mut() {
            Self::Http1(body, loan) => loan
                .connection()
                .poll_until(context, |context| Pin::new(&mut *body).poll_frame(context))
                .map_err(|error| Error::interrupted(&error)),
            Self::Http2(body) => Pin::new(body).poll_frame(context).map_err(|error| Error::interrupted(&error)),
            Self::Proxied(body) => {
                Pin::new(body).poll_frame(context).map_err(|it| Error::interrupted(&it.without_url()))
            }
        };
        // Trailers are the last frame.
        Poll::Ready(ready!(frame).and_then(|frame| frame.map(|frame| frame.into_data().ok()).transpose()))
    }
}
