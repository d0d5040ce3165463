//! A TCP relay to one loopback address. It can be cut, end TLS, or act as an HTTP proxy.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs::default_provider, pki_types::PrivateKeyDer},
};
use tokio_util::task::AbortOnDropHandle;

/// A private CA's certificate for 127.0.0.1.
pub struct Certificate {
    /// The CA, as a PEM file.
    pub ca: tempfile::NamedTempFile,
    acceptor: TlsAcceptor,
}

impl Certificate {
    pub fn generate() -> Self {
        let mut authority = rcgen::CertificateParams::default();
        authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        authority.distinguished_name.push(rcgen::DnType::CommonName, "test CA");
        let authority = rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        let leaf =
            rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
        let key = PrivateKeyDer::try_from(key.serialize_der()).unwrap();
        let config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![leaf.der().clone()], key)
            .unwrap();
        let ca = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&ca, authority.pem()).unwrap();
        Self { ca, acceptor: Arc::new(config).into() }
    }

    /// Ends TLS for a server that speaks HTTP/2 alone.
    pub fn http2_acceptor(&self) -> TlsAcceptor {
        let mut config = ServerConfig::clone(self.acceptor.config());
        config.alpn_protocols = vec![b"h2".into()];
        Arc::new(config).into()
    }
}

pub struct Relay {
    pub address: SocketAddr,
    is_cut: watch::Sender<bool>,
    connections: Arc<AtomicUsize>,
    breaks_next: Arc<AtomicBool>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    /// With a certificate, its clients speak TLS.
    pub async fn start(target: SocketAddr, certificate: Option<&Certificate>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, acceptor) = (listener.local_addr().unwrap(), certificate.map(|it| it.acceptor.clone()));
        let ((is_cut, cut), connections) = (watch::channel(false), Arc::<AtomicUsize>::default());
        let breaks_next = Arc::<AtomicBool>::default();
        let (counter, breaks) = (connections.clone(), breaks_next.clone());
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                counter.fetch_add(1, SeqCst);
                if breaks.swap(false, SeqCst) {
                    let _ = client.peek(&mut [0]).await;
                    continue;
                }
                let (mut cut, acceptor) = (cut.clone(), acceptor.clone());
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        _ = cut.wait_for(|is_cut| *is_cut) => {}
                        _ = carry(client, target, acceptor) => {}
                    }
                });
            }
        });
        Self { address, is_cut, connections, breaks_next, _task: AbortOnDropHandle::new(task) }
    }

    /// Drops all connections, and new ones for as long as it stays cut.
    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }

    /// Drops the next new connection once its client has begun to send.
    pub fn break_next(&self) {
        self.breaks_next.store(true, SeqCst);
    }

    pub fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }
}

async fn carry(client: TcpStream, target: SocketAddr, acceptor: Option<TlsAcceptor>) -> io::Result<(u64, u64)> {
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    if let Some(acceptor) = acceptor {
        return copy_bidirectional(&mut acceptor.accept(client).await?, &mut server).await;
    }
    let mut client = BufReader::new(client);
    if client.fill_buf().await?.starts_with(b"CONNECT ") {
        while client.read_line(&mut String::new()).await? > "\r\n".len() {}
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    }
    copy_bidirectional(&mut client, &mut server).await
}
