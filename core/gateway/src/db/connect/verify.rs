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

#[derive(Debug)]
pub(super) enum Trust {
    Anyone,
    /// The system's CAs. The host name is always checked.
    System(Vec<CertificateDer<'static>>),
    /// These and no others. The host name is checked if there is one.
    RootFile {
        certificates: Vec<CertificateDer<'static>>,
        host: Option<String>,
    },
}

#[derive(Debug)]
pub(super) struct Verifier {
    pub(super) trust: Trust,
    pub(super) algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// As in OpenSSL, a chain has to end in a self-signed certificate that is trusted and has not expired. The other
    /// trusted certificates only help to complete the chain.
    fn verify_chain(
        &self,
        server: &CertificateDer,
        sent: &[CertificateDer],
        trusted: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        let (mut roots, mut intermediates) = (Vec::new(), sent.to_vec());
        for der in trusted {
            match Certificate::parse(der) {
                Some(certificate) if !certificate.is_self_issued => intermediates.push(der.clone()),
                Some(certificate) if certificate.is_valid_at(now) => roots.push(der.clone()),
                _ => {}
            }
        }
        // A server's own self-signed certificate usually says that it is a CA, which rustls would refuse.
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
                // A public CA vouches only for the alternative names, so the common name does not count here.
                verify_server_name(&ParsedCertificate::try_from(server)?, server_name)?;
            }
            Trust::RootFile { certificates, host } => {
                self.verify_chain(server, intermediates, certificates, now)?;
                let names = |host| Certificate::parse(server).is_some_and(|certificate| certificate.names(host));
                if !host.as_deref().is_none_or(names) {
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
