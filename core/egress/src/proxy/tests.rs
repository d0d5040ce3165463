//! A client with a proxy. The proxy and every destination are servers of the test's own, on loopback.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, StatusCode, header::PROXY_AUTHORIZATION};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;
use url::Host;

use crate::{Allowlist, Client, Error, Options, test_certificate::Certificate};

/// The user `al ice` and the password `p@ss`, as a URL and as a header write them.
const USERINFO: &str = "al%20ice:p%40ss@";
const AUTHORIZATION: &str = "Basic YWwgaWNlOnBAc3M=";

/// A server that is both a proxy and a destination. It tunnels a `CONNECT`, and echoes the body of any other request.
struct Server {
    address: SocketAddr,
    connections: AtomicUsize,
    /// Each request as one line: method, target, version, and any `Proxy-Authorization`.
    requests: Mutex<Vec<String>>,
    /// Whether it answers 407 to a request without [`AUTHORIZATION`].
    needs_credentials: bool,
}

impl Server {
    async fn plain() -> Arc<Self> {
        Self::start(Settings::default()).await
    }

    async fn start(Settings { tls, needs_credentials }: Settings) -> Arc<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let address = listener.local_addr().unwrap();
        let server = Arc::new(Self { address, connections: 0.into(), requests: Mutex::default(), needs_credentials });

        let accepting = server.clone();
        tokio::spawn(async move {
            loop {
                let (socket, _) = listener.accept().await.unwrap();
                accepting.connections.fetch_add(1, SeqCst);
                tokio::spawn(accepting.clone().serve(socket, tls.clone()));
            }
        });
        server
    }

    async fn serve(self: Arc<Self>, socket: TcpStream, tls: Option<TlsAcceptor>) {
        let Some(tls) = tls else { return self.serve_http1(socket).await };
        let Ok(socket) = tls.accept(socket).await else { return };
        if socket.get_ref().1.alpn_protocol() != Some(b"h2") {
            return self.serve_http1(socket).await;
        }
        let service = service_fn(move |request| self.clone().answer(request));
        let _ = conn::http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(socket), service).await;
    }

    async fn serve_http1(self: Arc<Self>, socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        let service = service_fn(move |request| self.clone().answer(request));
        let _ = conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service).with_upgrades().await;
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
        let credentials = request.headers().get(PROXY_AUTHORIZATION).map_or("", |value| value.to_str().unwrap());
        let line = format!("{} {} {:?} {credentials}", request.method(), request.uri(), request.version());
        self.requests.lock().push(line.trim_end().to_owned());

        let mut response = Response::default();
        if self.needs_credentials && credentials != AUTHORIZATION {
            *response.status_mut() = StatusCode::PROXY_AUTHENTICATION_REQUIRED;
        } else if request.method() == Method::CONNECT {
            let port = request.uri().port_u16().unwrap();
            let mut destination = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.unwrap();
            tokio::spawn(async move {
                let mut client = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
                let _ = copy_bidirectional(&mut client, &mut destination).await;
            });
        } else {
            *response.body_mut() = request.into_body().collect().await.unwrap().to_bytes().into();
        }
        Ok(response)
    }

    fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }

    fn requests(&self) -> Vec<String> {
        self.requests.lock().clone()
    }
}

#[derive(Default)]
struct Settings {
    tls: Option<TlsAcceptor>,
    needs_credentials: bool,
}

impl Certificate {
    /// Starts a TLS server that offers these protocols, in order of preference.
    async fn server(&self, protocols: &[&str]) -> Arc<Server> {
        Server::start(Settings { tls: Some(self.acceptor(protocols)), ..Settings::default() }).await
    }
}

/// Options that permit loopback, and send everything through the proxy at this URL.
fn through(proxy_url: &str) -> Options {
    let proxy = Some(proxy_url.parse().unwrap());
    Options { proxy, allow: Allowlist::loopback(), trust_no_ca: true, ..Options::default() }
}

async fn post(client: &Client, url: &str) -> Result<Bytes, Error> {
    let response = client.send(Method::POST, url.parse().unwrap(), HeaderMap::new(), "ping".into()).await?;
    assert_eq!(response.status(), StatusCode::OK);
    response.bytes(1024).await
}

#[tokio::test]
async fn plain_http_is_sent_to_the_proxy_with_the_whole_url_and_the_credentials() {
    let destination = Server::plain().await;
    let proxy = Server::plain().await;
    let client = Client::new(&through(&format!("http://{USERINFO}{}", proxy.address))).unwrap();
    let url = format!("http://{}/mcp?a=1", destination.address);

    for _ in 0..2 {
        assert_eq!(post(&client, &url).await.unwrap(), "ping");
    }

    assert_eq!(proxy.requests(), vec![format!("POST {url} HTTP/1.1 {AUTHORIZATION}"); 2]);
    assert_eq!(proxy.connections(), 1);
    assert_eq!(destination.connections(), 0);
}

#[tokio::test]
async fn https_shares_one_tunnel_in_which_the_credentials_do_not_appear() {
    let certificate = Certificate::generate();
    for protocol in ["http/1.1", "h2"] {
        let destination = certificate.server(&[protocol]).await;
        let proxy = Server::start(Settings { needs_credentials: true, ..Settings::default() }).await;
        let options = certificate.trusted_by(through(&format!("http://{USERINFO}{}", proxy.address)));
        let client = Client::new(&options).unwrap();
        let url = format!("https://{}/mcp", destination.address);

        for _ in 0..2 {
            assert_eq!(post(&client, &url).await.unwrap(), "ping");
        }

        let expected = if protocol == "h2" { format!("POST {url} HTTP/2.0") } else { "POST /mcp HTTP/1.1".to_owned() };
        assert_eq!(destination.requests(), vec![expected; 2]);
        assert_eq!(proxy.requests(), [format!("CONNECT {} HTTP/1.1 {AUTHORIZATION}", destination.address)]);
    }
}

#[tokio::test]
async fn the_proxy_itself_can_be_behind_tls() {
    let certificate = Certificate::generate();
    let destination = certificate.server(&["h2"]).await;
    let proxy = certificate.server(&["h2", "http/1.1"]).await;
    let client = Client::new(&certificate.trusted_by(through(&format!("https://{}", proxy.address)))).unwrap();
    let address = destination.address;

    for scheme in ["http", "https"] {
        assert_eq!(post(&client, &format!("{scheme}://{address}/")).await.unwrap(), "ping");
    }

    assert_eq!(proxy.requests(), [format!("POST http://{address}/ HTTP/1.1"), format!("CONNECT {address} HTTP/1.1")]);
}

#[tokio::test]
async fn the_destinations_certificate_is_verified_inside_the_tunnel() {
    let destination = Certificate::generate().server(&["h2"]).await;
    let proxy = Server::plain().await;
    let client = Client::new(&through(&format!("http://{}", proxy.address))).unwrap();

    let error = post(&client, &format!("https://{}/", destination.address)).await.unwrap_err();

    assert!(matches!(error, Error::Tls(_)), "{error}");
    assert_eq!(destination.connections(), 1);
    assert!(destination.requests().is_empty());
}

#[tokio::test]
async fn a_refused_tunnel_is_an_unsent_request_whose_error_hides_the_credentials() {
    let destination = Server::plain().await;
    let proxy = Server::start(Settings { needs_credentials: true, ..Settings::default() }).await;
    let client = Client::new(&through(&format!("http://bob:hunter2@{}", proxy.address))).unwrap();

    let error = post(&client, &format!("https://{}/secret", destination.address)).await.unwrap_err();

    let expected = format!("cannot connect to {}: tunnel error: proxy authorization required", destination.address);
    assert_eq!(error.to_string(), expected);
    assert!(!error.dispatched());
    assert_eq!(destination.connections(), 0);
}

#[tokio::test]
async fn the_guard_refuses_a_destination_before_the_proxy_hears_of_it() {
    let destination = Server::plain().await;
    let proxy = Server::plain().await;
    let options = Options { allow: Allowlist::default(), ..through(&format!("http://{}", proxy.address)) };
    let client = Client::new(&options).unwrap();

    for origin in ["http://127.0.0.1", "https://127.0.0.1", "http://localhost", "https://localhost"] {
        let error = post(&client, &format!("{origin}:{}/", destination.address.port())).await.unwrap_err();
        assert!(matches!(error, Error::Denied(_)), "{origin}: {error}");
    }

    assert_eq!(proxy.connections(), 0);
    assert_eq!(destination.connections(), 0);
}

#[tokio::test]
async fn the_proxy_may_be_at_an_address_that_the_guard_refuses() {
    let destination = Server::plain().await;
    let proxy = Server::plain().await;
    let options = Options { allow: "localhost".parse().unwrap(), ..through(&format!("http://{}", proxy.address)) };
    let url = format!("http://localhost:{}/", destination.address.port());

    post(&Client::new(&options).unwrap(), &url).await.unwrap();

    assert_eq!(proxy.requests(), [format!("POST {url} HTTP/1.1")]);
}

#[tokio::test]
async fn a_no_proxy_destination_is_reached_directly_without_the_credentials() {
    let proxy = Server::plain().await;
    let loopback = "127.0.0.0/8, ::1";
    for (no_proxy, host) in [(loopback, "127.0.0.1"), (loopback, "localhost"), ("localhost", "localhost")] {
        let destination = Server::plain().await;
        let mut options = through(&format!("http://{USERINFO}{}", proxy.address));
        options.no_proxy = no_proxy.parse().unwrap();

        post(&Client::new(&options).unwrap(), &format!("http://{host}:{}/", destination.address.port())).await.unwrap();

        assert_eq!(destination.requests(), ["POST / HTTP/1.1"]);
    }
    assert_eq!(proxy.connections(), 0);
}

#[tokio::test]
async fn a_raw_tunnel_keeps_the_bytes_that_arrive_with_the_proxys_answer() {
    let proxy = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let address = proxy.local_addr().unwrap();
    let client = Client::new(&through(&format!("http://{USERINFO}{address}"))).unwrap();
    let answer = async {
        let (mut socket, _) = proxy.accept().await.unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head.push(socket.read_u8().await.unwrap().into());
        }
        socket.write_all(b"HTTP/1.1 200 OK\r\n\r\ngreeting").await.unwrap();
        head
    };

    let host = Host::Ipv4(Ipv4Addr::LOCALHOST);
    let (tunnel, head) = tokio::join!(client.policy().tunnel(&host, address.port()), answer);
    let mut received = String::new();
    tunnel.unwrap().read_to_string(&mut received).await.unwrap();

    assert_eq!(received, "greeting");
    assert!(head.starts_with(&format!("CONNECT {address} HTTP/1.1\r\n")), "{head}");
    assert!(head.contains(AUTHORIZATION), "{head}");
}
