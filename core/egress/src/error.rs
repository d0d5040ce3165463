use std::{error::Error as StdError, io};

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
    /// The connection broke after the request may have been sent.
    #[error("the connection broke: {0}")]
    Interrupted(String),
    /// A body or an event is longer than this many bytes.
    #[error("the response is larger than the limit of {0} bytes")]
    TooLarge(usize),
    /// The client's own options are unusable.
    #[error("{0}")]
    Options(String),
}

impl Error {
    /// Whether the request may have reached the peer.
    pub fn dispatched(&self) -> bool {
        matches!(self, Self::Interrupted(_) | Self::TooLarge(_))
    }

    pub(crate) fn from_send(error: reqwest::Error) -> Self {
        if let Some(refusal) = causes(&error).find_map(|cause| cause.downcast_ref::<Self>()) {
            return refusal.clone();
        }
        if !error.is_connect() && !error.is_builder() {
            return Self::interrupted(error);
        }
        let peer = error.url().map_or("the server", url::Url::authority).to_owned();
        let tls = causes(&error).find_map(|cause| cause.downcast_ref::<rustls::Error>());
        match tls {
            Some(tls) => Self::Tls(format!("{peer}: {tls}{}", tls_cure(tls))),
            None => Self::Connect(format!("{peer}: {}", root_cause(error))),
        }
    }

    pub(crate) fn interrupted(error: reqwest::Error) -> Self {
        Self::Interrupted(root_cause(error))
    }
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

pub(crate) fn root_cause(error: reqwest::Error) -> String {
    causes(&error.without_url()).last().map(ToString::to_string).unwrap_or_default()
}

/// `io::Error::source` skips the error that it wraps, so that one is followed by hand.
fn causes<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as &(dyn StdError + 'static)),
        None => error.source(),
    })
}
