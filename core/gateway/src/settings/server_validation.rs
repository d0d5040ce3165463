//! The checks that a server's settings pass before they are saved.

use toolway_mcp::Revision;
use url::Url;

use super::{Config, Requester, Secrets, Server, ServerKind, SessionScope, Transport, check_entries};
use crate::{
    base::{
        Error, Result,
        document::{check_range, http_url},
    },
    masking::path_keys,
};

const MAX_INSTRUCTIONS_BYTES: usize = 16 * 1024;

impl Server {
    /// Checks that the settings are valid and that `requester` may save them. Returns them in a normal form, so that
    /// settings which mean the same compare equal.
    pub(crate) fn checked<'a>(mut self, requester: impl Into<Requester<'a>>, config: &Config) -> Result<Self> {
        let requester = requester.into();
        let kind = self.kind()?;
        self.check_fields_belong_to(kind)?;
        requester.check_tenants(self.tenants.as_ref())?;
        check_range("timeout_seconds", self.timeout_seconds, 1..=3600)?;
        check_range("idle_seconds", self.idle_seconds, 1..=86_400)?;
        check_range("action_timeout_seconds", self.action_timeout_seconds, 1..=30 * 86_400)?;
        if self.revision_to_offer()?.is_some_and(Revision::is_modern) && self.transport == Some(Transport::Sse) {
            return Err(Error::invalid("the transport `sse` carries only the revisions up to 2025-11-25"));
        }

        match kind {
            ServerKind::Url { url, transport, .. } => {
                let url = path_keys::checked("url", http_url("url", url)?)?;
                self.check_auth(&url)?;
                self.url = Some(url.into());
                self.transport = Some(transport);
            }
            ServerKind::OpenApi { .. } => {
                if let Some(field) = self.first_session_setting() {
                    return Err(Error::invalid(format!("an OpenAPI service has no `{field}`, which is for MCP")));
                }
                let home = self.check_openapi()?;
                self.check_auth(&home)?;
            }
            ServerKind::Template { name, variables } => {
                config.templates.get(name, requester.tenant)?.check(variables)?;
            }
            ServerKind::Command { program, args, env, cwd } => {
                ensure_may_save_commands(requester, config)?;
                check_command(program, args, env, cwd)?;
            }
            ServerKind::Builtin(name) => check_builtin(name, config)?,
            ServerKind::Toolset => self.check_toolset()?,
        }

        if self.session_scope == SessionScope::Tenant && self.is_per_user(config) {
            return Err(Error::invalid(
                "users who bring their own credentials cannot share a session: drop `session_scope`",
            ));
        }
        if self.gets_identity() {
            config.issuer(None)?;
            if self.session_scope == SessionScope::Tenant {
                return Err(Error::invalid("users cannot share a session with `identity`: drop `session_scope`"));
            }
        }
        if self.roots.iter().flatten().any(|root| !root.starts_with("file://")) {
            return Err(Error::invalid("each of `roots` must be a file:// URI"));
        }

        self.client_features.sort();
        self.client_features.dedup();
        Ok(self.without_read_only_fields())
    }

    fn check_auth(&mut self, url: &Url) -> Result<()> {
        let Some(auth) = &mut self.auth else { return Ok(()) };
        auth.normalize();
        auth.check(url)
    }

    fn check_fields_belong_to(&self, kind: ServerKind) -> Result<()> {
        let fields: [(_, _, &[_]); 7] = [
            ("transport", self.transport.is_some(), &["url"]),
            ("auth", self.auth.is_some(), &["url", "openapi"]),
            ("variables", self.variables.is_some(), &["template"]),
            ("args", self.args.is_some(), &["command"]),
            ("env", self.env.is_some(), &["command"]),
            ("cwd", self.cwd.is_some(), &["command"]),
            ("instructions", self.instructions.is_some(), &["tools"]),
        ];
        if self.is_openapi() && self.transport.is_some() {
            return Err(Error::invalid("an OpenAPI service has no `transport`, which is for MCP"));
        }
        for (field, is_set, kinds) in fields {
            if is_set && !kinds.contains(&kind.field()) {
                return Err(Error::invalid(format!("`{field}` goes only with `{}`", kinds.join("` or `"))));
            }
        }
        Ok(())
    }

    /// The first setting that is set, of those that only a server with MCP sessions has.
    fn first_session_setting(&self) -> Option<&'static str> {
        first_set([
            ("idle_seconds", self.idle_seconds.is_some()),
            ("session_scope", self.session_scope != SessionScope::default()),
            ("protocol_version", self.protocol_version.is_some()),
            ("client_features", !self.client_features.is_empty()),
            ("roots", self.roots.is_some()),
        ])
    }

    fn check_toolset(&mut self) -> Result<()> {
        let of_sources = first_set([
            ("retry_safe", !self.retry_safe.is_empty()),
            ("validate_arguments", self.validate_arguments == Some(false)),
            ("timeout_seconds", self.timeout_seconds.is_some()),
        ]);
        if let Some(field) = of_sources.or(self.first_session_setting()) {
            return Err(Error::invalid(format!(
                "a toolset has no `{field}`; set it on the servers that it is made of"
            )));
        }
        if self.instructions.as_ref().is_some_and(|text| text.len() > MAX_INSTRUCTIONS_BYTES) {
            return Err(Error::invalid(format!("`instructions` may have {MAX_INSTRUCTIONS_BYTES} bytes")));
        }
        check_entries(self.tools.get_or_insert_default())
    }

    fn without_read_only_fields(self) -> Self {
        Self {
            name: String::new(),
            secrets: Vec::new(),
            shared: false,
            health: None,
            revision: None,
            created_at: None,
            updated_at: None,
            ..self
        }
    }
}

fn first_set<const N: usize>(fields: [(&'static str, bool); N]) -> Option<&'static str> {
    fields.into_iter().find(|(_, is_set)| *is_set).map(|(field, _)| field)
}

pub(super) fn ensure_commands_are_allowed(config: &Config) -> Result<()> {
    if config.allow_commands {
        return Ok(());
    }
    Err(Error::forbidden("commands are off; the operator can write a template, or set TOOLWAY_ALLOW_COMMANDS=true"))
}

fn ensure_may_save_commands(requester: Requester, config: &Config) -> Result<()> {
    ensure_commands_are_allowed(config)?;
    if !requester.is_operator {
        return Err(Error::forbidden("only the operator's token may save a `command`; tenants pick a `template`"));
    }
    Ok(())
}

fn check_command(program: &str, args: &[String], env: Option<&Secrets>, cwd: Option<&str>) -> Result<()> {
    let variables = || env.into_iter().flatten();
    let mut texts = [program]
        .into_iter()
        .chain(cwd)
        .chain(args.iter().map(String::as_str))
        .chain(variables().flat_map(|(name, value)| [name.as_str(), value.expose()]));
    if texts.any(|text| text.contains('\0')) {
        return Err(Error::invalid("`command`, `args`, `cwd` and `env` cannot hold a NUL character"));
    }
    if program.is_empty() || variables().any(|(name, _)| name.is_empty() || name.contains('=')) {
        return Err(Error::invalid("`command` cannot be empty, and a name in `env` cannot be empty or hold `=`"));
    }
    Ok(())
}

fn check_builtin(name: &str, config: &Config) -> Result<()> {
    if config.builtins.contains_key(name) {
        return Ok(());
    }
    let known = config.builtins.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
    Err(Error::invalid(format!("there is no built-in server `{name}`; there are: {known}")))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::base::Code;

    const URL: &str = "https://example.com/mcp";

    fn checked(settings: Value) -> Result<Server> {
        Server::from_json(settings).checked(Requester::TENANT, &Config::for_test())
    }

    #[test]
    fn a_server_has_exactly_one_kind() {
        for settings in [json!({}), json!({"url": URL, "builtin": "demo"})] {
            assert!(checked(settings).unwrap_err().detail.starts_with("a server has exactly one of"));
        }
    }

    #[test]
    fn a_field_of_another_kind_is_refused() {
        let error = checked(json!({"url": URL, "args": []})).unwrap_err();
        assert_eq!(error.detail, "`args` goes only with `command`");
    }

    #[test]
    fn settings_that_mean_the_same_compare_equal() {
        let verbose = json!({"name": "a", "url": "https://EXAMPLE.com:443/mcp?", "transport": "auto"});
        assert_eq!(checked(verbose).unwrap(), checked(json!({"url": URL})).unwrap());
    }

    #[test]
    fn users_with_their_own_credentials_cannot_share_a_session() {
        let settings = json!({"url": URL, "auth": {"type": "bearer", "per_user": true}, "session_scope": "tenant"});
        assert!(checked(settings).unwrap_err().detail.contains("cannot share a session"));
    }

    #[test]
    fn identity_tokens_need_a_public_url() {
        let error = checked(json!({"url": URL, "auth": {"type": "identity"}})).unwrap_err();
        assert!(error.detail.contains("TOOLWAY_PUBLIC_URL"));
    }

    #[test]
    fn only_the_operator_may_save_a_command() {
        let config = Config { allow_commands: true, ..Config::for_test() };
        let save = |requester: Requester| Server::from_json(json!({"command": "cat"})).checked(requester, &config);
        assert!(save(Requester { is_operator: true, ..Requester::TENANT }).is_ok());
        assert_eq!(save(Requester::TENANT).unwrap_err().code, Code::Forbidden);
    }
}
