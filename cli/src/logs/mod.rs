//! Logging. Each event is written to stderr as one line of JSON.

mod line;
mod output;

use std::panic;

use toolway_api::RequestLine;
use tracing::{Event, Level, Subscriber, level_filters::LevelFilter};
use tracing_subscriber::{Layer, filter::Targets, layer::Context, prelude::*};

use self::line::Line;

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

/// Writes the line about a request. There is one for every call, so it does not go through `tracing`.
pub(crate) fn log_request(request: &RequestLine<'_>) {
    if LevelFilter::current() < Level::INFO {
        return;
    }
    let mut line = Line::new(Level::INFO);
    line.add("message", "request");
    line.add("request_id", request.request_id);
    line.add("method", request.method);
    line.add("path", request.path);
    line.add("status", &request.status);
    if let Some(tenant) = request.tenant {
        line.add("tenant", tenant);
    }
    line.add("duration_us", &request.duration_us);
    if let Some(skipped) = request.skipped {
        line.add("skipped", &skipped);
    }
    line.write();
}

/// A layer that writes each event as a line, with the id of the request during which it happened.
struct JsonLines;

impl<S: Subscriber> Layer<S> for JsonLines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = Line::new(*event.metadata().level());
        event.record(&mut line);
        if let Some(id) = toolway_api::current_request_id() {
            line.add("request_id", &*id);
        }
        line.write();
    }
}
