//! The client's TLS settings: which CAs it trusts, and which protocols it offers.

use std::sync::Arc;

use rustls::{
    ClientConfig, RootCertStore,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, pem::PemObject},
};
use rustls_platform_verifier::Verifier;

use crate::{Error, Options};

/// Returns `options.tls` if it is set. Otherwise builds settings that trust the CAs which `options` name, and offer
/// HTTP/2 and HTTP/1.1.
pub(crate) fn config(options: &Options) -> Result<ClientConfig, Error> {
    if let Some(config) = &options.tls {
        return Ok(config.clone());
    }

    let provider = Arc::new(aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
    let builder = builder.map_err(invalid)?;
    let builder = if options.trust_no_ca {
        builder.with_root_certificates(RootCertStore::empty())
    } else {
        // rustls puts every custom verifier behind `dangerous()`. This verifier is the recommended way to use the
        // system's CAs.
        builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier(options.extra_ca.as_deref(), provider)?))
    };

    let mut config = builder.with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(config)
}

/// A verifier that trusts the system's CAs and those in `extra_ca`.
fn verifier(extra_ca: Option<&[u8]>, provider: Arc<CryptoProvider>) -> Result<Verifier, Error> {
    let roots: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(extra_ca.unwrap_or_default()).collect();
    let roots = roots.map_err(|error| Error::Options(format!("the CA file is malformed: {error}")))?;
    if extra_ca.is_some() && roots.is_empty() {
        return Err(Error::Options("the CA file holds no PEM certificate".into()));
    }
    Verifier::new_with_extra_roots(roots, provider).map_err(invalid)
}

fn invalid(error: rustls::Error) -> Error {
    Error::Options(error.to_string())
}
