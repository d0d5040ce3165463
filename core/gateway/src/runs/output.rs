//! Checks a model's answer against the run's `output_schema`.

use serde_json::Value;
use toolway_mcp::{RawJson, Schema};

use crate::base::{Code, Error, Result};

/// The answer as JSON, or an `invalid_output` error that says how it does not fit.
pub(super) async fn check(schema: &Value, answer: &str) -> Result<RawJson> {
    let json = RawJson::parse(without_fence(answer).to_owned())
        .map_err(|error| Error::new(Code::InvalidOutput, format!("the model's answer is not JSON: {error}")))?;
    let schema = compile(schema).await?;
    let violations = schema.violations_of_value(json.clone()).await;
    if violations.is_empty() {
        return Ok(json);
    }
    Err(Error::from_violations("the model's answer does not fit the schema", violations).with_code(Code::InvalidOutput))
}

pub(super) async fn compile(schema: &Value) -> Result<Schema> {
    let compiled = Schema::compile_strictly(RawJson::of(schema)).await;
    compiled.map_err(|error| Error::invalid(format!("`output_schema`: {error}")))
}

/// What the model is told about an answer that has failed the check.
pub(super) fn feedback(error: &Error) -> String {
    format!("[The answer was rejected, because {error}. Answer again, with only the JSON that the schema asks for.]")
}

/// Models often put JSON into a Markdown code fence, although they are told not to.
fn without_fence(answer: &str) -> &str {
    let answer = answer.trim();
    let Some(inside) = answer.strip_prefix("```").and_then(|rest| rest.strip_suffix("```")) else { return answer };
    let has_language = inside.get(..4).is_some_and(|word| word.eq_ignore_ascii_case("json"));
    inside[if has_language { 4 } else { 0 }..].trim()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    async fn checked(answer: &str) -> Result<String, Code> {
        let schema = json!({"type": "array", "items": {"$ref": "#/$defs/id"}, "$defs": {"id": {"type": "integer"}}});
        check(&schema, answer).await.map(|json| json.to_string()).map_err(|error| error.code)
    }

    #[tokio::test]
    async fn a_fenced_answer_is_read_and_keeps_its_digits() {
        assert_eq!(checked("```JSON\n[12345678901234567890123]\n```\n").await.unwrap(), "[12345678901234567890123]");
    }

    #[tokio::test]
    async fn a_schema_means_what_json_schema_says() {
        let pet = |kind| json!({"properties": {"kind": {"const": kind}}, "required": ["kind"]});
        for (schema, fitting, unfitting) in [
            (
                json!({"oneOf": [pet("cat"), pet("dog")], "discriminator": {"propertyName": "kind"}}),
                r#"{"kind": "cat"}"#,
                "{}",
            ),
            (json!({"type": "string", "default": null}), r#""a""#, "null"),
            (json!({"properties": {"id": {"readOnly": true}}, "required": ["id"]}), r#"{"id": 1}"#, "{}"),
            (json!({"format": "date"}), r#""2027-01-31""#, r#""next Tuesday""#),
            (json!({"type": "string", "nullable": true}), "null", "1"),
        ] {
            assert!(check(&schema, fitting).await.is_ok(), "{schema}");
            assert_eq!(check(&schema, unfitting).await.unwrap_err().code, Code::InvalidOutput, "{schema}");
        }
    }

    #[tokio::test]
    async fn prose_and_a_wrong_value_are_rejected() {
        for answer in ["Here it is: [1]", "[1] is the answer", "", r#"["1"]"#, "{}"] {
            assert_eq!(checked(answer).await, Err(Code::InvalidOutput), "{answer}");
        }
    }
}
