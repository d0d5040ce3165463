//! Parses a config file, which is JSON with comments or TOML.

use jsonc_parser::{CollectOptions, ParseOptions, Scanner, ScannerOptions, ast};
use serde_json::Value;
use toml::de::{DeTable, DeValue};
use toolway_egress::replace_lone_surrogates;

use crate::base::{Code, Error, Result};

/// Bounds the memory for parsing, in which each token takes some hundred bytes.
const MAX_JSON_TOKENS: usize = 1_000_000;
const MAX_TOML_BYTES: usize = 1 << 20;

/// Why the text of a config file cannot be parsed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SyntaxError {
    /// The text does not start like TOML, and is not valid JSON.
    #[error("the file is not JSON: {cause}{}", .hint.map(|hint| format!("; {hint}")).unwrap_or_default())]
    InvalidJson {
        /// The parser's message, with the line and column.
        cause: String,
        /// How to correct the mistake, if it is a common one.
        hint: Option<&'static str>,
    },
    /// The text starts like TOML, but is not valid TOML.
    #[error("the file is neither JSON nor TOML, and YAML is not read. As TOML: {cause}")]
    InvalidToml {
        /// The parser's message, with the line and column.
        cause: String,
    },
    /// The JSON has too many tokens.
    #[error("the file has more than {MAX_JSON_TOKENS} JSON tokens")]
    JsonTooLarge,
    /// The TOML has too many bytes.
    #[error("the file is not JSON, and a TOML file may have 1 MiB")]
    TomlTooLarge,
}

impl From<SyntaxError> for Error {
    fn from(error: SyntaxError) -> Self {
        match error {
            SyntaxError::InvalidJson { .. } | SyntaxError::InvalidToml { .. } => Self::invalid(error),
            SyntaxError::JsonTooLarge | SyntaxError::TomlTooLarge => Self::new(Code::TooLarge, error.to_string()),
        }
    }
}

/// A parsed JSON or TOML value. Unlike a [`Value`], an object keeps every occurrence of a repeated key, in the file's
/// order.
pub(super) enum Node {
    Object(Vec<(String, Node)>),
    Array(Vec<Node>),
    Scalar(Value),
}

impl Node {
    pub(super) fn members(&self) -> &[(String, Self)] {
        if let Self::Object(members) = self { members } else { &[] }
    }

    /// All values at a path, ignoring the case of keys. There can be several, because pasting a snippet into a file can
    /// repeat a key.
    pub(super) fn all_at(&self, path: &[&str]) -> Vec<&Self> {
        let Some((key, rest)) = path.split_first() else { return vec![self] };
        let members = self.members().iter().filter(|(name, _)| name.eq_ignore_ascii_case(key));
        members.flat_map(|(_, inner)| inner.all_at(rest)).collect()
    }

    /// The last value at a path.
    pub(super) fn at(&self, path: &[&str]) -> Option<&Self> {
        self.all_at(path).pop()
    }

    pub(super) fn text_at(&self, path: &[&str]) -> Option<&str> {
        if let Self::Scalar(value) = self.at(path)? { value.as_str() } else { None }
    }

    pub(super) fn to_value(&self) -> Value {
        match self {
            Self::Object(members) => members.iter().map(|(key, value)| (key, value.to_value())).collect(),
            Self::Array(items) => items.iter().map(Self::to_value).collect(),
            Self::Scalar(value) => value.clone(),
        }
    }
}

pub(super) fn parse(file: &str) -> Result<Node, SyntaxError> {
    let file = file.trim_start_matches('\u{feff}');
    let start = file.trim_start();
    let is_toml = start.trim_start_matches(['[', ' ']).starts_with(|first: char| first.is_alphabetic() || first == '#');
    if is_toml {
        parse_toml(file)
    } else if start.starts_with('"') {
        // Setup instructions often show `"name": {…}` without the braces around it.
        parse_json(&format!("{{{file}\n}}"))
    } else {
        parse_json(file)
    }
}

fn parse_json(file: &str) -> Result<Node, SyntaxError> {
    // `~/.claude.json` keeps past prompts, which can be cut in the middle of an emoji's surrogate pair.
    let file = replace_lone_surrogates(file);
    let mut scanner = Scanner::new(&file, &ScannerOptions::default());
    if std::iter::from_fn(|| scanner.scan().ok()?).nth(MAX_JSON_TOKENS).is_some() {
        return Err(SyntaxError::JsonTooLarge);
    }

    // JSON5's escapes are switched off, because they would read `C:\Programs` as `C:Programs`.
    let options = ParseOptions { allow_extended_string_escapes: false, ..ParseOptions::default() };
    let parsed = jsonc_parser::parse_to_ast(&file, &CollectOptions::default(), &options);
    let parsed = parsed.map_err(|error| {
        let hint = match file.get(error.range().start..).and_then(|rest| rest.chars().next()) {
            Some('“' | '”' | '‘' | '’') => Some("replace its curly quotes with straight ones"),
            Some('`') => Some("remove the ``` lines around it"),
            Some('\\') => Some("write each backslash twice"),
            _ => None,
        };
        SyntaxError::InvalidJson { cause: error.to_string(), hint }
    })?;
    Ok(parsed.value.map_or(Node::Scalar(Value::Null), from_json))
}

/// A number that is not a `u32` is kept as the text that was written, because parsing could change it: the version
/// `1.10` would become `1.1`.
fn number(written: &str) -> Node {
    Node::Scalar(written.parse::<u32>().map_or_else(|_| written.into(), Value::from))
}

fn from_json(value: ast::Value) -> Node {
    match value {
        ast::Value::NumberLit(literal) => number(literal.value),
        ast::Value::Array(array) => Node::Array(array.elements.into_iter().map(from_json).collect()),
        ast::Value::Object(object) => {
            Node::Object(object.properties.into_iter().map(|it| (it.name.into_string(), from_json(it.value))).collect())
        }
        other => Node::Scalar(other.into()),
    }
}

fn parse_toml(file: &str) -> Result<Node, SyntaxError> {
    if file.len() > MAX_TOML_BYTES {
        return Err(SyntaxError::TomlTooLarge);
    }

    // The parser's full message is not used, because it quotes the line, which may hold a secret.
    let table = DeTable::parse(file).map_err(|error| {
        let before = &file[..file.floor_char_boundary(error.span().map_or(0, |span| span.start))];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|it| *it != '\n').count() + 1;
        SyntaxError::InvalidToml { cause: format!("{} on line {line} column {column}", error.message()) }
    })?;
    Ok(from_table(table.get_ref()))
}

fn from_table(table: &DeTable) -> Node {
    let mut members: Vec<_> = table.iter().collect();
    members.sort_by_key(|(key, _)| key.span().start);
    Node::Object(members.iter().map(|(key, value)| (key.get_ref().to_string(), from_toml(value.get_ref()))).collect())
}

fn from_toml(value: &DeValue) -> Node {
    match value {
        DeValue::Table(table) => from_table(table),
        DeValue::Array(items) => Node::Array(items.iter().map(|item| from_toml(item.get_ref())).collect()),
        DeValue::Integer(integer) => number(&integer.to_string()),
        DeValue::Float(float) => number(float.as_str()),
        DeValue::String(text) => Node::Scalar(text.as_ref().into()),
        DeValue::Boolean(switch) => Node::Scalar((*switch).into()),
        DeValue::Datetime(time) => Node::Scalar(time.to_string().into()),
    }
}
