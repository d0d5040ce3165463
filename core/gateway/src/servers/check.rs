//! Tests a server's connection, and reports enough for its owner to mend it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use toolway_egress::Error as Network;
use toolway_mcp::{ErrorKind, List, RawJson};
use utoipa::ToSchema;

use super::Server;
use crate::{
    Code, Failure, Gateway, Result,
    access::{Caller, Permit, Scope, Use},
    cluster::hop::{Errand, Json},
    sessions::{Fault, Hold, transport_name},
};

/// What happened when a server was tried.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Check {
    /// Whether every stage passed.
    pub ok: bool,
    /// The stages that apply to this server, in their order.
    pub stages: Vec<Stage>,
    /// Why a stage failed.
    pub error: Option<Failure>,
    /// The transport in use: `streamable_http`, `sse`, `stdio` or `in_process`.
    pub transport: Option<String>,
    /// The MCP revision in use.
    pub protocol_version: Option<String>,
    /// The server's name and version, as it gave them.
    #[schema(value_type = Option<Object>)]
    pub server_info: Option<RawJson>,
    /// The server's capabilities, as it gave them.
    #[schema(value_type = Option<Object>)]
    pub capabilities: Option<RawJson>,
    /// The server's advice to a model.
    pub instructions: Option<String>,
    /// How many tools it lists.
    pub tools: Option<usize>,
    /// The patterns in its `disabled_tools`, `require_approval` and `retry_safe` that match none of those tools, and
    /// those in the `allowed_tools` of the caller's key or token that can match no tool.
    pub unmatched_patterns: Vec<String>,
    /// The last 8 KiB that a stdio server wrote beside its messages.
    pub stderr: Option<String>,
}

/// One stage of connecting.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Stage {
    /// `dns`, `connect`, `tls`, `start`, `auth`, `handshake` or `listing`.
    pub name: String,
    /// `ok`, `failed`, or `skipped` where another stage failed first.
    pub status: String,
    /// Why it failed.
    pub detail: Option<String>,
}

fn stage_names(server: &Server) -> &'static [&'static str] {
    match &server.url {
        Some(url) if url.starts_with("https:") => &["dns", "connect", "tls", "auth", "handshake", "listing"],
        Some(_) => &["dns", "connect", "auth", "handshake", "listing"],
        None => &["start", "handshake", "listing"],
    }
}

fn failed_stage(fault: &Fault, server: &Server, was_connected: bool) -> &'static str {
    match fault.cause.as_ref().map(toolway_mcp::Error::kind) {
        Some(ErrorKind::Network(Network::Dns(_))) => "dns",
        Some(ErrorKind::Network(Network::Denied(_) | Network::Connect(_))) => "connect",
        Some(ErrorKind::Network(Network::Tls(_))) => "tls",
        Some(ErrorKind::Credential(_)) => "auth",
        _ if fault.error.code == Code::AuthorizationRequired && server.url.is_some() => "auth",
        Some(ErrorKind::Spawn(_)) | None if server.url.is_none() && fault.error.code != Code::Timeout => "start",
        _ if was_connected => "listing",
        _ => "handshake",
    }
}

fn stages(server: &Server, fault: Option<&Fault>, was_connected: bool) -> Vec<Stage> {
    let names = stage_names(server);
    let failed = fault.map(|fault| failed_stage(fault, server, was_connected));
    let reached = names.iter().position(|name| Some(*name) == failed).unwrap_or(names.len());
    // Without the server's own refusal, nothing shows that the stages before were passed.
    let is_untried = fault.is_some_and(|fault| fault.cause.is_none() && fault.error.code != Code::Timeout);
    let stage = |(place, name): (usize, &&'static str)| {
        let passed = if place < reached && !is_untried { "ok" } else { "skipped" };
        let detail = fault.filter(|_| place == reached).map(|fault| fault.error.detail.clone());
        Stage { name: name.to_string(), status: if place == reached { "failed" } else { passed }.into(), detail }
    };
    names.iter().enumerate().map(stage).collect()
}

fn unmatched_patterns(permit: &Permit, tools: &[toolway_mcp::Tool]) -> Vec<String> {
    let (server, settings) = (&*permit.server().name, &permit.server().settings);
    let names: Vec<_> = tools.iter().map(toolway_mcp::Tool::name).collect();
    let lists = [&settings.disabled_tools, &settings.require_approval, &settings.retry_safe];
    let qualified: Vec<_> = names.iter().map(|name| (server, *name)).collect();
    let of_caller = permit.caller().unmatched_patterns(&qualified, &[server]);
    lists.iter().flat_map(|list| list.unmatched(server, &names)).chain(of_caller).collect()
}

impl Gateway {
    /// Connects to a server in the caller's own session, without waiting out a back-off, and lists its tools.
    ///
    /// # Errors
    /// The caller lacks `manage`, or there is no such server. A server that fails is a report, not an error.
    pub async fn check_server(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<Check> {
        caller.require(Scope::Manage)?;
        Ok(self.on_session(caller.permit(name, Use::Check)?, TryServer).await?.0)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TryServer;

impl Errand for TryServer {
    const NAME: &str = "check";
    type Output = Json<Check>;

    fn wanted(&self) -> Use<'_> {
        Use::Check
    }

    async fn run(self, permit: Permit, session: Hold) -> Result<Json<Check>> {
        let settings = &permit.server().settings;
        session.forget_failure();
        let listed = session.read(List::Tools.method(), async |it| it.client.tools().await).await;
        let connection = session.open_connection();
        let info = connection.as_ref().map(|connection| connection.client.info());
        Ok(Json(Check {
            ok: listed.is_ok(),
            stages: stages(settings, listed.as_ref().err(), info.is_some()),
            transport: info.map(|info| transport_name(info.dialect.transport)),
            protocol_version: info.map(|info| info.dialect.revision.as_str().to_owned()),
            server_info: info.and_then(|info| info.identity.clone()),
            capabilities: info.map(|info| info.capabilities.clone()),
            instructions: info.and_then(|info| info.instructions.clone()),
            tools: listed.as_ref().ok().map(|tools| tools.items.len()),
            unmatched_patterns: (listed.iter()).flat_map(|tools| unmatched_patterns(&permit, &tools.items)).collect(),
            stderr: Some(session.scrubber.scrub(&session.stderr.text())).filter(|text| !text.is_empty()),
            error: listed.err().map(|fault| fault.error.into_failure()),
        }))
    }
}
