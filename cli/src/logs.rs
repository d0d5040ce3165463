//! The log: a JSON object on each line of stderr.

use std::{
    fmt::Debug,
    io::{self, BufWriter, Stderr, Write},
    sync::LazyLock,
    thread,
    time::Duration,
};

use chrono::{SecondsFormat, Utc};
use parking_lot::Mutex;
use serde::Serialize;
use tracing::{
    Event, Subscriber,
    field::{Field, Visit},
    level_filters::LevelFilter,
    span::{Attributes, Id},
};
use tracing_subscriber::{Layer, filter::Targets, layer::Context, prelude::*, registry::LookupSpan};

const FLUSH_INTERVAL: Duration = Duration::from_millis(100);

/// A write for each line would be a good part of what a call costs.
static BUFFER: LazyLock<Mutex<BufWriter<Stderr>>> =
    LazyLock::new(|| Mutex::new(BufWriter::with_capacity(64 * 1024, io::stderr())));

/// Writes what is left of the log when it is dropped.
pub(crate) struct Logging;

pub(crate) fn start(level: LevelFilter) -> Logging {
    // Libraries log URLs and statements below `warn`, and those can hold secrets.
    let targets = Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("toolway", level);
    tracing_subscriber::registry().with(targets).with(Lines).init();
    thread::spawn(|| {
        loop {
            thread::sleep(FLUSH_INTERVAL);
            let _ = BUFFER.lock().flush();
        }
    });
    Logging
}

impl Drop for Logging {
    fn drop(&mut self) {
        let _ = BUFFER.lock().flush();
    }
}

/// Writes each event with the fields of its spans beside its own. The stock JSON layer was an eighth of a call's work.
struct Lines;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut members = Members(Vec::with_capacity(64));
        attributes.record(&mut members);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(members);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut line = Members(Vec::with_capacity(512));
        line.add("timestamp", &Utc::now().to_rfc3339_opts(SecondsFormat::Micros, true));
        line.add("level", event.metadata().level().as_str());
        event.record(&mut line);
        for span in context.event_scope(event).into_iter().flatten() {
            line.0.extend(span.extensions().get::<Members>().map_or(&[][..], |members| &members.0));
        }
        line.0[0] = b'{';
        line.0.extend(b"}\n");
        let _ = BUFFER.lock().write_all(&line.0);
    }
}

/// Members of a JSON object, each with a comma before it.
struct Members(Vec<u8>);

impl Members {
    fn add(&mut self, name: &str, value: &(impl Serialize + ?Sized)) {
        // Names are identifiers in the source. Neither a scalar nor a `Vec` can fail to be written.
        [",\"", name, "\":"].iter().for_each(|part| self.0.extend(part.as_bytes()));
        let _ = serde_json::to_writer(&mut self.0, value);
    }
}

impl Visit for Members {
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
