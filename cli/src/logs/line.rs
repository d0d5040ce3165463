//! One line of the log, as a JSON object.

use std::{
    cell::Cell,
    fmt::Debug,
    time::{SystemTime, UNIX_EPOCH},
};

use chrono::{DateTime, Utc};
use serde::Serialize;
use tracing::{
    Level,
    field::{Field, Visit},
};

use super::output;

pub(super) struct Line {
    level: Level,
    /// The object so far, without its closing brace.
    json: Vec<u8>,
}

impl Line {
    pub(super) fn new(level: Level) -> Self {
        let mut json = Vec::with_capacity(512);
        json.extend_from_slice(br#"{"timestamp":""#);
        write_time(&mut json, SystemTime::now());
        json.push(b'"');
        let mut line = Self { level, json };
        line.add("level", level.as_str());
        line
    }

    pub(super) fn add(&mut self, name: &str, value: &(impl Serialize + ?Sized)) {
        self.add_name(name);
        // Serializing a scalar into a `Vec` cannot fail.
        let _ = serde_json::to_writer(&mut self.json, value);
    }

    /// Field names are identifiers in the source code, so they need no escaping.
    fn add_name(&mut self, name: &str) {
        self.json.extend_from_slice(b",\"");
        self.json.extend_from_slice(name.as_bytes());
        self.json.extend_from_slice(b"\":");
    }

    pub(super) fn write(mut self) {
        self.json.extend_from_slice(b"}\n");
        output::push(&self.json, self.level);
    }
}

/// Writes a time as RFC 3339, with microseconds. Each thread formats the date and the second only when they change.
fn write_time(json: &mut Vec<u8>, time: SystemTime) {
    thread_local! {
        static LAST_SECOND: Cell<Option<(u64, [u8; 19])>> = const { Cell::new(None) };
    }
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    let second = since_epoch.as_secs();
    let known = LAST_SECOND.get().filter(|(last, _)| *last == second);
    let (_, text) = known.unwrap_or_else(|| {
        let text = DateTime::<Utc>::from(time).format("%Y-%m-%dT%H:%M:%S").to_string();
        (second, text.as_bytes().try_into().unwrap_or(*b"9999-12-31T23:59:59"))
    });
    LAST_SECOND.set(Some((second, text)));

    json.extend_from_slice(&text);
    json.push(b'.');
    // The added million keeps the leading zeros.
    json.extend_from_slice(&itoa::Buffer::new().format(1_000_000 + since_epoch.subsec_micros()).as_bytes()[1..]);
    json.push(b'Z');
}

impl Visit for Line {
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use chrono::SecondsFormat;

    use super::*;

    #[test]
    fn times_are_written_as_chrono_writes_them() {
        for micros in [1_798_761_599_000_007, 1_798_761_599_999_999, 1_798_761_600_000_000, 1_798_761_599_050_000] {
            let time = UNIX_EPOCH + Duration::from_micros(micros);
            let mut written = Vec::new();
            write_time(&mut written, time);
            assert_eq!(written, DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Micros, true).as_bytes());
        }
    }
}
