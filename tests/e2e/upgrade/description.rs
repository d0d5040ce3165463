//! Finds the changes to the OpenAPI description that would break a client of an earlier one.

use std::collections::HashSet;

use super::*;
use crate::operations::operations;

const LOWER_BOUNDS: [&str; 4] = ["minimum", "exclusiveMinimum", "minLength", "minItems"];
const UPPER_BOUNDS: [&str; 4] = ["maximum", "exclusiveMaximum", "maxLength", "maxItems"];
/// The values that responses' enums have gained. The description tells clients to expect new values, but a generated
/// client may refuse one. So each has an upgrade step in the changelog.
const ADDED_VALUES: [(&str, &str); 3] = [("AuthKind", "identity"), ("Role", "tool"), ("WebhookEvent", "limit.reached")];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Way {
    Request,
    Response,
}

#[derive(Clone)]
struct Comparison<'a> {
    documents: [&'a Value; 2],
    /// The pairs of references that have been followed, since schemas can refer to themselves.
    followed: HashSet<(Way, [&'a Value; 2])>,
    breaks: Vec<String>,
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// A value that is no list counts as a list of itself.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(if list.is_null() { &[] } else { std::slice::from_ref(list) }, Vec::as_slice)
}

fn is_within(some: &Value, all: &Value) -> bool {
    items(some).iter().all(|item| items(all).contains(item))
}

impl<'a> Comparison<'a> {
    fn require(&mut self, holds: bool, place: &str, what: &str) {
        self.breaks.extend((!holds).then(|| format!("{place}: {what}")));
    }

    fn operation(&mut self, old: &'a Value, new: &'a Value, place: &str) {
        for key in ["operationId", "tags", "security"] {
            self.require(old[key] == new[key], place, key);
        }
        let named = |all: &'a Value, one: &Value| {
            items(&all["parameters"]).iter().find(|it| pick(it, "name in") == pick(one, "name in"))
        };
        for parameter in items(&old["parameters"]) {
            let now = named(new, parameter).map_or(&Value::Null, |it| &it["schema"]);
            self.schema([&parameter["schema"], now], Way::Request, &format!("{place} {}", parameter["name"]));
        }
        for parameter in items(&new["parameters"]).iter().filter(|it| it["required"] == true) {
            self.require(named(old, parameter).is_some_and(|it| it["required"] == true), place, "a required parameter");
        }
        let [old_body, new_body] = [old, new].map(|it| &it["requestBody"]);
        self.require(old_body["required"] == true || new_body["required"] != true, place, "a required body");
        self.content([old_body, new_body], Way::Request, place);
        for (status, response) in members(&old["responses"]) {
            let now = &new["responses"][status];
            let place = format!("{place} {status}");
            self.require(
                now.is_object() && members(&response["headers"]).all(|it| now["headers"][it.0].is_object()),
                &place,
                "gone",
            );
            self.content([response, now], Way::Response, &place);
        }
    }

    fn content(&mut self, pair: [&'a Value; 2], way: Way, place: &str) {
        let pair = self.resolved(pair);
        for (media_type, _) in members(&pair[0]["content"]) {
            self.schema(pair.map(|it| &it["content"][media_type]["schema"]), way, &format!("{place} {media_type}"));
        }
    }

    fn resolved(&self, pair: [&'a Value; 2]) -> [&'a Value; 2] {
        let target = |side: usize| self.documents[side].pointer(&pair[side]["$ref"].as_str()?[1..]);
        [0, 1].map(|side| target(side).unwrap_or(pair[side]))
    }

    fn schema(&mut self, pair: [&'a Value; 2], way: Way, place: &str) {
        let references = pair.map(|it| &it["$ref"]);
        if pair[0].is_null() || (references[0].is_string() && !self.followed.insert((way, references))) {
            return;
        }
        let pair @ [old, new] = self.resolved(pair);
        if new.is_null() {
            return self.require(false, place, "gone");
        }
        // Whatever the sender may send, the receiver has to accept.
        let [sent, taken] = if way == Way::Request { [old, new] } else { [new, old] };
        for key in ["type", "enum", "const", "format", "pattern"] {
            self.require(
                taken[key].is_null() || (!sent[key].is_null() && is_within(&sent[key], &taken[key])),
                place,
                key,
            );
        }
        for (keys, sign) in [(LOWER_BOUNDS, 1.0), (UPPER_BOUNDS, -1.0)] {
            let bound = |schema: &Value, key| schema[key].as_f64().map_or(f64::MIN, |bound| sign * bound);
            keys.into_iter().for_each(|key| self.require(bound(taken, key) <= bound(sent, key), place, key));
        }
        self.require(is_within(&taken["required"], &sent["required"]), place, "required");
        self.require(taken["additionalProperties"] != false || sent["additionalProperties"] == false, place, "closed");
        for (name, _) in members(&old["properties"]) {
            self.schema(pair.map(|it| &it["properties"][name]), way, &format!("{place}/{name}"));
        }
        for key in ["items", "additionalProperties"].into_iter().filter(|key| old[key].is_object()) {
            self.schema(pair.map(|it| &it[key]), way, place);
        }
        for key in ["allOf", "anyOf", "oneOf"] {
            self.require(old[key].is_null() == new[key].is_null(), place, key);
            for part in items(&old[key]) {
                let is_kept = items(&new[key]).iter().any(|now| {
                    let mut trial = Self { breaks: Vec::new(), ..self.clone() };
                    trial.schema([part, now], way, place);
                    trial.breaks.is_empty()
                });
                self.require(is_kept, place, &format!("a part of {key}"));
            }
        }
    }
}

fn with_known_changes(mut description: Value) -> Value {
    // A request may now leave its `model` out. The same schema describes a run's `request`, which always has one.
    description["components"]["schemas"]["RunRequest"]["required"] = json!(["input"]);
    for (schema, value) in ADDED_VALUES {
        description["components"]["schemas"][schema]["enum"].as_array_mut().unwrap().push(value.into());
    }
    description
}

fn breaks(old: &Value, new: &Value) -> Vec<String> {
    let old = &with_known_changes(old.clone());
    let mut comparison = Comparison { documents: [old, new], followed: HashSet::new(), breaks: Vec::new() };
    for (method, route, operation) in operations(old) {
        comparison.operation(operation, &new["paths"][route][method.to_lowercase()], &format!("{method} {route}"));
    }
    // A generated client has a type of each of these names.
    for (name, _) in members(&old["components"]["schemas"]) {
        comparison.require(new["components"]["schemas"].get(name).is_some(), name, "gone");
    }
    comparison.breaks
}

/// Reads the committed description. Another test checks that it equals the served one.
fn current() -> Value {
    read_json(Path::new(env!("CARGO_MANIFEST_DIR")).join("../openapi/toolway.json"))
}

#[test]
fn the_description_breaks_no_client_of_a_release() {
    for release in releases() {
        assert_eq!(breaks(&read_json(release.join("openapi.json")), &current()), [""; 0], "since {release:?}");
    }
}

#[test]
fn each_kind_of_break_is_found_and_an_addition_is_none() {
    let runs = "/paths/~1v1~1runs";
    let run = "/components/schemas/Run";
    let request = "/components/schemas/RunRequest";
    let parameter = json!({"name": "new", "in": "query", "required": true, "schema": {"type": "string"}});
    for (object, key, value, is_break) in [
        (runs.to_owned(), "post", Value::Null, true),
        (format!("{runs}/post"), "operationId", json!("start_run"), true),
        (format!("{runs}/get"), "parameters", json!([]), true),
        ("/paths/~1healthz/get".into(), "parameters", json!([parameter]), true),
        (format!("{runs}/post/responses"), "200", Value::Null, true),
        (format!("{run}/properties"), "id", Value::Null, true),
        (format!("{run}/properties/id"), "type", json!(["string", "null"]), true),
        (run.into(), "required", json!([]), true),
        (request.into(), "required", json!(["model", "input", "metadata"]), true),
        (format!("{request}/properties/model"), "maxLength", json!(10), true),
        (format!("{request}/properties/model"), "enum", json!(["a"]), true),
        ("/components/schemas/NewWebhook/properties/url".into(), "type", json!(["string", "object"]), false),
        (format!("{request}/properties"), "new", json!({"type": "string"}), false),
        (format!("{run}/properties"), "new", json!({"type": "string"}), false),
    ] {
        let mut changed = current();
        changed.pointer_mut(&object).unwrap_or_else(|| panic!("no {object}"))[key] = value;
        assert_eq!(!breaks(&current(), &changed).is_empty(), is_break, "{object}/{key}");
    }
}
