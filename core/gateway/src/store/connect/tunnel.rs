//! A Unix socket that only this process may use, and whose connections are forwarded to Postgres over TLS.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use rustls::{CertificateError, pki_types::ServerName};
use sqlx::postgres::PgSslMode;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy, copy_buf},
    net::{TcpStream, UnixListener, UnixStream},
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::either::Either;

use super::tls::TlsSettings;

/// The message that asks Postgres for TLS: its length, and the 16-bit codes 1234 and 5679.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
/// The first byte of an error message from Postgres.
const ERROR_RESPONSE: u8 = b'E';
/// The longest startup message that Postgres accepts.
const MAX_STARTUP_BYTES: u32 = 10_000;
/// Only frees a stuck task. sqlx's own timeout is much shorter.
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);

type ServerStream = BufReader<Either<TcpStream, TlsStream<TcpStream>>>;

#[derive(Clone, Copy)]
enum Encryption {
    Off,
    IfOffered,
    Required,
}

pub(super) struct Tunnel {
    /// The host name or IP address to dial.
    pub(super) address: String,
    pub(super) port: u16,
    pub(super) tls: TlsSettings,
}

impl Tunnel {
    /// Listens until the runtime shuts down. Returns the socket's folder, which is how sqlx is told of a socket.
    pub(super) fn start(self) -> io::Result<PathBuf> {
        // A socket in Linux's abstract namespace needs no writable folder.
        let temporary = if cfg!(target_os = "linux") { None } else { Some(tempfile::tempdir()?) };
        let folder = match &temporary {
            Some(folder) => folder.path().to_owned(),
            None => format!("\0toolway-{:032x}", rand::random::<u128>()).into(),
        };
        let listener = UnixListener::bind(folder.join(format!(".s.PGSQL.{}", self.port)))?;

        let tunnel = Arc::new(self);
        tokio::spawn(async move {
            let _folder_guard = temporary;
            loop {
                match listener.accept().await {
                    // Refuse other processes, which could otherwise log in with this process's client certificate.
                    Ok((client, _)) if !is_this_process(&client) => {}
                    Ok((client, _)) => {
                        tokio::spawn(tunnel.clone().forward(client));
                    }
                    // Most likely the process has run out of file descriptors.
                    Err(_) => sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok(folder)
    }

    /// Forwards one of sqlx's connections to Postgres, until either side closes it.
    async fn forward(self: Arc<Self>, mut client: UnixStream) -> io::Result<()> {
        let startup = read_startup_message(&mut client).await?;
        let server = match timeout(OPEN_TIMEOUT, self.open(&startup)).await? {
            Ok(server) => server,
            Err(error) => return client.write_all(&error_response(&error)).await,
        };

        let (mut from_client, mut to_client) = client.split();
        let (from_server, mut to_server) = tokio::io::split(server);
        let mut from_server = BufReader::with_capacity(64 * 1024, from_server);
        tokio::select! {
            copied = copy(&mut from_client, &mut to_server) => copied?,
            copied = copy_buf(&mut from_server, &mut to_client) => copied?,
        };
        Ok(())
    }

    /// Connects to Postgres. As in libpq, if the first attempt fails or is rejected, `allow` tries again with TLS, and
    /// `prefer` without.
    async fn open(self: &Arc<Self>, startup: &[u8]) -> io::Result<ServerStream> {
        let (first, second) = match self.tls.mode {
            PgSslMode::Allow => (Encryption::Off, Encryption::IfOffered),
            PgSslMode::Prefer => (Encryption::IfOffered, Encryption::Off),
            _ => return self.attempt(Encryption::Required, startup).await,
        };

        let outcome = self.attempt(first, startup).await;
        if outcome.as_ref().is_ok_and(is_accepted) {
            return outcome;
        }

        // If both attempts fail, report the one with TLS, whose error says more.
        let retry = self.attempt(second, startup).await;
        if retry.as_ref().is_ok_and(is_accepted) || matches!(first, Encryption::Off) { retry } else { outcome }
    }

    /// Connects, sends the startup message, and waits for the first bytes of the answer.
    async fn attempt(self: &Arc<Self>, encryption: Encryption, startup: &[u8]) -> io::Result<ServerStream> {
        let mut tcp = TcpStream::connect((&*self.address, self.port)).await?;
        tcp.set_nodelay(true)?;
        let has_tls = !matches!(encryption, Encryption::Off) && request_tls(&mut tcp).await?;
        let mut server = BufReader::new(match (has_tls, encryption) {
            (true, _) => Either::Right(self.handshake(tcp).await?),
            (false, Encryption::Required) => return Err(io::Error::other("the server does not support TLS")),
            (false, _) => Either::Left(tcp),
        });

        server.write_all(startup).await?;
        server.flush().await?;
        server.fill_buf().await?;
        Ok(server)
    }

    async fn handshake(self: &Arc<Self>, tcp: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let tunnel = self.clone();
        let config = spawn_blocking(move || tunnel.tls.load()).await?.map_err(io::Error::other)?;

        // If the URL has `hostaddr` but no host, the host is sqlx's default socket folder, which is not a server name.
        let name = ServerName::try_from(self.tls.host.clone()).or_else(|_| self.address.clone().try_into());
        let connecting = TlsConnector::from(Arc::new(config)).connect(name.map_err(io::Error::other)?, tcp);
        connecting.await.map_err(|error| {
            let hint = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(CertificateError::NotValidForName)) => {
                    format!("; it is not for the host {}", self.tls.host)
                }
                Some(rustls::Error::InvalidCertificate(_)) => {
                    "; it has to be a current X.509 v3 certificate from a root CA that `sslrootcert` names".to_owned()
                }
                _ => String::new(),
            };
            io::Error::other(format!("TLS has failed: {error}{hint}"))
        })
    }
}

fn is_this_process(client: &UnixStream) -> bool {
    client.peer_cred().is_ok_and(|peer| peer.pid() == Some(std::process::id().cast_signed()))
}

/// Whether the server has answered the startup message with anything but an error.
fn is_accepted(server: &ServerStream) -> bool {
    server.buffer().first().is_some_and(|kind| *kind != ERROR_RESPONSE)
}

async fn read_startup_message(client: &mut UnixStream) -> io::Result<Vec<u8>> {
    let length = client.read_u32().await?;
    if !(8..=MAX_STARTUP_BYTES).contains(&length) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = length.to_be_bytes().to_vec();
    message.resize(length as usize, 0);
    client.read_exact(&mut message[4..]).await?;
    Ok(message)
}

/// Asks for TLS, and returns whether the server agrees. It reads exactly one byte of the answer, so that plain text
/// that arrives before the handshake cannot be taken for encrypted data.
async fn request_tls(tcp: &mut TcpStream) -> io::Result<bool> {
    tcp.write_all(&SSL_REQUEST).await?;
    match tcp.read_u8().await? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        _ => Err(io::Error::other("the server has answered the request for TLS with an error")),
    }
}

/// Encodes a failure as a Postgres error message, which is the only way to pass its cause through sqlx.
fn error_response(error: &io::Error) -> Vec<u8> {
    // 57P03 is `cannot_connect_now`, after which the pool retries, as it does when its own connection is refused.
    let state = if error.kind() == io::ErrorKind::ConnectionRefused { "57P03" } else { "08001" };
    let fields = format!("SFATAL\0VFATAL\0C{state}\0M{}\0\0", error.to_string().replace('\0', ""));
    [&[ERROR_RESPONSE][..], &(4 + fields.len() as u32).to_be_bytes(), fields.as_bytes()].concat()
}
