//! Compiles a list of tools into an OpenAPI description, from which users generate typed clients.
//!
//! - Every tool gets an operation, or the whole compilation fails.
//! - One tool's schemas never affect another tool's operation, and no URL that they refer to is fetched.
//!
//! This file writes the operations, and `schema` translates the tools' JSON Schemas. Nothing here handles HTTP.

mod names;
#[cfg(feature = "fuzzing")]
pub mod properties;
mod schema;

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use toolway_gateway::{Code, Error, catalog::Tool, mcp::RawJson};

use self::schema::{Components, truncate};
use crate::component::{nested_name, reference};

const MAX_BYTES: usize = 64 * 1024 * 1024;
/// Limits the work for all tools together. A unit is about one byte read or written, and a typical tool takes a few
/// thousand.
const MAX_WORK: usize = 320 * 1024 * 1024;
const ABOUT: &str = "This document describes each tool that one caller may call as an operation. See `/openapi.json` \
    for streamed and asynchronous calls, and for how to answer the actions of a 409 `action_required`.";

/// The parts that are the same for every tool. They are copied from the REST API's `call_tool` operation, so that the
/// two descriptions cannot disagree.
struct CallTemplate {
    call: Value,
    parameters: Map<String, Value>,
    schemas: Map<String, Value>,
}

impl CallTemplate {
    fn new(api: &Value) -> Self {
        let mut call = api["paths"]["/v1/servers/{server}/tools/{tool}"]["post"].clone();
        // Streaming and `Prefer` are left out. They would make each result a union that every user had to take apart.
        call["responses"]["200"]["content"] = json!({"application/json": {"schema": reference("ToolResult")}});
        let parameters = call["parameters"].as_array().into_iter().flatten();
        let headers = parameters.filter(|it| it["in"] == "header" && it["name"] != "Prefer");
        let parameters = headers.filter_map(|it| Some((it["name"].as_str()?.to_owned(), it.clone()))).collect();

        let mut schemas = Map::new();
        for status in ["200", "default"] {
            copy_referenced(&call["responses"][status], &api["components"]["schemas"], &mut schemas);
        }
        Self { call, parameters, schemas }
    }
}

/// Copies every component that `part` refers to, directly or indirectly, from `from` into `to`.
fn copy_referenced(part: &Value, from: &Value, to: &mut Map<String, Value>) {
    if let Some(name) = part["$ref"].as_str().and_then(|target| target.rsplit('/').next())
        && to.insert(name.to_owned(), from[name].clone()).is_none()
    {
        copy_referenced(&from[name], from, to);
    }
    let members = part.as_object().into_iter().flat_map(Map::values);
    members.chain(part.as_array().into_iter().flatten()).for_each(|inner| copy_referenced(inner, from, to));
}

/// Builds the OpenAPI description of `tools`. `api` is the description of the REST API, which supplies the parts that
/// all operations share.
pub(crate) fn compile(api: &Value, tools: &[Tool]) -> Result<RawJson, Error> {
    let template = CallTemplate::new(api);
    let mut components = Components::new(&template.schemas);
    let ids = names::operation_ids(&tools.iter().map(|tool| tool.alias.as_str()).collect::<Vec<_>>());

    let mut paths = Vec::new();
    let mut path_bytes = 0;
    // The work, server and alias of the most expensive tool so far, which an error names.
    let mut costliest = (0, "", "");
    for (tool, id) in tools.iter().zip(ids) {
        let work_before = components.work();
        let item: RawJson = [("post", operation(tool, &id, &template, &mut components))].into_iter().collect();
        let path = path(tool);
        path_bytes += path.len() + item.as_bytes().len();
        paths.push((path, item));
        costliest = costliest.max((components.work() - work_before, &tool.server, &tool.alias));

        let (_, server, alias) = costliest;
        let over_limit = |what| too_large(&format!("the tools {what}, above all `{alias}` of server `{server}`"));
        if path_bytes + components.bytes() > MAX_BYTES {
            return Err(over_limit("take more than 64 MiB"));
        }
        if components.work() > MAX_WORK {
            return Err(over_limit("are too complex"));
        }
    }

    let components = [
        ("schemas", components.into_schemas()),
        ("parameters", RawJson::of(&template.parameters)),
        ("responses", RawJson::of(&json!({"Problem": template.call["responses"]["default"]}))),
        ("securitySchemes", RawJson::of(&api["components"]["securitySchemes"])),
    ];
    let info = json!({"title": "Toolway tools", "description": ABOUT, "version": api["info"]["version"]});
    Ok(RawJson::from_iter([
        ("openapi", RawJson::of(&api["openapi"])),
        ("info", RawJson::of(&info)),
        ("paths", paths.into_iter().collect()),
        ("components", components.into_iter().collect()),
    ]))
}

/// The error for tools that exceed a limit of the description.
pub(crate) fn too_large(cause: &str) -> Error {
    let advice = "name fewer servers in `servers`, or use a key with `allowed_tools`";
    Error::new(Code::ResultTooLarge, format!("one description cannot hold it all: {cause}; {advice}"))
}

fn path(tool: &Tool) -> String {
    let segment = match tool.name.as_str() {
        "." | ".." => tool.name.replace('.', "%2E"),
        name => form_urlencoded::byte_serialize(name.as_bytes()).collect::<String>().replace('+', "%20"),
    };
    format!("/v1/servers/{}/tools/{segment}", tool.server)
}

fn operation(tool: &Tool, id: &str, template: &CallTemplate, components: &mut Components) -> RawJson {
    let definition: HashMap<_, _> = tool.definition.members().into_iter().collect();
    let field = |name: &str| definition.get(name).filter(|value| value.as_bytes() != "null");
    let text = |name| field(name)?.read::<String>().ok();
    let title = text("title").or_else(|| field("annotations")?.field("title"));
    let type_name = nested_name("", id);

    let arguments = components.arguments(field("inputSchema"), &format!("{type_name}Input"));
    let body = [("required", RawJson::of(&arguments.are_required)), ("content", json_content(arguments.schema))];
    let result = match field("outputSchema") {
        Some(schema) => typed_result(schema, &type_name, template, components),
        None => RawJson::of(&reference("ToolResult")),
    };
    let success = RawJson::of(&template.call["responses"]["200"]);
    let responses = [
        ("200", with_member(&success, "content", &json_content(result))),
        ("default", RawJson::of(&json!({"$ref": "#/components/responses/Problem"}))),
    ];
    let parameter = |name| json!({"$ref": format!("#/components/parameters/{name}")});

    let mut members = vec![
        ("operationId", RawJson::of(id)),
        ("tags", RawJson::of(&[&tool.server])),
        ("summary", RawJson::of(&truncate(title.as_ref().unwrap_or(&tool.name)))),
    ];
    members.extend(text("description").map(|it| ("description", RawJson::of(&truncate(&it)))));
    members.extend([
        ("parameters", RawJson::of(&template.parameters.keys().map(parameter).collect::<Vec<_>>())),
        ("requestBody", body.into_iter().collect()),
        ("responses", responses.into_iter().collect()),
        ("security", RawJson::of(&template.call["security"])),
    ]);
    members.into_iter().collect()
}

/// Adds a copy of `ToolResult` whose `structuredContent` has the tool's output schema, and returns a reference to it.
fn typed_result(output: &RawJson, type_name: &str, template: &CallTemplate, components: &mut Components) -> RawJson {
    let output = components.output(output, &format!("{type_name}Output"));
    let untyped = &template.schemas["ToolResult"];
    let properties = with_member(&RawJson::of(&untyped["properties"]), "structuredContent", &output);
    components.add(&format!("{type_name}Result"), with_member(&RawJson::of(untyped), "properties", &properties))
}

fn json_content(schema: RawJson) -> RawJson {
    RawJson::from_iter([("application/json", RawJson::from_iter([("schema", schema)]))])
}

/// Returns a copy of `object` in which the existing member `key` has this value.
fn with_member(object: &RawJson, key: &str, value: &RawJson) -> RawJson {
    let replace = |(name, old): (String, RawJson)| if name == key { (name, value.clone()) } else { (name, old) };
    object.members().into_iter().map(replace).collect()
}
