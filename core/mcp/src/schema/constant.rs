//! A replacement for the validator's `const` keyword.
//!
//! Overriding `const` turns off the lookup tables that the validator builds for unions. It builds them by following
//! references without passing a checkpoint, so a union of many references to one long `enum` would take gigabytes.

use jsonschema::{Keyword, ValidationError, json::cmp::equal};
use serde_json::Value;

use crate::error::excerpt;

pub(super) struct Constant {
    value: Value,
    mismatch: String,
}

impl Constant {
    pub(super) fn new(value: &Value) -> Self {
        Self { value: value.clone(), mismatch: format!("{} was expected", excerpt(&value.to_string())) }
    }
}

impl<'i> Keyword<'i> for Constant {
    fn validate(&self, value: &'i Value) -> Result<(), ValidationError<'i>> {
        if self.is_valid(value) { Ok(()) } else { Err(ValidationError::custom(&self.mismatch)) }
    }

    fn is_valid(&self, value: &'i Value) -> bool {
        equal(&self.value, value)
    }
}
