//! The certificates with which nodes authenticate each other (mutual TLS).
//!
//! Every node derives the same CA from the cluster key, and issues itself a certificate for its own id. Nothing is
//! stored or exchanged. A node's key lasts as long as its process, so the certificate needs no expiry date.

use std::{error::Error, sync::Arc};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ED25519};
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::WebPkiClientVerifier,
    sign::{CertifiedKey, SingleCertAndKey},
    version::TLS13,
};
use tokio_rustls::TlsAcceptor;

use crate::{
    base::{NodeId, StartError},
    vault::SealingKey,
};

/// What comes before the 32 bytes of an Ed25519 private key in PKCS #8 (RFC 8410, section 7).
const ED25519_PKCS8_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

type AnyError = Box<dyn Error + Send + Sync>;

/// This node's TLS settings, for both ends of a connection between nodes.
pub(crate) struct NodeTls {
    identity: NodeIdentity,
    /// Accepts any node of this installation, and nobody else.
    pub(crate) acceptor: TlsAcceptor,
}

impl NodeTls {
    pub(super) fn new(cluster_key: &SealingKey, node: &NodeId) -> Result<Self, StartError> {
        let failed = |error| StartError::new(format!("cannot make this node's TLS certificate: {error}"));
        let identity = NodeIdentity::new(&cluster_key.derive(&["hop", "authority"]), node).map_err(failed)?;
        Ok(Self { acceptor: identity.acceptor().map_err(failed)?, identity })
    }

    /// Client settings that complete a handshake with this one node only.
    pub(super) fn client_for(&self, node: &NodeId) -> Option<ClientConfig> {
        self.identity.client_for(node).ok()
    }
}

/// This node's certificate, and the CA that must have issued the other nodes' certificates.
struct NodeIdentity {
    provider: Arc<CryptoProvider>,
    authority: Arc<RootCertStore>,
    certificate: Arc<SingleCertAndKey>,
}

/// A certificate that is valid from 1970 to 9999, so that the nodes' clocks need not agree.
fn timeless_certificate(name: &str) -> Result<CertificateParams, rcgen::Error> {
    let mut certificate = CertificateParams::new([name.to_owned()])?;
    certificate.distinguished_name.push(DnType::CommonName, name);
    certificate.not_before = rcgen::date_time_ymd(1970, 1, 1);
    certificate.not_after = rcgen::date_time_ymd(9999, 12, 31);
    Ok(certificate)
}

impl NodeIdentity {
    /// `authority_key` is the private key of the CA.
    fn new(authority_key: &[u8; 32], node: &str) -> Result<Self, AnyError> {
        let authority_key = [&ED25519_PKCS8_PREFIX[..], authority_key].concat();
        let authority_key = KeyPair::from_pkcs8_der_and_sign_algo(&authority_key.into(), &PKCS_ED25519)?;
        let mut authority = timeless_certificate("toolway-cluster")?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let authority = CertifiedIssuer::self_signed(authority, authority_key)?;

        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let certificate = timeless_certificate(node)?.signed_by(&key, &authority)?;
        let provider = Arc::new(aws_lc_rs::default_provider());
        let certificate = CertifiedKey::from_der(vec![certificate.into()], key.into(), &provider)?;

        let mut roots = RootCertStore::empty();
        roots.add(authority.der().clone())?;
        Ok(Self { provider, authority: Arc::new(roots), certificate: Arc::new(certificate.into()) })
    }

    fn acceptor(&self) -> Result<TlsAcceptor, AnyError> {
        let nodes = WebPkiClientVerifier::builder_with_provider(self.authority.clone(), self.provider.clone());
        let config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(nodes.build()?)
            .with_cert_resolver(self.certificate.clone());
        Ok(Arc::new(config).into())
    }

    fn client_for(&self, node: &str) -> Result<ClientConfig, AnyError> {
        let issued = WebPkiServerVerifier::builder_with_provider(self.authority.clone(), self.provider.clone());
        let verifier = NodeVerifier { node: node.to_owned().try_into()?, issued: issued.build()? };
        // rustls calls every verifier but its own dangerous.
        Ok(ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_client_cert_resolver(self.certificate.clone()))
    }
}

/// Checks a certificate against a node's id, instead of against the host name that was dialled.
#[derive(Debug)]
struct NodeVerifier {
    node: ServerName<'static>,
    issued: Arc<WebPkiServerVerifier>,
}

impl ServerCertVerifier for NodeVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        _host: &ServerName,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.issued.verify_server_cert(certificate, intermediates, &self.node, ocsp_response, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.issued.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.issued.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.issued.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustls::time_provider::TimeProvider;
    use tokio_rustls::TlsConnector;

    use super::*;

    fn node(installation: u8, id: &str) -> NodeIdentity {
        NodeIdentity::new(&[installation; 32], id).unwrap()
    }

    /// Whether the client and the server each consider the handshake a success.
    async fn handshake(client: ClientConfig, server: TlsAcceptor) -> (bool, bool) {
        let (near, far) = tokio::io::duplex(1 << 16);
        let connecting = TlsConnector::from(Arc::new(client)).connect("10.0.0.7".try_into().unwrap(), near);
        let (connected, accepted) = tokio::join!(connecting, server.accept(far));
        (connected.is_ok(), accepted.is_ok())
    }

    #[tokio::test]
    async fn a_client_connects_only_to_the_node_that_it_wants() {
        for (server, is_wanted) in [(node(1, "node_b"), true), (node(1, "node_c"), false), (node(2, "node_b"), false)] {
            let client = node(1, "node_a").client_for("node_b").unwrap();
            assert_eq!(handshake(client, server.acceptor().unwrap()).await, (is_wanted, is_wanted));
        }
    }

    #[tokio::test]
    async fn a_server_refuses_the_certificate_of_another_installation() {
        let stranger = NodeIdentity { certificate: node(2, "node_a").certificate, ..node(1, "node_a") };
        let server = node(1, "node_b").acceptor().unwrap();
        assert_eq!(handshake(stranger.client_for("node_b").unwrap(), server).await, (true, false));
    }

    #[derive(Debug)]
    struct ClockInYear(u64);

    impl TimeProvider for ClockInYear {
        fn current_time(&self) -> Option<UnixTime> {
            Some(UnixTime::since_unix_epoch(Duration::from_secs((self.0 - 1970) * 365 * 86_400)))
        }
    }

    #[tokio::test]
    async fn clocks_need_not_agree() {
        for (clients_year, servers_year) in [(1970, 2500), (2500, 1970)] {
            let mut client = node(1, "node_a").client_for("node_b").unwrap();
            client.time_provider = Arc::new(ClockInYear(clients_year));
            let mut server = ServerConfig::clone(node(1, "node_b").acceptor().unwrap().config());
            server.time_provider = Arc::new(ClockInYear(servers_year));
            assert_eq!(handshake(client, Arc::new(server).into()).await, (true, true));
        }
    }
}
