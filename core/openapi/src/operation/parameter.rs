//! Reads an operation's parameters, other than its body.

use std::fmt;

use http::HeaderName;
use indexmap::IndexMap;
use toolway_mcp::RawJson;

use super::{Reader, Source, tool::InputSchema};
use crate::{
    document::{Defect, Document, Object},
    media::{self, MediaKind},
    routes::Template,
    security::Location,
};

const MAX_PARAMETERS: usize = 1000;
/// OpenAPI says to ignore the first three as parameters. The others belong to the connection, or would make the request
/// another operation's.
const RESERVED_HEADERS: &str = "accept content-type authorization accept-encoding connection content-encoding \
    content-length cookie expect host keep-alive proxy-authorization te trailer transfer-encoding upgrade \
    x-http-method x-http-method-override x-method-override x-original-url x-rewrite-url";

pub(crate) struct Parameter {
    pub(crate) location: Location,
    pub(crate) name: String,
    /// The tool's argument. It differs from `name` if two parameters have the same.
    pub(crate) argument: String,
    pub(crate) style: Style,
    pub(crate) is_integer: bool,
}

/// How a value is written as text.
#[derive(Clone, Copy)]
pub(crate) struct Style {
    pub(crate) kind: StyleKind,
    pub(crate) explode: bool,
    /// What separates the items of a list that is not exploded.
    pub(crate) delimiter: char,
    pub(crate) allow_reserved: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StyleKind {
    /// `simple` in a path or a header, and `form` elsewhere.
    Plain,
    Label,
    Matrix,
    DeepObject,
    /// The whole value as JSON.
    Json,
}

impl Style {
    pub(crate) const FORM: Self = Self { kind: StyleKind::Plain, explode: true, delimiter: ',', allow_reserved: false };

    /// Reads `style` and `explode`, from a parameter or from the `encoding` of a form's field.
    pub(super) fn read(object: &Object, location: Location) -> Result<Self, Defect> {
        let is_pair = matches!(location, Location::Query | Location::Cookie);
        let name = object.text("style").unwrap_or_else(|| if is_pair { "form" } else { "simple" }.into());
        let (kind, delimiter) = match name.as_str() {
            "form" | "simple" | "cookie" => (StyleKind::Plain, ','),
            "spaceDelimited" => (StyleKind::Plain, ' '),
            "pipeDelimited" => (StyleKind::Plain, '|'),
            "label" if location == Location::Path => (StyleKind::Label, ','),
            "matrix" if location == Location::Path => (StyleKind::Matrix, ','),
            "deepObject" if location == Location::Query => (StyleKind::DeepObject, ','),
            _ => return Err(Defect(format!("the style `{name:.50}` is not one for the {}", location.as_str()))),
        };
        let explode = object.flag("explode").unwrap_or(matches!(name.as_str(), "form" | "cookie"));
        Ok(Self { kind, explode, delimiter, allow_reserved: object.is_set("allowReserved") })
    }

    pub(super) fn of_swagger(parameter: &Object) -> Self {
        let format = parameter.text("collectionFormat").unwrap_or_default();
        let delimiter = match format.as_str() {
            "ssv" => ' ',
            "tsv" => '\t',
            "pipes" => '|',
            _ => ',',
        };
        Self { explode: format == "multi", delimiter, ..Self::FORM }
    }
}

/// Part of an operation's digest, so the text must not change.
impl fmt::Display for Style {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let kind = match self.kind {
            StyleKind::Plain => "plain",
            StyleKind::Label => "label",
            StyleKind::Matrix => "matrix",
            StyleKind::DeepObject => "deep",
            StyleKind::Json => "json",
        };
        write!(formatter, "{kind}{}{}", if self.explode { "*" } else { "" }, self.delimiter)
    }
}

/// A parameter as the description has it.
pub(super) struct Declared {
    /// The value of `in`.
    pub(super) place: String,
    pub(super) name: String,
    pub(super) object: Object,
    /// The parameter itself, which in Swagger 2.0 is also its schema.
    pub(super) json: RawJson,
}

impl Source {
    /// The parameters of an operation and of its path. Those of the operation win.
    pub(super) fn declared_parameters(&self, document: &Document) -> Result<Vec<Declared>, Defect> {
        let mut declared = IndexMap::new();
        for owner in [&*self.path_item, &self.object] {
            for json in document.items(owner.get("parameters"))? {
                let object = document.resolved(&json)?;
                let (Some(place), Some(name)) = (object.text("in"), object.text("name")) else {
                    return Err(Defect::new("one of its parameters lacks `name` or `in`"));
                };
                let place =
                    if place.eq_ignore_ascii_case("formData") { "formData".into() } else { place.to_lowercase() };
                let key = (place.clone(), if place == "header" { name.to_lowercase() } else { name.clone() });
                declared.insert(key, Declared { place, name, object, json });
            }
        }
        if declared.len() > MAX_PARAMETERS {
            return Err(Defect(format!("it has more than {MAX_PARAMETERS} parameters")));
        }
        Ok(declared.into_values().collect())
    }
}

impl Reader<'_> {
    pub(super) fn parameters(
        &mut self,
        declared: &[Declared],
        path: &Template,
        input: &mut InputSchema,
    ) -> Result<Vec<Parameter>, Defect> {
        let mut parameters: Vec<Parameter> = Vec::new();
        for variable in &path.variables {
            if parameters.iter().any(|known| known.name == *variable) {
                continue;
            }
            let undeclared;
            let parameter = match declared.iter().find(|it| it.place == "path" && it.name == *variable) {
                Some(parameter) => parameter,
                None => {
                    let json = RawJson::empty_object().with("type", Some(RawJson::of("string")));
                    undeclared =
                        Declared { place: "path".into(), name: variable.clone(), object: Object::default(), json };
                    &undeclared
                }
            };
            parameters.push(self.parameter(parameter, Location::Path, input)?);
        }

        let mut others = Vec::new();
        for parameter in declared.iter().filter(|it| !matches!(it.place.as_str(), "path" | "body" | "formData")) {
            let Declared { place, name, .. } = parameter;
            let unknown = || Defect(format!("the parameter `{name:.100}` is in `{place:.50}`, which is not supported"));
            others.push((Location::parse(place).ok_or_else(unknown)?, parameter));
        }
        others.sort_by_key(|(location, _)| *location);
        for (location, parameter) in others {
            if self.is_argument(location, &parameter.name)? {
                parameters.push(self.parameter(parameter, location, input)?);
            }
        }
        input.names.forget_refused_members(&parameters);
        Ok(parameters)
    }

    fn is_argument(&self, location: Location, name: &str) -> Result<bool, Defect> {
        if location == Location::Header {
            let invalid = |_| Defect(format!("`{name:.100}` is not a valid name for a header"));
            let header = HeaderName::try_from(name).map_err(invalid)?.as_str().replace('_', "-");
            if RESERVED_HEADERS.split(' ').any(|reserved| reserved == header) {
                return Ok(false);
            }
        }
        Ok(!self.credential.is_some_and(|credential| self.schemes.is_credentials(credential, location, name)))
    }

    fn parameter(
        &mut self,
        parameter: &Declared,
        location: Location,
        input: &mut InputSchema,
    ) -> Result<Parameter, Defect> {
        let object = &parameter.object;
        let (style, schema) = if let Some((media_type, content)) = self.document.object(object.get("content"))?.0.pop()
        {
            let is_json = media::parse(&media_type).is_some_and(|it| MediaKind::of(&it) == MediaKind::Json);
            let kind = if is_json { StyleKind::Json } else { StyleKind::Plain };
            (Style { kind, explode: false, ..Style::FORM }, content.get("schema"))
        } else {
            let style =
                if self.document.is_swagger { Style::of_swagger(object) } else { Style::read(object, location)? };
            (style, Some(object.get("schema").unwrap_or(&parameter.json).clone()))
        };
        let translated = super::tool::described(self.schemas.translate(schema.as_slice())?, object.text("description"));
        let is_integer = is_integer(&translated.json);
        let is_required = location == Location::Path || object.is_set("required");
        let argument = input.add(&parameter.name, location.as_str(), translated, is_required);
        if matches!(location, Location::Query | Location::Cookie) && style.explode && style.kind == StyleKind::Plain {
            input.names.add_spread(&argument, self.document, schema.as_slice())?;
        }
        Ok(Parameter { location, name: parameter.name.clone(), argument, style, is_integer })
    }
}

/// Whether the only numbers that a translated schema allows, alone or in a list, are integers.
fn is_integer(schema: &RawJson) -> bool {
    let [items, alternatives] = schema.get_all(["items", "anyOf"]);
    let all = [schema.clone()].into_iter().chain(items).chain(alternatives.iter().flat_map(RawJson::items));
    let types: String = all.filter_map(|it| Some(it.get("type")?.to_string())).collect();
    types.contains("integer") && !types.contains("number")
}
