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

const MAX_WARNINGS: usize = 10;

/// A value whose variables are expanded only when it is used, so that `list` and `install` work without them.
#[derive(Clone)]
pub(crate) struct Setting {
    pub(crate) written: String,
    key: String,
    place: String,
}

impl Setting {
    pub(crate) fn text(&self) -> Result<String> {
        let unset = |complaint| Exit::Configuration.because(format_args!("{}: {complaint}", self.place));
        variables::expand(&self.written, |it| it.value().ok_or_else(|| unset(it.complaint())))
    }

    /// `${KEY:-}` marks a value that may be left out.
    pub(crate) fn is_left_out(&self) -> bool {
        self.written.ends_with(":-}") && self.text().is_ok_and(|text| text.is_empty())
    }

    /// `reader`'s error completes a sentence that begins with the key.
    pub(crate) fn read<T, E: Display>(&self, reader: impl FnOnce(&str) -> Result<T, E>) -> Result<T> {
        reader(self.text()?.trim()).map_err(|why| self.mistake(why))
    }

    pub(super) fn mistake(&self, why: impl Display) -> Error {
        Exit::Configuration.because(format_args!("{}: `{}` {why}", self.place, self.key))
    }
}

/// The members that have not been read yet.
pub(super) struct Section<'a> {
    document: &'a Document,
    /// Such as `server.`.
    prefix: String,
    start: usize,
    members: Vec<ObjectProp<'a>>,
}

impl<'a> Section<'a> {
    pub(super) fn new(document: &'a Document, prefix: String, object: Object<'a>) -> Self {
        Self { document, prefix, start: object.start(), members: object.properties }
    }

    /// As in mcp2cli, a key's case does not matter, the last of its values counts, and `null` is none.
    fn take(&mut self, key: &str) -> Option<Value<'a>> {
        let found = self.members.extract_if(.., |member| member.name.as_str().eq_ignore_ascii_case(key)).last();
        Some(found?.value).filter(|value| value.as_null_keyword().is_none())
    }

    /// One that is left out is empty.
    pub(super) fn section(&mut self, key: &str) -> Result<Self> {
        let prefix = format!("{}{key}.", self.prefix);
        match self.take(key) {
            Some(Value::Object(object)) => Ok(Self::new(self.document, prefix, object)),
            Some(other) => Err(self.document.mistake(other.start(), format_args!("`{key}` has to be an object"))),
            None => Ok(Self { document: self.document, prefix, start: self.start, members: Vec::new() }),
        }
    }

    fn scalar(&self, key: &str, value: &Value) -> Result<Setting> {
        let (key, place) = (format!("{}{key}", self.prefix), self.document.place(value.start()));
        let written = match value {
            Value::StringLit(text) => text.value.to_string(),
            Value::NumberLit(number) => number.value.to_owned(),
            Value::BooleanLit(switch) => switch.value.to_string(),
            _ => return Err(self.document.mistake(value.start(), format_args!("`{key}` has to be a single value"))),
        };
        Ok(Setting { written, key, place })
    }

    /// Empty text is no value.
    pub(super) fn setting(&mut self, key: &str) -> Result<Option<Setting>> {
        let setting = self.take(key).map(|value| self.scalar(key, &value)).transpose()?;
        Ok(setting.filter(|it| !it.written.trim().is_empty()))
    }

    pub(super) fn required(&mut self, key: &str) -> Result<Setting> {
        let setting = self.setting(key)?;
        setting.ok_or_else(|| self.document.mistake(self.start, format_args!("`{}{key}` is missing", self.prefix)))
    }

    pub(super) fn parsed<T: FromStr>(&mut self, key: &str, expected: &str) -> Result<Option<T>> {
        let parse = |text: &str| text.parse().map_err(|_| format!("has to be {expected}, and not `{text}`"));
        self.setting(key)?.map(|setting| setting.read(parse)).transpose()
    }

    /// A single value is a list of one.
    pub(super) fn list(&mut self, key: &str) -> Result<Vec<String>> {
        let items = match self.take(key) {
            Some(Value::Array(array)) => array.elements,
            single => single.into_iter().collect(),
        };
        items.iter().map(|item| self.scalar(key, item)?.text()).collect()
    }

    /// All members, under their names as they are written. `null` is `None`.
    pub(super) fn entries(self) -> Result<Vec<(String, Option<Setting>)>> {
        let entry = |member: &ObjectProp| {
            let (name, is_null) = (member.name.as_str(), member.value.as_null_keyword().is_some());
            Ok((name.to_owned(), if is_null { None } else { Some(self.scalar(name, &member.value)?) }))
        };
        self.members.iter().map(entry).collect()
    }

    /// mcp2cli passes over a key that it does not know, so that is no error. It may be a misspelling all the same.
    pub(super) fn finish(self) {
        // mcp2cli writes a setting that it does not use as empty text.
        let is_empty = |value: &Value| value.as_string_lit().is_some_and(|text| text.value.is_empty());
        let is_meant = |it: &&ObjectProp| !it.name.as_str().starts_with(['$', '_']) && !is_empty(&it.value);
        for member in self.members.iter().filter(is_meant).take(MAX_WARNINGS) {
            let (place, key) = (self.document.place(member.start()), member.name.as_str());
            terminal::note(format_args!("toolway: {place}: `{}{key}` means nothing here, and is ignored", self.prefix));
        }
    }
}
