//! Logging. Each event is written to stderr as one line of JSON.

mod output;

use std::{fmt::Debug, panic};

use chrono::{SecondsFormat, Utc};
use serde::Serialize;
use tracing::{
    Event, Subscriber,
    field::{Field, Visit},
    level_filters::LevelFilter,
    span::{Attributes, Id},
};
use tracing_subscriber::{Layer, filter::Targets, layer::Context, prelude::*, registry::LookupSpan};

/// A guard that flushes the log buffer when it is dropped.
pub(crate) struct LogGuard;

pub(crate) fn start(level: LevelFilter) -> LogGuard {
    // Dependencies are limited to `warn`. At lower levels they log URLs and SQL statements, which can contain secrets.
    let targets = Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("toolway", level);
    tracing_subscriber::registry().with(targets).with(JsonLines).init();
    output::start();
    // The default hook writes to stderr itself, and would wait for it.
    panic::set_hook(Box::new(|panic| tracing::error!(%panic, "a thread has panicked")));
    LogGuard
}

impl Drop for LogGuard {
    fn drop(&mut self) {
        output::flush();
    }
}

/// A layer that writes each event as a JSON line, including the fields of its spans. It replaces the JSON layer of
/// `tracing_subscriber`, which took an eighth of the CPU time of a tool call.
struct JsonLines;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for JsonLines {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = JsonFields(Vec::with_capacity(64));
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut line = JsonFields(Vec::with_capacity(512));
        line.add("timestamp", &Utc::now().to_rfc3339_opts(SecondsFormat::Micros, true));
        line.add("level", event.metadata().level().as_str());
        event.record(&mut line);
        for span in context.event_scope(event).into_iter().flatten() {
            line.0.extend(span.extensions().get::<JsonFields>().map_or(&[][..], |fields| &fields.0));
        }

        // The comma before the first field becomes the opening brace.
        line.0[0] = b'{';
        line.0.extend(b"}\n");
        output::push(&line.0, *event.metadata().level());
    }
}

/// Serialized fields of a JSON object, each preceded by a comma.
struct JsonFields(Vec<u8>);

impl JsonFields {
    fn add(&mut self, name: &str, value: &(impl Serialize + ?Sized)) {
        // Field names are identifiers in the source code, so they need no escaping. Serializing a scalar into a `Vec`
        // cannot fail.
        [",\"", name, "\":"].iter().for_each(|part| self.0.extend(part.as_bytes()));
        let _ = serde_json::to_writer(&mut self.0, value);
    }
}

impl Visit for JsonFields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.add(field.name(), &format_args!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field.name(), &value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field.name(), &value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field.name(), &value);
    }
}
