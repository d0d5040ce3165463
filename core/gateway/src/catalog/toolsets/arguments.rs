//! Sets the arguments that the toolsets on a call's way fix or give defaults.

use std::{
    borrow::Cow,
    cell::LazyCell,
    collections::{BTreeMap, HashSet},
    ops::Deref,
};

use toolway_mcp::{Arguments, RawJson};
use toolway_openapi::RENAMED_KEY;

use super::definition::DeclaredArguments;
use crate::{
    access::{Caller, Permit},
    base::{Error, Result, json::differ_only_in_case},
    settings::{Toolset, ToolsetArgument, ToolsetEntry, ValueSource},
};

/// What a toolset does with one argument of one tool.
pub(super) struct AppliedArgument<'a> {
    /// The tool's own name for the argument.
    pub(super) name: Cow<'a, str>,
    pub(super) settings: &'a ToolsetArgument,
    /// Set if a pattern names the argument, but this tool does not take it and would refuse it.
    is_unknown_to_tool: bool,
}

/// Whether two names differ only in case, `_` and `-`, as `customer_id` and `customerId` do.
pub(super) fn is_same_name(a: &str, b: &str) -> bool {
    let letters = |name| str::chars(name).filter(|it| !matches!(it, '_' | '-')).map(|it| it.to_ascii_lowercase());
    letters(a).eq(letters(b))
}

/// The settings for the arguments of a tool that `entry` offers. An argument that a pattern names is found under any
/// spelling that the tool has for it.
pub(super) fn applied_arguments<'a>(
    toolset: Toolset<'a>,
    entry: &'a ToolsetEntry,
    definition: &RawJson,
    declared: &impl Deref<Target = DeclaredArguments>,
) -> Vec<AppliedArgument<'a>> {
    let mut applied: Vec<AppliedArgument> = Vec::new();
    for entry in toolset.with_patterns_over(entry) {
        for (name, settings) in &entry.arguments {
            let mut names: Vec<Cow<str>> = Vec::new();
            if entry.is_wildcard() {
                names.extend(declared.spellings_of(name).map(|spelling| spelling.clone().into()));
            }
            let is_unknown_to_tool = names.is_empty() && entry.is_wildcard() && declared.lacks(name);
            if names.is_empty() {
                names.push(name.into());
            }
            for name in names {
                match applied.iter_mut().find(|earlier| earlier.name == name) {
                    // A description or a default must not free an argument that a pattern fixes.
                    Some(earlier) if settings.is_hidden() && !earlier.settings.is_hidden() => {
                        earlier.settings = settings
                    }
                    Some(_) => {}
                    None => applied.push(AppliedArgument { name, settings, is_unknown_to_tool }),
                }
            }
        }
    }

    // An operation can have a value in two places, such as its path and its body. Fixing one must not leave the other.
    for (argument, in_request) in renamed_arguments(definition) {
        let fixed = applied.iter().find(|it| it.settings.is_hidden() && it.name == in_request);
        if let Some(settings) = fixed.map(|it| it.settings).filter(|_| applied.iter().all(|it| it.name != argument)) {
            applied.push(AppliedArgument { name: argument.into(), settings, is_unknown_to_tool: false });
        }
    }
    applied
}

/// The arguments of an OpenAPI service's tool that have a prefix, each with its name in the request.
fn renamed_arguments(definition: &RawJson) -> BTreeMap<String, String> {
    definition.get("_meta").and_then(|meta| meta.field(RENAMED_KEY)).unwrap_or_default()
}

/// The arguments to send to the permit's server, whose tool has this `definition`. Applying it again changes no value.
pub(crate) fn fix_arguments(permit: &Permit, definition: &RawJson, arguments: &Arguments) -> Result<Arguments> {
    let declared = LazyCell::new(|| DeclaredArguments::of(definition));
    let mut fixed = None;
    for hop in permit.hops() {
        for applied in applied_arguments(hop.entries(), hop.entry(), definition, &declared) {
            let (name, argument) = (&*applied.name, applied.settings);
            let json = fixed.as_ref().unwrap_or(arguments.as_json());
            let keys: Vec<_> = json.members().into_iter().map(|(key, _)| key).collect();
            let is_given = keys.iter().any(|key| key == name);
            let is_other_spelling =
                |key: &&String| *key != name && (differ_only_in_case(key, name) || is_same_name(key, name));
            let mut other_spellings = keys.iter().filter(is_other_spelling).peekable();
            if !is_given && other_spellings.peek().is_none() && applied.is_unknown_to_tool {
                continue;
            }

            if argument.is_hidden() {
                // Some servers would read `Customer_ID` or `customerId` as the hidden `customer_id`.
                let is_other_argument =
                    |key: &String| declared.names.contains(key) && declared.names.iter().any(|it| it == name);
                let removed: HashSet<_> = other_spellings.filter(|key| !is_other_argument(key)).collect();
                let json = if removed.is_empty() {
                    json.clone()
                } else {
                    json.members().into_iter().filter(|(key, _)| !removed.contains(key)).collect()
                };
                fixed = Some(json.with(name, Some(hidden_value(permit.caller(), argument)?)));
            } else if !is_given && let Some(default) = &argument.default {
                fixed = Some(json.with(name, Some(RawJson::of(default))));
            }
        }
    }
    fixed.map_or_else(|| Ok(arguments.clone()), |fixed| Arguments::of(Some(fixed)).map_err(Error::invalid))
}

fn hidden_value(caller: &Caller, argument: &ToolsetArgument) -> Result<RawJson> {
    let missing = |what: &str| Error::forbidden(format!("this tool needs a caller with {what}"));
    match argument.from.as_deref().map(ValueSource::parse).transpose()? {
        Some(ValueSource::User) => caller.user.as_ref().map(RawJson::of).ok_or_else(|| missing("an end user")),
        Some(ValueSource::Tenant) => Ok(RawJson::of(caller.tenant())),
        Some(ValueSource::Attribute(name)) => {
            caller.attributes().as_json().get(name).ok_or_else(|| missing(&format!("the attribute `{name}`")))
        }
        None => Ok(RawJson::of(&argument.value)),
    }
}

/// Whether a toolset on the permit's way may hide the argument with this name.
pub(crate) fn is_hidden_argument(permit: &Permit, name: &str) -> bool {
    permit.hops().iter().any(|hop| {
        let mut arguments = hop.entries().with_patterns_over(hop.entry()).flat_map(|entry| &entry.arguments);
        arguments.any(|(known, argument)| argument.is_hidden() && is_same_name(known, name))
    })
}

/// The arguments that a model may be shown.
pub(crate) fn without_hidden_arguments(permit: &Permit, arguments: &RawJson) -> RawJson {
    arguments.members().into_iter().filter(|(name, _)| !is_hidden_argument(permit, name)).collect()
}
