//! Lets the OTLP exporter send its requests with Toolway's own HTTP client.

use std::{fmt, future, sync::Arc, thread, time::Duration};

use anyhow::{Context, Result};
use async_trait::async_trait;
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{Request, Response};
use hyper_util::client::proxy::matcher::Matcher;
use opentelemetry_http::{Bytes, HttpClient, HttpError, ResponseBodyTooLarge};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::{runtime, time::timeout};
use toolway_egress::{Client, Error, Options};
use url::Url;

/// The same limit as the SDK's own clients have.
const MAX_RESPONSE_BYTES: usize = 4 << 20;

/// The HTTP client for the collector.
pub(super) struct CollectorClient {
    http: Client,
    endpoint: Url,
    timeout: Duration,
    /// The SDK exports from a thread without a tokio runtime, and also while the node's runtime shuts down. So the
    /// requests run on a runtime of their own.
    runtime: runtime::Handle,
}

/// A client certificate's chain and its key, for mutual TLS.
pub(super) struct Identity {
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

impl Identity {
    /// `None` unless the PEM text holds a certificate and a key.
    pub(super) fn from_pem(pem: &[u8]) -> Option<Self> {
        Some(Self { chain: certificates(pem)?, key: PrivateKeyDer::from_pem_slice(pem).ok()? })
    }
}

/// The certificates in a PEM text. `None` if it has none, or is malformed.
pub(super) fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().ok()?;
    if certificates.is_empty() { None } else { Some(certificates) }
}

/// TLS settings that trust only `authorities` if there are any, and otherwise the system's CAs.
pub(super) fn tls_config(
    authorities: Option<Vec<CertificateDer<'static>>>,
    identity: Option<Identity>,
) -> Result<ClientConfig, rustls::Error> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = match authorities {
        Some(authorities) => {
            let mut roots = RootCertStore::empty();
            for authority in authorities {
                roots.add(authority)?;
            }
            builder.with_root_certificates(roots)
        }
        None => builder.with_platform_verifier()?,
    };

    let mut config = match identity {
        Some(Identity { chain, key }) => builder.with_client_auth_cert(chain, key)?,
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(config)
}

impl CollectorClient {
    pub(super) fn new(endpoint: &str, tls: ClientConfig, timeout: Duration) -> Result<Self> {
        let endpoint = Url::parse(endpoint)?;
        // The operator chose the collector, so the guard has to permit it even at a private address.
        let host = endpoint.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let mut options = Options::default();
        options.allow = host.parse().context("the host of OTEL_EXPORTER_OTLP_ENDPOINT cannot be used")?;
        options.tls = Some(tls);
        options.proxy = proxy_from_environment(&endpoint);
        let http = Client::new(&options)?;

        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        thread::Builder::new().name("otlp-client".into()).spawn(move || runtime.block_on(future::pending::<()>()))?;

        Ok(Self { http, endpoint, timeout, runtime: handle })
    }
}

/// The proxy that `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` choose for the collector, with its
/// credentials. OpenTelemetry's exporters follow these variables, unlike the rest of Toolway.
fn proxy_from_environment(endpoint: &Url) -> Option<Url> {
    let proxy = Matcher::from_env().intercept(&endpoint.as_str().parse().ok()?)?;
    let mut url = Url::parse(&proxy.uri().to_string()).ok()?;

    // The matcher has moved the credentials from the URL into a header. `Options` takes them in the URL.
    if let Some(header) = proxy.basic_auth() {
        let credentials = BASE64_STANDARD.decode(header.as_bytes().strip_prefix(b"Basic ")?).ok()?;
        let mut parts = credentials.splitn(2, |byte| *byte == b':').map(|part| percent_encode(part, NON_ALPHANUMERIC));
        url.set_username(&parts.next()?.to_string()).ok()?;
        url.set_password(Some(&parts.next()?.to_string())).ok()?;
    }
    Some(url)
}

#[async_trait]
impl HttpClient for CollectorClient {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let exchange = exchange(self.http.clone(), self.endpoint.clone(), request);
        let limit = self.timeout;
        match self.runtime.spawn(async move { timeout(limit, exchange).await }).await?? {
            Ok(response) => Ok(response),
            // The exporter recognises this type, and does not retry.
            Err(Error::TooLarge(_)) => Err(ResponseBodyTooLarge::default().into()),
            Err(error) => Err(error.into()),
        }
    }
}

/// Sends one request, and reads the whole response.
async fn exchange(http: Client, url: Url, request: Request<Bytes>) -> Result<Response<Bytes>, Error> {
    let (head, body) = request.into_parts();
    let received = http.send(head.method, url, head.headers, body).await?;

    let mut response = Response::default();
    *response.status_mut() = received.status();
    *response.headers_mut() = received.headers().clone();
    *response.body_mut() = received.bytes(MAX_RESPONSE_BYTES).await?;
    Ok(response)
}

impl fmt::Debug for CollectorClient {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("CollectorClient").finish_non_exhaustive()
    }
}
