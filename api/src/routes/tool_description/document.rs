//! The description's operations, and what they share with the description of all routes.

use std::{collections::HashMap, sync::LazyLock};

use serde_json::{Map, Value, json};
use toolway_gateway::{Error, catalog::Tool, mcp::RawJson};

use super::{
    names,
    schema::{Components, excerpt},
    too_large,
};
use crate::openapi::{self, nested, reference};

const MAX_BYTES: usize = 64 * 1024 * 1024;
/// In the units of a schema's budget. A usual tool takes some thousands.
const MAX_WORK: usize = 320 * 1024 * 1024;
const ABOUT: &str = "The tools of one caller, each as an operation. `/openapi.json` describes streamed and \
    asynchronous calls, and how to answer the actions of a 409 `action_required`.";

/// The parts that are the same for every tool. They come from the operation `call_tool`, and so cannot differ from it.
struct Shared {
    call: Value,
    parameters: Map<String, Value>,
    schemas: Map<String, Value>,
}

static SHARED: LazyLock<Shared> = LazyLock::new(|| {
    let all = openapi::document();
    let mut call = all["paths"]["/v1/servers/{server}/tools/{tool}"]["post"].clone();
    // With `Prefer` or a stream, a result's type would be a union that every caller had to take apart.
    call["responses"]["200"]["content"] = json!({"application/json": {"schema": reference("ToolResult")}});
    let parameters = call["parameters"].as_array().into_iter().flatten();
    let headers = parameters.filter(|it| it["in"] == "header" && it["name"] != "Prefer");
    let parameters = headers.filter_map(|it| Some((it["name"].as_str()?.to_owned(), it.clone()))).collect();
    let mut schemas = Map::new();
    for status in ["200", "default"] {
        copy_referenced(&call["responses"][status], &all["components"]["schemas"], &mut schemas);
    }
    Shared { call, parameters, schemas }
});

fn copy_referenced(part: &Value, from: &Value, to: &mut Map<String, Value>) {
    if let Some(name) = part["$ref"].as_str().and_then(|target| target.rsplit('/').next())
        && to.insert(name.to_owned(), from[name].clone()).is_none()
    {
        copy_referenced(&from[name], from, to);
    }
    let members = part.as_object().into_iter().flat_map(Map::values);
    members.chain(part.as_array().into_iter().flatten()).for_each(|inner| copy_referenced(inner, from, to));
}

pub(super) fn write(tools: &[Tool]) -> Result<RawJson, Error> {
    let mut components = Components::new(&SHARED.schemas);
    let ids = names::operation_ids(&tools.iter().map(|tool| tool.alias.as_str()).collect::<Vec<_>>());
    let (mut paths, mut path_bytes) = (Vec::new(), 0);
    let mut costliest = (0, "", "");
    for (tool, id) in tools.iter().zip(ids) {
        let work_before = components.work();
        let item: RawJson = [("post", operation(tool, &id, &mut components))].into_iter().collect();
        let path = path(tool);
        path_bytes += path.len() + item.as_bytes().len();
        paths.push((path, item));
        costliest = costliest.max((components.work() - work_before, &tool.server, &tool.alias));
        let excess = if path_bytes + components.bytes() > MAX_BYTES {
            "take more than 64 MiB"
        } else if components.work() > MAX_WORK {
            "are too complex"
        } else {
            continue;
        };
        let (_, server, alias) = costliest;
        return Err(too_large(&format!("the tools {excess}, above all `{alias}` of server `{server}`")));
    }
    let all = openapi::document();
    let components = [
        ("schemas", components.into_schemas()),
        ("parameters", RawJson::of(&SHARED.parameters)),
        ("responses", RawJson::of(&json!({"Problem": SHARED.call["responses"]["default"]}))),
        ("securitySchemes", RawJson::of(&all["components"]["securitySchemes"])),
    ];
    let info = json!({"title": "Toolway tools", "description": ABOUT, "version": all["info"]["version"]});
    Ok(RawJson::from_iter([
        ("openapi", RawJson::of(&all["openapi"])),
        ("info", RawJson::of(&info)),
        ("paths", paths.into_iter().collect()),
        ("components", components.into_iter().collect()),
    ]))
}

fn path(tool: &Tool) -> String {
    let segment = match tool.name.as_str() {
        "." | ".." => tool.name.replace('.', "%2E"),
        name => form_urlencoded::byte_serialize(name.as_bytes()).collect::<String>().replace('+', "%20"),
    };
    format!("/v1/servers/{}/tools/{segment}", tool.server)
}

fn operation(tool: &Tool, id: &str, components: &mut Components) -> RawJson {
    let definition: HashMap<_, _> = tool.definition.members().into_iter().collect();
    let field = |name: &str| definition.get(name).filter(|value| value.as_bytes() != "null");
    let text = |name| field(name)?.read::<String>().ok();
    let title = text("title").or_else(|| field("annotations")?.field("title"));
    let stem = nested("", id);

    let arguments = components.arguments(field("inputSchema"), &format!("{stem}Input"));
    let body = [("required", RawJson::of(&arguments.are_required)), ("content", as_json(arguments.schema))];
    let result = match field("outputSchema") {
        Some(schema) => typed_result(schema, &stem, components),
        None => RawJson::of(&reference("ToolResult")),
    };
    let success = RawJson::of(&SHARED.call["responses"]["200"]);
    let responses = [
        ("200", replaced(&success, "content", &as_json(result))),
        ("default", RawJson::of(&json!({"$ref": "#/components/responses/Problem"}))),
    ];
    let parameter = |name| json!({"$ref": format!("#/components/parameters/{name}")});

    let mut members = vec![
        ("operationId", RawJson::of(id)),
        ("tags", RawJson::of(&[&tool.server])),
        ("summary", RawJson::of(&excerpt(title.as_ref().unwrap_or(&tool.name)))),
    ];
    members.extend(text("description").map(|it| ("description", RawJson::of(&excerpt(&it)))));
    members.extend([
        ("parameters", RawJson::of(&SHARED.parameters.keys().map(parameter).collect::<Vec<_>>())),
        ("requestBody", body.into_iter().collect()),
        ("responses", responses.into_iter().collect()),
        ("security", RawJson::of(&SHARED.call["security"])),
    ]);
    members.into_iter().collect()
}

/// `ToolResult`, with a type for its `structuredContent`.
fn typed_result(output: &RawJson, stem: &str, components: &mut Components) -> RawJson {
    let output = components.output(output, &format!("{stem}Output"));
    let untyped = &SHARED.schemas["ToolResult"];
    let properties = replaced(&RawJson::of(&untyped["properties"]), "structuredContent", &output);
    components.add(&format!("{stem}Result"), replaced(&RawJson::of(untyped), "properties", &properties))
}

fn as_json(schema: RawJson) -> RawJson {
    RawJson::from_iter([("application/json", RawJson::from_iter([("schema", schema)]))])
}

fn replaced(object: &RawJson, key: &str, value: &RawJson) -> RawJson {
    let replace = |(name, old): (String, RawJson)| if name == key { (name, value.clone()) } else { (name, old) };
    object.members().into_iter().map(replace).collect()
}
