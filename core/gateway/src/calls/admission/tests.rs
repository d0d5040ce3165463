use serde_json::{Value, json};
use toolway_mcp::{Client, Description, Endpoint, Handler, Options, Peer, RawJson, RpcError};

use super::{check::arguments_to_send, *};
use crate::{
    access::{Caller, Use},
    base::{CallId, Code},
    catalog::Schemas,
    settings::{Server, Tenant},
    tenants::TenantSnapshot,
};

#[derive(Debug, PartialEq)]
enum Verdict {
    Send,
    NeedsApproval,
}

/// A server whose only tool has this definition.
struct OneTool(Value);

impl Handler for OneTool {
    async fn describe(&self) -> Result<Description, RpcError> {
        Ok(Description::new("test", "1", RawJson::of(&json!({"tools": {}}))))
    }

    async fn handle(&self, _: &str, _: RawJson, _: Peer) -> Result<RawJson, RpcError> {
        Ok(RawJson::of(&json!({"tools": [self.0]})))
    }
}

/// A call of the tool `refund` of the server `shop`, with an `amount` that fits the tool's schema.
struct Case {
    settings: Value,
    definition: Value,
    call: ProposedCall,
}

impl Case {
    fn new() -> Self {
        let schema = json!({"type": "object", "properties": {"amount": {"type": "integer", "x-mcp-header": "Amount"}}});
        Self {
            settings: json!({"builtin": "demo"}),
            definition: json!({"name": "refund", "inputSchema": schema}),
            call: ProposedCall::new(
                CallId::generate(),
                "refund".into(),
                Arguments::parse(r#"{"amount": 5}"#).unwrap(),
                Checks::default(),
            ),
        }
    }

    fn with_setting(mut self, name: &str, value: Value) -> Self {
        self.settings[name] = value;
        self
    }

    fn with_checks(mut self, checks: Checks) -> Self {
        self.call.checks = checks;
        self
    }

    fn with_invalid_arguments(mut self) -> Self {
        self.call.arguments = Arguments::parse(r#"{"amount": "five"}"#).unwrap();
        self
    }

    fn only_for_apps(mut self) -> Self {
        self.definition["_meta"] = json!({"ui": {"visibility": ["app"]}});
        self
    }

    async fn decide(self) -> Result<Verdict, Code> {
        let endpoint = Endpoint::in_process(OneTool(self.definition));
        let client = Client::connect(&endpoint, &Options::default()).await.unwrap();
        let tool = KnownTool::new(client.tools().await.unwrap().items.remove(0));
        let tenant = TenantSnapshot::for_test(Tenant::default()).with_server("shop", Server::from_json(self.settings));
        let permit = Caller::for_test(tenant).permit("shop", Use::Tool("refund")).unwrap();

        arguments_to_send(&Schemas::new(), &permit, &tool, &self.call).await.map_err(|error| error.code)?;
        Ok(if settings_want_approval(&permit, &self.call) { Verdict::NeedsApproval } else { Verdict::Send })
    }
}

fn from_model() -> Checks {
    Checks { from_model: true, ..Checks::default() }
}

fn with_amount_header(value: &str) -> Checks {
    let mirrored = serde_json::from_value(json!([["mcp-param-amount", value]])).unwrap();
    Checks { mirrored: Some(mirrored), ..Checks::default() }
}

#[tokio::test]
async fn a_valid_call_is_sent() {
    assert_eq!(Case::new().decide().await, Ok(Verdict::Send));
}

#[tokio::test]
async fn arguments_that_do_not_fit_the_schema_are_denied() {
    assert_eq!(Case::new().with_invalid_arguments().decide().await, Err(Code::InvalidArguments));
}

#[tokio::test]
async fn a_server_can_switch_validation_off() {
    let case = Case::new().with_invalid_arguments().with_setting("validate_arguments", json!(false));
    assert_eq!(case.decide().await, Ok(Verdict::Send));
}

#[tokio::test]
async fn a_model_is_denied_a_tool_that_only_apps_may_call() {
    assert_eq!(Case::new().only_for_apps().with_checks(from_model()).decide().await, Err(Code::NotFound));
}

#[tokio::test]
async fn a_denial_of_an_apps_tool_does_not_reveal_its_schema() {
    let case = Case::new().only_for_apps().with_checks(from_model()).with_invalid_arguments();
    assert_eq!(case.decide().await, Err(Code::NotFound));
}

#[tokio::test]
async fn any_other_caller_may_call_an_apps_tool() {
    assert_eq!(Case::new().only_for_apps().decide().await, Ok(Verdict::Send));
}

#[tokio::test]
async fn a_mirrored_header_has_to_agree_with_its_argument() {
    assert_eq!(Case::new().with_checks(with_amount_header("5")).decide().await, Ok(Verdict::Send));
    assert_eq!(Case::new().with_checks(with_amount_header("6")).decide().await, Err(Code::InvalidRequest));
}

#[tokio::test]
async fn a_tool_that_its_server_lists_needs_approval() {
    let case = Case::new().with_setting("require_approval", json!(["refund"]));
    assert_eq!(case.decide().await, Ok(Verdict::NeedsApproval));
}

#[tokio::test]
async fn a_list_of_other_tools_needs_no_approval() {
    let case = Case::new().with_setting("require_approval", json!(["delete_*"]));
    assert_eq!(case.decide().await, Ok(Verdict::Send));
}

#[tokio::test]
async fn a_run_can_require_approval_itself() {
    let case = Case::new().with_checks(Checks { require_approval: true, ..Checks::default() });
    assert_eq!(case.decide().await, Ok(Verdict::NeedsApproval));
}

#[tokio::test]
async fn nobody_is_asked_to_approve_invalid_arguments() {
    let case = Case::new().with_setting("require_approval", json!(["refund"])).with_invalid_arguments();
    assert_eq!(case.decide().await, Err(Code::InvalidArguments));
}

#[tokio::test]
async fn an_approval_does_not_cover_arguments_that_no_longer_fit() {
    let mut case = Case::new().with_invalid_arguments();
    case.call.is_approval_settled = true;
    assert_eq!(case.decide().await, Err(Code::InvalidArguments));
}
