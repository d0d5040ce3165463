//! Limits the memory that a provider's response can take. Parsed JSON can be forty times as large as its text.

use serde_json::{Map, Value};
use toolway_egress::Reservation;

use crate::{Error, adapter::Adapter};

/// A stream repeats its JSON envelope for every token, so this allows a few hundred thousand tokens.
const MAX_STREAM_BYTES: usize = 64 << 20;
const MAX_EVENT_VALUES: usize = 500_000;
/// The most memory that one turn may take.
pub const MAX_TURN_BYTES: usize = 32 << 20;
/// Measuring a turn walks all of it, so it is measured only when it may have grown by this much.
const MEASURE_EVERY_BYTES: usize = 1 << 20;

/// Enforces the limits on one stream, and counts the growing turn against the HTTP client's memory budget.
pub(crate) struct MemoryLimiter {
    reservation: Reservation,
    streamed_bytes: usize,
    /// An estimate of how much the turn has grown since it was last measured.
    unmeasured_bytes: usize,
}

impl MemoryLimiter {
    pub(crate) fn new(reservation: Reservation) -> Self {
        Self { reservation, streamed_bytes: 0, unmeasured_bytes: 0 }
    }

    /// Checks the limits before `adapter` reads an event with this data.
    pub(crate) fn check_event(&mut self, data: &str, adapter: &impl Adapter) -> Result<(), Error> {
        self.streamed_bytes += data.len();
        if self.streamed_bytes > MAX_STREAM_BYTES {
            return Err(Error::permanent(format!("the provider streamed more than {MAX_STREAM_BYTES} bytes")));
        }

        if self.unmeasured_bytes > MEASURE_EVERY_BYTES {
            let turn_bytes = adapter.collected_bytes();
            if turn_bytes > MAX_TURN_BYTES {
                return Err(Error::permanent(format!("the model's turn takes more than {MAX_TURN_BYTES} bytes")));
            }
            self.unmeasured_bytes = 0;
            self.reservation.release();
            self.reservation.add(turn_bytes).map_err(toolway_egress::Error::OverBudget)?;
        }

        self.unmeasured_bytes += data.len() + check_value_count(data.as_bytes())? * size_of::<Value>();
        Ok(())
    }
}

/// Estimates the number of values in a JSON text from its punctuation, without parsing it. Fails if there are too many
/// to parse.
pub(crate) fn check_value_count(json: &[u8]) -> Result<usize, Error> {
    let values = json.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
    if values > MAX_EVENT_VALUES {
        return Err(Error::permanent(format!("the provider sent more than {MAX_EVENT_VALUES} JSON values at once")));
    }
    Ok(values)
}

/// Roughly how many bytes of memory a parsed value takes.
pub(crate) fn memory_size(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(memory_size).sum(),
            Value::Object(members) => members_memory_size(members),
            _ => 0,
        }
}

pub(crate) fn members_memory_size(members: &Map<String, Value>) -> usize {
    members.iter().map(|(key, value)| size_of::<String>() + key.len() + memory_size(value)).sum()
}
