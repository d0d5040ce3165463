//! Exports traces over OTLP, configured by the standard `OTEL_*` variables.
//!
//! The SDK replaces an invalid value with a default, often silently. Each variable is therefore validated here first,
//! and an invalid one stops the node with an error that names it.

mod client;
mod exporter;
mod truncate;
mod variables;

use std::time::Duration;

use anyhow::{Result, bail};
use opentelemetry::{KeyValue, global};
use opentelemetry_sdk::{
    Resource,
    trace::{Sampler, SdkTracerProvider},
};

use self::{
    truncate::TruncatingExporter,
    variables::{Variable, first_of},
};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// A guard that exports the remaining spans when it is dropped.
pub(crate) struct TraceGuard(SdkTracerProvider);

/// Starts exporting traces. Returns `None` if the environment does not enable them.
pub(crate) fn start() -> Result<Option<TraceGuard>> {
    if !is_enabled()? {
        return Ok(None);
    }

    check_propagators()?;
    // The SDK reads these variables itself, so they are only validated here.
    for name in ["OTEL_BSP_SCHEDULE_DELAY", "OTEL_BSP_MAX_QUEUE_SIZE", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE"] {
        variables::number(&[name], 1)?;
    }
    let max_length =
        variables::number(&["OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"], 0)?;
    let max_count = variables::number(&["OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "OTEL_ATTRIBUTE_COUNT_LIMIT"], 0)?;

    // The sampler is validated before the builder is created. The builder reads the same variable, and would log that
    // it falls back to a default although the node is about to stop.
    let sampler = sampler()?;
    let mut builder = SdkTracerProvider::builder().with_sampler(sampler).with_resource(resource()?);
    if let Some(max_count) = max_count {
        builder = builder.with_max_attributes_per_span(max_count);
    }
    let provider = builder.with_batch_exporter(TruncatingExporter { exporter: exporter::build()?, max_length }).build();
    global::set_tracer_provider(provider.clone());
    Ok(Some(TraceGuard(provider)))
}

fn is_enabled() -> Result<bool> {
    let disabled = Variable::get("OTEL_SDK_DISABLED").map(|it| it.choice(&["true", "false"])).transpose()?;
    if disabled == Some("true") {
        return Ok(false);
    }
    if let Some(Variable { name, .. }) = first_of(&["OTEL_CONFIG_FILE", "OTEL_EXPERIMENTAL_CONFIG_FILE"]) {
        bail!("{name} is not supported; give the file's settings as OTEL_* variables");
    }
    for signal in ["OTEL_METRICS_EXPORTER", "OTEL_LOGS_EXPORTER"].into_iter().filter_map(Variable::get) {
        if signal.words().iter().any(|exporter| exporter == "otlp") {
            tracing::warn!("{} has no effect: metrics are scraped from /metrics, and logs go to stderr", signal.name);
        }
    }

    match Variable::get("OTEL_TRACES_EXPORTER") {
        Some(exporter) => Ok(exporter.choice(&["otlp", "none"])? == "otlp"),
        None => Ok(exporter::setting("ENDPOINT").is_some()),
    }
}

fn check_propagators() -> Result<()> {
    let Some(propagators) = Variable::get("OTEL_PROPAGATORS").map(|it| it.words()) else { return Ok(()) };
    if !propagators.iter().any(|name| name == "tracecontext") {
        bail!("OTEL_PROPAGATORS has to include tracecontext, the only format that Toolway reads and sends");
    }
    if propagators.len() > 1 {
        tracing::warn!("of the formats in OTEL_PROPAGATORS, only tracecontext is read and sent");
    }
    Ok(())
}

fn sampler() -> Result<Sampler> {
    let kinds = [
        "parentbased_always_on",
        "parentbased_always_off",
        "parentbased_traceidratio",
        "always_on",
        "always_off",
        "traceidratio",
    ];
    let kind = Variable::get("OTEL_TRACES_SAMPLER").map(|it| it.choice(&kinds)).transpose()?.unwrap_or(kinds[0]);
    let argument = Variable::get("OTEL_TRACES_SAMPLER_ARG");
    if argument.is_some() && !kind.ends_with("traceidratio") {
        tracing::warn!("OTEL_TRACES_SAMPLER_ARG has no effect, because OTEL_TRACES_SAMPLER is {kind}");
    }

    let sampler = match kind.trim_start_matches("parentbased_") {
        "always_on" => Sampler::AlwaysOn,
        "always_off" => Sampler::AlwaysOff,
        _ => Sampler::TraceIdRatioBased(argument.map_or(Ok(1.0), |it| it.ratio())?),
    };
    Ok(if kind.starts_with("parentbased_") { Sampler::ParentBased(Box::new(sampler)) } else { sampler })
}

/// Builds the resource attributes. `OTEL_SERVICE_NAME` overrides `OTEL_RESOURCE_ATTRIBUTES`, which overrides the
/// defaults.
fn resource() -> Result<Resource> {
    let defaults = [("service.name", "toolway"), ("service.version", env!("CARGO_PKG_VERSION"))];
    let given = Variable::get("OTEL_RESOURCE_ATTRIBUTES").map(|it| it.pairs()).transpose()?.unwrap_or_default();
    let name = Variable::get("OTEL_SERVICE_NAME").map(|it| KeyValue::new("service.name", it.value.trim().to_owned()));
    Ok(Resource::builder()
        .with_attributes(defaults.map(|(key, value)| KeyValue::new(key, value)))
        .with_attributes(given.into_iter().map(|(key, value)| KeyValue::new(key, value)))
        .with_attributes(name)
        .build())
}

impl Drop for TraceGuard {
    fn drop(&mut self) {
        let _ = self.0.shutdown_with_timeout(FLUSH_TIMEOUT);
    }
}
