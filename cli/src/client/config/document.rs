//! A JSON file as people write it, in which every value knows its line and column.

use std::{fmt::Display, path::Path};

use jsonc_parser::{
    CollectOptions, ParseOptions,
    ast::{Object, Value},
    errors::ParseError,
};

use crate::client::{
    error::{Error, Exit, Result},
    input,
};

const MAX_UNQUOTED_VARIABLES: usize = 16;

pub(crate) struct Document {
    name: String,
    pub(crate) text: String,
}

fn parse(text: &str) -> Result<Option<Value<'_>>, ParseError> {
    jsonc_parser::parse_to_ast(text, &CollectOptions::default(), &ParseOptions::default()).map(|parsed| parsed.value)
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
        Self { name: name.to_string(), text }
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
        format!("{}: {}", self.name, input::place(&self.text, offset))
    }

    pub(crate) fn mistake(&self, offset: usize, what: impl Display) -> Error {
        Exit::Configuration.because(format_args!("{}: {what}", self.place(offset)))
    }
}
