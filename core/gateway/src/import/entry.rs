//! Converts one entry of a config file, in any client's format, to a server's settings.

use serde_json::{Value, json};

use super::{
    blanks, command, credential,
    file::to_server_name,
    leftovers,
    members::{Members, normalize},
    variables::{Expander, Resolve, VariableSyntax},
};
use crate::{
    base::{Code, Error, Patterns, Result},
    settings::{Server, Transport},
};

const MAX_TIMEOUT_SECONDS: f64 = 3600.0;

/// One server as a config file describes it, before it is converted.
#[non_exhaustive]
pub struct Entry {
    /// The server's name as the file writes it.
    pub source_name: String,
    /// The server's name in Toolway.
    pub name: String,
    pub(super) value: Value,
    pub(super) dialect: Dialect,
    /// Whether a list elsewhere in the file disables the server.
    pub(super) is_disabled: bool,
    /// If another entry gets this name, the message that says so.
    pub(super) conflict: Option<String>,
}

/// The kind of file that an entry comes from, which decides the syntax of its variables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    Client,
    Mcp2cli,
    Registry,
}

/// An entry that has been converted to Toolway's settings.
#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub struct ConvertedEntry {
    /// The server's settings, which have not been validated yet.
    pub server: Server,
    /// The keys of the entry that were not used.
    pub ignored: Vec<String>,
    /// The loopback port of the redirect URI that the server's OAuth client is registered with. Only the CLI can use
    /// it.
    pub callback_port: Option<u16>,
}

impl ConvertedEntry {
    /// Writes the server as a config file's entry. A literal import of that entry gives the same server.
    pub fn to_entry(&self) -> Value {
        let Server { url, auth, command, args, env, cwd, disabled, disabled_tools, timeout_seconds, .. } = &self.server;
        let args = command.as_ref().map(|_| args.clone().unwrap_or_default());
        let mut entry = json!({"url": url, "auth": auth, "command": command, "args": args, "env": env, "cwd": cwd,
            "disabled": disabled, "disabled_tools": disabled_tools, "timeout_seconds": timeout_seconds});
        if let Some(members) = entry.as_object_mut() {
            members.retain(|_, value| !value.is_null());
        }
        entry
    }
}

impl Entry {
    pub(super) fn new(source_name: &str, value: Value) -> Self {
        Self {
            source_name: source_name.to_owned(),
            name: to_server_name(source_name),
            value,
            dialect: Dialect::Client,
            is_disabled: false,
            conflict: None,
        }
    }

    /// Whether another entry of the file gets this entry's name, so that this one cannot be imported.
    pub fn is_shadowed(&self) -> bool {
        self.conflict.is_some()
    }

    /// Whether the entry comes from a file in mcp2cli's format.
    pub fn is_mcp2cli(&self) -> bool {
        self.dialect == Dialect::Mcp2cli
    }

    /// Converts the entry to a server's settings, and asks `resolve` for the value of each variable. With `is_literal`,
    /// no value is taken for a variable, or for a blank such as `YOUR_API_KEY`.
    ///
    /// # Errors
    /// The entry is malformed, a variable cannot be expanded, or the entry's credential cannot be imported.
    pub fn convert(&self, resolve: Resolve, is_literal: bool) -> Result<ConvertedEntry> {
        if let Some(conflict) = &self.conflict {
            return Err(Error::new(Code::Conflict, conflict.clone()));
        }

        let syntax = match self.dialect {
            // `registry` has written these variables itself, for the inputs that the file declares, so they count even
            // in a literal import.
            Dialect::Registry => VariableSyntax::Heuristic,
            _ if is_literal => VariableSyntax::Literal,
            Dialect::Mcp2cli => VariableSyntax::Mcp2cli,
            Dialect::Client => VariableSyntax::Heuristic,
        };
        let mut members = flattened(&self.value)?;
        let mut server = read_server(&mut members, &Expander::new(syntax, resolve))?;
        server.disabled |= self.is_disabled;

        if server.auth.is_none() {
            leftovers::refuse_credential(&members, &self.value)?;
        }
        if !is_literal {
            blanks::refuse(&server)?;
        }

        let port =
            members.0.iter().find(|(key, _)| normalize(key) == "callbackport").and_then(|(_, port)| port.as_u64());
        let callback_port = port.and_then(|port| port.try_into().ok());
        Ok(ConvertedEntry { server, ignored: members.0.into_iter().map(|(key, _)| key).collect(), callback_port })
    }
}

/// The entry's members, with those of nested objects such as `transport` moved to the top level. Cline, Zed, JetBrains
/// and Continue each nest some settings.
fn flattened(entry: &Value) -> Result<Members> {
    let entry = entry.as_object().ok_or_else(|| Error::invalid("the entry is not an object"))?;
    let mut members = Members::with_prefix("", entry.clone())?;
    for key in ["transport", "command", "requestInit", "requestOptions"] {
        let Some(mut inner) = members.take_object(key)? else { continue };
        let program = inner.take(&["path"]).map(|(_, path)| ("command".to_owned(), path));
        members.0.extend(inner.0.into_iter().chain(program));
    }
    Ok(members)
}

fn read_server(members: &mut Members, expander: &Expander) -> Result<Server> {
    let disabled = members.take_bool(&["disabled"])?;
    let enabled = members.take_bool(&["enabled", "isActive"])?;
    let url = members.take_text(&["httpUrl", "url", "serverUrl", "baseUrl", "uri"])?;
    let command = members.take(&["command"]).map(|(_, command)| command);
    let kind = members.take_text(&["type", "transport", "transportType"])?;

    let mut server = match (url, command, kind.as_deref().map(normalize).as_deref()) {
        (Some(url), None, None | Some("http" | "streamablehttp" | "sse" | "remote" | "url" | "auto")) => {
            read_remote(&url, members, expander)?
        }
        (None, Some(command), None | Some("stdio" | "local")) => command::read(command, members, expander)?,
        (None, None, _) => return Err(Error::invalid(missing_target_message(members))),
        (.., None) => return Err(Error::invalid("the entry has both `url` and `command`")),
        (.., Some(_)) => {
            let kind = kind.unwrap_or_default();
            return Err(Error::invalid(format!("the type `{kind}` is unknown or does not fit the entry")));
        }
    };

    server.disabled = disabled == Some(true) || enabled == Some(false);
    server.disabled_tools = disabled_tools(members)?;
    if let Some(timeout) = members.take_text(&["timeout_seconds", "tool_timeout_sec"])? {
        server.timeout_seconds = parse_timeout(&expander.expand(&timeout)?)?;
    }
    Ok(server)
}

/// Converts an entry with a URL.
pub(super) fn read_remote(url: &str, members: &mut Members, expander: &Expander) -> Result<Server> {
    // No client uses `env` with a URL, but people define their headers' variables there. A copy is read, so that `env`
    // is still reported as ignored.
    let mut copy = Members::default();
    if let Some(env) = members.0.get("env") {
        copy.0.insert("env".to_owned(), env.clone());
    }
    let env = copy.take_pairs(&["env"]).unwrap_or_default();

    Ok(Server {
        url: Some(expander.expand_url(url, &env)?),
        // Files often confuse SSE with streamable HTTP, and the clients that read them try both.
        transport: Some(Transport::Auto),
        auth: credential::read(members, expander, &env)?,
        ..Server::default()
    })
}

/// The error message for an entry that has neither a URL nor a command.
fn missing_target_message(members: &mut Members) -> &'static str {
    if members.take(&["packages"]).is_some() {
        "it has no `remotes`, only `packages`; add its package as a command or a template"
    } else if members.take(&["settings"]).is_some() {
        "it has neither `url` nor `command`; a Zed extension starts it"
    } else {
        "the entry has neither `url` nor `command`"
    }
}

/// Parses a timeout. Zero gives `None`, which means the default. Clients allow longer timeouts than Toolway does, so
/// the value is capped.
fn parse_timeout(text: &str) -> Result<Option<u32>> {
    let seconds = text.trim().parse::<f64>().map_err(|_| Error::invalid("its timeout is not a number of seconds"))?;
    Ok((seconds > 0.0).then(|| seconds.min(MAX_TIMEOUT_SECONDS).ceil() as u32))
}

/// Builds `disabled_tools` from the entry's lists of tools. An allow-list such as `["a"]` becomes `["*", "!a"]`.
fn disabled_tools(members: &mut Members) -> Result<Patterns> {
    let mut excluded = members.take_list(&["disabledTools"])?.unwrap_or_default();
    excluded.extend(members.take_list(&["excludeTools"])?.unwrap_or_default());

    let mut included = members.take_list(&["includeTools", "enabledTools", "allowedTools"])?;
    // Copilot's allow-list is `tools`. Other clients keep descriptions or approvals under that key.
    if included.is_none()
        && members.0.get("tools").and_then(Value::as_array).is_some_and(|it| it.iter().all(Value::is_string))
    {
        included = members.take_list(&["tools"])?;
    }

    // Parsing also limits the list's length, which bounds the search in `excluded` below.
    let only_excluded = Patterns::try_from(excluded.clone()).map_err(Error::invalid)?;
    let Some(included) = included.filter(|tools| !tools.iter().any(|tool| tool == "*")) else {
        return Ok(only_excluded);
    };

    // Gemini CLI also allows `name(arguments)`, of which only the name is kept.
    let included = included.iter().map(|tool| tool.split('(').next().unwrap_or(tool));
    let exceptions = included.filter(|tool| !excluded.iter().any(|it| it == tool)).map(|tool| format!("!{tool}"));
    ["*".to_owned()].into_iter().chain(exceptions).collect::<Vec<_>>().try_into().map_err(Error::invalid)
}
