//! Whom to trust.

use std::sync::Arc;

use rustls::{
    ClientConfig,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, pem::PemObject},
};
use rustls_platform_verifier::Verifier;

use crate::Error;

/// Trusts the system's CAs and those in `extra_ca`, and offers HTTP/2 and HTTP/1.1.
pub(crate) fn config(extra_ca: Option<&[u8]>) -> Result<ClientConfig, Error> {
    let roots: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(extra_ca.unwrap_or_default()).collect();
    let roots = roots.map_err(|error| Error::Options(format!("the CA file is malformed: {error}")))?;
    if extra_ca.is_some() && roots.is_empty() {
        return Err(Error::Options("the CA file holds no PEM certificate".into()));
    }
    let (provider, invalid) = (Arc::new(aws_lc_rs::default_provider()), |error| Error::Options(format!("{error}")));
    let verifier = Verifier::new_with_extra_roots(roots, provider.clone()).map_err(invalid)?;
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    // rustls calls every verifier but its own dangerous. This one is how it is meant to reach the system's CAs.
    let builder = builder.map_err(invalid)?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = builder.with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(config)
}
