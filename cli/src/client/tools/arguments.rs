//! Builds a tool's arguments from its parsed flags, and validates them against its input schema.

use clap::ArgMatches;
use toolway_mcp::{Arguments, RawJson, Schema};

use super::{
    flags::{JSON, NO_VALIDATE, Property},
    shape::Shape,
};
use crate::client::{
    error::{Error, Exit, Result},
    input,
};

pub(super) async fn read(matches: &ArgMatches, properties: &[Property], schema: RawJson) -> Result<Arguments> {
    let all = matches.get_one::<String>(JSON).map(|word| input::object(word)).transpose().map_err(invalid(JSON))?;
    let mut members = all.iter().flat_map(RawJson::members).collect::<Vec<_>>();
    let mut missing = Vec::new();
    for property in properties {
        let is_in_json = members.iter().any(|(name, _)| *name == property.name);
        match (value(matches, property)?, &property.default) {
            (Some(_), _) if is_in_json => return Err(invalid(property.main_flag())("--json gives it too".into())),
            (Some(value), _) => members.push((property.name.clone(), value)),
            (None, _) if is_in_json || !property.is_required => {}
            // Only a required property gets its default here. The server applies the defaults of optional ones.
            (None, Some(default)) => members.push((property.name.clone(), default.clone())),
            (None, None) => missing.push(format!("--{} is required", property.main_flag())),
        }
    }

    let arguments = Arguments::of(Some(members.into_iter().collect()));
    let arguments = arguments.map_err(|error| Exit::Arguments.because(error))?;
    if matches.get_flag(NO_VALIDATE) {
        return Ok(arguments);
    }

    let errors = if missing.is_empty() { violations(&arguments, properties, schema).await } else { missing };
    if errors.is_empty() {
        return Ok(arguments);
    }

    let errors = errors.join("\n  ");
    let advice = format!("See --help. If the schema is wrong, add --{NO_VALIDATE}.");
    Err(Exit::Arguments
        .because(format_args!("the arguments do not fit the tool's input schema:\n  {errors}\n{advice}")))
}

fn invalid(flag: &str) -> impl Fn(String) -> Error {
    move |why| Exit::Arguments.because(format_args!("--{flag}: {why}"))
}

/// Reads one property's value from its flags. Returns `None` if none of them was given.
fn value(matches: &ArgMatches, property: &Property) -> Result<Option<RawJson>> {
    let read = |flag: &str, reader: &dyn Fn(&str) -> Result<RawJson, String>| {
        let words = matches.get_many::<String>(flag).into_iter().flatten();
        words.map(|word| reader(word)).collect::<Result<Vec<_>, _>>().map_err(invalid(flag))
    };

    let mut values = read(&property.json_flag, &input::json)?;
    // A single JSON array or `null` is the whole value of an array property, and not one of its items.
    let is_whole_value = matches!(&values[..], [only] if only.as_str().starts_with(['[', 'n']));
    if let (Some(flag), Shape::One(scalar) | Shape::Many(scalar)) = (&property.flag, property.shape) {
        values.extend(read(flag, &|word| scalar.read(word))?);
    }
    let are_array_items =
        matches!(property.shape, Shape::Many(_) | Shape::Objects) && !is_whole_value && !values.is_empty();
    Ok(if are_array_items { Some(RawJson::of(&values)) } else { values.pop() })
}

/// Validates the arguments, and describes each violation in terms of flags. If the schema does not compile, validation
/// is left to the server.
async fn violations(arguments: &Arguments, properties: &[Property], schema: RawJson) -> Vec<String> {
    let Ok(schema) = Schema::compile(schema).await else { return Vec::new() };
    let describe = |violation: toolway_mcp::Violation| {
        let Some(path) = violation.pointer.strip_prefix('/') else { return violation.detail };
        let (first, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
        let name = first.replace("~1", "/").replace("~0", "~");
        match properties.iter().find(|property| property.name == name) {
            Some(property) if rest.is_empty() => format!("--{}: {}", property.main_flag(), violation.detail),
            Some(property) => format!("--{}, at {rest}: {}", property.main_flag(), violation.detail),
            None => format!("{}: {}", violation.pointer, violation.detail),
        }
    };
    schema.violations(arguments).await.into_iter().map(describe).collect()
}
