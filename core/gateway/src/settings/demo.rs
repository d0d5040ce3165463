//! The built-in server `demo`: a calculator, a clock and a resource.

use chrono::{SecondsFormat, Utc};
use serde::Deserialize;
use serde_json::{Value, json};
use toolway_mcp::{Description, Handler, Peer, RawJson, RpcError};

const WELCOME_URI: &str = "demo://welcome";
const WELCOME: &str = "This server runs inside Toolway. Register one of your own with PUT /v1/servers/{name}.\n";

pub(super) struct Demo;

#[derive(Deserialize)]
struct Calculation {
    operation: String,
    x: f64,
    y: f64,
}

impl Handler for Demo {
    async fn describe(&self) -> Result<Description, RpcError> {
        Ok(Description::new("demo", env!("CARGO_PKG_VERSION"), RawJson::of(&json!({"tools": {}, "resources": {}}))))
    }

    async fn handle(&self, method: &str, params: RawJson, _: Peer) -> Result<RawJson, RpcError> {
        let text_param = |key| params.field::<String>(key).unwrap_or_default();
        let result = match method {
            "tools/list" => tools(),
            "tools/call" => match text_param("name").as_str() {
                "calculate" => tool_result("result", calculate(params.field("arguments"))),
                "now" => tool_result("time", Ok(Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true).into())),
                _ => return Err(RpcError::new(RpcError::INVALID_PARAMS, "there is no such tool")),
            },
            "resources/list" => {
                json!({"resources": [{"uri": WELCOME_URI, "name": "welcome", "mimeType": "text/plain"}]})
            }
            "resources/read" if text_param("uri") == WELCOME_URI => {
                json!({"contents": [{"uri": WELCOME_URI, "mimeType": "text/plain", "text": WELCOME}]})
            }
            "resources/read" => return Err(RpcError::new(RpcError::RESOURCE_NOT_FOUND, "there is no such resource")),
            _ => return Err(RpcError::method_not_found(method)),
        };
        Ok(RawJson::of(&result))
    }
}

fn tools() -> Value {
    let calculation = json!({
        "type": "object",
        "properties": {
            "operation": {"type": "string", "enum": ["add", "subtract", "multiply", "divide"]},
            "x": {"type": "number"},
            "y": {"type": "number"},
        },
        "required": ["operation", "x", "y"],
    });
    json!({"tools": [
        {"name": "calculate", "description": "Add, subtract, multiply or divide two numbers.",
            "inputSchema": calculation},
        {"name": "now", "description": "Tell the current date and time in UTC.", "inputSchema": {"type": "object"}},
    ]})
}

fn calculate(calculation: Option<Calculation>) -> Result<Value, &'static str> {
    let Calculation { operation, x, y } = calculation.ok_or("give an `operation`, and the numbers `x` and `y`")?;
    let result = match operation.as_str() {
        "add" => x + y,
        "subtract" => x - y,
        "multiply" => x * y,
        "divide" if y == 0.0 => return Err("cannot divide by zero"),
        "divide" => x / y,
        _ => return Err("the operation must be add, subtract, multiply or divide"),
    };
    // The number is parsed from its text, so that a whole number is written without `.0`.
    serde_json::from_str(&result.to_string()).map_err(|_| "the result is too large")
}

fn tool_result(field: &str, outcome: Result<Value, &str>) -> Value {
    match outcome {
        Ok(value) => {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            json!({"content": [{"type": "text", "text": text}], "structuredContent": {field: value}})
        }
        Err(reason) => json!({"content": [{"type": "text", "text": reason}], "isError": true}),
    }
}
