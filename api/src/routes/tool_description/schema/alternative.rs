//! One of the forms that a value may have. A restated schema is a list of them.

use toolway_gateway::mcp::RawJson;

use super::{
    Members,
    keywords::{self, Kind},
    source::Id,
};

pub(super) struct Alternative {
    pub(super) form: Form,
    /// What its branch of a union says of it.
    pub(super) description: Option<String>,
}

pub(super) enum Form {
    /// Values of one kind, or of any, under constraints.
    Inline(Option<Kind>, Members),
    /// A component, and the schemas that it is made from.
    Object(String, Vec<Id>),
    /// One string or integer, and the schema that lists it.
    Literal(RawJson, Id),
}

impl From<Form> for Alternative {
    fn from(form: Form) -> Self {
        Self { form, description: None }
    }
}

impl Alternative {
    /// Whether `value` surely fits. Generated clients send a default of their own accord, or fail on one that is wrong.
    pub(super) fn admits(&self, value: &RawJson) -> bool {
        let kind = Kind::of(value);
        match &self.form {
            Form::Object(..) => false,
            // A generator looks an enum's default up by its escaped text.
            Form::Literal(literal, _) => literal == value && value.as_bytes().iter().all(|it| is_unescaped(*it)),
            Form::Inline(own, members) => {
                let is_simple = !matches!(kind, Kind::Object | Kind::Array) || value.as_bytes() == "[]";
                let meets_all = members.iter().all(|(keyword, bound)| meets(value, keyword, bound) == Some(true));
                own.is_none_or(|own| own.includes(kind)) && is_simple && meets_all
            }
        }
    }
}

fn is_unescaped(byte: u8) -> bool {
    byte.is_ascii() && !byte.is_ascii_control() && byte != b'\\'
}

/// `None` where that is not known.
fn meets(value: &RawJson, keyword: &str, bound: &RawJson) -> Option<bool> {
    let (number, bound_number) = (keywords::number(value), keywords::number(bound));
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
