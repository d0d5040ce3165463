//! Reads an operation's request body, and decides which arguments it is made of.

use indexmap::IndexMap;
use mime::Mime;
use serde_json::json;
use toolway_mcp::RawJson;

use super::{
    Reader, Source, Style,
    parameter::Declared,
    tool::{InputSchema, described},
};
use crate::{
    document::{Defect, Object},
    media::{self, MediaKind},
    schema::{Merged, Translated},
    security::Location,
};

const FILE_ADVICE: &str = "The file's bytes in base64, or a URL such as data:image/png;name=cat.png;base64,iVBOR…";
const MAX_FILE_TYPES: usize = 50;
const DEPENDENT_NOTE: &str = "Required if any other member of the body is given.";

pub(crate) struct Body {
    pub(crate) media_type: Mime,
    pub(crate) kind: MediaKind,
    /// For a file: the types that the operation takes. The file's own is sent if it is among them.
    pub(crate) file_types: Vec<Mime>,
    pub(crate) is_required: bool,
    pub(crate) shape: BodyShape,
}

pub(crate) enum BodyShape {
    /// Each member of an object is an argument.
    Members(Members),
    /// The whole body is the argument with this name.
    Whole(String),
}

#[derive(Default)]
pub(crate) struct Members {
    /// By the name of their argument.
    pub(crate) fields: IndexMap<String, Field>,
    /// Whether arguments that the tool does not list are members too.
    pub(crate) is_open: bool,
    /// The members that occur only in responses.
    pub(crate) read_only: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Field {
    pub(crate) name: String,
    pub(crate) is_required: bool,
    /// In a multipart body: whether it is a file, or a list of files.
    pub(crate) is_file: bool,
    /// In a form: its style. Without one, a list is repeated and an object is written as JSON.
    pub(crate) style: Option<Style>,
    pub(crate) media_type: Option<Mime>,
}

/// A body as the description has it, in the one media type that will be sent.
struct Chosen {
    media_type: Mime,
    /// All media types that the operation takes.
    offered: Vec<String>,
    schema: Vec<RawJson>,
    encodings: Object,
    is_required: bool,
    description: Option<String>,
}

impl Reader<'_> {
    pub(super) fn body(
        &mut self,
        source: &Source,
        declared: &[Declared],
        input: &mut InputSchema,
    ) -> Result<Option<Body>, Defect> {
        let document = self.document;
        let consumes = document.texts(source.object.get("consumes").or(document.root.get("consumes")))?;
        let form_fields: Vec<_> = declared.iter().filter(|it| it.place == "formData").collect();
        if !form_fields.is_empty() {
            return self.swagger_form(&form_fields, &consumes, input).map(Some);
        }

        let chosen = match declared.iter().find(|it| it.place == "body") {
            Some(Declared { object, .. }) => Chosen {
                media_type: best(consumes.iter()).map_or(mime::APPLICATION_JSON, |(_, media_type)| media_type),
                offered: consumes,
                schema: object.get("schema").cloned().into_iter().collect(),
                encodings: Object::default(),
                is_required: object.is_set("required"),
                description: object.text("description"),
            },
            None => {
                let body = document.resolved(source.object.get("requestBody"))?;
                let content = document.object(body.get("content"))?;
                if content.0.is_empty() {
                    return Ok(None);
                }
                let unreadable = || Defect::new("its body has no media type that can be read");
                let for_files = self.multipart_with_files(&content)?;
                let (key, media_type) = for_files.or_else(|| best(content.0.keys())).ok_or_else(unreadable)?;
                let media = document.resolved(content.get(key))?;
                Chosen {
                    media_type,
                    offered: content.0.keys().cloned().collect(),
                    schema: media.get("schema").cloned().into_iter().collect(),
                    encodings: document.object(media.get("encoding"))?,
                    is_required: body.is_set("required"),
                    description: body.text("description"),
                }
            }
        };
        self.chosen_body(chosen, input).map(Some)
    }

    /// Frameworks list JSON beside multipart even for a body with a file, which only multipart can carry.
    fn multipart_with_files<'a>(&self, content: &'a Object) -> Result<Option<(&'a String, Mime)>, Defect> {
        let is_multipart =
            |key: &&String| media::parse(key).is_some_and(|it| MediaKind::of(&it) == MediaKind::Multipart);
        let Some((key, media_type)) = best(content.0.keys().filter(is_multipart)) else { return Ok(None) };
        let media = self.document.resolved(content.get(key))?;
        for parts in Merged::without_null(self.document, media.get("schema").cloned().as_slice())?.properties.values() {
            if self.files(parts)?.is_some() {
                return Ok(Some((key, media_type)));
            }
        }
        Ok(None)
    }

    fn chosen_body(&mut self, chosen: Chosen, input: &mut InputSchema) -> Result<Body, Defect> {
        let mut schema = Merged::without_null(self.document, &chosen.schema)?;
        let (kind, media_type) = match MediaKind::of(&chosen.media_type) {
            MediaKind::Any if schema.is_file() => (MediaKind::Binary, mime::APPLICATION_OCTET_STREAM),
            MediaKind::Any => (MediaKind::Json, mime::APPLICATION_JSON),
            MediaKind::Json if media::is_range(&chosen.media_type) => (MediaKind::Json, mime::APPLICATION_JSON),
            MediaKind::Text if media::is_range(&chosen.media_type) => (MediaKind::Text, mime::TEXT_PLAIN),
            MediaKind::Binary if chosen.media_type.type_() == mime::MULTIPART => {
                return Err(Defect(format!(
                    "its body is `{}`, which is not supported",
                    chosen.media_type.essence_str()
                )));
            }
            MediaKind::Binary if schema.has_type("string") && !schema.is_file() => {
                (MediaKind::Text, chosen.media_type.clone())
            }
            kind => (kind, chosen.media_type.clone()),
        };

        // A multipart body that is described as a file gives its part no name. `file` is the usual one.
        if kind == MediaKind::Multipart && self.files(&chosen.schema)?.is_some() {
            let properties = [("file".to_owned(), chosen.schema.clone())].into();
            schema = Merged { properties, required: ["file".to_owned()].into(), ..Merged::default() };
        }
        let whole = match kind {
            MediaKind::Form | MediaKind::Multipart
                if !schema.types().is_empty() && !schema.has_type("object") && schema.properties.is_empty() =>
            {
                return Err(Defect::new("its body is a form, but its schema is not an object with the form's fields"));
            }
            MediaKind::Form | MediaKind::Multipart => None,
            MediaKind::Binary => Some(file_schema(chosen.description.clone())),
            MediaKind::Text => {
                let description = format!("The body, as {}.", media_type.essence_str());
                let text = Translated::of(RawJson::of(&json!({"type": "string", "description": description})));
                Some(described(text, chosen.description.as_ref().map(|own| format!("{own}\n\n{description}"))))
            }
            _ if self.is_plain_object(&schema)? => None,
            _ => Some(described(self.schemas.translate(&chosen.schema)?, chosen.description.clone())),
        };
        let shape = match whole {
            Some(whole) => {
                let argument = input.add("body", "request", whole, chosen.is_required);
                if kind == MediaKind::Json {
                    input.names.add_spread(&argument, self.document, &chosen.schema)?;
                }
                BodyShape::Whole(argument)
            }
            None => BodyShape::Members(self.members(schema, kind, &chosen, input)?),
        };
        let offered = chosen.offered.iter().flat_map(|list| list.split(',')).filter_map(media::parse);
        let file_types =
            offered.filter(|it| kind == MediaKind::Binary && MediaKind::of(it) == kind).take(MAX_FILE_TYPES).collect();
        Ok(Body { media_type, kind, file_types, is_required: chosen.is_required, shape })
    }

    /// Whether a schema is one kind of object. Its alternatives may only say which of its members are needed.
    fn is_plain_object(&self, schema: &Merged) -> Result<bool, Defect> {
        let types = schema.types();
        let is_object = if types.is_empty() { !schema.properties.is_empty() } else { schema.has_type("object") };
        for branch in schema.alternatives.iter().flatten() {
            let branch = Merged::of(self.document, std::slice::from_ref(branch))?;
            if branch.properties.keys().any(|name| !schema.properties.contains_key(name))
                || schema.properties.is_empty()
            {
                return Ok(false);
            }
        }
        Ok(is_object && types.iter().all(|name| name == "object" || name == "null"))
    }

    fn members(
        &mut self,
        mut schema: Merged,
        kind: MediaKind,
        chosen: &Chosen,
        input: &mut InputSchema,
    ) -> Result<Members, Defect> {
        // A form cannot be one argument, so it takes the fields of all its alternatives.
        for branch in std::mem::take(&mut schema.alternatives).concat() {
            for (name, parts) in Merged::of(self.document, &[branch])?.properties {
                schema.properties.entry(name).or_insert(parts);
            }
        }
        let others = schema.keywords.get("additionalProperties");
        let is_open = others.map_or(schema.properties.is_empty(), |others| others.as_bytes() != "false")
            || schema.keywords.has("patternProperties");
        if is_open {
            input.open(self.schemas.translate(others.filter(|it| it.is_object()).cloned().as_slice())?);
        }
        for name in &schema.required {
            schema.properties.entry(name.clone()).or_default();
        }

        let mut members = Members { is_open, ..Members::default() };
        for (name, parts) in &schema.properties {
            let encoding = self.document.object(chosen.encodings.get(name))?;
            let has_style = encoding.has("style") || encoding.has("explode") || encoding.has("allowReserved");
            let field = Field {
                name: name.clone(),
                is_required: schema.required.contains(name),
                is_file: false,
                style: has_style.then(|| Style::read(&encoding, Location::Query)).transpose()?,
                media_type: encoding.text("contentType").and_then(|text| media::parse(&text)),
            };
            self.add_field(&mut members, field, parts, (kind, chosen.is_required), input)?;
        }
        Ok(members)
    }

    fn swagger_form(
        &mut self,
        fields: &[&Declared],
        consumes: &[String],
        input: &mut InputSchema,
    ) -> Result<Body, Defect> {
        let takes = |kind| consumes.iter().filter_map(|text| media::parse(text)).any(|it| MediaKind::of(&it) == kind);
        let has_file = fields.iter().any(|field| field.object.text("type").is_some_and(|name| name == "file"));
        let (kind, media_type) = if has_file || (takes(MediaKind::Multipart) && !takes(MediaKind::Form)) {
            (MediaKind::Multipart, mime::MULTIPART_FORM_DATA)
        } else {
            (MediaKind::Form, mime::APPLICATION_WWW_FORM_URLENCODED)
        };

        let is_required = fields.iter().any(|field| field.object.is_set("required"));
        let mut members = Members::default();
        for Declared { name, object, json, .. } in fields {
            let style = Some(Style::of_swagger(object));
            let field = Field { name: name.clone(), is_required: object.is_set("required"), style, ..Field::default() };
            self.add_field(&mut members, field, std::slice::from_ref(json), (kind, is_required), input)?;
        }
        Ok(Body { media_type, kind, file_types: Vec::new(), is_required, shape: BodyShape::Members(members) })
    }

    fn add_field(
        &mut self,
        members: &mut Members,
        mut field: Field,
        parts: &[RawJson],
        (kind, is_body_required): (MediaKind, bool),
        input: &mut InputSchema,
    ) -> Result<(), Defect> {
        let Some(mut schema) = self.schemas.property(parts, 0)? else {
            members.read_only.push(field.name);
            return Ok(());
        };
        if kind == MediaKind::Multipart
            && let Some(files) = self.files(parts)?
        {
            field.is_file = true;
            schema = files;
        }
        if field.is_required && !is_body_required {
            let own = schema.json.field::<String>("description").unwrap_or_default();
            schema = described(schema, Some(format!("{own}\n\n{DEPENDENT_NOTE}")));
        }
        let argument = input.add(&field.name, "body", schema, field.is_required && is_body_required);
        members.fields.insert(argument, field);
        Ok(())
    }

    /// The argument's schema, if the field is a file or a list of files.
    fn files(&self, parts: &[RawJson]) -> Result<Option<Translated>, Defect> {
        let schema = Merged::without_null(self.document, parts)?;
        let file = file_schema(schema.keywords.text("description"));
        if Merged::without_null(self.document, schema.keywords.get("items").cloned().as_slice())?.is_file() {
            return Ok(Some(Translated::of(RawJson::of(&json!({"type": "array", "items": file.json})))));
        }
        Ok(schema.is_file().then_some(file))
    }
}

/// The media type to send, with its spelling in the description. Of two patch formats, the merge patch is the simpler.
fn best<'a>(offered: impl Iterator<Item = &'a String>) -> Option<(&'a String, Mime)> {
    let parsed = offered.filter_map(|text| Some((text, media::parse(text)?)));
    parsed.min_by_key(|(_, it)| (MediaKind::of(it), it.suffix().is_some(), it.subtype() != "merge-patch"))
}

fn file_schema(description: Option<String>) -> Translated {
    let description = format!("{}\n\n{FILE_ADVICE}", description.unwrap_or_default());
    Translated::of(RawJson::of(
        &json!({"type": "string", "contentEncoding": "base64", "description": description.trim()}),
    ))
}
