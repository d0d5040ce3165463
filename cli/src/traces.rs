//! Exports traces over OTLP, as the standard `OTEL_*` variables say.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use opentelemetry::{KeyValue, global};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};

use crate::settings::variable;

const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Sends the spans that are left when it is dropped.
pub(crate) struct Exporting(SdkTracerProvider);

/// The traces' own setting, or else the one for all signals, with its name.
fn exporter_setting(setting: &str) -> Option<(String, String)> {
    let names = ["OTEL_EXPORTER_OTLP_TRACES_", "OTEL_EXPORTER_OTLP_"].map(|prefix| format!("{prefix}{setting}"));
    names.into_iter().find_map(|name| Some((variable(&name)?, name)))
}

/// `None` unless an endpoint is set.
pub(crate) fn start() -> Result<Option<Exporting>> {
    let is = |name, value: &str| variable(name).is_some_and(|given| given.eq_ignore_ascii_case(value));
    let is_off = is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none");
    let Some((endpoint, name)) = exporter_setting("ENDPOINT").filter(|_| !is_off) else { return Ok(None) };
    if !url::Url::parse(&endpoint).is_ok_and(|url| matches!(url.scheme(), "http" | "https")) {
        bail!("{name} is not a URL such as http://collector:4318");
    }
    if let Some((_, name)) = exporter_setting("PROTOCOL").filter(|(protocol, _)| protocol != "http/protobuf") {
        bail!("{name} can only be http/protobuf, which collectors take on port 4318");
    }
    let exporter = SpanExporter::builder().with_http().build().context("OTEL_EXPORTER_OTLP_* cannot be used")?;
    let is_named = variable("OTEL_SERVICE_NAME").is_some()
        || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|attributes| attributes.contains("service.name="));
    let name = (!is_named).then(|| KeyValue::new("service.name", "toolway"));
    let own = name.into_iter().chain([KeyValue::new("service.version", env!("CARGO_PKG_VERSION"))]);
    let resource = Resource::builder().with_attributes(own).build();
    let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource).build();
    global::set_tracer_provider(provider.clone());
    Ok(Some(Exporting(provider)))
}

impl Drop for Exporting {
    fn drop(&mut self) {
        let _ = self.0.shutdown_with_timeout(FLUSH_TIMEOUT);
    }
}
