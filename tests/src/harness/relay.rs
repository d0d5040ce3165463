//! A TCP relay to one loopback address. It can be cut, record what passes, end TLS, or act as an HTTP proxy.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use futures_util::{FutureExt, TryFutureExt};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        RootCertStore, ServerConfig, crypto::aws_lc_rs::default_provider, pki_types::PrivateKeyDer,
        server::WebPkiClientVerifier,
    },
};
use tokio_util::task::AbortOnDropHandle;

/// A private CA's certificate for 127.0.0.1.
pub struct Certificate {
    /// The CA, as a PEM file.
    pub ca: tempfile::NamedTempFile,
    /// A client's certificate from the same CA, and its key, as PEM files.
    pub client_files: [tempfile::NamedTempFile; 2],
    acceptor: TlsAcceptor,
}

impl Certificate {
    pub fn generate() -> Self {
        Self::new(false)
    }

    /// Generates a certificate whose server refuses any client without the certificate in `client_files`.
    pub fn generate_mutual() -> Self {
        Self::new(true)
    }

    fn new(is_mutual: bool) -> Self {
        let mut authority = rcgen::CertificateParams::default();
        authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        authority.distinguished_name.push(rcgen::DnType::CommonName, "test CA");
        let authority = rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        let leaf =
            rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
        let client_files = [leaf.pem(), key.serialize_pem()].map(|pem| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, pem).unwrap();
            file
        });
        let verifier = if is_mutual {
            let mut roots = RootCertStore::empty();
            roots.add(authority.der().clone()).unwrap();
            WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::new(default_provider())).build().unwrap()
        } else {
            WebPkiClientVerifier::no_client_auth()
        };
        let key = PrivateKeyDer::try_from(key.serialize_der()).unwrap();
        let config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![leaf.der().clone()], key)
            .unwrap();
        let ca = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&ca, authority.pem()).unwrap();
        Self { ca, client_files, acceptor: Arc::new(config).into() }
    }

    /// A TLS acceptor for a server that speaks only HTTP/2.
    pub fn http2_acceptor(&self) -> TlsAcceptor {
        let mut config = ServerConfig::clone(self.acceptor.config());
        config.alpn_protocols = vec![b"h2".into()];
        Arc::new(config).into()
    }
}

/// The bytes of one connection.
#[derive(Clone, Default)]
pub struct Recording {
    pub from_client: Vec<u8>,
    pub from_server: Vec<u8>,
}

/// The moment at which the relay drops a connection.
#[derive(Clone, Copy)]
enum Break {
    AtFirstBytes,
    AtFirstTlsRequest,
}

/// How the relay treats new connections.
#[derive(Default)]
struct Plan {
    next_break: Option<Break>,
    /// The recordings so far, or `None` while recording is off.
    recordings: Option<Vec<Arc<Mutex<Recording>>>>,
}

pub struct Relay {
    pub address: SocketAddr,
    is_cut: watch::Sender<bool>,
    connections: Arc<AtomicUsize>,
    plan: Arc<Mutex<Plan>>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    /// Starts a relay to `target`. If it is given a certificate, it expects TLS from its clients.
    pub async fn start(target: SocketAddr, certificate: Option<&Certificate>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let acceptor = certificate.map(|it| it.acceptor.clone());
        let (is_cut, cut) = watch::channel(false);
        let connections = Arc::<AtomicUsize>::default();
        let plan = Arc::<Mutex<Plan>>::default();
        let counter = connections.clone();
        let planned = plan.clone();
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                counter.fetch_add(1, SeqCst);
                let mut cut = cut.clone();
                let acceptor = acceptor.clone();
                let mut plan = planned.lock().unwrap();
                let relaying = match (plan.next_break.take(), &mut plan.recordings) {
                    (Some(when), _) => break_off(client, target, when).boxed(),
                    (None, Some(recordings)) => {
                        let recording = Arc::<Mutex<Recording>>::default();
                        recordings.push(recording.clone());
                        record(client, target, recording).boxed()
                    }
                    (None, None) => carry(client, target, acceptor).map_ok(drop).boxed(),
                };
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        _ = cut.wait_for(|is_cut| *is_cut) => {}
                        _ = relaying => {}
                    }
                });
            }
        });
        Self { address, is_cut, connections, plan, _task: AbortOnDropHandle::new(task) }
    }

    /// Drops all connections, and new ones for as long as it stays cut.
    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }

    /// Drops the next new connection once its client has begun to send.
    pub fn break_next(&self) {
        self.plan.lock().unwrap().next_break = Some(Break::AtFirstBytes);
    }

    /// Drops the next new connection once its client has finished a TLS 1.3 handshake and has begun to send.
    pub fn break_next_after_handshake(&self) {
        self.plan.lock().unwrap().next_break = Some(Break::AtFirstTlsRequest);
    }

    /// Records every connection that begins from now on.
    pub fn start_recording(&self) {
        self.plan.lock().unwrap().recordings = Some(Vec::new());
    }

    pub fn recordings(&self) -> Vec<Recording> {
        self.plan.lock().unwrap().recordings.iter().flatten().map(|it| it.lock().unwrap().clone()).collect()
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

async fn break_off(mut client: TcpStream, target: SocketAddr, when: Break) -> io::Result<()> {
    const ENCRYPTED_RECORD: u8 = 0x17;
    if matches!(when, Break::AtFirstBytes) {
        return client.peek(&mut [0]).await.map(drop);
    }
    let mut server = TcpStream::connect(target).await?;
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = server.split();
    let pass_handshake = async {
        // The client's first encrypted record ends its handshake, and the second begins its request.
        let mut encrypted_records = 0;
        loop {
            let mut record = vec![0; 5];
            from_client.read_exact(&mut record).await?;
            encrypted_records += usize::from(record[0] == ENCRYPTED_RECORD);
            if encrypted_records == 2 {
                return Ok(());
            }
            record.resize(5 + usize::from(u16::from_be_bytes([record[3], record[4]])), 0);
            from_client.read_exact(&mut record[5..]).await?;
            to_server.write_all(&record).await?;
        }
    };
    tokio::select! {
        passed = pass_handshake => passed,
        copied = tokio::io::copy(&mut from_server, &mut to_client) => copied.map(drop),
    }
}

async fn record(mut client: TcpStream, target: SocketAddr, recording: Arc<Mutex<Recording>>) -> io::Result<()> {
    let mut server = TcpStream::connect(target).await?;
    let mut request = vec![0; 1 << 16];
    let mut reply = vec![0; 1 << 16];
    loop {
        tokio::select! {
            read = client.read(&mut request) => {
                let length @ 1.. = read? else { return Ok(()) };
                recording.lock().unwrap().from_client.extend(&request[..length]);
                server.write_all(&request[..length]).await?;
            }
            read = server.read(&mut reply) => {
                let length @ 1.. = read? else { return Ok(()) };
                recording.lock().unwrap().from_server.extend(&reply[..length]);
                client.write_all(&reply[..length]).await?;
            }
        }
    }
}
