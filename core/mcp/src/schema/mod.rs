//! Tool arguments, and their validation against a server's JSON Schema.
//!
//! - Validation fails closed. Arguments that cannot be checked, for whatever reason, get a violation that says why.
//! - If a schema cannot be compiled as a whole, each of its constraints that can be evaluated is still enforced.
//! - OpenAPI's keywords, such as `nullable`, have their OpenAPI meaning.

pub(crate) mod arguments;
mod budget;
mod constant;
mod quirks;
mod reader;
mod salvage;

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use jsonschema::{PatternOptions, ValidationError, ValidationOptions, Validator, error::ValidationErrorKind};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use crate::{Arguments, RawJson, error::excerpt};

const MAX_SCHEMA_BYTES: usize = 1024 * 1024;
const MAX_VIOLATIONS: usize = 20;
const MAX_BACKTRACKS: usize = 100_000;
/// Validation starts on the caller's thread, and moves to a blocking one if it takes longer than this.
const INLINE_TIME: Duration = Duration::from_millis(2);
const INLINE_BYTES: usize = 64 * 1024;
/// Validation may take one second, plus one for each this many bytes of arguments.
const BYTES_PER_SECOND: usize = 512 * 1024;
const COMPILE_TIME: Duration = Duration::from_secs(2);
/// The attempts at salvaging a schema, as a maximum depth and a time limit. Each is tried if the previous one takes too
/// long. The last keeps only the root's own keywords, and has enough time to succeed on a busy node.
const SALVAGE_STEPS: [(usize, Duration); 4] =
    [(64, COMPILE_TIME), (6, COMPILE_TIME), (2, COMPILE_TIME), (0, Duration::from_secs(60))];

/// A compiled JSON Schema. It never fetches a reference, and takes bounded time to compile and to validate.
#[derive(Clone)]
pub struct Schema(Arc<Compiled>);

struct Compiled {
    validator: Validator,
    /// What the validator was built from, without the checkpoints.
    document: Value,
    /// Why the schema could not be compiled as it was written.
    defect: Option<String>,
}

/// Why a schema cannot be used to validate.
#[derive(Debug, thiserror::Error)]
#[error("the schema cannot be used: {0}")]
pub struct UnusableSchema(String);

/// One way in which arguments violate their schema.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// A JSON Pointer to the value.
    pub pointer: String,
    /// What is wrong with the value.
    pub detail: String,
}

impl Violation {
    /// A violation by the value as a whole.
    pub fn at_root(detail: &str) -> Self {
        Self { pointer: String::new(), detail: detail.into() }
    }

    /// Prefixes the pointer with `name`, the key or index that the value has in its parent.
    #[must_use]
    pub fn under(self, name: &str) -> Self {
        Self { pointer: format!("/{}{}", name.replace('~', "~0").replace('/', "~1"), self.pointer), ..self }
    }
}

impl Schema {
    /// Compiles a schema on a blocking thread. One without `$schema` is read as 2020-12. If a schema is invalid, refers
    /// to another document, or is too large or too slow, the parts of it that can be evaluated are compiled.
    ///
    /// # Errors
    /// No part of the schema can be evaluated, as when it is not an object.
    pub async fn compile(schema: RawJson) -> Result<Self, UnusableSchema> {
        Self::compile_with(compile, schema).await
    }

    /// Compiles a schema whose author expects the rules of JSON Schema to hold. Unlike [`Schema::compile`], it checks
    /// `format`, and does not guess what a generator may have meant. The exception is a schema that has the syntax of
    /// another dialect, such as `nullable`.
    ///
    /// # Errors
    /// The schema is invalid, refers to another document, or is too large or too slow.
    pub async fn compile_strictly(schema: RawJson) -> Result<Self, UnusableSchema> {
        Self::compile_with(compile_strictly, schema).await
    }

    async fn compile_with(
        compile: fn(&RawJson) -> Result<Compiled, String>,
        schema: RawJson,
    ) -> Result<Self, UnusableSchema> {
        let compiled = spawn_blocking(move || compile(&schema)).await.unwrap_or_else(|error| Err(error.to_string()));
        compiled.map(|it| Self(Arc::new(it))).map_err(UnusableSchema)
    }

    /// Why the schema could not be compiled as it was written. If this is `Some`, only parts of it may be enforced.
    pub fn defect(&self) -> Option<&str> {
        self.0.defect.as_deref()
    }

    /// Validates `arguments`, and returns up to 20 violations. Arguments that cannot be checked within the time and
    /// memory limits get a violation that says so.
    pub async fn violations(&self, arguments: &Arguments) -> Vec<Violation> {
        let length = arguments.as_json().as_bytes().len();
        if length <= INLINE_BYTES
            && let Ok(violations) = self.check(arguments, INLINE_TIME)
        {
            return violations;
        }

        let time = Duration::from_secs(1 + (length / BYTES_PER_SECOND) as u64);
        let schema = self.clone();
        let arguments = arguments.clone();
        let checked = spawn_blocking(move || schema.check(&arguments, time)).await.unwrap_or(Err(UNCHECKED));
        checked.unwrap_or_else(|cause| vec![Violation::at_root(cause)])
    }

    /// Like [`Schema::violations`], for any JSON value. A repeated key is a violation too.
    pub async fn violations_of_value(&self, value: RawJson) -> Vec<Violation> {
        match Arguments::of_any_value(value) {
            Ok(value) => self.violations(&value).await,
            Err(error) => vec![Violation::at_root(&error.to_string())],
        }
    }

    /// Whether `text` is valid syntax for `pattern`, which is an ECMA-262 regular expression. It is only parsed.
    pub fn is_pattern(text: &str) -> bool {
        static SYNTAX: LazyLock<Validator> = LazyLock::new(|| {
            let options = jsonschema::options().offline().should_validate_formats(true);
            options.build(&json!({"format": "regex"})).expect("the schema is valid")
        });
        SYNTAX.is_valid(&text.into())
    }

    /// Validates under a budget. If that runs out, the error is the message to report to the caller.
    fn check(&self, arguments: &Arguments, time: Duration) -> Result<Vec<Violation>, &'static str> {
        let Compiled { validator, document, .. } = &*self.0;
        let mut cause = UNCHECKED;
        let checked = budget::within(time, || {
            let value = match arguments.to_value().map_or_else(|| reader::read(document, arguments.as_json()), Ok) {
                Ok(value) => value,
                Err(violation) => return vec![violation],
            };
            if validator.is_valid(&value) {
                return Vec::new();
            }
            cause = UNEXPLAINED;
            let violations: Vec<_> = validator.iter_errors(&value).map(violation).take(MAX_VIOLATIONS).collect();
            if violations.is_empty() { vec![Violation::at_root(UNEXPLAINED)] } else { violations }
        });
        checked.ok_or(cause)
    }
}

const TOO_COMPLEX: &str = "it is too complex";
const UNCHECKED: &str = "checking the arguments takes more time or memory than is allowed";
const UNEXPLAINED: &str = "the arguments are not valid, and finding where takes more time or memory than is allowed";

/// Compiles the schema as it is, or else salvages as much of it as the time limits allow.
fn compile(schema: &RawJson) -> Result<Compiled, String> {
    let defect = match budget::within(COMPILE_TIME, || compile_whole(schema)) {
        Some(Ok(compiled)) => return Ok(compiled),
        Some(Err(defect)) if !schema.is_object() => return Err(defect),
        Some(Err(defect)) => defect,
        None => TOO_COMPLEX.into(),
    };

    let compile_part = |max_depth| {
        let document = salvage::salvage(schema, max_depth);
        let mut bounded = document.clone();
        budget::add_checkpoints_to_salvaged(&mut bounded);
        Some(Compiled { validator: options().build(&bounded).ok()?, document, defect: Some(defect.clone()) })
    };
    let salvaged = SALVAGE_STEPS.iter().find_map(|&(depth, time)| budget::within(time, || compile_part(depth))?);
    salvaged.ok_or(defect)
}

fn compile_strictly(schema: &RawJson) -> Result<Compiled, String> {
    let attempt = || -> Result<_, String> {
        let compiled = compile_document(read_document(schema)?, options().should_validate_formats(true))?;
        Ok((compiled, quirks::has_foreign_syntax(schema)))
    };
    let (compiled, is_foreign) = budget::within(COMPILE_TIME, attempt).ok_or(TOO_COMPLEX)??;
    if is_foreign { compile(schema) } else { Ok(compiled) }
}

fn compile_whole(schema: &RawJson) -> Result<Compiled, String> {
    let document = read_document(schema)?;
    if quirks::has_quirks(schema) {
        return Err("it is written in a dialect such as OpenAPI's".into());
    }
    compile_document(document, options())
}

fn read_document(schema: &RawJson) -> Result<Value, String> {
    if schema.as_bytes().len() > MAX_SCHEMA_BYTES {
        return Err("it is larger than 1 MiB".into());
    }
    schema.read().map_err(|error| error.to_string())
}

fn compile_document(document: Value, options: ValidationOptions<'_>) -> Result<Compiled, String> {
    let mut bounded = document.clone();
    budget::add_checkpoints(&mut bounded)?;
    let validator = options.build(&bounded).map_err(|error| match error.instance_path().as_str() {
        "" => excerpt(&error.masked().to_string()),
        place => excerpt(&format!("{place}: {}", error.masked())),
    })?;
    Ok(Compiled { validator, document, defect: None })
}

fn options() -> ValidationOptions<'static> {
    jsonschema::options()
        .offline()
        .should_validate_formats(false)
        .with_pattern_options(PatternOptions::fancy_regex().backtrack_limit(MAX_BACKTRACKS))
        .with_keyword(budget::KEYWORD, |_, _, _| {
            budget::check();
            Ok(Box::new(budget::Checkpoint))
        })
        .with_keyword("const", |_, value, _| Ok(Box::new(constant::Constant::new(value))))
}

/// Extracts and decodes the JSON Pointer in a local reference such as `#/$defs/a%20b`.
pub(crate) fn pointer_of(reference: &str) -> Option<String> {
    let fragment = reference.strip_prefix('#').filter(|it| it.is_empty() || it.starts_with('/'))?;
    // Reuse the form decoder for percent-decoding. These three characters are special in a form, so escape them first.
    let as_form = fragment.replace('+', "%2B").replace('&', "%26").replace('=', "%3D");
    Some(url::form_urlencoded::parse(as_form.as_bytes()).map(|(text, _)| text).collect())
}

fn violation(error: ValidationError) -> Violation {
    let detail = match error.kind() {
        ValidationErrorKind::BacktrackLimitExceeded { .. } => "matching it against its pattern takes too long".into(),
        ValidationErrorKind::Enum { options } => format!("value is not one of {options}"),
        ValidationErrorKind::Not { .. } => "value matches a schema that it must not".into(),
        _ => error.masked().to_string(),
    };
    Violation { pointer: error.instance_path().to_string(), detail: excerpt(&detail) }
}

#[cfg(test)]
mod tests;
