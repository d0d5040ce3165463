//! Reads the settings in one object of a config file.

use std::{fmt::Display, str::FromStr};

use jsonc_parser::{
    ast::{Object, ObjectProp, Value},
    common::Ranged,
};

use super::{Document, variables};
use crate::client::{
    error::{Error, Exit, Result},
    terminal,
};

/// How many unknown keys are reported for one section.
const MAX_WARNINGS: usize = 10;

/// A value whose variables are expanded only when it is used, so that `list` and `install` work while they are unset.
#[derive(Clone)]
pub(crate) struct Setting {
    /// The value as the file writes it, with its variables unexpanded.
    pub(crate) written: String,
    key: String,
    location: String,
    /// Whether this is the value of a header such as `Authorization`, which holds a scheme and then a credential.
    pub(super) is_authorization: bool,
}

impl Setting {
    /// The value, with its variables expanded.
    pub(crate) fn text(&self) -> Result<String> {
        self.expand(&self.written)
    }

    /// Whether the value is optional and absent: it is written as `${KEY:-}`, and expands to nothing.
    pub(crate) fn is_left_out(&self) -> bool {
        self.written.ends_with(":-}") && self.text().is_ok_and(|text| text.is_empty())
    }

    /// Expands the value and parses it with `reader`, whose error completes a sentence that begins with the key.
    pub(crate) fn read<T, E: Display>(&self, reader: impl FnOnce(&str) -> Result<T, E>) -> Result<T> {
        let text = self.text()?;
        if self.is_authorization && self.is_empty_after_scheme() {
            return Err(self.error("is empty after its scheme"));
        }
        reader(text.trim()).map_err(|why| self.error(why))
    }

    /// Whether the value is written like `Basic ${KEY}`, and the part after the scheme expands to nothing.
    fn is_empty_after_scheme(&self) -> bool {
        let Some((scheme, credential)) = self.written.trim().split_once(char::is_whitespace) else { return false };
        // After a `$`, the space may be inside a variable's default.
        !scheme.contains('$') && self.expand(credential).is_ok_and(|credential| credential.trim().is_empty())
    }

    fn expand(&self, written: &str) -> Result<String> {
        variables::expand(written, |reference| {
            variables::value(reference).ok_or_else(|| {
                Exit::Configuration.because(format_args!("{}: {}", self.location, variables::unset_message(reference)))
            })
        })
    }

    pub(super) fn error(&self, why: impl Display) -> Error {
        Exit::Configuration.because(format_args!("{}: `{}` {why}", self.location, self.key))
    }
}

/// One object of a config file. Reading a member removes it, so that [`Section::finish`] can report the unknown ones.
pub(super) struct Section<'a> {
    document: &'a Document,
    /// The object's path, such as `server.`, which error messages put before a key.
    prefix: String,
    /// The object's byte offset in the file.
    start: usize,
    members: Vec<ObjectProp<'a>>,
}

impl<'a> Section<'a> {
    pub(super) fn new(document: &'a Document, prefix: String, object: Object<'a>) -> Self {
        Self { document, prefix, start: object.start(), members: object.properties }
    }

    /// Removes a key and returns its value. As in mcp2cli, the key's case is ignored, the last of repeated keys wins,
    /// and `null` counts as absent.
    fn take(&mut self, key: &str) -> Option<Value<'a>> {
        let found = self.members.extract_if(.., |member| member.name.as_str().eq_ignore_ascii_case(key)).last();
        Some(found?.value).filter(|value| value.as_null_keyword().is_none())
    }

    /// The nested object under `key`. If it is absent, the section is empty.
    pub(super) fn section(&mut self, key: &str) -> Result<Self> {
        let prefix = format!("{}{key}.", self.prefix);
        match self.take(key) {
            Some(Value::Object(object)) => Ok(Self::new(self.document, prefix, object)),
            Some(other) => Err(self.document.error_at(other.start(), format_args!("`{key}` has to be an object"))),
            None => Ok(Self { document: self.document, prefix, start: self.start, members: Vec::new() }),
        }
    }

    fn scalar(&self, key: &str, value: &Value) -> Result<Setting> {
        let key = format!("{}{key}", self.prefix);
        let location = self.document.location(value.start());
        let written = match value {
            Value::StringLit(text) => text.value.to_string(),
            Value::NumberLit(number) => number.value.to_owned(),
            Value::BooleanLit(switch) => switch.value.to_string(),
            _ => return Err(self.document.error_at(value.start(), format_args!("`{key}` has to be a single value"))),
        };
        Ok(Setting { written, key, location, is_authorization: false })
    }

    /// The value under `key`. A blank string counts as absent.
    pub(super) fn setting(&mut self, key: &str) -> Result<Option<Setting>> {
        let setting = self.take(key).map(|value| self.scalar(key, &value)).transpose()?;
        Ok(setting.filter(|it| !it.written.trim().is_empty()))
    }

    pub(super) fn required(&mut self, key: &str) -> Result<Setting> {
        let setting = self.setting(key)?;
        setting.ok_or_else(|| self.document.error_at(self.start, format_args!("`{}{key}` is missing", self.prefix)))
    }

    /// Expands and parses the value under `key`. `expected` describes a valid value, for the error.
    pub(super) fn parsed<T: FromStr>(&mut self, key: &str, expected: &str) -> Result<Option<T>> {
        let parse = |text: &str| text.parse().map_err(|_| format!("has to be {expected}, and not `{text}`"));
        self.setting(key)?.map(|setting| setting.read(parse)).transpose()
    }

    /// The expanded items under `key`. A single value counts as a list of one.
    pub(super) fn list(&mut self, key: &str) -> Result<Vec<String>> {
        let items = match self.take(key) {
            Some(Value::Array(array)) => array.elements,
            single => single.into_iter().collect(),
        };
        items.iter().map(|item| self.scalar(key, item)?.text()).collect()
    }

    /// All members, under their names as the file writes them. A `null` gives `None`.
    pub(super) fn entries(self) -> Result<Vec<(String, Option<Setting>)>> {
        let entry = |member: &ObjectProp| {
            let name = member.name.as_str();
            let is_null = member.value.as_null_keyword().is_some();
            let setting = if is_null { None } else { Some(self.scalar(name, &member.value)?) };
            Ok((name.to_owned(), setting))
        };
        self.members.iter().map(entry).collect()
    }

    /// Warns about the keys that have not been read, since they may be misspelt. They are not errors, because mcp2cli
    /// ignores unknown keys.
    pub(super) fn finish(self) {
        // mcp2cli writes an empty string for a setting that it does not use.
        let is_empty = |value: &Value| value.as_string_lit().is_some_and(|text| text.value.is_empty());
        let deserves_warning = |it: &&ObjectProp| !it.name.as_str().starts_with(['$', '_']) && !is_empty(&it.value);
        for member in self.members.iter().filter(deserves_warning).take(MAX_WARNINGS) {
            let location = self.document.location(member.start());
            let key = member.name.as_str();
            terminal::note(format_args!(
                "toolway: {location}: `{}{key}` means nothing here, and is ignored",
                self.prefix
            ));
        }
    }
}
