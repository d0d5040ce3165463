//! Writes the MCP definition of an operation's tool.

use http::Method;
use indexmap::IndexMap;
use toolway_mcp::RawJson;

use super::{ArgumentNames, Source, names::REQUEST_KEY};
use crate::{
    document::Defect,
    schema::{Schemas, Translated},
};

const MAX_DESCRIPTION_CHARS: usize = 8000;
const MAX_TITLE_CHARS: usize = 200;
/// A larger schema could not be validated against.
const MAX_DEFINITION_BYTES: usize = 1024 * 1024;

/// A tool's arguments, as they are collected.
#[derive(Default)]
pub(super) struct InputSchema {
    properties: IndexMap<String, RawJson>,
    required: Vec<String>,
    /// The schema of the arguments that are not listed. Without one, they are refused.
    others: Option<RawJson>,
    uses: Vec<usize>,
    pub(super) names: ArgumentNames,
}

impl InputSchema {
    /// Adds an argument and returns its name. If `name` is taken, `place` is put before it.
    pub(super) fn add(&mut self, name: &str, place: &str, schema: Translated, is_required: bool) -> String {
        let mut argument = name.to_owned();
        while self.properties.contains_key(&argument) {
            argument = format!("{place}_{argument}");
        }
        self.names.add(&argument, name, place);
        if is_required {
            self.required.push(argument.clone());
        }
        self.uses.extend(schema.uses);
        self.properties.insert(argument.clone(), schema.json);
        argument
    }

    /// Allows arguments that are not listed.
    pub(super) fn open(&mut self, others: Translated) {
        let others = described(others, Some("Any other argument is a member of the request's body.".into()));
        self.uses.extend(others.uses);
        self.others = Some(others.json);
    }

    fn finish(self, schemas: &mut Schemas, room_for_definitions: usize) -> Result<RawJson, Defect> {
        let members = [
            ("type", Some(RawJson::of("object"))),
            ("properties", Some(self.properties.into_iter().collect())),
            ("required", (!self.required.is_empty()).then(|| RawJson::of(&self.required))),
            ("additionalProperties", Some(self.others.unwrap_or_else(|| RawJson::of(&false)))),
            ("$defs", schemas.definitions_for(self.uses, room_for_definitions)?),
        ];
        Ok(object_of(members))
    }
}

fn object_of<const N: usize>(members: [(&str, Option<RawJson>); N]) -> RawJson {
    members.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

/// Replaces the schema's description, if there is a new one.
pub(super) fn described(mut schema: Translated, description: Option<String>) -> Translated {
    if let Some(text) = description.as_deref().map(str::trim).filter(|text| !text.is_empty()) {
        schema.json = schema.json.with("description", Some(RawJson::of(text)));
    }
    schema
}

pub(super) fn definition(
    name: &str,
    source: &Source,
    digest: &str,
    input: InputSchema,
    schemas: &mut Schemas,
    room_for_definitions: usize,
) -> Result<RawJson, Defect> {
    let text = |key| {
        let found = source.object.text(key).or_else(|| source.path_item.text(key))?;
        Some(found.trim().to_owned()).filter(|text| !text.is_empty())
    };
    let route = format!("{} {}", source.method, source.path);
    let summary = text("summary");
    let details = text("description");

    let is_repeated = |summary: &String| details.as_ref().is_some_and(|details| details.starts_with(summary));
    let warning = source.object.is_set("deprecated").then(|| "Deprecated.".to_owned());
    let paragraphs: Vec<_> =
        [warning, summary.clone().filter(|it| !is_repeated(it)), details].into_iter().flatten().collect();
    let description = if paragraphs.is_empty() { route.clone() } else { paragraphs.join("\n\n") };

    // With the route and the digest in its definition, a pin notices when a name comes to mean another request.
    let [plain, spread] = input.names.to_meta();
    let meta = object_of([
        ("toolway/operation", Some(RawJson::of(&route))),
        (REQUEST_KEY, Some(RawJson::of(digest))),
        plain,
        spread,
    ]);
    let definition = object_of([
        ("name", Some(RawJson::of(name))),
        ("title", summary.map(|summary| RawJson::of(&format!("{summary:.MAX_TITLE_CHARS$}")))),
        ("description", Some(RawJson::of(&format!("{description:.MAX_DESCRIPTION_CHARS$}")))),
        ("inputSchema", Some(input.finish(schemas, room_for_definitions)?)),
        ("annotations", Some(annotations(&source.method))),
        ("_meta", Some(meta)),
    ]);
    if definition.as_bytes().len() > MAX_DEFINITION_BYTES {
        return Err(Defect::new("its arguments' schema is larger than 1 MiB"));
    }
    Ok(definition)
}

/// A POST can do anything, so it has no `destructiveHint`, and MCP's default of `true` applies.
fn annotations(method: &Method) -> RawJson {
    let is_read_only = method.is_safe() || method == "QUERY";
    let is_destructive = (method != Method::POST).then_some(!is_read_only);
    object_of([
        ("readOnlyHint", Some(RawJson::of(&is_read_only))),
        ("destructiveHint", is_destructive.map(|it| RawJson::of(&it))),
        ("idempotentHint", Some(RawJson::of(&(is_read_only || method.is_idempotent())))),
    ])
}
