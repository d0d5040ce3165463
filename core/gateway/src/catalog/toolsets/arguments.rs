//! Sets the arguments that the toolsets on a call's way fix or give defaults.

use std::{cell::LazyCell, collections::HashSet};

use toolway_mcp::{Arguments, RawJson};

use super::definition::DeclaredArguments;
use crate::{
    access::{Caller, Permit},
    base::{Error, Result, json::differ_only_in_case},
    settings::{ToolsetArgument, ValueSource},
};

/// The arguments to send to the permit's server, whose tool has this `definition`. Applying it again changes no value.
pub(crate) fn fix_arguments(permit: &Permit, definition: &RawJson, arguments: &Arguments) -> Result<Arguments> {
    let declared = LazyCell::new(|| DeclaredArguments::of(definition));
    let mut fixed = None;
    for entry in permit.hops().iter().map(|hop| hop.entry()) {
        for (name, argument) in &entry.arguments {
            let json = fixed.as_ref().unwrap_or(arguments.as_json());
            let keys: Vec<_> = json.members().into_iter().map(|(key, _)| key).collect();
            let is_given = keys.contains(name);
            let mut other_cases = keys.iter().filter(|key| differ_only_in_case(key, name)).peekable();
            // A pattern covers tools that do not take the argument, and that would refuse it.
            if !is_given && other_cases.peek().is_none() && entry.is_wildcard() && declared.lacks(name) {
                continue;
            }

            if argument.is_hidden() {
                // A server that ignores case would read `Customer_ID` as the hidden `customer_id`.
                let removed: HashSet<_> = other_cases.filter(|key| !declared.names.contains(key)).collect();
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

/// The arguments that a model may be shown.
pub(crate) fn without_hidden_arguments(permit: &Permit, arguments: &RawJson) -> RawJson {
    let hidden =
        permit.hops().iter().flat_map(|hop| &hop.entry().arguments).filter(|(_, argument)| argument.is_hidden());
    hidden.fold(arguments.clone(), |json, (name, _)| json.with(name, None))
}
