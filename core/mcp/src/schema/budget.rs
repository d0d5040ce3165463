//! Limits the time, stack and memory that an untrusted schema can use.
//!
//! The validator cannot be interrupted. So every subschema gets a *checkpoint*: a custom keyword that always passes,
//! but unwinds out of the validator once the budget is spent.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    time::{Duration, Instant},
};

use jsonschema::{Keyword, ValidationError};
use serde_json::{Map, Value, json};

pub(super) const KEYWORD: &str = "x-toolway-budget";
const MAX_SUBSCHEMAS: usize = 4000;
/// Half of a thread's default stack.
const MAX_STACK_BYTES: usize = 1024 * 1024;
/// The limit on memory for errors. The validator keeps one for every branch that fails, each with a copy of the value.
const MAX_ERROR_BYTES: usize = 48 * 1024 * 1024;
const BYTES_OF_AN_ERROR: usize = 512;

thread_local! {
    static ERROR_BYTES: Cell<usize> = const { Cell::new(0) };
    /// The current budget: its deadline, and the stack position at which it started.
    static BUDGET: Cell<Option<(Instant, usize)>> = const { Cell::new(None) };
}

fn stack_position() -> usize {
    let marker = 0_u8;
    std::ptr::from_ref(std::hint::black_box(&marker)).addr()
}

/// Runs `work` under a budget. Returns `None` if it takes longer than `time`, or uses too much stack or memory.
pub(super) fn within<T>(time: Duration, work: impl FnOnce() -> T) -> Option<T> {
    BUDGET.set(Some((Instant::now() + time, stack_position())));
    ERROR_BYTES.set(0);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    BUDGET.set(None);
    outcome.ok()
}

/// Unwinds to the enclosing [`within`] if the budget is spent. Does nothing outside of one.
pub(super) fn check() {
    if let Some((deadline, start)) = BUDGET.get()
        && (Instant::now() > deadline
            || start.abs_diff(stack_position()) > MAX_STACK_BYTES
            || ERROR_BYTES.get() > MAX_ERROR_BYTES)
    {
        resume_unwind(Box::new(()));
    }
}

pub(super) struct Checkpoint;

impl<'i> Keyword<'i> for Checkpoint {
    /// The validator calls this only while it collects errors, so this is where their memory is counted.
    fn validate(&self, value: &'i Value) -> Result<(), ValidationError<'i>> {
        ERROR_BYTES.set(ERROR_BYTES.get() + BYTES_OF_AN_ERROR + approximate_bytes(value));
        check();
        Ok(())
    }

    fn is_valid(&self, _: &'i Value) -> bool {
        check();
        true
    }
}

/// Estimates the memory that a copy of `value` takes, in bytes.
fn approximate_bytes(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(approximate_bytes).sum(),
            Value::Object(members) => members.iter().map(|(key, value)| key.len() + approximate_bytes(value)).sum(),
            _ => 0,
        }
}

/// Adds checkpoints to a schema that is as its server wrote it. Fails with the reason if checkpoints cannot bound it.
pub(super) fn add_checkpoints(schema: &mut Value) -> Result<(), &'static str> {
    let mut found = Findings { most: MAX_SUBSCHEMAS, ..Findings::default() };
    visit(schema, &mut found);
    match found {
        Findings { subschemas, .. } if subschemas > MAX_SUBSCHEMAS => Err("it has more than 4,000 subschemas"),
        Findings { has_reference_in_constant: true, .. } => Err("it has a reference inside a constant"),
        _ => Ok(()),
    }
}

/// Adds checkpoints to a salvaged schema. This cannot fail: its size is already limited, and its references lead only
/// to schemas.
pub(super) fn add_checkpoints_to_salvaged(schema: &mut Value) {
    visit(schema, &mut Findings { most: usize::MAX, ..Findings::default() });
}

#[derive(Default)]
struct Findings {
    subschemas: usize,
    /// The visit stops after this many subschemas.
    most: usize,
    has_reference_in_constant: bool,
}

/// Adds a checkpoint to every subschema. A `$ref` can point anywhere, so every object that is not known to be data is
/// treated as a schema.
fn visit(schema: &mut Value, found: &mut Findings) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| visit(item, found)),
        Value::Object(keywords) => visit_keywords(keywords, found),
        _ => {}
    }
}

fn visit_keywords(keywords: &mut Map<String, Value>, found: &mut Findings) {
    found.subschemas += 1;
    if found.subschemas > found.most {
        return;
    }

    // `default` and `examples` are data that validation does not need. The validator would enforce the two `content`
    // keywords in draft 7, which the SDKs' validators never do.
    keywords.retain(|keyword, _| {
        !matches!(keyword.as_str(), "default" | "examples" | "contentEncoding" | "contentMediaType")
    });

    for (keyword, value) in keywords.iter_mut() {
        match (keyword.as_str(), value) {
            ("const" | "enum", data) => found.has_reference_in_constant |= has_reference(data),
            (
                "$defs" | "definitions" | "properties" | "patternProperties" | "dependencies" | "dependentSchemas"
                | "dependentRequired" | "$vocabulary",
                Value::Object(by_name),
            ) => by_name.values_mut().for_each(|schema| visit(schema, found)),
            (_, other) => visit(other, found),
        }
    }

    // The checkpoint goes in `allOf` because that is evaluated before the keywords that branch. It goes last, so that
    // references to the existing items stay valid.
    if let Value::Array(all) = keywords.entry("allOf").or_insert(json!([])) {
        all.push(json!({KEYWORD: true}));
    }
}

fn has_reference(data: &Value) -> bool {
    match data {
        Value::Array(items) => items.iter().any(has_reference),
        Value::Object(members) => members.iter().any(|(key, value)| {
            matches!(key.as_str(), "$ref" | "$dynamicRef" | "$recursiveRef") || has_reference(value)
        }),
        _ => false,
    }
}
