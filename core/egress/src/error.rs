//! The errors of requests and responses, and how those of hyper and rustls map to them.

use std::{error::Error as StdError, fmt::Display, io};

use h2::Reason;
use url::{Position, Url};

use crate::BudgetExceeded;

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
    /// An HTTP/2 server has declined the request three times, each time without processing it.
    #[error("{0} keeps declining the request; it may be overloaded or shutting down")]
    Declined(String),
    /// The request's [`SendTracker`](crate::SendTracker) stopped it.
    #[error("the request was withdrawn before it was sent")]
    Withdrawn,
    /// The connection broke after the request may have been sent.
    #[error("the connection broke: {0}")]
    Interrupted(String),
    /// A body or an event is longer than this many bytes.
    #[error("the response is larger than the limit of {0} bytes")]
    TooLarge(usize),
    /// The responses that are being read at this moment have used up the client's memory budget.
    #[error("{0} bytes of memory")]
    OverBudget(BudgetExceeded),
    /// The body cannot be decompressed, for this reason.
    #[error("the response cannot be decompressed as its Content-Encoding says: {0}")]
    Decompression(String),
    /// The client's own options are unusable.
    #[error("{0}")]
    Options(String),
}

/// Why one connection has no response to a request.
pub(crate) enum SendFailure {
    /// The connection has closed or has no room. None of the request was written, so another may carry it.
    ConnectionUnusable(Error),
    Failed(Error),
}

impl Error {
    /// Whether the request may have reached the peer.
    pub fn dispatched(&self) -> bool {
        match self {
            Self::Interrupted(_) | Self::TooLarge(_) | Self::OverBudget(_) | Self::Decompression(_) => true,
            Self::Denied(_)
            | Self::Dns(_)
            | Self::Connect(_)
            | Self::Tls(_)
            | Self::Declined(_)
            | Self::Withdrawn
            | Self::Options(_) => false,
        }
    }

    /// Classifies a failure that happened before any of the request was written.
    pub(crate) fn before_send(error: &(dyn StdError + 'static), url: &Url) -> Self {
        // The guard is the connector's resolver, so its errors come back wrapped in hyper's.
        if let Some(from_guard) = find_cause::<Self>(error) {
            return from_guard.clone();
        }
        if is_declined(error) {
            return Self::declined(url);
        }
        match find_cause::<rustls::Error>(error) {
            Some(tls) => Self::Tls(format!("{}: {tls}{}", host_and_port(url), tls_advice(tls))),
            None => Self::connect(url, root_cause(error)),
        }
    }

    pub(crate) fn connect(url: &Url, cause: impl Display) -> Self {
        Self::Connect(format!("{}: {cause}", host_and_port(url)))
    }

    pub(crate) fn declined(url: &Url) -> Self {
        Self::Declined(host_and_port(url).to_owned())
    }

    /// Classifies a failure that happened when the request may have been written, and no response had begun.
    pub(crate) fn after_send(error: &(dyn StdError + 'static), url: &Url) -> Self {
        if is_declined(error) { Self::declined(url) } else { Self::interrupted(error) }
    }

    /// The error for a connection that broke after the request may have been sent.
    pub(crate) fn interrupted(error: &(dyn StdError + 'static)) -> Self {
        Self::Interrupted(root_cause(error))
    }
}

fn host_and_port(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

/// Whether an HTTP/2 server has said that it did not process the request, so that sending it again is safe. It can say
/// so with a graceful `GOAWAY` or with `REFUSED_STREAM` (RFC 9113, section 8.7).
fn is_declined(error: &(dyn StdError + 'static)) -> bool {
    let Some(error) = find_cause::<h2::Error>(error) else { return false };
    let is_graceful_shutdown = error.is_go_away() && error.reason() == Some(Reason::NO_ERROR);
    let is_refused_stream = error.is_reset() && error.reason() == Some(Reason::REFUSED_STREAM);
    error.is_remote() && (is_graceful_shutdown || is_refused_stream)
}

/// How to fix a common TLS mistake, as a suffix for the error's message.
fn tls_advice(error: &rustls::Error) -> &'static str {
    match error {
        rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer) => {
            "; serve the whole chain, or have the operator trust its CA with TOOLWAY_EGRESS_CA"
        }
        rustls::Error::InvalidMessage(_) => "; if the server speaks plain HTTP, its URL starts with http://",
        _ => "",
    }
}

/// The message of the innermost error. Outer ones, such as hyper's "connection error", say little.
pub(crate) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    causes(error).last().map(ToString::to_string).unwrap_or_default()
}

fn find_cause<'a, T: StdError + 'static>(error: &'a (dyn StdError + 'static)) -> Option<&'a T> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

/// An error and all of its causes. `io::Error::source` skips the error that it wraps, so `get_ref` is used for that.
fn causes<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as &(dyn StdError + 'static)),
        None => error.source(),
    })
}
