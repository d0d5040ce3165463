//! The intermediate form of a translation: a schema is a list of alternatives, and a value must match one of them.

use toolway_gateway::mcp::RawJson;

use super::{
    Keywords,
    keywords::{self, JsonType},
    tree::NodeId,
};

pub(super) struct Alternative {
    pub(super) form: Form,
    /// The description of the union branch that this alternative came from.
    pub(super) description: Option<String>,
}

pub(super) enum Form {
    /// Values of one JSON type, or of any type if it is `None`, with the keywords that constrain them.
    Inline(Option<JsonType>, Keywords),
    /// An object: the name of its component, and the input schemas that the component is built from.
    Object(String, Vec<NodeId>),
    /// One string or integer, and the input schema whose `enum` or `const` lists it.
    Literal(RawJson, NodeId),
}

impl From<Form> for Alternative {
    fn from(form: Form) -> Self {
        Self { form, description: None }
    }
}

impl Alternative {
    /// Whether `value` certainly matches this alternative, and so is safe to use as a default. Generated clients send
    /// defaults without being asked, and some fail on an invalid one.
    pub(super) fn accepts(&self, value: &RawJson) -> bool {
        let kind = JsonType::of(value);
        match &self.form {
            Form::Object(..) => false,
            // Generators look up an enum's default by its escaped text, so the default must need no escaping.
            Form::Literal(literal, _) => literal == value && value.as_bytes().iter().all(|it| is_unescaped(*it)),
            Form::Inline(own, members) => {
                let is_simple = !matches!(kind, JsonType::Object | JsonType::Array) || value.as_bytes() == "[]";
                let satisfies_all =
                    members.iter().all(|(keyword, bound)| satisfies(value, keyword, bound) == Some(true));
                own.is_none_or(|own| own.includes(kind)) && is_simple && satisfies_all
            }
        }
    }
}

fn is_unescaped(byte: u8) -> bool {
    byte.is_ascii() && !byte.is_ascii_control() && byte != b'\\'
}

/// Whether `value` satisfies the constraint `keyword: bound`. Returns `None` if that cannot be decided here.
fn satisfies(value: &RawJson, keyword: &str, bound: &RawJson) -> Option<bool> {
    let number = keywords::number(value);
    let bound_number = keywords::number(bound);
    let length = || value.read::<String>().ok().map(|text| text.chars().count() as f64);
    Some(match keyword {
        "minimum" => number? >= bound_number?,
        "maximum" => number? <= bound_number?,
        "exclusiveMinimum" => number? > bound_number?,
        "exclusiveMaximum" => number? < bound_number?,
        "minLength" => length()? >= bound_number?,
        "maxLength" => length()? <= bound_number?,
        "minItems" => bound_number? == 0.0,
        "const" => value == bound,
        "format" => number.is_some(),
        "items" | "prefixItems" | "maxItems" | "uniqueItems" => true,
        _ => return None,
    })
}
