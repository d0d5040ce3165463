//! Decides whether to trust a Postgres server's certificate, by libpq's rules.

use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use super::certificate::Certificate;

/// Which server certificates are trusted.
#[derive(Debug)]
pub(super) enum Trust {
    /// Every certificate. The connection is encrypted, but the server is not verified.
    Anyone,
    /// Those from the system's CAs. The host name is always checked.
    System(Vec<CertificateDer<'static>>),
    /// Those from the CAs in the root file, and no others. The host name is checked if `host` is set.
    RootFile { certificates: Vec<CertificateDer<'static>>, host: Option<String> },
}

#[derive(Debug)]
pub(super) struct Verifier {
    pub(super) trust: Trust,
    pub(super) algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// Checks the server's chain. As in OpenSSL, it has to end in a self-signed certificate that is trusted and has not
    /// expired. Trusted certificates that are not self-signed only help to complete the chain.
    fn verify_chain(
        &self,
        server: &CertificateDer,
        sent: &[CertificateDer],
        trusted: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        let mut roots = Vec::new();
        let mut intermediates = sent.to_vec();
        for der in trusted {
            match Certificate::parse(der) {
                Some(certificate) if !certificate.is_self_issued => intermediates.push(der.clone()),
                Some(certificate) if certificate.is_valid_at(now) => roots.push(der.clone()),
                _ => {}
            }
        }

        // Accept a server's certificate that is itself a trusted root. Such a self-signed certificate usually says that
        // it is a CA, which rustls would refuse.
        if roots.contains(server) {
            return Ok(());
        }

        let mut anchors = RootCertStore::empty();
        anchors.add_parsable_certificates(roots);
        let server = ParsedCertificate::try_from(server)?;
        verify_server_cert_signed_by_trust_anchor(&server, &anchors, &intermediates, now, self.algorithms.all)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        server: &CertificateDer,
        intermediates: &[CertificateDer],
        server_name: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match &self.trust {
            Trust::Anyone => {}
            Trust::System(certificates) => {
                self.verify_chain(server, intermediates, certificates, now)?;
                // A public CA vouches only for the subject alternative names, so the common name does not count here.
                verify_server_name(&ParsedCertificate::try_from(server)?, server_name)?;
            }
            Trust::RootFile { certificates, host } => {
                self.verify_chain(server, intermediates, certificates, now)?;
                if let Some(host) = host
                    && !Certificate::parse(server).is_some_and(|certificate| certificate.is_for_host(host))
                {
                    return Err(CertificateError::NotValidForName.into());
                }
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
