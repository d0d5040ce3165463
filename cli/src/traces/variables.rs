//! Parses the values of OpenTelemetry's environment variables. Errors never quote a value, because it may be a secret.

use anyhow::{Context, Result, ensure};
use percent_encoding::percent_decode_str;

use crate::settings::variable;

/// An environment variable that is set and not empty.
pub(super) struct Variable {
    pub(super) name: String,
    pub(super) value: String,
}

pub(super) fn first_of(names: &[&str]) -> Option<Variable> {
    names.iter().find_map(|name| Variable::get(name))
}

/// Parses the first of these variables that is set, as a number of at least `min`.
pub(super) fn number(names: &[&str], min: u32) -> Result<Option<u32>> {
    first_of(names).map(|variable| variable.number(min)).transpose()
}

impl Variable {
    pub(super) fn get(name: &str) -> Option<Self> {
        Some(Self { name: name.to_owned(), value: variable(name)? })
    }

    pub(super) fn choice(&self, choices: &[&'static str]) -> Result<&'static str> {
        let found = choices.iter().find(|choice| choice.eq_ignore_ascii_case(self.value.trim()));
        found.copied().with_context(|| format!("{} can only be {}", self.name, choices.join(" or ")))
    }

    /// Parses a number of at least `min`. Surrounding spaces are an error, because the SDK would ignore such a value.
    pub(super) fn number(&self, min: u32) -> Result<u32> {
        self.value.parse().ok().filter(|number| *number >= min).with_context(|| {
            format!("{} has to be a whole number from {min}, with no unit or space; times are milliseconds", self.name)
        })
    }

    pub(super) fn ratio(&self) -> Result<f64> {
        let ratio = self.value.trim().parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
        ratio.with_context(|| format!("{} has to be a number from 0 to 1, such as 0.25", self.name))
    }

    /// Parses a comma-separated list, and converts its items to lowercase.
    pub(super) fn words(&self) -> Vec<String> {
        self.items().map(str::to_ascii_lowercase).collect()
    }

    /// Parses `key=value,key=value`, where the values are percent-encoded.
    pub(super) fn pairs(&self) -> Result<Vec<(String, String)>> {
        let pair = |(index, item): (usize, &str)| {
            let invalid = |why: &str| format!("{}: item {} {why}", self.name, index + 1);
            let pair = item.split_once('=').map(|(key, value)| (key.trim(), value.trim()));
            let (key, value) = pair
                .filter(|(key, _)| !key.is_empty())
                .with_context(|| invalid("is not of the form key=value; write a comma in a value as %2C"))?;
            ensure!(![key, value].iter().any(|it| it.starts_with(['"', '\''])), invalid("has quotes; remove them"));
            let value =
                percent_decode_str(value).decode_utf8().with_context(|| invalid("is not percent-encoded UTF-8"))?;
            Ok((key.to_owned(), value.into_owned()))
        };
        self.items().enumerate().map(pair).collect()
    }

    /// Reads the file that the variable names.
    pub(super) fn file(&self) -> Result<Vec<u8>> {
        std::fs::read(self.value.trim()).with_context(|| format!("{} names a file that cannot be read", self.name))
    }

    fn items(&self) -> impl Iterator<Item = &str> {
        self.value.split(',').map(str::trim).filter(|item| !item.is_empty())
    }
}
