//! The text of a config file, which is JSON with comments, and errors that point to a line and column in it.

use std::{fmt::Display, path::Path};

use jsonc_parser::{
    CollectOptions, ParseOptions,
    ast::{Object, Value},
    errors::ParseError,
};
use toolway_gateway::import::{ConfigFile, Entry, Reference, SyntaxError};

use crate::client::{
    error::{Error, Exit, Result},
    input,
};

/// How many variables outside quotes a file may have. The file is parsed again for each.
const MAX_UNQUOTED_VARIABLES: usize = 16;

pub(crate) struct Document {
    /// How error messages refer to the file.
    name: String,
    pub(crate) text: String,
    /// Whether the text was generated from another client's file. The user has never seen such a text, so errors give
    /// no line or column in it.
    is_translated: bool,
}

fn parse(text: &str) -> Result<Option<Value<'_>>, ParseError> {
    // JSON5's escapes are switched off, because they would drop the backslash of a token such as `a\d`.
    let options = ParseOptions { allow_extended_string_escapes: false, ..ParseOptions::default() };
    jsonc_parser::parse_to_ast(text, &CollectOptions::default(), &options).map(|parsed| parsed.value)
}

impl Document {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Ok(Self::new(path.display(), input::text(path).map_err(Exit::Configuration.at(path))?))
    }

    /// Puts quotes around each variable that stands outside a string. mcp2cli expands variables before it parses, so
    /// its files can have a bare `${VAR}` in place of a number.
    pub(crate) fn new(name: impl Display, mut text: String) -> Self {
        for _ in 0..MAX_UNQUOTED_VARIABLES {
            let Err(error) = parse(&text) else { break };
            let start = error.range().start;
            let Some(variable) = text.get(start..).and_then(Reference::parse) else { break };

            let end = start + variable.written.len();
            let quoted = serde_json::Value::from(variable.written).to_string();
            text.replace_range(start..end, &quoted);
        }
        Self { name: name.to_string(), text, is_translated: false }
    }

    pub(super) fn translated(name: impl Display, text: String) -> Self {
        Self { name: name.to_string(), text, is_translated: true }
    }

    /// The servers in the file, which may be in any MCP client's format.
    pub(crate) fn entries(&self) -> Result<Vec<Entry>> {
        let file = ConfigFile::parse(&self.text).map_err(|error| self.syntax_error(&error))?;
        file.entries().map_err(|error| self.error(error))
    }

    /// A mistake in a JSON object is reported like the file's other mistakes, with its line and column first.
    fn syntax_error(&self, error: &SyntaxError) -> Error {
        if let SyntaxError::InvalidJson { hint, .. } = error
            && self.text.trim_start().starts_with(['{', '/'])
            && let Err(located) = self.root()
        {
            return match hint {
                Some(hint) => located.adding(hint),
                None => located,
            };
        }
        self.error(error)
    }

    pub(crate) fn root(&self) -> Result<Object<'_>> {
        let not_json =
            |error: ParseError| self.error_at(error.range().start, format!("this is not JSON: {}", error.kind()));
        match parse(&self.text).map_err(not_json)? {
            Some(Value::Object(root)) => Ok(root),
            _ => Err(self.error_at(0, "the file has to hold a JSON object")),
        }
    }

    /// The file's name, and the line and column of a byte offset, for the start of an error message.
    pub(crate) fn location(&self, offset: usize) -> String {
        if self.is_translated {
            self.name.clone()
        } else {
            format!("{}: {}", self.name, input::place(&self.text, offset))
        }
    }

    /// The location of the first quoted value that contains `text`.
    pub(crate) fn location_of(&self, text: &str) -> String {
        let Some(at) = self.text.find(text) else { return self.name.clone() };
        let quote = self.text[..at].rfind(['"', '\'', '\n']).filter(|found| !self.text[*found..].starts_with('\n'));
        self.location(quote.unwrap_or(at))
    }

    /// An error about the file as a whole.
    fn error(&self, what: impl Display) -> Error {
        Exit::Configuration.because(format_args!("{}: {what}", self.name))
    }

    /// An error about the text at a byte offset.
    pub(crate) fn error_at(&self, offset: usize, what: impl Display) -> Error {
        Exit::Configuration.because(format_args!("{}: {what}", self.location(offset)))
    }
}
