use super::*;
use crate::memory::memory_size;

fn tool(schema: Value) -> Tool {
    Tool::new("t".into(), "Does it.".into(), schema)
}

fn normalized(property: Value) -> Value {
    tool(json!({"properties": {"p": property}})).normalized().schema["properties"]["p"].take()
}

fn simplified(property: Value) -> Value {
    tool(json!({"properties": {"p": property}})).simplified().schema["properties"]["p"].take()
}

#[test]
fn older_drafts_are_normalized_with_their_meaning() {
    let pair = json!([{"type": "number"}, {"type": "string"}]);
    for (old, new) in [
        (json!({"items": pair, "additionalItems": false}), json!({"prefixItems": pair, "items": {}, "maxItems": 2})),
        (json!({"items": pair, "additionalItems": pair[0]}), json!({"prefixItems": pair, "items": pair[0]})),
        (json!({"minimum": 0, "exclusiveMinimum": true}), json!({"exclusiveMinimum": 0})),
        (json!({"maximum": 9, "exclusiveMaximum": false}), json!({"maximum": 9})),
        (json!({"properties": {"a": {"required": true}}}), json!({"properties": {"a": {}}, "required": ["a"]})),
        (json!({"dependencies": {"a": ["b"]}}), json!({"dependentRequired": {"a": ["b"]}})),
        (
            json!({"type": "string", "enum": ["a"], "nullable": true}),
            json!({"type": ["string", "null"], "enum": ["a", null]}),
        ),
    ] {
        assert_eq!(normalized(old), new);
    }
}

#[test]
fn mistakes_are_fixed_or_dropped() {
    for (odd, sound) in [
        (json!({"type": "STRING", "maxLength": "5", "minLength": -1}), json!({"type": "string", "maxLength": 5})),
        (json!({"type": ["int", "integer"], "multipleOf": 0}), json!({"type": "integer"})),
        (json!({"type": "any", "enum": [], "anyOf": [], "description": 1, "$id": "a b"}), json!({})),
        (json!({"type": "object", "properties": [], "required": null}), json!({"type": "object", "properties": {}})),
        (json!({"required": ["a", "a", 1], "examples": "a"}), json!({"required": ["a"]})),
        (json!({"$ref": "#/$defs/missing", "title": "T"}), json!({"title": "T"})),
        (json!({"$ref": "https://example.com/schema.json"}), json!({})),
        (json!("string"), json!({"type": "string"})),
    ] {
        assert_eq!(normalized(odd), sound);
    }
}

#[test]
fn a_pattern_that_some_language_cannot_compile_moves_to_the_description() {
    for odd in [r"^\p{L}+$", r"^(?<year>\d+)$", "^(?!-)a$", r"[\w-.]", r"a\z", "(", "a++", "(?i)a", r"\u{1F600}", "[^]"]
    {
        let described = format!("Must match the regular expression {odd}");
        assert_eq!(normalized(json!({"pattern": odd})), json!({"description": described}));
    }
    for portable in [r"^AC[0-9a-fA-F]{32}$", r"^(?:\d+\.)+\w*?$", r"^\+\d{1,3}$"] {
        assert_eq!(normalized(json!({"pattern": portable})), json!({"pattern": portable}));
    }
}

#[test]
fn only_the_targets_of_references_are_kept_as_definitions() {
    let schema = json!({
        "properties": {"a": {"type": "string"}, "b": {"$ref": "#/properties/a"}, "c": {"$ref": "#/definitions/A%20list"}},
        "definitions": {"A list": {"type": "array"}, "unused": {}},
    });
    let normalized = tool(schema).normalized().schema;
    assert_eq!(normalized["$defs"], json!({"a": {"type": "string"}, "A_list": {"type": "array", "items": {}}}));
    assert_eq!(normalized["properties"]["c"], json!({"$ref": "#/$defs/A_list"}));
}

#[test]
fn a_root_of_alternatives_becomes_one_object_that_admits_each() {
    let schema = json!({
        "oneOf": [{"$ref": "#/$defs/a"}, {"properties": {"kind": {"const": "b"}, "b": {}}, "required": ["b"]}],
        "allOf": [{"required": ["kind"]}],
        "$defs": {"a": {"properties": {"kind": {"const": "a"}}}},
    });
    let root = tool(schema).normalized().schema;
    assert_eq!(root["properties"], json!({"kind": {"anyOf": [{"const": "b"}, {"const": "a"}]}, "b": {}}));
    assert_eq!(root["type"], "object");
    assert_eq!(root["required"], json!(["kind"]));
    assert!(["allOf", "oneOf"].iter().all(|combiner| root.get(combiner).is_none()));
}

#[test]
fn many_references_to_one_large_branch_do_not_multiply_it() {
    let large = json!({"properties": {"a": {"enum": (0..1000).collect::<Vec<_>>()}}});
    let branches = vec![json!({"$ref": "#/$defs/large"}); 1000];
    let schema = json!({"properties": {"a": {}}, "allOf": branches, "$defs": {"large": large}});

    let normalized = tool(schema.clone()).normalized().schema;

    assert_eq!(normalized["properties"]["a"]["anyOf"][1], large["properties"]["a"]);
    assert!(memory_size(&normalized) < 6 * memory_size(&schema));
}

#[test]
fn references_that_double_at_each_level_do_not_explode() {
    let level = |next: usize| {
        let reference = json!({"$ref": format!("#/$defs/{next}")});
        json!({"type": "object", "properties": {"a": reference, "b": reference}})
    };
    let mut schema = level(0);
    schema["$defs"] = (0..40).map(|at| (at.to_string(), level(at + 1))).collect();

    let simplified = tool(schema.clone()).simplified().schema;

    assert_eq!(simplified["properties"]["a"]["properties"]["a"]["type"], "object");
    assert!(memory_size(&simplified) < 20 * memory_size(&schema));
}

#[test]
fn bare_objects_are_completed_but_data_is_not() {
    let property = json!({"type": ["array", "null"], "default": {"type": "object"}});
    assert_eq!(normalized(property), json!({"type": ["array", "null"], "default": {"type": "object"}, "items": {}}));
    assert_eq!(tool(Value::Null).normalized().schema, json!({"type": "object", "properties": {}}));
}

#[test]
fn replaced_names_stay_readable_and_distinct() {
    let names = ["page[size]", "page_size", "DateSent<", "DateSent>", "$filter", "名前", "住所", "", &"n".repeat(70)];
    let properties: Value = names.iter().map(|name| (*name, json!({}))).collect();
    let schema = tool(json!({"properties": properties, "required": ["page[size]"]})).normalized().schema;
    let shown: Vec<_> = schema["properties"].as_object().unwrap().keys().map(String::as_str).collect();
    assert_eq!(shown[..5], ["page_size_2", "page_size", "DateSent_lt", "DateSent_gt", "filter"]);
    assert!(shown.len() == names.len() && shown.iter().all(|name| names::is_safe(name)), "{shown:?}");
    assert_eq!(schema["required"], json!(["page_size_2"]));
}

#[test]
fn names_are_mapped_back_only_where_the_schema_declares_them() {
    let tool = tool(json!({
        "properties": {"a[]": {"items": {"anyOf": [{"$ref": "#/$defs/row"}]}}, "free": {"type": "object"}},
        "$defs": {"row": {"properties": {"@id": {}}}},
    }));
    assert_eq!(
        tool.original_arguments(r#"{"a": [{"id": 9007199254740993.10}], "free": {"a": 1, "id": "\ud83d"}, "id": 1}"#),
        r#"{"a[]":[{"@id":9007199254740993.10}],"free":{"a":1,"id":"\ud83d"},"id":1}"#
    );
    for unchanged in [r#"{"a[]":[]}"#, r#"{"a": "#, ""] {
        assert_eq!(tool.original_arguments(unchanged), unchanged);
    }
    assert_eq!(tool.original_arguments(r#"{"a":1,"a[]":2}"#), r#"{"a[]":1,"a[]":2}"#);
}

#[test]
fn a_simplified_schema_describes_what_it_cannot_say() {
    for (rich, simple) in [
        (
            json!({"type": ["integer", "null"], "description": "A size.", "exclusiveMinimum": 0, "enum": [1, 2]}),
            json!({"type": "integer", "description": "A size.\n(exclusiveMinimum: 0; one of [1,2])"}),
        ),
        (json!({"const": "a"}), json!({"type": "string", "enum": ["a"]})),
        (json!({"anyOf": [{"type": "string"}, {"type": "null"}]}), json!({"type": "string"})),
        (json!({"type": ["string", "number"]}), json!({"anyOf": [{"type": "string"}, {"type": "number"}]})),
        (
            json!({"allOf": [{"properties": {"a": {"type": "string"}}}], "required": ["a", "b"]}),
            json!({"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}),
        ),
        (json!({"$ref": "#"}), json!({"type": "object", "properties": {}})),
    ] {
        assert_eq!(simplified(rich), simple);
    }
}

#[test]
fn the_end_of_a_long_description_moves_into_the_simplified_schema() {
    let description = "Läuft. ".repeat(300);
    let tool = Tool::new("t".into(), description.clone(), json!({})).simplified();
    assert!(tool.description.chars().count() <= MAX_DESCRIPTION_CHARS);
    assert_eq!(format!("{} {} ", tool.description, tool.schema["description"].as_str().unwrap()), description);
}
