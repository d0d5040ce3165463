//! Tests the connection to a server, and reports enough for the server's owner to fix it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use toolway_egress::Error as Network;
use toolway_mcp::{ErrorKind, List, RawJson};
use utoipa::ToSchema;

use super::Catalogs;
use crate::{
    access::{Caller, Permit, Use},
    base::{Code, Result},
    failure::Failure,
    rpc::Json,
    sessions::{SessionError, SessionGuard, SessionRequest, transport_name},
    settings::Scope,
};

/// The report of an attempt to connect to a server and list its tools.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Check {
    /// Whether every stage passed.
    pub ok: bool,
    /// The stages that apply to this server, in the order in which they run.
    pub stages: Vec<Stage>,
    /// The error of the stage that failed.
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
    /// The server's advice to a model on how to use its tools.
    pub instructions: Option<String>,
    /// The number of tools that the server lists.
    pub tools: Option<usize>,
    /// For an OpenAPI service: the operations that cannot be offered as tools.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skipped: Option<Vec<SkippedOperation>>,
    /// The patterns in the server's `disabled_tools`, `require_approval` and `retry_safe` that match none of its
    /// tools; a toolset's entries that match none; and the patterns in the tenant's rules, and in the `allowed_tools` of
    /// the caller's key or token, that can match no tool.
    pub unmatched_patterns: Vec<String>,
    /// The last 8 KiB that a stdio server wrote, other than its MCP messages.
    pub stderr: Option<String>,
}

/// An operation of an OpenAPI service that cannot be offered as a tool.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct SkippedOperation {
    /// The operation's method and path, such as `GET /pets`. It is only a path if none of its operations can be read.
    pub operation: String,
    /// The name that its tool would have.
    pub name: Option<String>,
    /// Why it cannot be offered.
    pub reason: String,
}

/// One stage of connecting to a server.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Stage {
    /// The stage's name: `dns`, `connect`, `tls`, `start`, `auth`, `handshake` or `listing`. A toolset has
    /// `sources` and `listing`, and an OpenAPI service has `description`, `listing` and `auth`.
    pub name: String,
    /// The stage's outcome: `ok`, `failed`, or `skipped` if another stage failed first.
    pub status: String,
    /// Why the stage failed.
    pub detail: Option<String>,
}

impl Catalogs {
    /// Connects to a server in the caller's own session, without waiting for a back-off to end, and lists its tools.
    ///
    /// # Errors
    /// The caller lacks `manage`, or there is no such server. The server's own failure is in the report instead.
    pub async fn check_server(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<Check> {
        caller.require(Scope::Manage)?;
        let permit = caller.permit(name, Use::Check)?;
        if permit.toolset().is_some() {
            return self.check_toolset(permit).await;
        }
        Ok(self.sessions.run(self, permit, CheckServer).await?.0)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CheckServer;

impl SessionRequest for CheckServer {
    const NAME: &str = "check";
    type Handler = Catalogs;
    type Output = Json<Check>;

    fn wanted(&self) -> Use<'_> {
        Use::Check
    }

    async fn run(self, catalogs: &Arc<Catalogs>, permit: Permit, session: SessionGuard) -> Result<Json<Check>> {
        session.forget_failures();
        if session.server.settings.is_openapi() {
            return catalogs.check_openapi(&permit, &session).await.map(Json);
        }
        let listed = session.read(List::Tools.method(), async |connection| connection.mcp()?.tools().await).await;

        let connection = session.open_connection();
        let info = connection.as_ref().and_then(|connection| Some(connection.mcp().ok()?.info()));
        let tools =
            listed.as_ref().ok().map(|listing| listing.items.iter().map(|tool| tool.name()).collect::<Vec<_>>());
        let attempt = Attempt {
            url: permit.server().settings.url.as_deref(),
            failure: listed.as_ref().err(),
            is_connected: info.is_some(),
        };
        Ok(Json(Check {
            ok: listed.is_ok(),
            stages: attempt.stages(),
            transport: info.map(|info| transport_name(info.dialect.transport)),
            protocol_version: info.map(|info| info.dialect.revision.as_str().to_owned()),
            server_info: info.and_then(|info| info.identity.clone()),
            capabilities: info.map(|info| info.capabilities.clone()),
            instructions: info.and_then(|info| info.instructions.clone()),
            tools: tools.as_ref().map(Vec::len),
            skipped: None,
            unmatched_patterns: tools.map(|tools| unmatched_patterns(&permit, &tools, &[])).unwrap_or_default(),
            stderr: Some(session.scrubber.scrub(&session.stderr.text())).filter(|text| !text.is_empty()),
            error: listed.err().map(|failure| failure.error.into()),
        }))
    }
}

/// The facts from which the stages' outcomes are inferred.
struct Attempt<'a> {
    /// `None` for a server that the gateway starts itself.
    url: Option<&'a str>,
    failure: Option<&'a SessionError>,
    is_connected: bool,
}

impl Attempt<'_> {
    fn stage_names(&self) -> &'static [&'static str] {
        match self.url {
            Some(url) if url.starts_with("https:") => &["dns", "connect", "tls", "auth", "handshake", "listing"],
            Some(_) => &["dns", "connect", "auth", "handshake", "listing"],
            None => &["start", "handshake", "listing"],
        }
    }

    fn failed_stage(&self) -> Option<&'static str> {
        let SessionError { error, cause } = self.failure?;
        Some(match cause.as_ref().map(toolway_mcp::Error::kind) {
            Some(ErrorKind::Network(Network::Dns(_))) => "dns",
            Some(ErrorKind::Network(Network::Denied(_) | Network::Connect(_))) => "connect",
            Some(ErrorKind::Network(Network::Tls(_))) => "tls",
            Some(ErrorKind::Credential(_)) => "auth",
            _ if error.code == Code::AuthorizationRequired && self.url.is_some() => "auth",
            Some(ErrorKind::Spawn(_)) | None if self.url.is_none() && error.code != Code::Timeout => "start",
            _ if self.is_connected => "listing",
            _ => "handshake",
        })
    }

    fn stages(&self) -> Vec<Stage> {
        let names = self.stage_names();
        let failed = self.failed_stage();
        let failed_index = names.iter().position(|name| Some(*name) == failed).unwrap_or(names.len());
        // If the gateway failed before it tried the server, nothing shows that the earlier stages would pass.
        let is_untried = self.failure.is_some_and(|it| it.cause.is_none() && it.error.code != Code::Timeout);

        let stage = |(index, name): (usize, &&str)| {
            let (status, detail) = if index == failed_index {
                ("failed", self.failure.map(|failure| failure.error.detail.clone()))
            } else if index < failed_index && !is_untried {
                ("ok", None)
            } else {
                ("skipped", None)
            };
            Stage { name: name.to_string(), status: status.into(), detail }
        };
        names.iter().enumerate().map(stage).collect()
    }
}

/// `names` are those of all the server's tools. For a toolset, `at_sources` has each tool's source and its name there.
pub(super) fn unmatched_patterns(permit: &Permit, names: &[&str], at_sources: &[(&str, &str)]) -> Vec<String> {
    let (server, tenant) = (&*permit.server().name, &permit.caller().tenant);
    let settings = &permit.server().settings;
    let qualified: Vec<_> = names.iter().map(|name| (server, *name)).collect();
    let others: Vec<_> = tenant.servers.keys().map(|name| name.as_str()).filter(|name| *name != server).collect();

    let own_rules = tenant.policy.rules().iter().filter(|rule| !rule.is_shared);
    let of_rules =
        own_rules.flat_map(|rule| rule.settings.tools.unmatched_restrictions_on_any_server(&qualified, &others));
    let of_caller = permit.caller().unmatched_patterns(&qualified, &[server]);
    let lists = [&settings.disabled_tools, &settings.require_approval, &settings.retry_safe];
    let all_names = [&qualified, at_sources].concat();
    lists.iter().flat_map(|list| list.unmatched(&all_names)).chain(of_rules).chain(of_caller).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Error;

    fn statuses(url: Option<&str>, code: Code) -> Vec<String> {
        let failure = SessionError::from(Error::new(code, "it failed"));
        let stages = Attempt { url, failure: Some(&failure), is_connected: false }.stages();
        stages.into_iter().map(|stage| format!("{} {}", stage.name, stage.status)).collect()
    }

    #[test]
    fn a_missing_credential_passes_no_earlier_stage() {
        assert_eq!(
            statuses(Some("http://example.com/mcp"), Code::AuthorizationRequired),
            ["dns skipped", "connect skipped", "auth failed", "handshake skipped", "listing skipped"]
        );
    }

    #[test]
    fn a_silent_process_fails_at_the_handshake() {
        assert_eq!(statuses(None, Code::Timeout), ["start ok", "handshake failed", "listing skipped"]);
    }
}
