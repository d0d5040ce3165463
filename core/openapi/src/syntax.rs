//! Turns the bytes of a description, in JSON or YAML, into JSON.

use serde_saphyr::options::{DuplicateKeyPolicy, NonFiniteFloatPolicy};
use toolway_mcp::RawJson;

/// The size limit of a description.
pub const MAX_BYTES: usize = 32 * 1024 * 1024;
const MAX_VALUES: usize = 4_000_000;
const MAX_YAML_DEPTH: usize = 100;

/// Why a description cannot be used at all.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// It has more than this.
    #[error("the description has more than {0}")]
    TooLarge(&'static str),
    /// It is broken in this way.
    #[error("{0}")]
    Invalid(String),
    /// Its base URL has this origin, and the credential is for another.
    #[error(
        "the description names the server {0}, which is not the origin that the credential is stored for; set `url` to \
         say where calls go"
    )]
    ForeignOrigin(String),
}

/// Parses a description. It is UTF-8, unless a byte-order mark says that it is UTF-16.
///
/// # Errors
/// It is too large, or is neither JSON nor YAML. The error then has the line and column.
pub fn parse(bytes: &[u8]) -> Result<RawJson, ReadError> {
    if bytes.len() > MAX_BYTES {
        return Err(ReadError::TooLarge("32 MiB"));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(not_utf8(&text));
    }

    let json = match text.trim_start().bytes().next() {
        None => return Err(ReadError::Invalid("the description is empty".into())),
        Some(b'<') => {
            let advice = "the description is a web page; use the JSON or YAML file that the page is made from";
            return Err(ReadError::Invalid(advice.into()));
        }
        Some(b'{') => text.into_owned().into_bytes(),
        Some(_) => yaml_to_json(text.trim_end().strip_suffix("\n---").unwrap_or(&text))?,
    };
    let json = RawJson::parse(json)
        .map_err(|error| ReadError::Invalid(format!("the description is not valid JSON: {error}")))?;
    if json.count() > MAX_VALUES {
        return Err(ReadError::TooLarge("4,000,000 values"));
    }
    Ok(json)
}

fn not_utf8(decoded: &str) -> ReadError {
    let before = decoded.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
    let line = before.split('\n').count();
    let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
    ReadError::Invalid(format!("the description is not UTF-8 at line {line} column {column}; save it as UTF-8"))
}

/// Writes the JSON while it reads the YAML, since a tree of either would take many times the memory of the text.
fn yaml_to_json(text: &str) -> Result<Vec<u8>, ReadError> {
    let options = serde_saphyr::options! {
        // As in YAML 1.2, which OpenAPI asks for: `no`, `010` and `1_0` are text.
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        allow_numeric_underscores: false,
        // As in JSON.
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_events: 3 * MAX_VALUES,
            max_nodes: 2 * MAX_VALUES,
            max_depth: MAX_YAML_DEPTH,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    let mut json = Vec::new();
    let transcoded = serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
        let mut writer = serde_json::Serializer::new(&mut json);
        serde_transcode::transcode(yaml, &mut writer).map_err(serde::de::Error::custom)
    });
    transcoded
        .map_err(|error| ReadError::Invalid(format!("the description is not valid YAML: {}", yaml_problem(&error))))?;
    Ok(json)
}

/// Each level of nesting adds its own position to the message, after that of the mistake.
fn yaml_problem(error: &serde_saphyr::Error) -> String {
    let message = error.to_string();
    let parts: Vec<_> = message.split(" at line ").take(2).map(|part| format!("{part:.300}")).collect();
    match &parts[..] {
        [cause, position] if cause.contains("from_str_multiple") => {
            format!("a second document begins at line {position}")
        }
        _ => parts.join(" at line "),
    }
}
