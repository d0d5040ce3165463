//! Nodes talk over TLS, and only a node of the same installation is let in.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        self, AlertDescription, ClientConfig, DigitallySignedStruct, SignatureScheme,
        client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        pki_types::{CertificateDer, ServerName, UnixTime},
    },
};

use super::*;

const RPC_REQUEST: &[u8] = b"POST /rpc/1/call HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{}";

fn internal_address(node: &Node) -> std::net::SocketAddr {
    node.internal_url.trim_start_matches("http://").parse().unwrap()
}

async fn connect(node: &Node) -> TcpStream {
    TcpStream::connect(internal_address(node)).await.unwrap()
}

/// Sends the bytes, and gives what comes back until the connection is closed.
async fn exchange(mut stream: impl AsyncRead + AsyncWrite + Unpin, request: &[u8]) -> io::Result<Vec<u8>> {
    // The node may close before it has read everything, and the reason is then in what it has sent.
    let _ = stream.write_all(request).await;
    let mut answer = Vec::new();
    timeout(PATIENCE, stream.read_to_end(&mut answer)).await.expect("the connection stays open")?;
    Ok(answer)
}

#[tokio::test]
async fn whoever_reads_the_traffic_between_nodes_sees_no_payload() {
    let mut fleet = Fleet::start(1, 0, &[]).await;
    let relay = add_worker_behind_relay(&mut fleet).await;
    let _server = fleet.fixture("s", json!({}), json!({})).await;
    relay.start_recording();
    let arguments = json!({"text": "private words ".repeat(1000)});
    assert_eq!(fleet.user("private-user").call("s.echo", &arguments).await.ok()["structuredContent"], arguments);

    let recordings = relay.recordings();
    let sent: Vec<u8> = recordings.iter().flat_map(|it| it.from_client.clone()).collect();
    let answered: Vec<u8> = recordings.iter().flat_map(|it| it.from_server.clone()).collect();
    for traffic in [sent, answered] {
        assert!(traffic.len() > 14_000, "the call has not crossed the relay");
        for clear in ["private", "HTTP/1.1", "/hop/", "node_"] {
            assert!(!String::from_utf8_lossy(&traffic).contains(clear), "`{clear}` can be read");
        }
    }
}

#[tokio::test]
async fn a_replay_of_recorded_traffic_runs_nothing() {
    let mut fleet = Fleet::start(1, 0, &[]).await;
    let relay = add_worker_behind_relay(&mut fleet).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    relay.start_recording();
    assert_eq!(count(&fleet).await, (1, false));
    let recordings = relay.recordings();
    assert!(!recordings.is_empty());
    for recording in recordings {
        // The node closes the connection, or resets it if some of the bytes are unread.
        let _ = exchange(connect(&fleet.cluster.workers[0]).await, &recording.from_client).await;
    }
    assert_eq!((count(&fleet).await, server.executions()), ((2, false), 2));
}

#[tokio::test]
async fn plain_http_gets_the_metrics_and_no_hop() {
    let app = App::start().await;
    assert!(app.node.metrics().await.contains("toolway_sessions 0"));
    for token in [ADMIN_TOKEN, MASTER_KEY, app.token(), ""] {
        for path in ["/rpc/1/call", "/rpc/1/disconnect"] {
            Api::new(&app.node.internal_url).with_token(token).post(path, "{}").await.expect(404);
        }
    }
}

/// A certificate verifier that accepts any server, for a client that does not know the installation's CA.
#[derive(Debug)]
struct AnyServer;

type Verdict<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }
}

fn stranger() -> rustls::ConfigBuilder<ClientConfig, rustls::client::WantsClientCert> {
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyServer))
}

/// The TLS alert with which the node turns this client away.
async fn alert_for(client: ClientConfig, node: &Node) -> AlertDescription {
    let connecting = TlsConnector::from(Arc::new(client)).connect("127.0.0.1".try_into().unwrap(), connect(node).await);
    let error = exchange(connecting.await.unwrap(), RPC_REQUEST).await.expect_err("the node has answered");
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::AlertReceived(alert)) => *alert,
        _ => panic!("{error}"),
    }
}

#[tokio::test]
async fn tls_without_a_certificate_is_refused() {
    let app = App::start().await;
    assert_eq!(alert_for(stranger().with_no_client_auth(), &app.node).await, AlertDescription::CertificateRequired);
}

#[tokio::test]
async fn a_certificate_from_another_ca_of_the_same_name_is_refused() {
    let app = App::start().await;
    let new_key = || rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
    let mut authority = rcgen::CertificateParams::default();
    authority.distinguished_name.push(rcgen::DnType::CommonName, "toolway-cluster");
    let authority = rcgen::Issuer::new(authority, new_key());
    let key = new_key();
    let certificate =
        rcgen::CertificateParams::new(["node_a".to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
    let client = stranger().with_client_auth_cert(vec![certificate.into()], key.into()).unwrap();
    // This is the alert for a signature that does not verify.
    assert_eq!(alert_for(client, &app.node).await, AlertDescription::DecryptError);
}

#[tokio::test]
async fn a_call_is_not_sent_to_whoever_else_has_its_workers_address() {
    // Nodes of this installation, and a node of another installation that has the same master key.
    let fleet = Fleet::start(2, 0, &[SHORT_LEASE]).await;
    let foreign = App::start().await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    for other in [&fleet.cluster.apis[1], &foreign.node] {
        let relay = Relay::start(internal_address(other), None).await;
        relay.start_recording();
        let url = format!("http://{}", relay.address);
        let settings = [("TOOLWAY_ROLE", "worker"), ("TOOLWAY_ADVERTISE_URL", &url)];
        let mut worker = Node::start(&fleet.database.url(), &settings).await;
        fleet.cluster.await_metric("toolway_workers", 1.0).await;

        let refused = fleet.call("s.echo", json!({"text": "long ".repeat(2000)})).await;
        assert_eq!(refused.problem(503, "unavailable", "TOOLWAY_ADVERTISE_URL")["dispatched"], false);
        let sizes: Vec<_> = relay.recordings().iter().map(|it| it.from_client.len()).collect();
        assert!(!sizes.is_empty() && sizes.iter().all(|size| *size < 10_000), "the call has left the node: {sizes:?}");
        worker.end(Signal::TERM).await;
        fleet.cluster.await_metric("toolway_workers", 0.0).await;
    }
    assert_eq!(server.executions(), 0);
}

#[tokio::test]
async fn a_plain_call_whose_handshake_breaks_is_sent_on_a_new_connection() {
    let mut fleet = Fleet::start(1, 0, &[]).await;
    let relay = add_worker_behind_relay(&mut fleet).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    relay.break_next();
    assert_eq!((count(&fleet).await, server.executions(), relay.connections()), ((1, false), 1, 2));
}

#[tokio::test]
async fn a_worker_whose_handshake_breaks_is_asked_again_for_its_sessions() {
    let mut fleet = Fleet::start(2, 0, &[]).await;
    let relay = add_worker_behind_relay(&mut fleet).await;
    let _server = fleet.fixture("s", json!({}), json!({})).await;
    count(&fleet).await;
    relay.break_next();
    assert_eq!(fleet.on(1).column("/v1/sessions", "server").await, ["s"]);
}

#[tokio::test]
async fn a_silent_client_and_a_slow_handshake_are_cut_off() {
    let app = App::start().await;
    let silent = async { assert_eq!(exchange(connect(&app.node).await, b"").await.unwrap(), b"") };
    let slow = async {
        // The head of a handshake record of 16 KiB, whose bytes then come one by one.
        let mut stream = connect(&app.node).await;
        stream.write_all(&[0x16, 3, 1, 0x40, 0]).await.unwrap();
        while stream.write_all(&[1]).await.is_ok() {
            sleep(Duration::from_millis(200)).await;
        }
    };
    timeout(PATIENCE, async { tokio::join!(silent, slow) }).await.expect("a connection is still open");
}

#[tokio::test]
async fn clients_that_never_finish_a_handshake_keep_no_node_out() {
    let fleet = Fleet::start(1, 1, &[("TOOLWAY_MAX_REQUESTS", "10")]).await;
    let _server = fleet.fixture("s", json!({}), json!({})).await;
    let mut held = Vec::new();
    // The port has room for 512 connections.
    for _ in 0..600 {
        let mut stream = connect(&fleet.cluster.workers[0]).await;
        let _ = stream.write_all(&[0x16]).await;
        held.push(stream);
    }
    assert_eq!(count(&fleet).await, (1, false));
}
