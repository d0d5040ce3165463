//! Properties that hold for any input. Each returns whether its input was well-formed.

use std::{collections::HashSet, sync::LazyLock};

use http::header::{CONTENT_TYPE, COOKIE};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use toolway_mcp::{Arguments, RawJson, Schema};
use url::Url;

use crate::{Api, Credential, CredentialScope, ReadOptions, parse};

const TOKEN: &str = "the-token";

fn options() -> ReadOptions {
    let location: Url = "https://shop.example/openapi.json".parse().expect("a URL");
    ReadOptions { credential: Some(CredentialScope::new(location.origin())), location: Some(location), base: None }
}

fn credential() -> Credential {
    Credential { token: Some(TOKEN.into()), ..Credential::default() }
}

/// Any description gives tools with distinct, valid names and valid schemas, whose requests stay at the credential's
/// origin. A tab in the input stands for a line break, so that YAML fits on one line.
pub async fn descriptions(input: &[u8]) -> bool {
    let input: Vec<_> = input.iter().map(|byte| if *byte == b'\t' { b'\n' } else { *byte }).collect();
    let Ok(api) = parse(&input).and_then(|json| Api::read(&json, &options())) else { return false };

    let mut names = HashSet::new();
    for operation in &api.operations {
        let name = operation.name();
        let is_valid = |character: char| character.is_ascii_alphanumeric() || "_-.".contains(character);
        assert!(names.insert(name) && (1..=128).contains(&name.len()) && name.chars().all(is_valid), "{name}");

        let definition: Value = operation.definition().read().expect("any parser can read a definition");
        let properties = definition["inputSchema"]["properties"].as_object().expect("there are properties");
        assert!(properties.values().all(Value::is_object));
        if let Err(error) = Schema::compile_strictly(RawJson::of(&definition["inputSchema"])).await {
            assert!(error.to_string().contains("too complex"), "{error}");
        }

        let arguments: RawJson = properties.keys().map(|name| (name, RawJson::of("aGk="))).collect();
        let arguments = Arguments::of(Some(arguments)).expect("the arguments have distinct names");
        if let Ok(request) = operation.request(&arguments, &credential()) {
            assert_eq!(request.url.origin().ascii_serialization(), "https://shop.example");
            assert!(request.url.path().starts_with(operation.base.path().trim_end_matches('/')));
            assert!(!request.headers.contains_key("host") && request.url.fragment().is_none());
        }
    }
    !api.operations.is_empty()
}

/// One operation for each kind of body, each with a parameter of every style.
static ALL_STYLES: LazyLock<Api> = LazyLock::new(|| {
    let parameter = |name: &str, place: &str, style: &str, explode: bool| json!({"name": name, "in": place, "style": style, "explode": explode, "allowReserved": name == "reserved"});
    let parameters = [
        parameter("id", "path", "simple", false),
        parameter("part", "path", "matrix", true),
        parameter("owner", "query", "form", false),
        parameter("reserved", "query", "form", false),
        parameter("exploded", "query", "form", true),
        parameter("piped", "query", "pipeDelimited", false),
        parameter("deep", "query", "deepObject", true),
        parameter("note", "header", "simple", true),
        parameter("crumb", "cookie", "form", true),
    ];
    let schema = json!({"properties": {"text": {}, "spread": {}, "file": {"format": "binary"}}});
    let operation = |media_type: &str| {
        let media = json!({"schema": schema, "encoding": {"spread": {"explode": true}}});
        json!({"requestBody": {"content": {media_type: media}}})
    };
    let item = json!({"parameters": parameters, "put": operation("application/json"),
        "post": operation("application/x-www-form-urlencoded"), "patch": operation("multipart/form-data")});
    let description = json!({"openapi": "3.1.0", "paths": {"/items/{id}/parts/{part}": item},
        "components": {"securitySchemes": {"key": {"type": "apiKey", "in": "query", "name": "key"}}}});
    Api::read(&RawJson::of(&description), &options()).expect("the description is valid")
});

/// Any arguments are refused, or give a request in which each is only itself. Other parsers than ours read it back.
pub fn requests(input: &[u8]) -> bool {
    let Ok(arguments) = Arguments::parse(input.to_vec()) else { return false };
    let given = |name: &str| arguments.as_json().get(name);
    let text_of = |name: &str| given(name).and_then(|value| Some(value.text()?.into_owned()));
    let values_of = |encoded: &[u8], name: &str| -> Vec<String> {
        let pairs = form_urlencoded::parse(encoded).filter(|(key, _)| key.eq_ignore_ascii_case(name));
        pairs.map(|(_, value)| value.into_owned()).collect()
    };
    let assert_arrives = |encoded: &[u8], name: &str| match text_of(name) {
        Some(text) => assert_eq!(values_of(encoded, name), [text]),
        None => assert!(given(name).is_some() || values_of(encoded, name).is_empty(), "{name}"),
    };

    let requests: Vec<_> = ALL_STYLES.operations.iter().flat_map(|it| it.request(&arguments, &credential())).collect();
    for request in &requests {
        let segments: Vec<_> = request.url.as_str().split('?').next().unwrap_or_default().split('/').collect();
        let ["https:", "", "shop.example", "items", id, "parts", _] = segments[..] else { panic!("{}", request.url) };
        assert!(text_of("id").is_none_or(|text| percent_decode_str(id).decode_utf8_lossy() == text));

        let query = request.url.query().unwrap_or_default().as_bytes();
        assert_eq!((values_of(query, "key"), request.url.fragment()), (vec![TOKEN.to_owned()], None));
        ["owner", "reserved"].into_iter().for_each(|name| assert_arrives(query, name));

        let own_headers = ["accept", "content-type", "content-length", "cookie", "note"];
        assert!(request.headers.keys().all(|name| own_headers.contains(&name.as_str())));
        if text_of("crumb").is_some() {
            assert!(!request.headers[COOKIE].as_bytes().contains(&b';'));
        }

        let media_type = request.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        if media_type.ends_with("json") {
            assert_eq!(RawJson::parse(request.body.clone()).expect("it is JSON").get("text"), given("text"));
        } else if media_type.ends_with("urlencoded") {
            assert_arrives(&request.body, "text");
            assert!(values_of(&request.body, "owner").is_empty());
        } else if let Some((_, boundary)) = media_type.split_once("boundary=") {
            let body = String::from_utf8_lossy(&request.body);
            let heads = body.split(boundary).filter_map(|part| Some(part.split_once("\r\n\r\n")?.0));
            assert!(
                heads.into_iter().all(|head| head.matches("\r\n").count() <= 2 && !head.contains("; name=\"owner\""))
            );
        }
    }
    !requests.is_empty()
}
