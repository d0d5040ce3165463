//! Bounds the memory that a provider's stream takes. Parsed JSON can be forty times its text.

use serde_json::{Map, Value};
use toolway_egress::Claim;

use crate::{Error, adapter::Adapter};

/// A stream repeats its envelope for every token, so this is some hundred thousand tokens.
const MAX_STREAM_BYTES: usize = 64 << 20;
const MAX_EVENT_VALUES: usize = 500_000;
const MAX_TURN_BYTES: usize = 32 << 20;
/// The turn is weighed whenever it may have grown by this much.
const STEP: usize = 1 << 20;

pub(crate) struct Gauge {
    claim: Claim,
    streamed: usize,
    unweighed: usize,
}

impl Gauge {
    pub(crate) fn new(claim: Claim) -> Self {
        Self { claim, streamed: 0, unweighed: 0 }
    }

    /// Checks an event before `adapter` reads it.
    pub(crate) fn admit(&mut self, data: &str, adapter: &impl Adapter) -> Result<(), Error> {
        self.streamed += data.len();
        if self.streamed > MAX_STREAM_BYTES {
            return Err(Error::lasting(format!("the provider streamed more than {MAX_STREAM_BYTES} bytes")));
        }
        if self.unweighed > STEP {
            let weight = adapter.weight();
            if weight > MAX_TURN_BYTES {
                return Err(Error::lasting(format!("the model's turn takes more than {MAX_TURN_BYTES} bytes")));
            }
            self.unweighed = 0;
            self.claim.release();
            self.claim.add(weight).map_err(toolway_egress::Error::NoRoom)?;
        }
        self.unweighed += data.len() + count(data.as_bytes())? * size_of::<Value>();
        Ok(())
    }
}

/// At least as many as the text has values, if that is not too many to parse.
pub(crate) fn count(json: &[u8]) -> Result<usize, Error> {
    match json.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count() {
        values @ ..=MAX_EVENT_VALUES => Ok(values),
        _ => Err(Error::lasting(format!("the provider sent more than {MAX_EVENT_VALUES} JSON values at once"))),
    }
}

/// The bytes that a value takes, roughly.
pub(crate) fn weigh(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(weigh).sum(),
            Value::Object(members) => weigh_members(members),
            _ => 0,
        }
}

pub(crate) fn weigh_members(members: &Map<String, Value>) -> usize {
    members.iter().map(|(key, value)| size_of::<String>() + key.len() + weigh(value)).sum()
}
