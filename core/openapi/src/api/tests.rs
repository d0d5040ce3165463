use serde_json::{Value, json};

use super::*;
use crate::parse;

const HOME: &str = "https://shop.example/docs/openapi.json";

fn fetched() -> ReadOptions {
    ReadOptions { location: HOME.parse().ok(), ..ReadOptions::default() }
}

fn with_credential() -> ReadOptions {
    ReadOptions { credential: Some(CredentialScope::new(HOME.parse::<Url>().unwrap().origin())), ..fetched() }
}

fn read_with(description: &Value, options: &ReadOptions) -> Result<Api, ReadError> {
    let mut description = description.clone();
    if description.get("swagger").is_none() {
        description["openapi"] = "3.0.3".into();
    }
    description.as_object_mut().unwrap().entry("paths").or_insert(json!({}));
    Api::read(&RawJson::of(&description), options)
}

fn read(description: Value) -> Api {
    read_with(&description, &fetched()).unwrap()
}

fn json_body(schema: Value) -> Value {
    json!({"requestBody": {"required": true, "content": {"application/json": {"schema": schema}}}})
}

fn reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn input_of(operation: &Operation) -> Value {
    operation.definition().field("inputSchema").unwrap()
}

/// The input schema of an operation with this JSON body.
fn input(body: Value, schemas: Value) -> Value {
    let api = read(json!({"paths": {"/a": {"post": json_body(body)}}, "components": {"schemas": schemas}}));
    assert!(api.skipped.is_empty(), "{:?}", api.skipped);
    input_of(&api.operations[0])
}

/// The translation of a schema that is a member of a body.
fn member(schema: Value, schemas: Value) -> Value {
    input(json!({"properties": {"it": schema}}), schemas)["properties"]["it"].take()
}

fn problem(text: impl AsRef<[u8]>) -> String {
    parse(text.as_ref()).and_then(|json| Api::read(&json, &fetched())).err().unwrap().to_string()
}

#[test]
fn a_broken_file_gets_its_line_and_column() {
    assert!(problem("{\n  \"openapi\": \"3.1.0\",\n  \"paths\": {,}\n}").contains("line 3 column 13"));
    assert!(problem("openapi: 3.1.0\npaths:\n  /a: [1\n  /b: {}\n").contains("line 4"));
    assert!(problem("openapi: 3.1.0\ninfo:\n\ttitle: x\n").contains("line 3"));
    assert!(problem("openapi: 3.1.0\na:\n  b:\n    c: *missing\n").ends_with("at line 4, column 8"));
    assert!(problem("openapi: 3.1.0\n---\npaths: {}\n").contains("a second document begins at line"));
    assert!(problem(b"openapi: 3.1.0\ninfo: caf\xe9\n").contains("not UTF-8 at line 2 column 10"));
}

#[test]
fn what_is_no_description_is_named() {
    assert!(problem("<!DOCTYPE html>").contains("web page"));
    assert!(problem(r#"{"detail": "Not Found"}"#).contains("no `openapi` or `swagger`"));
    assert!(problem("swagger: '1.2'\npaths: {}").contains("version 1.2"));
    assert!(problem(" \n").contains("empty"));
    assert!(problem("openapi: 3.1.0\nPaths: {}").contains("no object `paths`"));
}

#[test]
fn yaml_as_people_save_it_reads_as_its_json_does() {
    let yaml = "# Comment\n---\nswagger: 2.0\nx-common: &common\n  in: query\n  type: string\npaths:\n  /a:\n    get:\n      \
        parameters:\n        - <<: *common\n          name: no\n          enum: [no, 010, 1, true, 2024-01-01]\n      \
        responses:\n        200:\n          description: ok\n";
    let utf16: Vec<_> = format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [yaml.into(), format!("\u{feff}{}", yaml.replace('\n', "\r\n")).into(), utf16] {
        let api = Api::read(&parse(&bytes).unwrap(), &fetched()).unwrap();
        let expected = json!({"no": {"type": "string", "enum": ["no", "010", "1", "true", "2024-01-01"]}});
        assert_eq!(input_of(&api.operations[0])["properties"], expected);
    }
}

#[test]
fn yaml_aliases_cannot_grow_without_bound() {
    let levels = (1..12).map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(9)));
    assert!(problem(format!("openapi: 3.1.0\na0: &a0 [lol]\n{}", levels.collect::<String>())).contains("YAML"));
}

#[test]
fn the_base_url_comes_from_the_servers_or_from_where_the_description_is() {
    let base = |description| read(description).base.to_string();
    let variables = json!({"region": {"default": "eu"}, "port": {"default": 8443}, "v": {"enum": ["v2", "v1"]}});
    let with_variables = json!({"url": "https://{region}.shop.example:{port}/{v}", "variables": variables});
    assert_eq!(base(json!({"servers": [with_variables]})), "https://eu.shop.example:8443/v2");
    assert_eq!(base(json!({"servers": [{"url": "/api"}]})), "https://shop.example/api");
    assert_eq!(base(json!({"servers": [{"url": "./v1"}]})), "https://shop.example/docs/v1");
    assert_eq!(base(json!({"servers": []})), "https://shop.example/");
    assert_eq!(base(json!({"servers": [{"url": "http://localhost"}, {"url": "/v3"}]})), "https://shop.example/v3");
    assert_eq!(base(json!({"swagger": "2.0", "basePath": "/v2"})), "https://shop.example/v2");
    assert_eq!(
        base(json!({"swagger": "2.0", "host": "b.example", "schemes": ["http", "https"]})),
        "https://b.example/"
    );
}

#[test]
fn a_given_base_url_makes_the_descriptions_own_irrelevant() {
    let options = ReadOptions { base: "https://shop.example/v9?key=1".parse().ok(), ..with_credential() };
    let api = read_with(&json!({"servers": [{"url": "https://{customer}.example"}]}), &options).unwrap();
    assert_eq!(api.base.as_str(), "https://shop.example/v9");
}

#[test]
fn a_description_cannot_lead_a_credential_to_another_origin() {
    for url in ["https://evil.example", "//evil.example", "http://shop.example", "https://shop.example:444"] {
        let error = read_with(&json!({"servers": [{"url": url}]}), &with_credential()).err().unwrap();
        assert!(matches!(error, ReadError::ForeignOrigin(_)), "{url}");

        let own = json!([{"url": url}]);
        let paths = json!({"/a": {"get": {"servers": own}}, "/b": {"servers": own, "get": {}}, "/c": {"get": {}}});
        let api = read_with(&json!({"paths": paths}), &with_credential()).unwrap();
        assert_eq!((api.operations.len(), api.skipped.len()), (1, 2), "{url}");
    }
}

#[test]
fn an_operation_that_cannot_be_offered_costs_only_itself() {
    let api = read(json!({"paths": {
        "/good": {"get": {}, "trace": {}, "put": 7},
        "/external": {"post": json_body(json!({"$ref": "pets.yaml#/Pet"}))},
        "/dangling": {"post": json_body(json!({"properties": {"a": {"items": reference("Gone")}}}))},
        "/{open": {"get": {}},
        "/../up": {"get": {}},
        "/moved": {"$ref": "other.yaml"},
        "/circle": {"get": {"parameters": [{"$ref": "#/paths/~1circle/get/parameters/0"}]}},
        "/answers": {"get": {"responses": {"200": {"$ref": "other.yaml"}}}},
    }}));
    assert_eq!(api.operations.iter().map(|it| it.name()).collect::<Vec<_>>(), ["get_good", "get_answers"]);
    let reason = |operation: &str| &api.skipped.iter().find(|it| it.operation == operation).unwrap().reason;
    for (operation, words) in [
        ("TRACE /good", "credential"),
        ("PUT /good", "not an object"),
        ("POST /external", "another file, `pets.yaml#/Pet`"),
        ("POST /dangling", "`#/components/schemas/Gone`"),
        ("GET /{open", "braces"),
        ("GET /../up", "`..`"),
        ("/moved", "another file"),
        ("GET /circle", "circle"),
    ] {
        assert!(reason(operation).contains(words), "{}", reason(operation));
    }
}

#[test]
fn a_recursive_schema_goes_into_defs_and_a_small_one_is_copied() {
    let node =
        json!({"type": "object", "properties": {"kind": reference("Kind"), "children": {"items": reference("Node")}}});
    let input = input(reference("Node"), json!({"Node": node, "Kind": {"type": "string"}}));
    let properties = json!({"kind": {"type": "string"}, "children": {"items": {"$ref": "#/$defs/Node"}}});
    assert_eq!((&input["properties"], &input["$defs"]["Node"]["properties"]), (&properties, &properties));
}

#[test]
fn all_of_is_merged_and_read_only_members_are_left_out() {
    let schemas = json!({
        "Id": {"type": "integer", "readOnly": true},
        "Base": {"properties": {"id": reference("Id"), "name": {"type": "string"}}, "additionalProperties": false},
        "Pet": {"allOf": [reference("Base"), {"required": ["id", "name"], "properties": {"name": {"maxLength": 9}}}]},
    });
    let expected = json!({"properties": {"name": {"type": "string", "maxLength": 9}}, "required": ["name"], "additionalProperties": false});
    assert_eq!(member(reference("Pet"), schemas.clone()), expected);
    assert_eq!(input(reference("Pet"), schemas)["required"], json!(["name"]));
}

#[test]
fn a_child_does_not_inherit_the_list_of_its_parents_children() {
    let pet = json!({"oneOf": [reference("Cat")], "discriminator": {"propertyName": "kind"}, "required": ["kind"]});
    let cat = json!({"allOf": [reference("Pet"), {"required": ["lives"]}]});
    let expected = json!({"required": ["kind"], "anyOf": [{"required": ["kind", "lives"]}]});
    assert_eq!(member(reference("Pet"), json!({"Pet": pet, "Cat": cat})), expected);
}

#[test]
fn the_dialects_of_openapi_become_json_schema() {
    let schemas = json!({"Name": {"type": "string"}});
    for (source, expected) in [
        (
            json!({"type": "string", "nullable": true, "enum": ["a"]}),
            json!({"type": ["string", "null"], "enum": ["a", null]}),
        ),
        (
            json!({"allOf": [reference("Name")], "x-nullable": true}),
            json!({"anyOf": [{"type": "string"}, {"type": "null"}]}),
        ),
        (json!({"minimum": 1, "exclusiveMinimum": true, "exclusiveMaximum": false}), json!({"exclusiveMinimum": 1})),
        (
            json!({"type": "string", "format": "int-or-string"}),
            json!({"type": ["string", "integer"], "format": "int-or-string"}),
        ),
        (json!({"type": "integer", "enum": ["1", 2]}), json!({"type": "integer", "enum": [1, 2]})),
        (json!({"type": "string", "enum": [1.1], "default": {"$ref": "#/a"}}), json!({"type": "string"})),
        (json!({"type": "any", "required": true, "pattern": "(", "maxLength": "9", "xml": {}}), json!({})),
    ] {
        assert_eq!(member(source, schemas.clone()), expected);
    }
}

#[test]
fn a_limit_keeps_its_digits_unless_clients_could_not_read_it() {
    let text = r#"{"swagger": "2.0", "paths": {"/a": {"get": {"parameters": [
        {"name": "n", "in": "query", "minimum": 0.10, "maximum": 1.79769313486232E+308}]}}}}"#;
    let api = Api::read(&parse(text.as_bytes()).unwrap(), &fetched()).unwrap();
    assert!(api.operations[0].definition().as_str().contains(r#""n":{"minimum":0.10}"#));
}

#[test]
fn references_that_double_at_each_level_give_a_small_tool() {
    let level =
        |n: usize| json!({"properties": {"a": reference(&(n + 1).to_string()), "b": reference(&(n + 1).to_string())}});
    let schemas: serde_json::Map<_, _> =
        (0..5000).map(|n| (n.to_string(), level(n))).chain([("5000".into(), json!({}))]).collect();
    assert!(input(reference("0"), schemas.into()).to_string().len() < 2 * MAX_DEFS_BYTES);
}

#[test]
fn only_one_kind_of_object_is_spread_over_arguments() {
    let arguments =
        |body| input(body, json!({}))["properties"].as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    let object = json!({"type": "object", "properties": {"a": {}, "b": {}}});
    assert_eq!(arguments(json!({"anyOf": [object, {"type": "null"}]})), ["a", "b"]);
    assert_eq!(arguments(json!({"properties": {"a": {}}, "anyOf": [{"required": ["a"]}, {}]})), ["a"]);
    assert_eq!(arguments(json!({"oneOf": [object, {"properties": {"c": {}}}]})), ["body"]);
    assert_eq!(arguments(json!({"type": "array", "items": object})), ["body"]);
}

#[test]
fn the_method_gives_the_annotations() {
    let api = read(json!({"paths": {"/a": {"get": {}, "post": {}, "put": {}, "patch": {}, "delete": {}}}}));
    let hints = |operation: &Arc<Operation>| {
        let annotations: Value = operation.definition().field("annotations").unwrap();
        ["readOnlyHint", "destructiveHint", "idempotentHint"].map(|hint| annotations[hint].as_bool())
    };
    let (yes, no) = (Some(true), Some(false));
    let expected = [[yes, no, yes], [no, None, no], [no, yes, yes], [no, yes, no], [no, yes, yes]];
    assert_eq!(api.operations.iter().map(hints).collect::<Vec<_>>(), expected);
}

#[test]
fn oauth_endpoints_and_the_scopes_in_use_come_from_the_schemes() {
    let flow = json!({"authorizationUrl": "https://id.example/in", "tokenUrl": "token", "scopes": {"unused": ""}});
    let paths = json!({"/a": {"get": {"security": [{"o": ["read"]}, {"o": ["admin"]}]}, "put": {"security": [{"o": ["write"]}]}}});
    let schemes = json!({"o": {"type": "oauth2", "flows": {"authorizationCode": flow}}});
    let mut in_swagger = flow.clone();
    in_swagger["type"] = "oauth2".into();
    in_swagger["flow"] = "accessCode".into();
    for description in [
        json!({"servers": [{"url": "/v1"}], "paths": paths, "components": {"securitySchemes": schemes}}),
        json!({"swagger": "2.0", "basePath": "/v1", "paths": paths, "securityDefinitions": {"o": in_swagger}}),
    ] {
        let oauth = read(description).oauth;
        assert_eq!(oauth.login.unwrap().token_url.as_str(), "https://shop.example/v1/token");
        assert_eq!((oauth.scopes, oauth.client_credentials.is_none()), (vec!["read".into(), "write".into()], true));
    }
}

#[test]
fn a_path_that_is_listed_twice_loses_no_operation_unnoticed() {
    let yaml = "openapi: 3.1.0\npaths:\n  /a: {GET: {}, put: {}}\n  /a: {post: {}, put: {}}\n---\n";
    let json = r#"{"openapi": "3.1.0", "paths": {"/a": {"GET": {}, "put": {}}, "/a": {"post": {}, "put": {}}}}"#;
    for text in [yaml, json] {
        let api = Api::read(&parse(text.as_bytes()).unwrap(), &fetched()).unwrap();
        assert_eq!(api.operations.iter().map(|it| it.name()).collect::<Vec<_>>(), ["get_a", "put_a", "post_a"]);
        assert!(api.skipped[0].operation == "PUT /a" && api.skipped[0].reason.contains("twice"));
    }
}

#[test]
fn a_given_base_url_also_replaces_the_servers_that_every_operation_repeats() {
    let options = ReadOptions { base: "http://localhost:1/v9".parse().ok(), ..ReadOptions::default() };
    let at = |url: &str| json!({"servers": [{"url": url}], "get": {}});
    let paths =
        json!({"/a": at("https://api.example"), "/b": at("http://api.example/b"), "/c": at("https://up.example")});
    let api = read_with(&json!({"paths": paths}), &options).unwrap();
    let bases: Vec<_> = api.operations.iter().map(|it| it.base.as_str()).collect();
    assert_eq!((bases, api.skipped.len()), (vec!["http://localhost:1/v9", "http://localhost:1/b"], 1));
}

#[test]
fn the_digest_changes_with_where_a_call_goes_and_not_with_its_words() {
    let digest = |server: &str, parameter: Value, key_place: &str| {
        let operation = json!({"parameters": [parameter], "security": [{"key": []}]});
        let components = json!({"securitySchemes": {"key": {"type": "apiKey", "in": key_place, "name": "key"}}});
        let description =
            json!({"servers": [{"url": server}], "paths": {"/a": {"get": operation}}, "components": components});
        read(description).operations[0].digest().clone()
    };
    let query = json!({"name": "x", "in": "query"});
    let usual = digest("/v1", query.clone(), "header");
    assert_eq!(usual, digest("/v1/", json!({"name": "x", "in": "Query", "description": "New."}), "header"));
    for changed in [
        digest("/v2", query.clone(), "header"),
        digest("/v1", query, "query"),
        digest("/v1", json!({"name": "x", "in": "header"}), "header"),
        digest("/v1", json!({"name": "x", "in": "query", "explode": false}), "header"),
    ] {
        assert_ne!(changed, usual);
    }
}
