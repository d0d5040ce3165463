//! The settings of a toolset, which is a server that is made of other servers' tools.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::base::{Error, Name, Result, alias, glob, json};

const MAX_ENTRIES: usize = 1000;
const MAX_NAME_BYTES: usize = 128;

/// One entry of a toolset: a tool of another server, or all of that server's tools that match a pattern.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = r#"an entry such as {"tool": "crm.get_orders"}"#)]
#[non_exhaustive]
pub struct ToolsetEntry {
    /// The tool, as `server.tool`. The part after the dot may have `*`. A tool that also has an entry of its own is
    /// offered once, and keeps the pattern's `arguments`. Its entry can give a fixed one another value, but not free it.
    #[schema(example = "crm.get_orders")]
    pub tool: String,
    /// The tool's name in the toolset. By default it keeps its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(example = "my_orders")]
    pub name: Option<String>,
    /// The tool's description in the toolset. By default it keeps its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// The arguments to fix, to give a default or to describe, by their names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(example = json!({"customer_id": {"from": "attributes.customer_id"}}))]
    pub arguments: BTreeMap<String, ToolsetArgument>,
}

/// What a toolset does with one argument. With `from` or `value`, the argument is hidden and always set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object with `from`, `value`, `default` or `description`")]
#[non_exhaustive]
pub struct ToolsetArgument {
    /// Where the value comes from: `user`, `tenant`, or `attributes.` and the name of one of the caller's attributes.
    /// If the caller has no such value, the call is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// The value.
    #[serde(default, deserialize_with = "null_is_a_value", skip_serializing_if = "Option::is_none")]
    pub value: Option<Value>,
    /// The value to send if the caller gives none.
    #[serde(default, deserialize_with = "null_is_a_value", skip_serializing_if = "Option::is_none")]
    pub default: Option<Value>,
    /// The argument's description in the tool's schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
}

fn null_is_a_value<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(deserializer).map(Some)
}

/// The value of an argument's `from`.
#[derive(Clone, Copy)]
pub(crate) enum ValueSource<'a> {
    User,
    Tenant,
    Attribute(&'a str),
}

impl<'a> ValueSource<'a> {
    pub(crate) fn parse(from: &'a str) -> Result<Self> {
        match (from, from.strip_prefix("attributes.")) {
            ("user", _) => Ok(Self::User),
            ("tenant", _) => Ok(Self::Tenant),
            (_, Some(name)) if !name.is_empty() => Ok(Self::Attribute(name)),
            _ => Err(Error::invalid("`from` must be `user`, `tenant`, or `attributes.` and an attribute's name")),
        }
    }
}

impl ToolsetArgument {
    pub(crate) fn is_hidden(&self) -> bool {
        self.from.is_some() || self.value.is_some()
    }

    fn check(&self) -> Result<()> {
        let values = usize::from(self.from.is_some()) + self.value.iter().chain(&self.default).count();
        if values > 1 || (values == 0 && self.description.is_none()) {
            return Err(Error::invalid("it takes one of `from`, `value` and `default`, or a `description`"));
        }
        if self.value.iter().chain(&self.default).any(json::has_rounded_integer) {
            return Err(Error::invalid("a number may have 64 bits; write a longer one as a string"));
        }
        self.from.as_deref().map(ValueSource::parse).transpose().map(drop)
    }
}

impl ToolsetEntry {
    /// The name of the server that the entry takes its tools from.
    pub(crate) fn server(&self) -> &str {
        self.tool.split_once('.').unwrap_or_default().0
    }

    /// The tool's name at that server, or the pattern for the tools' names.
    pub(crate) fn pattern(&self) -> &str {
        self.tool.split_once('.').unwrap_or_default().1
    }

    pub(crate) fn is_wildcard(&self) -> bool {
        self.tool.contains('*')
    }

    /// The name in the toolset of a tool that this entry offers.
    pub(crate) fn offered_name<'a>(&'a self, source_name: &'a str) -> &'a str {
        self.name.as_deref().unwrap_or(source_name)
    }

    /// The reverse of [`ToolsetEntry::offered_name`].
    pub(crate) fn source_name<'a>(&'a self, offered_name: &'a str) -> &'a str {
        if self.name.is_some() { self.pattern() } else { offered_name }
    }

    /// Checks the entry, and rewrites an alias in `tool` as `server.tool`.
    fn check(&mut self) -> Result<()> {
        let written = self.tool.trim();
        if written.starts_with('!') {
            return Err(Error::invalid(
                "an entry cannot be an exception; put that tool in the toolset's `disabled_tools`",
            ));
        }
        let parts = written.split_once('.').or_else(|| written.split_once("__").filter(|_| written.ends_with('*')));
        let parts = parts.or_else(|| alias::split(written));
        let Some((server, pattern)) = parts.filter(|(server, tool)| server.parse::<Name>().is_ok() && !tool.is_empty())
        else {
            return Err(Error::invalid("`tool` must be `server.tool` or `server.*`, with the name of one server"));
        };
        self.tool = format!("{server}.{pattern}");

        if self.is_wildcard() && (self.name.is_some() || self.description.is_some()) {
            return Err(Error::invalid("`name` and `description` are for one tool, so `tool` cannot have `*`"));
        }
        let is_name = |name: &String| {
            (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(|it| Name::allows(it) || it == '.')
        };
        if !self.name.iter().all(is_name) {
            return Err(Error::invalid(format!("`name` has 1 to {MAX_NAME_BYTES} letters, digits, `_`, `-` and `.`")));
        }

        self.arguments.iter().try_for_each(|(name, argument)| {
            argument.check().map_err(|error| Error::invalid(format!("the argument `{name:.100}`: {error}")))
        })
    }
}

/// A toolset's entries.
#[derive(Clone, Copy)]
pub(crate) struct Toolset<'a>(pub(crate) &'a [ToolsetEntry]);

impl<'a> Toolset<'a> {
    /// The positions of the entries that may offer a tool under this name. There are several only if patterns for
    /// several servers match it, and then the servers' lists decide.
    pub(crate) fn entries_for(self, name: &str) -> Vec<usize> {
        let single = || self.0.iter().enumerate().filter(|(_, entry)| !entry.is_wildcard());
        if let Some((index, _)) = single().find(|(_, entry)| entry.offered_name(entry.pattern()) == name) {
            return vec![index];
        }

        // A pattern must not offer a renamed tool a second time, without the arguments that its own entry fixes.
        let offers = |entry: &'a ToolsetEntry| {
            entry.is_wildcard() && glob(entry.pattern(), name) && !self.has_own_entry(entry.server(), name)
        };
        (0..self.0.len()).filter(|index| offers(&self.0[*index])).collect()
    }

    pub(crate) fn has_own_entry(self, server: &str, tool: &str) -> bool {
        self.0.iter().any(|entry| !entry.is_wildcard() && entry.server() == server && entry.pattern() == tool)
    }

    /// The entries whose `arguments` apply to the tools of `entry`: itself, and then the patterns that match its tool.
    /// So an entry that only renames or describes a tool does not free an argument that a pattern fixes.
    pub(crate) fn with_patterns_over(self, entry: &'a ToolsetEntry) -> impl Iterator<Item = &'a ToolsetEntry> {
        let covers = move |other: &&ToolsetEntry| {
            !other.arguments.is_empty()
                && other.is_wildcard()
                && !entry.is_wildcard()
                && other.server() == entry.server()
                && glob(other.pattern(), entry.pattern())
        };
        std::iter::once(entry).chain(self.0.iter().filter(covers))
    }

    /// For each server that the toolset takes tools from, the position of its first entry.
    pub(crate) fn one_entry_per_server(self) -> impl Iterator<Item = usize> + 'a {
        let mut seen = HashSet::new();
        (0..self.0.len()).filter(move |index| seen.insert(self.0[*index].server()))
    }
}

/// Checks a toolset's `tools`, and puts them in a normal form.
pub(crate) fn check_entries(entries: &mut [ToolsetEntry]) -> Result<()> {
    if !(1..=MAX_ENTRIES).contains(&entries.len()) {
        return Err(Error::invalid(format!("`tools` must have 1 to {MAX_ENTRIES} entries")));
    }

    let mut names = HashSet::new();
    for (index, entry) in entries.iter_mut().enumerate() {
        entry.check().map_err(|error| Error::invalid(format!("`tools[{index}]`: {error}")))?;
        let name = if entry.is_wildcard() { &entry.tool } else { entry.offered_name(entry.pattern()) };
        if !names.insert(name.to_owned()) {
            return Err(Error::invalid(format!(
                "`tools[{index}]`: `{name:.200}` is repeated; remove one, or give each tool its own `name`"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn checked(entries: Value) -> Result<Vec<ToolsetEntry>> {
        let mut entries: Vec<_> = serde_json::from_value(entries).unwrap();
        check_entries(&mut entries).map(|()| entries)
    }

    #[test]
    fn a_pattern_leaves_out_a_tool_that_is_renamed() {
        let entries = checked(json!([{"tool": "crm.*"}, {"tool": "crm.orders", "name": "mine"}])).unwrap();
        let found = ["orders", "mine", "other"].map(|name| Toolset(&entries).entries_for(name));
        assert_eq!(found, [vec![], vec![1], vec![0]]);
    }

    #[test]
    fn an_alias_and_padding_are_read_as_the_tool_that_they_name() {
        let entries = checked(json!([{"tool": " crm__orders "}, {"tool": "wiki__*"}])).unwrap();
        assert_eq!([&entries[0].tool, &entries[1].tool], ["crm.orders", "wiki.*"]);
    }

    #[test]
    fn two_tools_cannot_have_one_name() {
        let error = checked(json!([{"tool": "a.find"}, {"tool": "b.search", "name": "find"}])).unwrap_err();
        assert!(error.detail.starts_with("`tools[1]`: `find` is repeated"), "{error}");
    }

    #[test]
    fn null_can_be_a_fixed_value() {
        let entries = checked(json!([{"tool": "a.b", "arguments": {"c": {"value": null}}}])).unwrap();
        assert!(entries[0].arguments["c"].is_hidden());
    }
}
