//! How a schema becomes flags.

use super::*;

/// Checks which arguments each command line sends, both directly and through a gateway.
async fn assert_sent(tools: Value, lines: &[(&str, &str)]) {
    let (_app, _server, shells) = both_ways(json!({"tools": tools})).await;
    for shell in shells {
        shell.write("saved.json", "\u{feff}{\r\n  \"text\": \"from a file\"\r\n}\r\n");
        for (line, arguments) in lines {
            assert_eq!(shell.run(line).await.echoed(), *arguments, "{line}");
        }
    }
}

#[tokio::test]
async fn each_type_has_its_flag_and_every_value_arrives_as_typed() {
    let properties = json!({
        "text": {"type": "string"},
        "n": {"type": "number", "default": 1},
        "on": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "where": {"type": "object"},
        "rows": {"type": "array", "items": {"type": "object"}},
        "any": {"title": "Anything"},
        "城市": {"type": "string"},
    });
    let paged = json!({"properties": {"page": {"type": "integer", "default": 1}}, "required": ["page"]});
    let lines = [
        ("s t", "{}"),
        ("s t --text 007 --n 1.10", r#"{"text":"007","n":1.10}"#),
        ("s t --n=123456789012345678901234567890", r#"{"n":123456789012345678901234567890}"#),
        ("s t --text '' --n -5e3", r#"{"text":"","n":-5e3}"#),
        (r#"s t --text $'--a "$(b)"\n@c'"#, r#"{"text":"--a \"$(b)\"\n@c"}"#),
        ("s t --on --城市 香港", r#"{"on":true,"城市":"香港"}"#),
        ("s t --on=false", r#"{"on":false}"#),
        ("s t --tags a,b --tags c", r#"{"tags":["a,b","c"]}"#),
        ("s t --tags-json '[]'", r#"{"tags":[]}"#),
        (r#"s t --where-json '{"id": 9007199254740993}'"#, r#"{"where":{"id":9007199254740993}}"#),
        ("s t --rows-json '{}' --rows-json '{}'", r#"{"rows":[{},{}]}"#),
        ("s t --rows-json '[{}]'", r#"{"rows":[{}]}"#),
        ("s t --any word", r#"{"any":"word"}"#),
        ("s t --any 7", r#"{"any":7}"#),
        (r#"s t --any-json '"7"'"#, r#"{"any":"7"}"#),
        ("s t --json @saved.json --n 2", r#"{"text":"from a file","n":2}"#),
        ("s t --json - <saved.json", r#"{"text":"from a file"}"#),
        ("s paged", r#"{"page":1}"#),
    ];
    assert_sent(json!([tool("t", json!({"properties": properties})), tool("paged", paged)]), &lines).await;
}

#[tokio::test]
async fn a_schema_that_flags_cannot_express_leaves_only_its_own_tool_with_json() {
    let elsewhere = Fixture::start(json!({})).await;
    let text = json!({"type": "string"});
    let node = json!({"$ref": "#/$defs/node"});
    let tree = json!({"type": "object", "properties": {"next": node}});
    let tools = json!([
        tool("either", json!({"oneOf": [{"properties": {"a": text}, "required": ["a"]}, {"required": ["b"]}]})),
        tool("broken", json!({"properties": 5, "required": "a"})),
        tool("remote", json!({"properties": {"a": {"$ref": elsewhere.url()}}})),
        tool("tree", json!({"properties": {"root": node}, "$defs": {"node": tree}})),
        tool("sibling", json!({"properties": {"a": text, "b": {"$ref": "#/properties/a"}}})),
        tool("nullable", json!({"properties": {"a": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}})),
        tool("spaced", json!({"properties": {"a b": text, "-c": text, "": text, "d": text}})),
    ]);
    let lines = [
        (r#"s either --json '{"a": "x"}'"#, r#"{"a":"x"}"#),
        (r#"s broken --json '{"a": 1}'"#, r#"{"a":1}"#),
        ("s remote --a-json '[1]'", r#"{"a":[1]}"#),
        (r#"s tree --root-json '{"next": {}}'"#, r#"{"root":{"next":{}}}"#),
        ("s sibling --b 1", r#"{"b":"1"}"#),
        ("s nullable --a 1", r#"{"a":1}"#),
        ("s nullable --a-json null", r#"{"a":null}"#),
        (r#"s spaced --json '{"a b": "x"}' --d y"#, r#"{"a b":"x","d":"y"}"#),
    ];
    assert_sent(tools.clone(), &lines).await;
    assert!(elsewhere.all_seen().is_empty());

    let server = Fixture::start(json!({"tools": tools})).await;
    let shell = Shell::straight_to(&server).await;
    shell.run("s either --a x").await.ended(2, "This tool takes its arguments as --json");
    shell.run("s either --json '{}'").await.ended(2, "do not fit");
    shell.run(r#"s tree --root-json '{"next": 1}'"#).await.ended(2, "--root-json, at /next");
}

#[tokio::test]
async fn a_property_or_a_tool_with_one_of_the_commands_own_names_stays_reachable() {
    let names = ["help", "json", "no-validate", "config", "user", "a", "a-json"];
    let properties: Value = names.iter().map(|name| (*name, json!({"type": "string"}))).collect();
    let mut tools = ["tools", "help", "version", "completions", "a/b c"].map(|name| tool(name, json!({}))).to_vec();
    tools.push(tool("t", json!({"properties": properties})));
    let lines = [
        ("s t --arg-help 1 --arg-json 2 --arg-no-validate 3", r#"{"help":"1","json":"2","no-validate":"3"}"#),
        (r#"s t --json '{"help": "1", "json": "2"}'"#, r#"{"help":"1","json":"2"}"#),
        ("s t --config 1 --user 2 --a 3 --a-json 4", r#"{"config":"1","user":"2","a":"3","a-json":"4"}"#),
        ("s -- tools", "{}"),
        ("s help", "{}"),
        ("s version", "{}"),
        ("s completions", "{}"),
        ("s 'a/b c'", "{}"),
    ];
    assert_sent(json!(tools), &lines).await;

    let app = App::start().await;
    let _server = app.fixture("s", json!({"tools": tools}), json!({})).await;
    assert_eq!(Shell::at(&app).run("toolway call s t --user 1").await.echoed(), r#"{"user":"1"}"#);
    assert_eq!(Shell::at(&app).run("toolway call s -- tools").await.echoed(), "{}");
}
