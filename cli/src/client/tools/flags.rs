//! Derives command-line flags from the properties of a tool's input schema.

use std::collections::{HashMap, HashSet};

use clap::{Arg, ArgAction, Command};
use serde_json::Value;
use toolway_mcp::RawJson;

use super::shape::{self, Shape};

pub(super) const HELP: &str = "help";
pub(super) const JSON: &str = "json";
pub(super) const NO_VALIDATE: &str = "no-validate";
const MAX_PROPERTIES: usize = 1000;
const MAX_NAME_BYTES: usize = 128;
const MAX_ROOT_REFERENCES: usize = 8;
const MAX_CHOICES_SHOWN: usize = 50;

pub(super) struct Property {
    pub(super) name: String,
    pub(super) shape: Shape,
    /// The flag that takes a scalar value, if the property accepts one.
    pub(super) flag: Option<String>,
    /// The flag that takes the value as JSON. Every property has one.
    pub(super) json_flag: String,
    pub(super) is_required: bool,
    pub(super) default: Option<RawJson>,
    pub(super) help: String,
}

fn can_be_flag(name: &str) -> bool {
    let is_forbidden = |it: char| it == '=' || it.is_whitespace() || it.is_control();
    (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.starts_with('-') && !name.contains(is_forbidden)
}

/// Returns the properties that can be given as flags. If the schema has none, or too many, the tool takes its arguments
/// only through `--json`.
pub(super) fn properties(schema: &RawJson) -> Vec<Property> {
    let root: Value = schema.read().unwrap_or_default();
    let mut chain = std::iter::successors(Some(&root), |it| shape::resolve_ref(&root, it)).take(MAX_ROOT_REFERENCES);
    let Some((object, members)) = chain.find_map(|it| Some((it, it["properties"].as_object()?))) else {
        return Vec::new();
    };
    let members: Vec<_> = members.iter().filter(|(name, _)| can_be_flag(name)).collect();
    if members.len() > MAX_PROPERTIES {
        return Vec::new();
    }

    // Defaults are read from the raw text, so that numbers keep all their digits.
    let raw_properties: HashMap<_, _> = schema.get("properties").iter().flat_map(RawJson::members).collect();
    let required: HashSet<_> = object["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();

    // A property's own name takes precedence over a flag that is derived from another property, such as `NAME-json`.
    let reserved = [HELP, JSON, NO_VALIDATE];
    let mut taken: HashSet<String> = members.iter().map(|(name, _)| name.to_string()).collect();
    taken.extend(reserved.map(String::from));
    let mut unique_flag = |mut flag: String| {
        while !taken.insert(flag.clone()) {
            flag.insert_str(0, "arg-");
        }
        flag
    };

    let property = |(name, member): (&String, &Value)| {
        let (shape, choices) = shape::of(&root, member);
        let own = if reserved.contains(&name.as_str()) { unique_flag(name.clone()) } else { name.clone() };
        let json_flag = unique_flag(format!("{own}-json"));
        let flag = matches!(shape, Shape::One(_) | Shape::Many(_)).then_some(own);

        let is_required = required.contains(name.as_str());
        let default = raw_properties.get(name).and_then(|it| it.get("default"));
        let described = [Some(member), shape::resolve_ref(&root, member)].into_iter().flatten();
        let help = described.filter_map(|it| it["description"].as_str()).next().unwrap_or_default().into();
        Property { name: name.clone(), shape, flag, json_flag, is_required, default, help }.with_help_notes(&choices)
    };
    members.into_iter().map(property).collect()
}

impl Property {
    fn with_help_notes(self, choices: &[&Value]) -> Self {
        let shown = |value: &&Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let more = (choices.len() > MAX_CHOICES_SHOWN).then(|| "…".to_owned());
        let choices: Vec<_> = choices.iter().take(MAX_CHOICES_SHOWN).map(shown).chain(more).collect();
        let notes = [
            Some(self.help.trim().to_owned()).filter(|text| !text.is_empty()),
            (self.is_required && self.default.is_none()).then(|| "[required]".into()),
            (!choices.is_empty()).then(|| format!("[values: {}]", choices.join(", "))),
            self.default.as_ref().map(|default| format!("[default: {}]", default.one_line())),
        ];
        Self { help: notes.into_iter().flatten().collect::<Vec<_>>().join(" "), ..self }
    }

    /// Returns the flag that the help shows for this property.
    pub(super) fn main_flag(&self) -> &str {
        self.flag.as_ref().unwrap_or(&self.json_flag)
    }

    fn arguments(&self) -> impl Iterator<Item = Arg> {
        let (action, help) = match self.shape {
            Shape::Many(_) | Shape::Objects => (ArgAction::Append, format!("{} [repeat for each item]", self.help)),
            Shape::One(_) | Shape::Json => (ArgAction::Set, self.help.clone()),
        };
        let argument = |flag: &String| {
            Arg::new(flag.clone()).long(flag.clone()).action(action.clone()).help(help.trim_start().to_owned())
        };
        let json = argument(&self.json_flag).value_name("JSON").allow_hyphen_values(true);

        let (Some(flag), Shape::One(scalar) | Shape::Many(scalar)) = (&self.flag, self.shape) else {
            return [Some(json), None].into_iter().flatten();
        };
        let plain = argument(flag).value_name(scalar.label()).conflicts_with(self.json_flag.clone());
        let plain = if scalar.is_switch() {
            plain.num_args(0..=1).default_missing_value("true")
        } else {
            plain.allow_hyphen_values(true)
        };
        [Some(plain), Some(json.hide(true))].into_iter().flatten()
    }
}

/// Builds the parser for these properties' flags. No flag is marked as required, because `--json` may supply the
/// property instead.
pub(super) fn command(name: String, properties: &[Property]) -> Command {
    let switch = |flag: &'static str| Arg::new(flag).long(flag).action(ArgAction::SetTrue);
    let json = Arg::new(JSON).long(JSON).value_name("JSON").allow_hyphen_values(true);
    Command::new(name).disable_help_flag(true).args(properties.iter().flat_map(Property::arguments)).args([
        json.help("All arguments, as a JSON object. Any JSON may also be @FILE, or - for stdin"),
        switch(NO_VALIDATE).help("Send the arguments even if they do not fit the input schema"),
        switch(HELP).short('h').help("Print help").action(ArgAction::Help),
    ])
}
