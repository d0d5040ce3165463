//! Writes a request's body.

use bytes::Bytes;
use mime::Mime;
use sha2::{Digest, Sha256};
use toolway_mcp::{RawJson, Violation};

use super::{
    file::File,
    is_foreign, is_within, own_pairs,
    style::{self, Pair, Problem, is_list, is_null},
    violation,
};
use crate::{
    media::{self, MediaKind},
    operation::{Body, BodyShape, Field, Members, Parameter, Style, StyleKind},
};

/// A body's media type and its bytes.
pub(super) type Content = (String, Bytes);

/// One member of an object body.
struct Member<'a> {
    argument: &'a str,
    name: &'a str,
    field: Option<&'a Field>,
    value: &'a RawJson,
}

/// The arguments that are not parameters, and what is known of those that are.
pub(super) struct Given<'a> {
    pub(super) arguments: &'a [(String, RawJson)],
    /// The parameters that have a value, each with it.
    pub(super) parameters: &'a [(&'a Parameter, RawJson)],
    /// The names of all parameters, and of the credential.
    pub(super) reserved: &'a [&'a str],
}

impl<'a> Given<'a> {
    /// The name of a member that the description does not list. `body_id` is `id`, if there is such a parameter.
    fn name_of(&self, argument: &str, value: &RawJson) -> Result<Option<&'a str>, Problem> {
        let name = argument.strip_prefix("body_");
        match self.parameters.iter().find(|(parameter, _)| Some(&*parameter.name) == name) {
            Some((parameter, own)) if style::text(own) == style::text(value) => Ok(Some(&parameter.name)),
            None if !name.is_some_and(|name| self.reserved.contains(&name)) => Ok(None),
            _ => Err("the body does not list it, so it can only repeat the value of the parameter of that name"),
        }
    }
}

pub(super) fn write(body: Option<&Body>, given: &Given) -> Result<Option<Content>, Violation> {
    let arguments = given.arguments;
    let whole = match body.map(|body| (body, &body.shape)) {
        Some((body, BodyShape::Members(members))) => return write_members(body, members, given),
        Some((_, BodyShape::Whole(argument))) => Some(argument),
        None => None,
    };
    if let Some((unknown, _)) = arguments.iter().find(|(name, _)| Some(name) != whole) {
        return Err(violation(unknown, "the operation has no such argument"));
    }
    let (Some(body), Some((argument, value))) = (body, arguments.first()) else { return Ok(None) };
    if is_null(value) && !(body.kind == MediaKind::Json && body.is_required) {
        return Ok(None);
    }
    write_whole(body, value).map(Some).map_err(|problem| violation(argument, problem))
}

fn write_whole(body: &Body, value: &RawJson) -> Result<Content, Problem> {
    Ok(match body.kind {
        MediaKind::Json => (body.media_type.to_string(), value.as_bytes().clone()),
        MediaKind::Binary => {
            let file = File::read(value)?;
            // A service goes by a body's type to decide how to parse it, so a file cannot choose one that is not described.
            let is_offered = |own: &Mime| {
                body.file_types.iter().any(|it| {
                    it.essence_str() == own.essence_str() || (media::is_range(it) && it.type_() == own.type_())
                })
            };
            let is_own = media::is_range(&body.media_type) || file.media_type.as_ref().is_some_and(is_offered);
            (if is_own { type_of_file(None, &file) } else { body.media_type.to_string() }, file.bytes.into())
        }
        _ => {
            let text = style::text(value)?;
            let charset = if text.is_ascii() { "" } else { "; charset=utf-8" };
            (format!("{}{charset}", body.media_type.essence_str()), text.into())
        }
    })
}

/// The file's own type, or else the one that the description names.
fn type_of_file(declared: Option<&Mime>, file: &File) -> String {
    let declared = declared.filter(|it| !media::is_range(it));
    file.media_type.as_ref().or(declared).unwrap_or(&mime::APPLICATION_OCTET_STREAM).to_string()
}

fn write_members(body: &Body, declared: &Members, given: &Given) -> Result<Option<Content>, Violation> {
    let Given { arguments, reserved, .. } = *given;
    // Frameworks merge a body with the query, and many ignore case. So a name that the description does not list must
    // not resemble one that it does.
    let is_declared = |name: &str| {
        let fields = declared.fields.values().map(|field| &field.name).chain(&declared.read_only);
        fields.map(String::as_str).chain(reserved.iter().copied()).any(|known| is_within(name, known))
    };
    let mut members = Vec::new();
    for (argument, value) in arguments {
        let field = declared.fields.get(argument);
        let name = match field {
            Some(field) => &field.name,
            None if declared.read_only.contains(argument) => {
                return Err(violation(argument, "it is read-only, so it cannot be sent"));
            }
            None if !declared.is_open || is_declared(argument) => {
                return Err(violation(argument, "the operation has no such argument"));
            }
            None => given.name_of(argument, value).map_err(|problem| violation(argument, problem))?.unwrap_or(argument),
        };
        members.push(Member { argument, name, field, value });
    }
    if members.is_empty() && !body.is_required {
        return Ok(None);
    }
    let is_given = |argument: &String| members.iter().any(|member| member.argument == argument);
    if let Some((missing, _)) =
        declared.fields.iter().find(|(argument, field)| field.is_required && !is_given(argument))
    {
        return Err(violation(missing, "it is missing, and the body needs it"));
    }

    if body.kind == MediaKind::Json {
        let object: RawJson = members.iter().map(|member| (member.name, member.value.clone())).collect();
        return Ok(Some((body.media_type.to_string(), object.as_bytes().clone())));
    }
    let mut pairs = Vec::new();
    let mut parts = Vec::new();
    for member in members.iter().filter(|member| !is_null(member.value)) {
        let is_foreign = |name: &str| {
            let fields = declared.fields.values().map(|field| field.name.as_str());
            is_foreign(name, member.name, fields.chain(reserved.iter().copied()))
        };
        let added = if body.kind == MediaKind::Form {
            form_pairs(member).and_then(|new| own_pairs(new, is_foreign)).map(|new| pairs.extend(new))
        } else {
            add_parts(member, is_foreign, &mut parts)
        };
        added.map_err(|problem| violation(member.argument, problem))?;
    }
    Ok(Some(match body.kind {
        MediaKind::Form => (body.media_type.to_string(), style::written(&pairs, "&").into()),
        _ => multipart(&parts),
    }))
}

/// The items of a list, or else the value alone.
fn each_item(value: &RawJson) -> Vec<RawJson> {
    if is_list(value) { value.items() } else { vec![value.clone()] }
}

fn wants_json(field: Option<&Field>) -> bool {
    field.and_then(|field| field.media_type.as_ref()).is_some_and(|it| MediaKind::of(it) == MediaKind::Json)
}

fn form_pairs(member: &Member) -> Result<Vec<Pair>, Problem> {
    let style = match member.field.and_then(|field| field.style) {
        Some(style) => style,
        None if member.value.is_object() || wants_json(member.field) => Style { kind: StyleKind::Json, ..Style::FORM },
        None => Style::FORM,
    };
    style::in_query(member.name, member.value, style)
}

struct Part {
    name: String,
    file_name: Option<String>,
    media_type: Option<String>,
    bytes: Vec<u8>,
}

fn add_parts(member: &Member, is_foreign: impl Fn(&str) -> bool, parts: &mut Vec<Part>) -> Result<(), Problem> {
    let name = member.name;
    let declared_type = member.field.and_then(|field| field.media_type.as_ref());
    let text_part = |name: &str, text: String, media_type: Option<&Mime>| Part {
        name: name.to_owned(),
        file_name: None,
        media_type: media_type.filter(|it| !media::is_range(it)).map(Mime::to_string),
        bytes: text.into_bytes(),
    };

    if member.field.is_some_and(|field| field.is_file) {
        for value in each_item(member.value) {
            let file = File::read(&value)?;
            let media_type = Some(type_of_file(declared_type, &file));
            let file_name = Some(file.name.unwrap_or_else(|| name.to_owned()));
            parts.push(Part { name: name.to_owned(), file_name, media_type, bytes: file.bytes });
        }
    } else if let Some(style) = member.field.and_then(|field| field.style) {
        let pairs = own_pairs(style::pairs(name, member.value, style, &str::to_owned)?, is_foreign)?;
        parts.extend(pairs.into_iter().map(|(name, text)| text_part(&name, text, None)));
    } else if wants_json(member.field) {
        parts.push(text_part(name, member.value.to_string(), declared_type));
    } else {
        for value in each_item(member.value) {
            let is_structured = value.is_object() || is_list(&value);
            let media_type = if is_structured { Some(&mime::APPLICATION_JSON) } else { declared_type };
            parts.push(text_part(name, style::text(&value)?, media_type));
        }
    }
    Ok(())
}

/// Writes `multipart/form-data` as browsers do. The boundary is a hash of the parts, so no part can contain it.
fn multipart(parts: &[Part]) -> Content {
    let quoted = |text: &str| {
        let escaped = text.replace('"', "%22").replace('\r', "%0D").replace('\n', "%0A").replace('\\', "%5C");
        format!("\"{escaped}\"")
    };
    let head = |part: &Part| {
        let file_name = part.file_name.as_ref().map(|name| format!("; filename={}", quoted(name))).unwrap_or_default();
        let media_type = part.media_type.as_ref().map(|it| format!("Content-Type: {it}\r\n")).unwrap_or_default();
        format!("Content-Disposition: form-data; name={}{file_name}\r\n{media_type}\r\n", quoted(&part.name))
    };
    let hash = parts.iter().fold(Sha256::new(), |hash, part| hash.chain_update(head(part)).chain_update(&part.bytes));
    let boundary = hex::encode(&hash.finalize()[..20]);

    let mut body = Vec::new();
    for part in parts {
        body.extend(format!("--{boundary}\r\n{}", head(part)).as_bytes());
        body.extend(&part.bytes);
        body.extend(b"\r\n");
    }
    body.extend(format!("--{boundary}--\r\n").as_bytes());
    (format!("multipart/form-data; boundary={boundary}"), body.into())
}
