//! Counts the work of an evaluation. One unit is about the time that it takes to read a byte.
//!
//! The count is kept for each thread, because the interpreter gives its functions nothing but their arguments.

use std::cell::Cell;

use cel::{
    ExecutionError,
    common::{
        types::{CelBytes, CelList, CelMap, CelOptional, CelString},
        value::Val,
    },
};

use super::values;

/// The limit for all conditions of one call together. It is a fraction of a second.
pub(in crate::policy) const WORK_LIMIT: usize = 1 << 28;
/// The cost of one operation, or of making one value.
pub(super) const STEP: usize = 64;
/// Copying a byte costs this much more than reading it, which keeps an evaluation's memory under 64 MiB.
pub(super) const COPY: usize = 4;

thread_local! {
    /// `None` once the limit has been passed.
    static REMAINING: Cell<Option<usize>> = const { Cell::new(None) };
}

pub(super) fn begin(limit: usize) {
    REMAINING.set(Some(limit));
}

pub(super) fn spend(units: usize) -> Result<(), ExecutionError> {
    let remaining = REMAINING.get().and_then(|remaining| remaining.checked_sub(units));
    REMAINING.set(remaining);
    remaining.map(drop).ok_or(ExecutionError::Interrupted)
}

/// Spends `factor` units for each byte of a value.
pub(super) fn spend_on(value: &dyn Val, factor: usize) -> Result<(), ExecutionError> {
    spend(STEP)?;
    if let Some(list) = value.downcast_ref::<CelList>() {
        return list.iter().try_for_each(|item| spend_on(item.as_ref(), factor));
    }
    if let Some(map) = value.downcast_ref::<CelMap>() {
        return map
            .iter()
            .try_for_each(|(key, item)| spend_on(key.inner(), factor).and(spend_on(item.as_ref(), factor)));
    }
    if let Some(inner) = value.downcast_ref::<CelOptional>().and_then(CelOptional::option) {
        return spend_on(inner, factor);
    }

    let of_text = value.downcast_ref::<CelString>().map(|text| text.len());
    let of_bytes = || value.downcast_ref::<CelBytes>().map(|bytes| bytes.len());
    spend(of_text.or_else(of_bytes).unwrap_or_else(|| values::json_bytes(value)).saturating_mul(factor))
}
