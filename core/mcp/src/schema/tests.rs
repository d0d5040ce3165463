use serde_json::Map;

use super::*;

async fn pointers(schema: Value, arguments: Value) -> Result<Vec<String>, UnusableSchema> {
    let schema = Schema::compile(RawJson::of(&schema)).await?;
    let violations = schema.violations(&Arguments::parse(arguments.to_string()).unwrap()).await;
    Ok(violations.into_iter().map(|violation| violation.pointer).collect())
}

/// A schema with the definitions `0..=length`. `link` builds each from a reference to the next, and `last` ends the
/// chain.
fn chain(length: usize, link: impl Fn(Value) -> Value, last: Value) -> Value {
    let links = (0..length).map(|n| (n.to_string(), link(json!({"$ref": format!("#/$defs/{}", n + 1)}))));
    json!({"$ref": "#/$defs/0", "$defs": links.chain([(length.to_string(), last)]).collect::<Value>()})
}

#[tokio::test]
async fn checkpoints_change_no_verdict() {
    let schema = json!({
        "allOf": [{"properties": {"a": {"type": "integer"}}}],
        "properties": {"b": {"$ref": "#/allOf/0/properties/a"}, "default": {"const": {"x": 1}}, "enum": {}},
        "unevaluatedProperties": false,
    });
    assert!(pointers(schema.clone(), json!({"a": 1, "b": 2, "default": {"x": 1}})).await.unwrap().is_empty());
    let found = pointers(schema, json!({"b": "x", "default": {}})).await.unwrap();
    assert!(found.contains(&"/b".into()) && found.contains(&"/default".into()), "{found:?}");
}

#[tokio::test]
async fn a_union_of_many_references_to_a_long_enum_gets_its_verdict() {
    let long = json!({"properties": {"a": {"enum": (0..20_000).collect::<Vec<_>>()}, "b": {"const": 1}}});
    let schema = json!({"anyOf": vec![json!({"$ref": "#/$defs/long"}); 300], "$defs": {"long": long}});
    assert!(pointers(schema.clone(), json!({"a": 0, "b": 1.0})).await.unwrap().is_empty());
    assert_eq!(pointers(schema, json!({"a": 0, "b": 2})).await.unwrap(), [""]);
}

/// Compiles a [`chain`] that also requires the member `a`, and asserts that arguments without `a` are refused however
/// costly the chain is.
async fn compile_costly(mut schema: Value) -> Schema {
    // Draft 7 ignores the siblings of a `$ref`.
    let reference = schema.as_object_mut().unwrap().shift_remove("$ref").unwrap();
    schema["allOf"] = json!([{"$ref": reference}]);
    schema["required"] = json!(["a"]);

    let schema = Schema::compile(RawJson::of(&schema)).await.unwrap();
    assert_ne!(schema.violations(&Arguments::parse("{}").unwrap()).await, []);
    schema
}

async fn details_with_a(schema: &Schema) -> Vec<String> {
    let violations = schema.violations(&Arguments::parse(r#"{"a": 1}"#).unwrap()).await;
    violations.into_iter().map(|violation| violation.detail).collect()
}

#[tokio::test]
async fn an_exponential_schema_gets_the_right_verdict_in_bounded_time() {
    for (keyword, last, expected) in [
        ("allOf", json!({}), vec![]),
        ("anyOf", json!({"type": "null"}), vec![UNEXPLAINED]),
        ("oneOf", json!({}), vec![UNEXPLAINED]),
    ] {
        for dialect in ["https://json-schema.org/draft/2020-12/schema", "http://json-schema.org/draft-07/schema#"] {
            let mut schema = chain(60, |next| json!({keyword: [next, next]}), last.clone());
            schema["$schema"] = dialect.into();
            let schema = compile_costly(schema).await;
            assert_eq!(details_with_a(&schema).await, expected, "{keyword} {dialect}");
        }
    }
}

#[tokio::test]
async fn long_and_circular_references_do_not_overflow_the_stack() {
    let long = chain(3900, |next| next, json!({}));
    let deep = chain(900, |next| json!({"not": {"not": {"allOf": [next]}}}), json!({}));
    let circular = chain(1, |next| json!({"allOf": [next]}), json!({"$ref": "#/$defs/0"}));
    for (name, schema) in [("long", long), ("deep", deep), ("circular", circular)] {
        let schema = compile_costly(schema).await;
        assert_eq!(details_with_a(&schema).await, [""; 0], "{name}");
    }
}

#[tokio::test]
async fn text_that_makes_a_pattern_backtrack_too_far_is_refused() {
    let schema = json!({"properties": {"a": {"pattern": "^(a|a)*(?=b)\\1$"}}});
    assert_eq!(pointers(schema, json!({"a": "a".repeat(64)})).await.unwrap(), ["/a"]);
}

/// The pointers of the violations. It takes JSON text, for schemas and arguments that a `Value` cannot hold.
async fn verdict(schema: &str, arguments: &str) -> Vec<String> {
    let schema = Schema::compile(RawJson::parse(schema.to_owned()).unwrap()).await.unwrap();
    let violations = schema.violations(&Arguments::parse(arguments.to_owned()).unwrap()).await;
    violations.into_iter().map(|violation| violation.pointer).collect()
}

async fn verdict_on_a(schema: &str, value: &str) -> Vec<String> {
    verdict(&format!(r#"{{"properties": {{"a": {schema}}}}}"#), &format!(r#"{{"a": {value}}}"#)).await
}

#[tokio::test]
async fn an_odd_value_is_refused_where_it_could_change_the_verdict() {
    for (schema, value, pointer) in [
        (r#"{"maximum": 5}"#, "5.0000000000000000001", "/a"),
        (r#"{"minimum": 0}"#, "-1e-400", "/a"),
        (r#"{"minimum": 0}"#, "1e400", "/a"),
        (r#"{"not": {"exclusiveMinimum": 5}}"#, "5.0000000000000000001", "/a"),
        (r#"{"type": "integer"}"#, "1.0000000000000000001", "/a"),
        (r#"{"type": "integer"}"#, "9007199254740993.5", "/a"),
        (r#"{"type": "string"}"#, "1e400", "/a"),
        (r#"{"multipleOf": 2}"#, "18446744073709551617", "/a"),
        (r#"{"enum": [1]}"#, "1.0000000000000000001", "/a"),
        (r#"{"const": {"b": [1]}}"#, r#"{"b": [1.0000000000000000001]}"#, "/a/b/0"),
        (r#"{"items": {"maxLength": 5}}"#, r#"["", "\ud83d"]"#, "/a/1"),
        (r#"{"additionalProperties": false}"#, r#"{"\ud83d": 1}"#, "/a"),
        (r#"{"uniqueItems": true}"#, "[[1e400], [1e400]]", "/a"),
    ] {
        assert_eq!(verdict_on_a(schema, value).await, [pointer], "{value} against {schema}");
    }
}

#[tokio::test]
async fn an_odd_value_passes_where_it_cannot_change_the_verdict() {
    for (schema, value) in [
        (r#"{"type": "integer", "minimum": 0}"#, "123456789012345678901234567890"),
        (r#"{"type": "number", "minimum": 0, "maximum": 4}"#, "3.14159265358979323846264338327950288"),
        (r#"{"minimum": 0.1, "maximum": 0.1}"#, "0.10000000000000001"),
        (r#"{"type": "integer", "enum": [-100]}"#, "-1.0000000000000000000E+2"),
        (r#"{"type": "number"}"#, "1e400"),
        (r#"{"type": "string"}"#, r#""\ud83d""#),
        (r#"{"properties": {"b": {"maxLength": 1}}}"#, r#"{"b": "b", "c": "\ud83d", "\ud83d": [1e400]}"#),
        (r#"{"uniqueItems": true}"#, "[[1e400], [2]]"),
    ] {
        assert_eq!(verdict_on_a(schema, value).await, [""; 0], "{value} against {schema}");

        // The rest of the arguments is still checked.
        let with_z = format!(r#"{{"properties": {{"a": {schema}, "z": {{"type": "string"}}}}}}"#);
        assert_eq!(verdict(&with_z, &format!(r#"{{"a": {value}, "z": 1}}"#)).await, ["/z"], "{value} against {schema}");
    }
}

#[tokio::test]
async fn only_values_that_the_schema_applies_to_count_against_the_limit() {
    let many = format!("[{}0]", "0,".repeat(600_000));
    assert_eq!(verdict_on_a("true", &many).await, [""; 0]);
    assert_eq!(verdict_on_a(r#"{"items": {"type": "integer"}}"#, &many).await.len(), 1);
}

#[tokio::test]
async fn a_broken_part_of_a_schema_leaves_the_other_parts_in_force() {
    let many: Map<_, _> = (0..5000).map(|n| (format!("p{n}"), json!({"type": "string"}))).collect();
    for broken in [
        r#""required": null"#.to_owned(),
        r#""type": "dict", "minProperties": -1"#.to_owned(),
        r#""$schema": "https://example.com/dialect""#.to_owned(),
        r#""$ref": "https://example.com/schema""#.to_owned(),
        r##""allOf": [{"$ref": "#/$defs/gone"}], "unevaluatedProperties": false"##.to_owned(),
        r#""patternProperties": {"(": {}}, "additionalProperties": false"#.to_owned(),
        r#""default": 1e400, "description": "\ud83d""#.to_owned(),
        r#""not": {"properties": {"b": {"pattern": "("}}}"#.to_owned(),
        r##""oneOf": [{"$ref": "#/gone"}, {"$ref": "#/lost"}]"##.to_owned(),
        r##""if": {"$ref": "#/gone"}, "then": false"##.to_owned(),
        format!(r#""description": "{}""#, "x".repeat(MAX_SCHEMA_BYTES)),
        format!(r#""allOf": [{}]"#, json!({"properties": many})),
    ] {
        let schema = format!(
            r##"{{"properties": {{"a": {{"$ref": "#/$defs/a%20b"}}}}, "$defs": {{"a b": {{"maxLength": 5}}}}, {broken}}}"##
        );
        assert_eq!(verdict(&schema, r#"{"a": "short", "b": "b"}"#).await, [""; 0], "{broken:.80}");
        assert_eq!(verdict(&schema, r#"{"a": "much too long"}"#).await, ["/a"], "{broken:.80}");
    }
}

#[tokio::test]
async fn keywords_of_older_dialects_keep_their_meaning() {
    for (schema, good, bad) in [
        (r#"{"minimum": 0, "exclusiveMinimum": true}"#, "1", "0"),
        (r#"{"items": [{"type": "string"}], "additionalItems": false}"#, r#"["a"]"#, r#"["a", "b"]"#),
        (r#"{"required": true, "type": "string", "nullable": true}"#, "null", "1"),
        (r#"{"required": ["b", "b"], "dependencies": {"b": ["c"]}}"#, r#"{"b": 1, "c": 1}"#, r#"{"b": 1}"#),
    ] {
        assert!(verdict_on_a(schema, good).await.is_empty(), "{schema}");
        assert!(!verdict_on_a(schema, bad).await.is_empty(), "{schema}");
    }
}

#[tokio::test]
async fn each_way_to_allow_null_allows_nothing_more() {
    for property in [
        json!({"type": "string", "nullable": true}),
        json!({"type": "string", "x-nullable": true}),
        json!({"enum": ["a"], "nullable": true}),
        json!({"type": ["string", "null"], "enum": ["a"]}),
        json!({"type": "string", "default": null}),
        json!({"$ref": "#/$defs/text", "nullable": true}),
        json!({"$ref": "#/$defs/optional"}),
        json!({"allOf": [{"$ref": "#/$defs/text"}], "nullable": true}),
        json!({"allOf": [{"$ref": "#/$defs/text"}, {"nullable": true}]}),
        json!({"anyOf": [{"type": "string", "nullable": true}, {"type": "array"}]}),
        json!({"oneOf": [{"type": "string", "nullable": true}, {"type": "array", "nullable": true}]}),
        json!({"oneOf": [{"type": "string", "default": null}, {"type": "null"}]}),
    ] {
        for dialect in ["https://json-schema.org/draft/2020-12/schema", "http://json-schema.org/draft-07/schema#"] {
            let schema = json!({"$schema": dialect, "properties": {"a": property, "b": {"type": "string"}},
                "$defs": {"text": {"type": "string"}, "optional": {"type": "string", "nullable": true}}});
            for (arguments, expected) in [
                (json!({"a": null}), vec![]),
                (json!({"a": "a"}), vec![]),
                (json!({"a": 1}), vec!["/a"]),
                (json!({"b": null}), vec!["/b"]),
            ] {
                let mut found = pointers(schema.clone(), arguments.clone()).await.unwrap();
                found.dedup();
                assert_eq!(found, expected, "{arguments} against {property}");
            }
        }
    }
}

#[tokio::test]
async fn a_violation_inside_a_nullable_object_keeps_its_place() {
    let schema = r#"{"type": "object", "nullable": true, "properties": {"b": {"type": "integer"}}}"#;
    assert_eq!(verdict_on_a(schema, r#"{"b": "x"}"#).await, ["/a/b"]);
}

#[tokio::test]
async fn what_a_generator_meant_to_accept_is_accepted() {
    let pets =
        r#"{"discriminator": {"propertyName": "kind"}, "oneOf": [{"required": ["kind"]}, {"required": ["kind"]}]}"#;
    let record = r#"{"required": ["id", "name"], "properties": {"id": {"readOnly": true}}}"#;
    let mut wrong = Vec::new();

    for (schema, good, bad) in [
        (pets, r#"{"kind": "cat"}"#, "{}"),
        (record, r#"{"name": "x"}"#, r#"{"id": 1}"#),
        (r#"{"type": "string", "enum": []}"#, r#""x""#, "1"),
        (r#"{"type": "string", "pattern": "/^[a-z]+$/i"}"#, r#""Abc""#, "1"),
        (r#"{"type": "string", "pattern": "\\A[a-z]+\\Z"}"#, r#""abc""#, "1"),
        (r#"{"type": "string", "pattern": "\\A[a-z]+\\z"}"#, r#""abc""#, "1"),
        (r#"{"type": "string", "pattern": "(?i)^(?P<word>[a-z]+)$"}"#, r#""Abc""#, "1"),
        (r#"{"type": "string", "pattern": "^[[:alpha:]]+$"}"#, r#""abc""#, "1"),
        (r#"{"type": "string", "pattern": "^[\\w-.]+\\_\\@[^]$"}"#, r#""a-b_@c""#, "1"),
        (r#"{"type": "string", "pattern": "^[a-z[\\]]+$"}"#, r#""a[b]""#, "1"),
        (r#"{"type": "string", "pattern": "^[a-z&&~~]+$"}"#, r#""a&b~""#, "1"),
        (r#"{"type": "string", "pattern": "^\\<\\w+\\>$"}"#, r#""<a>""#, "1"),
        (r#"{"pattern": "^\\p{L}+$"}"#, r#""José""#, r#""1""#),
        (r#"{"multipleOf": 0.01}"#, "19.99", "19.995"),
        (r#"{"type": "STRING", "maxLength": 1}"#, r#""x""#, r#""xx""#),
        (r#"{"type": "integer", "format": "int32"}"#, "1.0", "1.5"),
    ] {
        if !verdict_on_a(schema, good).await.is_empty() || verdict_on_a(schema, bad).await.is_empty() {
            wrong.push(schema);
        }
    }
    assert_eq!(wrong, [""; 0]);
}

#[tokio::test]
async fn the_encoding_of_a_text_is_not_checked_in_draft_7() {
    let schema = json!({"$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"a": {"contentEncoding": "base64"}, "b": {"contentMediaType": "application/json"},
            "c": {"type": "string"}}});
    assert_eq!(pointers(schema, json!({"a": "data:,x", "b": "", "c": 1})).await.unwrap(), ["/c"]);
}
