//! Sets the arguments that the toolsets on a call's way fix or give defaults.

use std::{collections::HashSet, ops::Deref};

use toolway_mcp::{Arguments, RawJson};

use super::declared::{DeclaredArguments, is_same_name};
use crate::{
    access::{Caller, Permit},
    base::{Error, Result, json::differ_only_in_case},
    settings::{Toolset, ToolsetArgument, ToolsetEntry, ValueSource},
};

/// What a toolset does with one argument of one tool.
#[derive(Clone)]
pub(super) struct AppliedArgument<'a> {
    /// The tool's own name for the argument.
    pub(super) name: String,
    /// Set for a member of an object whose members an OpenAPI operation sends one by one: that object's argument.
    pub(super) within: Option<String>,
    pub(super) settings: &'a ToolsetArgument,
    /// Set if the tool does not take it here. It is then only replaced, if the caller sends it anyway.
    pub(super) is_unknown_to_tool: bool,
}

/// The settings for the arguments of a tool that `entry` offers.
pub(super) fn applied_arguments<'a>(
    toolset: Toolset<'a>,
    entry: &'a ToolsetEntry,
    declared: &impl Deref<Target = DeclaredArguments>,
) -> Vec<AppliedArgument<'a>> {
    let mut applied: Vec<AppliedArgument> = Vec::new();
    for entry in toolset.with_patterns_over(entry) {
        for place in entry.arguments.iter().flat_map(|(name, settings)| places(entry, name, settings, declared)) {
            match applied.iter_mut().find(|earlier| earlier.name == place.name && earlier.within == place.within) {
                // A description or a default must not free an argument that a pattern fixes.
                Some(earlier) if place.settings.is_hidden() && !earlier.settings.is_hidden() => *earlier = place,
                Some(_) => {}
                None => applied.push(place),
            }
        }
    }
    // An object gets its default before its members are set.
    applied.sort_by_key(|argument| argument.within.is_some());
    applied
}

/// Everywhere that a tool takes one of an entry's arguments. Hiding it in one place must not leave another to the caller.
fn places<'a>(
    entry: &ToolsetEntry,
    name: &str,
    settings: &'a ToolsetArgument,
    declared: &DeclaredArguments,
) -> Vec<AppliedArgument<'a>> {
    let place = |name: &str, within: Option<&String>, is_unknown_to_tool| AppliedArgument {
        name: name.to_owned(),
        within: within.cloned(),
        settings,
        is_unknown_to_tool,
    };
    let twins = declared.twins_of(name).filter(|_| settings.is_hidden());
    let own = declared.spellings_of(name).chain(twins).filter(|it| *it == name || !entry.arguments.contains_key(*it));
    let mut places: Vec<_> = own.map(|spelling| place(spelling, None, false)).collect();
    if places.is_empty() {
        // A single tool's entry sends it anyway, so that a misspelt name is noticed.
        places.push(place(name, None, (entry.is_wildcard() || declared.has(name)) && declared.lacks(name)));
    }

    for (object, members) in declared.in_request.spread.iter().filter(|_| settings.is_hidden()) {
        let member = members.iter().find(|member| is_same_name(member, name));
        places.push(place(member.map_or(name, String::as_str), Some(object), member.is_none()));
    }
    places
}

/// The arguments to send to the permit's server. Applying it again changes no value.
pub(crate) fn fix_arguments(permit: &Permit, declared: &DeclaredArguments, arguments: &Arguments) -> Result<Arguments> {
    let mut fixed = None;
    for applied in permit.hops().iter().flat_map(|hop| applied_arguments(hop.entries(), hop.entry(), &declared)) {
        let json = fixed.as_ref().unwrap_or(arguments.as_json());
        let changed = match &applied.within {
            None => applied.set_in(json, declared, permit.caller())?,
            Some(name) => {
                let object = json.get(name).filter(|it| it.as_str() != "null").unwrap_or(RawJson::empty_object());
                let changed = applied.set_in(&object, &DeclaredArguments::default(), permit.caller())?;
                changed.filter(|_| object.is_object()).map(|object| json.with(name, Some(object)))
            }
        };
        fixed = changed.or(fixed);
    }
    fixed.map_or_else(|| Ok(arguments.clone()), |fixed| Arguments::of(Some(fixed)).map_err(Error::invalid))
}

impl AppliedArgument<'_> {
    /// `None` if the object stays as it is.
    fn set_in(&self, object: &RawJson, declared: &DeclaredArguments, caller: &Caller) -> Result<Option<RawJson>> {
        let name = &self.name;
        let keys: Vec<_> = object.members().into_iter().map(|(key, _)| key).collect();
        let is_given = keys.contains(name);
        let is_other_spelling = |key: &&String| {
            // In a query or a form, `id[]` and `id[0]` are `id` too.
            let stem = key.split('[').next().unwrap_or(key);
            *key != name && (differ_only_in_case(stem, name) || is_same_name(stem, name) || is_same_name(key, name))
        };
        let mut other_spellings = keys.iter().filter(is_other_spelling).peekable();
        if !is_given && other_spellings.peek().is_none() && self.is_unknown_to_tool {
            return Ok(None);
        }
        if !self.settings.is_hidden() {
            let default = self.settings.default.as_ref().filter(|_| !is_given);
            return Ok(default.map(|default| object.with(name, Some(RawJson::of(default)))));
        }

        // Some servers would read `Customer_ID` or `customerId` as the hidden `customer_id`. One that the tool declares
        // too has settings of its own.
        let is_other_argument = |key: &String| declared.names.contains(key) && declared.names.contains(name);
        let removed: HashSet<_> = other_spellings.filter(|key| !is_other_argument(key)).collect();
        let object = if removed.is_empty() {
            object.clone()
        } else {
            object.members().into_iter().filter(|(key, _)| !removed.contains(key)).collect()
        };
        Ok(Some(object.with(name, Some(declared.with_type_of(name, hidden_value(caller, self.settings)?)))))
    }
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
