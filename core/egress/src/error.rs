use std::{error::Error as StdError, io};

use h2::Reason;
use url::{Position, Url};

use crate::Full;

/// Why a request or its response failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The guard refused this host.
    #[error("{0} is not a public address; the operator can allow it with TOOLWAY_EGRESS_ALLOW or `egress_allow`")]
    Denied(String),
    /// This host name has no address.
    #[error("the host name {0} does not resolve; check its spelling")]
    Dns(String),
    /// No connection could be made.
    #[error("cannot connect to {0}")]
    Connect(String),
    /// The TLS handshake failed.
    #[error("TLS failed with {0}")]
    Tls(String),
    /// An HTTP/2 server has turned the request away unprocessed, three times.
    #[error("{0} keeps declining the request; it may be overloaded or shutting down")]
    Declined(String),
    /// The connection broke after the request may have been sent.
    #[error("the connection broke: {0}")]
    Interrupted(String),
    /// A body or an event is longer than this many bytes.
    #[error("the response is larger than the limit of {0} bytes")]
    TooLarge(usize),
    /// The responses that are being read have used up the client's budget.
    #[error("{0} bytes of bodies at once")]
    NoRoom(Full),
    /// The body cannot be decompressed, for this reason.
    #[error("the response cannot be decompressed as its Content-Encoding says: {0}")]
    Encoded(String),
    /// The client's own options are unusable.
    #[error("{0}")]
    Options(String),
}

impl Error {
    /// Whether the request may have reached the peer.
    pub fn dispatched(&self) -> bool {
        matches!(self, Self::Interrupted(_) | Self::TooLarge(_) | Self::NoRoom(_) | Self::Encoded(_))
    }

    pub(crate) fn from_send(error: &(dyn StdError + 'static), is_unsent: bool, url: &Url) -> Self {
        if let Some(refusal) = cause::<Self>(error) {
            return refusal.clone();
        }
        if cause(error).is_some_and(is_declined) {
            return Self::Declined(peer(url).to_owned());
        }
        match cause::<rustls::Error>(error) {
            _ if !is_unsent => Self::Interrupted(root_cause(error)),
            Some(tls) => Self::Tls(format!("{}: {tls}{}", peer(url), tls_cure(tls))),
            None => Self::Connect(format!("{}: {}", peer(url), root_cause(error))),
        }
    }

    pub(crate) fn interrupted(error: &(dyn StdError + 'static)) -> Self {
        Self::Interrupted(root_cause(error))
    }
}

fn peer(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

/// The two ways in which an HTTP/2 server says that it has not processed a request (RFC 9113, section 8.7).
fn is_declined(error: &h2::Error) -> bool {
    let reason = error.reason().filter(|_| error.is_remote());
    (error.is_go_away() && reason == Some(Reason::NO_ERROR))
        || (error.is_reset() && reason == Some(Reason::REFUSED_STREAM))
}

fn tls_cure(error: &rustls::Error) -> &'static str {
    match error {
        rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer) => {
            "; serve the whole chain, or have the operator trust its CA with TOOLWAY_EGRESS_CA"
        }
        rustls::Error::InvalidMessage(_) => "; if the server speaks plain HTTP, its URL starts with http://",
        _ => "",
    }
}

pub(crate) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    causes(error).last().map(ToString::to_string).unwrap_or_default()
}

fn cause<'a, T: StdError + 'static>(error: &'a (dyn StdError + 'static)) -> Option<&'a T> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

/// `io::Error::source` skips the error that it wraps, so that one is followed by hand.
fn causes<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as &(dyn StdError + 'static)),
        None => error.source(),
    })
}
