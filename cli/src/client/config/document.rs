//! A JSON file as people write it, in which every value knows its line and column.

use std::{fmt::Display, path::Path};

use jsonc_parser::{
    CollectOptions, ParseOptions,
    ast::{Object, Value},
    errors::ParseError,
};
use toolway_gateway::servers::import::{self, Entry};

use crate::client::{
    error::{Error, Exit, Result},
    input,
};

const MAX_UNQUOTED_VARIABLES: usize = 16;

pub(crate) struct Document {
    name: String,
    pub(crate) text: String,
    /// The user has never seen its text, so its lines would mean nothing to them.
    is_translated: bool,
}

fn parse(text: &str) -> Result<Option<Value<'_>>, ParseError> {
    // JSON5's escapes would drop the backslash of a token such as `a\d`.
    let options = ParseOptions { allow_extended_string_escapes: false, ..ParseOptions::default() };
    jsonc_parser::parse_to_ast(text, &CollectOptions::default(), &options).map(|parsed| parsed.value)
}

impl Document {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Ok(Self::new(path.display(), input::text(path).map_err(Exit::Configuration.at(path))?))
    }

    /// mcp2cli expands variables before it parses, so its files can have `${VAR}` in the place of a number.
    pub(crate) fn new(name: impl Display, mut text: String) -> Self {
        for _ in 0..MAX_UNQUOTED_VARIABLES {
            let Err(start) = parse(&text).map(drop).map_err(|error| error.range().start) else { break };
            let rest = text.get(start..).filter(|rest| rest.starts_with('$'));
            let Some((variable, length)) = rest.and_then(|rest| super::variables::reference(rest, true)) else { break };
            let quoted = serde_json::Value::from(variable.written).to_string();
            text.replace_range(start..start + length, &quoted);
        }
        Self { name: name.to_string(), text, is_translated: false }
    }

    pub(super) fn translated(name: impl Display, text: String) -> Self {
        Self { name: name.to_string(), text, is_translated: true }
    }

    /// Its servers, in whichever client's format it is.
    pub(crate) fn entries(&self) -> Result<Vec<Entry>> {
        import::entries(&self.text).map_err(|error| {
            // A mistake in JSON reads as the file's other mistakes do, with its place first.
            let message = error.to_string();
            match message.strip_prefix("the file is not JSON: ").and(self.root().err()) {
                Some(mistake) if self.text.trim_start().starts_with(['{', '/']) => {
                    message.split_once("; ").into_iter().fold(mistake, |mistake, (_, cure)| mistake.adding(cure))
                }
                _ => Exit::Configuration.because(format_args!("{}: {message}", self.name)),
            }
        })
    }

    pub(crate) fn root(&self) -> Result<Object<'_>> {
        let not_json =
            |error: ParseError| self.mistake(error.range().start, format!("this is not JSON: {}", error.kind()));
        match parse(&self.text).map_err(not_json)? {
            Some(Value::Object(root)) => Ok(root),
            _ => Err(self.mistake(0, "the file has to hold a JSON object")),
        }
    }

    pub(crate) fn place(&self, offset: usize) -> String {
        if self.is_translated {
            self.name.clone()
        } else {
            format!("{}: {}", self.name, input::place(&self.text, offset))
        }
    }

    /// The place of the first quoted value that has this text in it.
    pub(crate) fn place_of(&self, text: &str) -> String {
        let Some(at) = self.text.find(text) else { return self.name.clone() };
        let quote = self.text[..at].rfind(['"', '\'', '\n']).filter(|found| !self.text[*found..].starts_with('\n'));
        self.place(quote.unwrap_or(at))
    }

    pub(crate) fn mistake(&self, offset: usize, what: impl Display) -> Error {
        Exit::Configuration.because(format_args!("{}: {what}", self.place(offset)))
    }
}
