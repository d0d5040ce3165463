//! Builds the OTLP exporter from the `OTEL_EXPORTER_OTLP_*` variables.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::{HeaderName, HeaderValue};
use opentelemetry_otlp::{Compression, Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use rustls::ClientConfig;
use url::Url;

use super::{
    client::{self, CollectorClient, Identity},
    variables::{self, Variable, first_of},
};

const PATH: &str = "/v1/traces";
const DEFAULT_ENDPOINT: &str = "http://localhost:4318/v1/traces";
const DEFAULT_TIMEOUT_MILLISECONDS: u32 = 10_000;
const GRPC_PORT: u16 = 4317;

/// Reads `OTEL_EXPORTER_OTLP_TRACES_{name}`, or else the general `OTEL_EXPORTER_OTLP_{name}`.
pub(super) fn setting(name: &str) -> Option<Variable> {
    first_of(&[&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"), &format!("OTEL_EXPORTER_OTLP_{name}")])
}

pub(super) fn build() -> Result<SpanExporter> {
    if let Some(protocol) = setting("PROTOCOL") {
        protocol.choice(&["http/protobuf"]).map_err(|error| anyhow!("{error}, which collectors take on port 4318"))?;
    }

    let timeout = timeout()?;
    let endpoint = endpoint()?;
    let mut builder = SpanExporter::builder()
        .with_http()
        .with_protocol(Protocol::HttpBinary)
        .with_endpoint(&endpoint)
        .with_headers(headers()?)
        .with_timeout(timeout)
        .with_http_client(CollectorClient::new(&endpoint, tls()?, timeout)?);
    if setting("COMPRESSION").map(|it| it.choice(&["gzip", "none"])).transpose()? == Some("gzip") {
        builder = builder.with_compression(Compression::Gzip);
    }
    builder.build().context("OTEL_EXPORTER_OTLP_* cannot be used")
}

fn endpoint() -> Result<String> {
    let Some(Variable { name, value }) = setting("ENDPOINT") else { return Ok(DEFAULT_ENDPOINT.into()) };
    let url = Url::parse(&value).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url = url.with_context(|| format!("{name} is not a URL such as http://collector:4318"))?;
    ensure!(
        url.username().is_empty() && url.password().is_none(),
        "{name} cannot hold a user or password; put an Authorization header in OTEL_EXPORTER_OTLP_HEADERS"
    );
    ensure!(
        url.port() != Some(GRPC_PORT) || setting("PROTOCOL").is_some(),
        "{name} has gRPC's port, {GRPC_PORT}, and Toolway sends http/protobuf. Use port 4318, or set \
         OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf if this port takes that"
    );

    // The general variable holds a base URL, to which `/v1/traces` is appended. Users often include that path already.
    if name == "OTEL_EXPORTER_OTLP_ENDPOINT" {
        let path = format!("{}{PATH}", url.path().trim_end_matches('/').trim_end_matches(PATH));
        url.set_path(&path);
    }
    Ok(url.into())
}

fn headers() -> Result<HashMap<String, String>> {
    let Some(variable) = setting("HEADERS") else { return Ok(HashMap::new()) };
    let pairs = variable.pairs()?;
    for (index, (name, value)) in pairs.iter().enumerate() {
        ensure!(
            HeaderName::try_from(name).is_ok() && HeaderValue::try_from(value).is_ok() && !value.is_empty(),
            "{}: item {} is not a header of the form name=value",
            variable.name,
            index + 1
        );
    }
    Ok(pairs.into_iter().collect())
}

/// Returns the export timeout. The SDK's batch processor ignores `OTEL_BSP_EXPORT_TIMEOUT`, so that limit is applied
/// here too.
fn timeout() -> Result<Duration> {
    let exporter = setting("TIMEOUT").map(|it| it.number(1)).transpose()?.unwrap_or(DEFAULT_TIMEOUT_MILLISECONDS);
    let batch = variables::number(&["OTEL_BSP_EXPORT_TIMEOUT"], 1)?.unwrap_or(exporter);
    Ok(Duration::from_millis(exporter.min(batch).into()))
}

fn tls() -> Result<ClientConfig> {
    let mut authorities = None;
    if let Some(variable) = setting("CERTIFICATE") {
        authorities = client::certificates(&variable.file()?);
        ensure!(authorities.is_some(), "{} names a file with no PEM certificate", variable.name);
    }

    let identity = match (setting("CLIENT_CERTIFICATE"), setting("CLIENT_KEY")) {
        (None, None) => None,
        (Some(certificate), Some(key)) => {
            let identity = Identity::from_pem(&[certificate.file()?, key.file()?].join(&b'\n'));
            let wrong = || format!("{} and {} have to name a PEM certificate and its key", certificate.name, key.name);
            Some(identity.with_context(wrong)?)
        }
        _ => bail!("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY have to be set together"),
    };
    client::tls_config(authorities, identity)
        .context("the certificates or the key of OTEL_EXPORTER_OTLP_* cannot be used")
}
