//! Implements `OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT`, which the SDK does not support.

use std::time::Duration;

use opentelemetry::{Array, StringValue, Value};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    trace::{SpanData, SpanExporter},
};

#[derive(Debug)]
pub(super) struct TruncatingExporter {
    pub(super) exporter: opentelemetry_otlp::SpanExporter,
    /// The maximum length of a string attribute, in characters.
    pub(super) max_length: Option<u32>,
}

fn truncate(value: &mut Value, max_length: usize) {
    let shorten = |text: &mut StringValue| *text = text.as_str().chars().take(max_length).collect::<String>().into();
    match value {
        Value::String(text) => shorten(text),
        Value::Array(Array::String(texts)) => texts.iter_mut().for_each(shorten),
        _ => {}
    }
}

impl SpanExporter for TruncatingExporter {
    async fn export(&self, mut batch: Vec<SpanData>) -> OTelSdkResult {
        if let Some(max_length) = self.max_length {
            for attribute in batch.iter_mut().flat_map(|span| &mut span.attributes) {
                truncate(&mut attribute.value, max_length as usize);
            }
        }
        self.exporter.export(batch).await
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.exporter.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}
