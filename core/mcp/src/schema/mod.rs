//! Arguments, and their validation against a server's schema.

pub(crate) mod arguments;
mod budget;
mod constant;

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use jsonschema::{PatternOptions, ValidationError, Validator, error::ValidationErrorKind};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use crate::{Arguments, RawJson, error::excerpt};

const MAX_SCHEMA_BYTES: usize = 1024 * 1024;
const MAX_VIOLATIONS: usize = 20;
const MAX_BACKTRACKS: usize = 100_000;
/// Validation starts on the caller's thread, and moves to a blocking one if it takes longer than this.
const INLINE_TIME: Duration = Duration::from_millis(2);
const INLINE_BYTES: usize = 64 * 1024;
const MAX_TIME: Duration = Duration::from_secs(1);

/// A compiled JSON Schema. It never fetches a reference, and takes at most a second to compile or to validate.
#[derive(Clone)]
pub struct Schema(Arc<Validator>);

/// Why a schema cannot be used to validate.
#[derive(Debug, thiserror::Error)]
#[error("the schema cannot be used: {0}")]
pub struct UnusableSchema(String);

/// One way in which arguments miss their schema.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// A JSON Pointer to the value.
    pub pointer: String,
    /// What is wrong with it.
    pub detail: String,
}

impl Schema {
    /// Compiles on a blocking thread. A schema that names no dialect is read as 2020-12.
    ///
    /// # Errors
    /// It is invalid, refers to another document, or is too large or too slow.
    pub async fn compile(schema: RawJson) -> Result<Self, UnusableSchema> {
        let compiled = spawn_blocking(move || budget::within(MAX_TIME, || build(&schema))).await.ok().flatten();
        compiled.unwrap_or_else(|| Err("it is too complex".into())).map(|it| Self(Arc::new(it))).map_err(UnusableSchema)
    }

    /// The first 20 violations. There are none if the arguments cannot be checked in bounded time and memory: the
    /// server has the last word anyway.
    pub async fn violations(&self, arguments: &Arguments) -> Vec<Violation> {
        let is_short = arguments.as_json().as_bytes().len() <= INLINE_BYTES;
        if let Some(violations) = is_short.then(|| self.check(arguments, INLINE_TIME)).flatten() {
            return violations;
        }
        let (schema, arguments) = (self.clone(), arguments.clone());
        spawn_blocking(move || schema.check(&arguments, MAX_TIME)).await.ok().flatten().unwrap_or_default()
    }

    /// Whether `text` has the syntax of a `pattern`, which is that of ECMA-262. It is not compiled.
    pub fn is_pattern(text: &str) -> bool {
        static SYNTAX: LazyLock<Validator> = LazyLock::new(|| {
            let options = jsonschema::options().offline().should_validate_formats(true);
            options.build(&json!({"format": "regex"})).expect("the schema is valid")
        });
        SYNTAX.is_valid(&text.into())
    }

    fn check(&self, arguments: &Arguments, time: Duration) -> Option<Vec<Violation>> {
        let Some(value) = arguments.to_value() else { return Some(Vec::new()) };
        budget::within(time, || {
            if self.0.is_valid(&value) {
                return Vec::new();
            }
            self.0.iter_errors(&value).filter_map(violation).take(MAX_VIOLATIONS).collect()
        })
    }
}

fn build(schema: &RawJson) -> Result<Validator, String> {
    if schema.as_bytes().len() > MAX_SCHEMA_BYTES {
        return Err("it is larger than 1 MiB".into());
    }
    let mut schema: Value = schema.read().map_err(|error| error.to_string())?;
    budget::add_checkpoints(&mut schema)?;
    jsonschema::options()
        .offline()
        .should_validate_formats(false)
        .with_pattern_options(PatternOptions::fancy_regex().backtrack_limit(MAX_BACKTRACKS))
        .with_keyword(budget::KEYWORD, |_, _, _| {
            budget::spend();
            Ok(Box::new(budget::Checkpoint))
        })
        .with_keyword("const", |_, value, _| Ok(Box::new(constant::Constant::new(value))))
        .build(&schema)
        .map_err(|error| excerpt(&error.masked().to_string()))
}

fn violation(error: ValidationError) -> Option<Violation> {
    let detail = match error.kind() {
        ValidationErrorKind::BacktrackLimitExceeded { .. } => return None,
        ValidationErrorKind::Enum { options } => format!("value is not one of {options}"),
        ValidationErrorKind::Not { .. } => "value matches a schema that it must not".into(),
        _ => error.masked().to_string(),
    };
    Some(Violation { pointer: error.instance_path().to_string(), detail: excerpt(&detail) })
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn pointers(schema: Value, arguments: Value) -> Result<Vec<String>, UnusableSchema> {
        let schema = Schema::compile(RawJson::of(&schema)).await?;
        let violations = schema.violations(&Arguments::parse(arguments.to_string()).unwrap()).await;
        Ok(violations.into_iter().map(|violation| violation.pointer).collect())
    }

    /// Definitions `0..=length`, each made by `link` from a reference to the next.
    fn chain(length: usize, link: impl Fn(Value) -> Value, last: Value) -> Value {
        let links = (0..length).map(|n| (n.to_string(), link(json!({"$ref": format!("#/$defs/{}", n + 1)}))));
        json!({"$ref": "#/$defs/0", "$defs": links.chain([(length.to_string(), last)]).collect::<Value>()})
    }

    #[tokio::test]
    async fn checkpoints_change_no_verdict() {
        let schema = json!({
            "allOf": [{"properties": {"a": {"type": "integer"}}}],
            "properties": {"b": {"$ref": "#/allOf/0/properties/a"}, "default": {"const": {"x": 1}}, "enum": {}},
            "unevaluatedProperties": false,
        });
        assert!(pointers(schema.clone(), json!({"a": 1, "b": 2, "default": {"x": 1}})).await.unwrap().is_empty());
        let found = pointers(schema, json!({"b": "x", "default": {}})).await.unwrap();
        assert!(found.contains(&"/b".into()) && found.contains(&"/default".into()), "{found:?}");
    }

    #[tokio::test]
    async fn a_union_of_many_references_to_a_long_enum_gets_its_verdict() {
        let long = json!({"properties": {"a": {"enum": (0..20_000).collect::<Vec<_>>()}, "b": {"const": 1}}});
        let schema = json!({"anyOf": vec![json!({"$ref": "#/$defs/long"}); 300], "$defs": {"long": long}});
        assert!(pointers(schema.clone(), json!({"a": 0, "b": 1.0})).await.unwrap().is_empty());
        assert_eq!(pointers(schema, json!({"a": 0, "b": 2})).await.unwrap(), [""]);
    }

    #[tokio::test]
    async fn exponential_schemas_end_without_a_verdict() {
        for (keyword, last) in [("allOf", json!({})), ("anyOf", json!({"type": "null"})), ("oneOf", json!({}))] {
            for dialect in ["https://json-schema.org/draft/2020-12/schema", "http://json-schema.org/draft-07/schema#"] {
                let mut schema = chain(60, |next| json!({keyword: [next, next]}), last.clone());
                schema["$schema"] = dialect.into();
                assert!(pointers(schema, json!({})).await.unwrap_or_default().len() <= 1, "{keyword} {dialect}");
            }
        }
    }

    #[tokio::test]
    async fn long_and_circular_references_do_not_overflow_the_stack() {
        let long = chain(3900, |next| next, json!({}));
        let deep = chain(900, |next| json!({"not": {"not": {"allOf": [next]}}}), json!({}));
        let circular = chain(1, |next| json!({"allOf": [next]}), json!({"$ref": "#/$defs/0"}));
        for schema in [long, deep, circular] {
            assert!(pointers(schema, json!({})).await.unwrap_or_default().is_empty());
        }
    }

    #[tokio::test]
    async fn a_pattern_that_backtracks_too_far_is_not_held_against_the_caller() {
        let schema = json!({"properties": {"a": {"pattern": "^(a|a)*(?=b)\\1$"}}});
        assert!(pointers(schema, json!({"a": "a".repeat(64)})).await.unwrap().is_empty());
    }
}
