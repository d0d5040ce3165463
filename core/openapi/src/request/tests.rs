use serde_json::{Value, json};

use super::*;
use crate::{Api, CredentialScope, ReadOptions};

fn api(paths: Value, mut rest: Value) -> Api {
    let base: Url = "https://shop.example/v1/".parse().unwrap();
    if rest.get("swagger").is_none() {
        rest["openapi"] = "3.1.0".into();
    }
    rest["paths"] = paths;
    let options =
        ReadOptions { credential: Some(CredentialScope::new(base.origin())), base: Some(base), location: None };
    let api = Api::read(&RawJson::of(&rest), &options).unwrap();
    assert!(api.skipped.is_empty(), "{:?}", api.skipped);
    api
}

fn send_with(api: &Api, arguments: impl ToString, credential: &Credential) -> Result<Request, String> {
    let arguments = Arguments::parse(arguments.to_string()).unwrap();
    api.operations[0].request(&arguments, credential).map_err(|it| format!("{} {}", it.pointer, it.detail))
}

fn send(api: &Api, arguments: impl ToString) -> Result<Request, String> {
    send_with(api, arguments, &Credential::default())
}

fn target(request: Result<Request, String>) -> String {
    request.unwrap().url.as_str().strip_prefix("https://shop.example/v1").unwrap().to_owned()
}

fn body(request: Result<Request, String>) -> String {
    String::from_utf8_lossy(&request.unwrap().body).into_owned()
}

#[track_caller]
fn assert_refused(request: Result<Request, String>, words: &str) {
    let problem = request.map(|request| request.url).unwrap_err();
    assert!(problem.contains(words), "{problem}");
}

fn with_parameters(path: &str, parameters: Value) -> Api {
    api(json!({path: {"get": {"parameters": parameters}}}), json!({}))
}

fn with_body(media_type: &str, media: Value) -> Api {
    let parameters = json!([{"name": "id", "in": "query"}]);
    api(json!({"/a": {"post": {"parameters": parameters, "requestBody": {"content": {media_type: media}}}}}), json!({}))
}

/// The table "Style Examples" of OpenAPI 3.1.1.
#[test]
fn each_style_is_written_as_the_specification_shows() {
    let values = [json!("blue"), json!(["blue", "black"]), json!({"R": 100, "G": 200})];
    for (place, style, explode, expected) in [
        ("path", "simple", false, ["/blue", "/blue,black", "/R,100,G,200"]),
        ("path", "simple", true, ["/blue", "/blue,black", "/R=100,G=200"]),
        ("path", "label", false, ["/.blue", "/.blue,black", "/.R,100,G,200"]),
        ("path", "label", true, ["/.blue", "/.blue.black", "/.R=100.G=200"]),
        ("path", "matrix", false, ["/;c=blue", "/;c=blue,black", "/;c=R,100,G,200"]),
        ("path", "matrix", true, ["/;c=blue", "/;c=blue;c=black", "/;R=100;G=200"]),
        ("query", "form", false, ["/?c=blue", "/?c=blue,black", "/?c=R,100,G,200"]),
        ("query", "form", true, ["/?c=blue", "/?c=blue&c=black", "/?R=100&G=200"]),
        ("query", "spaceDelimited", false, ["/?c=blue", "/?c=blue%20black", "/?c=R%20100%20G%20200"]),
        ("query", "pipeDelimited", false, ["/?c=blue", "/?c=blue%7Cblack", "/?c=R%7C100%7CG%7C200"]),
        ("query", "deepObject", true, ["/?c=blue", "/?c%5B0%5D=blue&c%5B1%5D=black", "/?c%5BR%5D=100&c%5BG%5D=200"]),
    ] {
        let parameter = json!([{"name": "c", "in": place, "style": style, "explode": explode}]);
        let api = with_parameters(if place == "path" { "/{c}" } else { "/" }, parameter);
        assert_eq!(
            values.each_ref().map(|value| target(send(&api, json!({"c": value})))),
            expected,
            "{style} {explode}"
        );
    }
}

#[test]
fn swaggers_lists_follow_their_collection_format() {
    for (format, expected) in
        [(None, "a,b"), (Some("multi"), "a&c=b"), (Some("tsv"), "a%09b"), (Some("pipes"), "a%7Cb")]
    {
        let parameters = json!([{"name": "c", "in": "query", "type": "array", "collectionFormat": format}]);
        let api = api(json!({"/": {"get": {"parameters": parameters}}}), json!({"swagger": "2.0"}));
        assert_eq!(target(send(&api, json!({"c": ["a", "b"]}))), format!("/?c={expected}"));
    }
}

#[test]
fn numbers_keep_their_digits_everywhere() {
    let operation = json!({"parameters": [{"name": "q", "in": "query"}, {"name": "h", "in": "header"}],
        "requestBody": {"content": {"application/json": {"schema": {"properties": {"b": {}}}}}}});
    let api = api(json!({"/{p}": {"put": operation}}), json!({}));
    let request = send(&api, r#"{"p": 12345678901234567890123, "q": 1.10, "h": 1e400, "b": [0.10]}"#).unwrap();
    assert!(request.url.as_str().ends_with("/12345678901234567890123?q=1.10"));
    assert_eq!(
        (&request.headers["h"], &request.body[..]),
        (&HeaderValue::from_static("1e400"), &br#"{"b":[0.10]}"#[..])
    );
}

#[test]
fn a_value_in_the_path_stays_one_segment() {
    let api = with_parameters("/items/{id}/parts", json!([]));
    assert_eq!(target(send(&api, json!({"id": "a/b?c=d#e%2e é"}))), "/items/a%2Fb%3Fc%3Dd%23e%252e%20%C3%A9/parts");
    for id in ["..", ".", "../admin", "a/../../b", r"..\admin", "..;"] {
        assert_refused(send(&api, json!({"id": id})), "`..`");
    }
    assert_refused(send(&api, json!({"id": ""})), "empty");
    assert_refused(send(&api, json!({"id": null})), "needs a value");
}

#[test]
fn a_value_cannot_make_the_path_that_of_another_operation() {
    let get = json!({"get": {}});
    let paths = json!({"/users/{id}": get, "/users": get, "/users/export": get, "/users/{id}/keys": get,
        "/users/{id}:purge": get, "/users/new": {"post": {}}});
    let api = api(paths, json!({}));
    for id in ["export", "EXPORT", "export/", "7/keys", "7:purge", "/"] {
        assert_refused(send(&api, json!({"id": id})), "another operation");
    }
    assert_eq!(target(send(&api, json!({"id": "new"}))), "/users/new");
}

#[test]
fn a_value_in_the_query_cannot_add_a_parameter() {
    let api = with_parameters(
        "/",
        json!([{"name": "q", "in": "query"}, {"name": "r", "in": "query", "allowReserved": true}]),
    );
    let sent = target(send(&api, json!({"q": "a&admin=1#", "r": "a/b:c&d=+%41"})));
    assert_eq!(sent, "/?q=a%26admin%3D1%23&r=a/b:c%26d%3D%2B%2541");
}

#[test]
fn an_exploded_object_cannot_set_another_parameter_or_the_key() {
    let parameters = json!([{"name": "filter", "in": "query"}, {"name": "customer_id", "in": "query"}]);
    let schemes = json!({"components": {"securitySchemes": {"k": {"type": "apiKey", "in": "query", "name": "key"}}}});
    let api = api(json!({"/?v=2": {"get": {"parameters": parameters}}}), schemes);
    for key in ["customer_id", "Customer.ID", "customerId", "customer_id[]", "key", "v", "_method"] {
        assert_refused(send(&api, json!({"filter": {key: "x"}})), "another parameter");
    }
    assert_eq!(target(send(&api, json!({"filter": {"method": "post", "size": null}}))), "/?v=2&method=post");
}

#[test]
fn an_item_cannot_become_two() {
    let api = with_parameters(
        "/",
        json!([{"name": "p", "in": "query", "style": "pipeDelimited"}, {"name": "h", "in": "header"}]),
    );
    assert_refused(send(&api, json!({"p": ["a|b"]})), "as two");
    assert_refused(send(&api, json!({"h": ["a,b"]})), "as two");
}

#[test]
fn headers_and_cookies_stay_single_values() {
    let api = with_parameters("/", json!([{"name": "X-Note", "in": "header"}, {"name": "c", "in": "cookie"}]));
    assert_refused(send(&api, json!({"X-Note": "a\r\nX-Admin: 1"})), "line break");
    assert_refused(send(&api, json!({"X-Note": "José"})), "ASCII");
    assert_eq!(send(&api, json!({"c": "a==; admin=1"})).unwrap().headers[COOKIE], "c=a==%3B%20admin=1");
}

#[test]
fn the_headers_of_the_connection_and_of_the_credential_are_no_arguments() {
    let names = ["Host", "Authorization", "Content_Length", "X-HTTP-Method-Override", "X-Key", "X-Tenant"];
    let parameters = names.map(|name| json!({"name": name, "in": "header"}));
    let schemes =
        json!({"components": {"securitySchemes": {"k": {"type": "apiKey", "in": "header", "name": "x-key"}}}});
    let api = api(json!({"/": {"get": {"parameters": parameters}}}), schemes);
    for name in &names[..5] {
        assert_refused(send(&api, json!({*name: "x"})), "no such argument");
    }

    let credential = Credential {
        headers: [("x_tenant".parse().unwrap(), "own".parse().unwrap())].into_iter().collect(),
        ..Credential::default()
    };
    let headers = send_with(&api, json!({"X-Tenant": "other"}), &credential).unwrap().headers;
    assert_eq!((headers.get("x-tenant"), &headers["x_tenant"]), (None, &HeaderValue::from_static("own")));
}

#[test]
fn a_token_goes_where_the_operations_scheme_wants_it() {
    let schemes = json!({"components": {"securitySchemes": {
        "header": {"type": "apiKey", "in": "header", "name": "X-Key"},
        "query": {"type": "apiKey", "in": "query", "name": "api_key"},
        "cookie": {"type": "apiKey", "in": "cookie", "name": "sid"},
        "swaggers": {"type": "apiKey", "in": "header", "name": "authorization"},
    }}});
    let token = Credential { token: Some("s&t".into()), ..Credential::default() };
    let sent = |scheme: &str| {
        let api = api(json!({"/": {"get": {"security": [{scheme: []}]}}}), schemes.clone());
        let mut request = send_with(&api, "{}", &token).unwrap();
        request.headers.remove(ACCEPT);
        let headers = request.headers.iter().map(|(name, value)| format!("{name}: {}", value.to_str().unwrap()));
        headers.chain(request.url.query().map(str::to_owned)).collect::<Vec<_>>().join("\n")
    };
    let expected = ["x-key: s&t", "api_key=s%26t", "cookie: sid=s&t", "authorization: Bearer s&t"];
    assert_eq!(["header", "query", "cookie", "swaggers"].map(sent), expected);
}

#[test]
fn a_header_with_the_name_of_a_key_in_the_query_goes_there() {
    let schemes = json!({"components": {"securitySchemes": {"k": {"type": "apiKey", "in": "query", "name": "appId"}}}});
    let headers = [("appid".parse().unwrap(), "s".parse().unwrap())].into_iter().collect();
    let credential = Credential { headers, query: Some("v=1+2".into()), token: None };
    assert_eq!(target(send_with(&api(json!({"/": {"get": {}}}), schemes), "{}", &credential)), "/?appId=s&v=1%202");
}

#[test]
fn a_member_with_a_parameters_name_gets_a_prefix() {
    let api = with_body("application/json", json!({"schema": {"properties": {"id": {}}}}));
    let request = send(&api, json!({"id": 1, "body_id": 2})).unwrap();
    assert_eq!((request.url.query(), &request.body[..]), (Some("id=1"), &br#"{"id":2}"#[..]));
}

#[test]
fn an_optional_body_is_sent_whole_or_not_at_all() {
    let api = with_body("application/json", json!({"schema": {"properties": {"a": {}, "b": {}}, "required": ["a"]}}));
    assert_eq!(send(&api, "{}").unwrap().headers.get(CONTENT_TYPE), None);
    assert_refused(send(&api, json!({"b": 1})), "/a it is missing");
    assert_eq!(body(send(&api, json!({"a": null}))), r#"{"a":null}"#);
}

#[test]
fn only_an_open_body_takes_other_members_and_none_that_resembles_a_listed_one() {
    let properties = json!({"amount": {}, "owner": {"readOnly": true}});
    let closed = with_body("application/json", json!({"schema": {"properties": properties}}));
    assert_refused(send(&closed, json!({"note": 1})), "no such argument");

    let open =
        with_body("application/json", json!({"schema": {"properties": properties, "additionalProperties": true}}));
    assert_eq!(body(send(&open, json!({"note": 1}))), r#"{"note":1}"#);
    assert_refused(send(&open, json!({"owner": 1})), "read-only");
    for twin in ["Amount", "ID", "Owner"] {
        assert_refused(send(&open, json!({twin: 1})), "no such argument");
    }
}

#[test]
fn a_form_follows_its_encoding() {
    let schema = json!({"properties": {"text": {}, "list": {}, "object": {}, "deep": {}}});
    let api = with_body(
        "application/x-www-form-urlencoded",
        json!({"schema": schema, "encoding": {"deep": {"style": "deepObject"}}}),
    );
    let sent =
        body(send(&api, json!({"text": "a&b c", "list": [1, 2], "object": {"a": 1}, "deep": {"a": [{"b": true}]}})));
    assert_eq!(sent, "text=a%26b%20c&list=1&list=2&object=%7B%22a%22%3A1%7D&deep%5Ba%5D%5B0%5D%5Bb%5D=true");
}

#[test]
fn a_multipart_body_has_files_and_fields() {
    let schema = json!({"properties": {"files": {"items": {"format": "binary"}}, "meta": {}}});
    let api = with_body("multipart/form-data", json!({"schema": schema}));
    let request = send(&api, json!({"files": ["aGk=", "data:;name=a%22%0A.txt,b%20c"], "meta": {"n": 1}})).unwrap();
    let boundary = request.headers[CONTENT_TYPE].to_str().unwrap().split_once("boundary=").unwrap().1.to_owned();
    let expected = "--B\nContent-Disposition: form-data; name=\"files\"; filename=\"files\"\n\
        Content-Type: application/octet-stream\n\nhi\n\
        --B\nContent-Disposition: form-data; name=\"files\"; filename=\"a%22%0A.txt\"\nContent-Type: text/plain\n\nb c\n\
        --B\nContent-Disposition: form-data; name=\"meta\"\nContent-Type: application/json\n\n{\"n\":1}\n--B--\n";
    assert_eq!(body(Ok(request)), expected.replace('\n', "\r\n").replace("--B", &format!("--{boundary}")));
    assert_refused(send(&api, json!({"files": ["just some text"]})), "base64");
    assert_refused(send(&api, json!({"files": ["data:;name=../a,b"]})), "be a path");
}

#[test]
fn any_other_body_is_the_argument_body() {
    for (media_type, value, expected) in [
        ("application/json", json!([1]), "[1]"),
        ("application/xml", json!("<a/>"), "<a/>"),
        ("application/octet-stream", json!("aGk"), "hi"),
    ] {
        let request = send(&with_body(media_type, json!({})), json!({"body": value})).unwrap();
        assert_eq!(
            (request.headers[CONTENT_TYPE].to_str().unwrap(), &request.body[..]),
            (media_type, expected.as_bytes())
        );
    }
}

#[test]
fn a_url_has_a_maximum_length() {
    let api = with_parameters("/", json!([{"name": "q", "in": "query"}]));
    assert_refused(send(&api, json!({"q": "é".repeat(10_000)})), "32 KiB");
}

#[test]
fn a_body_with_a_file_is_sent_as_multipart() {
    let file = json!({"type": "string", "format": "binary"});
    let with_member = json!({"schema": {"properties": {"file": file}}});
    for content in [
        json!({"application/json": with_member, "multipart/form-data": with_member}),
        json!({"multipart/form-data": {"schema": file}}),
    ] {
        let api = api(json!({"/": {"post": {"requestBody": {"content": content}}}}), json!({}));
        let sent = body(send(&api, json!({"file": "data:;name=a.txt,hi"})));
        assert!(sent.contains("name=\"file\"; filename=\"a.txt\"") && sent.contains("\r\n\r\nhi\r\n"), "{sent}");
    }
}

#[test]
fn an_integer_is_written_without_a_fraction_and_other_numbers_keep_their_digits() {
    let integer = json!({"type": "integer"});
    let parameters = json!([{"name": "id", "in": "path", "schema": integer},
        {"name": "ids", "in": "query", "schema": {"type": "array", "items": integer}},
        {"name": "page", "in": "query", "schema": {"anyOf": [integer, {"type": "null"}]}},
        {"name": "price", "in": "query", "schema": {"type": "number"}}]);
    let arguments = r#"{"id": 7.0, "ids": [1e3, 9007199254740993], "page": 2.00, "price": 5.0}"#;
    let expected = "/7?ids=1000&ids=9007199254740993&page=2&price=5.0";
    assert_eq!(target(send(&with_parameters("/{id}", parameters), arguments)), expected);
}

#[test]
fn a_segment_with_a_colon_is_a_variable_only_if_it_is_declared_as_one() {
    let api = with_parameters("/c/:id/:analyze", json!([{"name": "id", "in": "path"}]));
    assert_eq!(target(send(&api, json!({"id": "7"}))), "/c/7/:analyze");
}

#[test]
fn a_file_has_its_own_type_if_the_operation_takes_that() {
    let content = json!({"image/png": {}, "image/jpeg": {}, "audio/*": {}});
    let api = api(json!({"/a": {"post": {"requestBody": {"content": content}}}}), json!({}));
    for (own, sent) in [("image/jpeg", "image/jpeg"), ("audio/ogg", "audio/ogg"), ("application/json", "image/png")] {
        let request = send(&api, json!({"body": format!("data:{own};base64,aGk=")})).unwrap();
        assert_eq!(request.headers[CONTENT_TYPE], sent);
    }
}

#[test]
fn a_free_form_body_can_repeat_a_parameter_but_not_contradict_it() {
    let api = with_body("application/json", json!({"schema": {"type": "object"}}));
    assert_eq!(body(send(&api, r#"{"id": "7", "body_id": 7, "body_html": ""}"#)), r#"{"id":7,"body_html":""}"#);
    for arguments in [json!({"id": 7, "body_id": 8}), json!({"body_id": 8})] {
        assert_refused(send(&api, arguments), "can only repeat");
    }
}

#[test]
fn a_boolean_that_is_listed_as_yes_and_no_can_be_sent() {
    let api = with_parameters(
        "/a",
        json!([{"name": "x", "in": "query", "schema": {"type": "boolean", "enum": ["yes", "no"]}}]),
    );
    let definition: Value = api.operations[0].definition().read().unwrap();
    assert_eq!(definition["inputSchema"]["properties"]["x"]["enum"], json!([true, false]));
}
