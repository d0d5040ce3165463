//! Reads one server of a config file, in any client's spelling.

use serde_json::{Value, json};

use super::{
    blanks, command, credential,
    file::name_for,
    leftovers,
    members::{Members, plain},
    variables::{Dollars, Filler, Resolve},
};
use crate::{
    Code, Error, Result,
    access::Patterns,
    servers::{Server, Transport},
};

const MAX_TIMEOUT_SECONDS: f64 = 3600.0;

/// One server of a config file, as it is written there.
#[non_exhaustive]
pub struct Entry {
    /// Its name in the file.
    pub source_name: String,
    /// Its name in Toolway.
    pub name: String,
    pub(super) value: Value,
    pub(super) dialect: Dialect,
    /// Whether a list elsewhere in the file switches it off.
    pub(super) is_disabled: bool,
    /// Why another entry gets its name, if one does.
    pub(super) conflict: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    Usual,
    Mcp2cli,
    Registry,
}

/// An entry as Toolway's settings.
#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub struct Converted {
    /// The settings, which have not been checked yet.
    pub server: Server,
    /// The keys that were not used.
    pub ignored: Vec<String>,
    /// The loopback port that its OAuth client is registered with. Only a command line can use that.
    pub callback_port: Option<u16>,
}

impl Converted {
    /// An entry that gives the same server when it is read literally.
    pub fn to_entry(&self) -> Value {
        let Server { url, auth, command, args, env, cwd, disabled, disabled_tools, timeout_seconds, .. } = &self.server;
        let args = command.as_ref().map(|_| args.clone().unwrap_or_default());
        let mut entry = json!({"url": url, "auth": auth, "command": command, "args": args, "env": env, "cwd": cwd,
            "disabled": disabled, "disabled_tools": disabled_tools, "timeout_seconds": timeout_seconds});
        entry.as_object_mut().into_iter().for_each(|members| members.retain(|_, value| !value.is_null()));
        entry
    }
}

impl Entry {
    pub(super) fn new(source_name: &str, value: Value) -> Self {
        let (name, source_name) = (name_for(source_name), source_name.to_owned());
        Self { source_name, name, value, dialect: Dialect::Usual, is_disabled: false, conflict: None }
    }

    /// Whether another entry of the file gets its name.
    pub fn is_shadowed(&self) -> bool {
        self.conflict.is_some()
    }

    /// Whether the file is mcp2cli's.
    pub fn is_mcp2cli(&self) -> bool {
        self.dialect == Dialect::Mcp2cli
    }

    /// With `is_literal`, no value is taken for a variable or for a blank to fill in.
    ///
    /// # Errors
    /// The entry is malformed, a variable cannot be filled, or its credential cannot be carried over.
    pub fn convert(&self, resolve: Resolve, is_literal: bool) -> Result<Converted> {
        if let Some(conflict) = &self.conflict {
            return Err(Error::new(Code::Conflict, conflict.clone()));
        }
        let dollars = match self.dialect {
            // Its placeholders are ours, for the inputs that it declares.
            Dialect::Registry => Dollars::Usual,
            _ if is_literal => Dollars::Literal,
            Dialect::Mcp2cli => Dollars::Mcp2cli,
            Dialect::Usual => Dollars::Usual,
        };
        let mut members = flattened(&self.value)?;
        let mut server = server(&mut members, &Filler::new(dollars, resolve))?;
        server.disabled |= self.is_disabled;
        if server.auth.is_none() {
            leftovers::refuse_credential(&members, &self.value)?;
        }
        if !is_literal {
            blanks::refuse(&server)?;
        }
        let port = members.0.iter().find(|(key, _)| plain(key) == "callbackport").and_then(|(_, port)| port.as_u64());
        let callback_port = port.and_then(|port| port.try_into().ok());
        Ok(Converted { server, ignored: members.0.into_iter().map(|(key, _)| key).collect(), callback_port })
    }
}

/// Cline, Zed, JetBrains and Continue each put some settings in an object of their own.
fn flattened(entry: &Value) -> Result<Members> {
    let entry = entry.as_object().ok_or_else(|| Error::invalid("the entry is not an object"))?;
    let mut members = Members::of("", entry.clone())?;
    for key in ["transport", "command", "requestInit", "requestOptions"] {
        let Some(mut inner) = members.take_object(key)? else { continue };
        let program = inner.take(&["path"]).map(|(_, path)| ("command".to_owned(), path));
        members.0.extend(inner.0.into_iter().chain(program));
    }
    Ok(members)
}

fn server(members: &mut Members, filler: &Filler) -> Result<Server> {
    let is_disabled = members.switch(&["disabled"])? == Some(true);
    let is_disabled = members.switch(&["enabled", "isActive"])? == Some(false) || is_disabled;
    let url = members.text(&["httpUrl", "url", "serverUrl", "baseUrl", "uri"])?;
    let command = members.take(&["command"]).map(|(_, command)| command);
    let kind = members.text(&["type", "transport", "transportType"])?;
    let mut server = match (url, command, kind.as_deref().map(plain).as_deref()) {
        (Some(url), None, None | Some("http" | "streamablehttp" | "sse" | "remote" | "url" | "auto")) => {
            remote(&url, members, filler)?
        }
        (None, Some(command), None | Some("stdio" | "local")) => command::read(command, members, filler)?,
        (None, None, _) => return Err(Error::invalid(why_no_target(members))),
        (.., None) => return Err(Error::invalid("the entry has both `url` and `command`")),
        (.., Some(_)) => {
            let kind = kind.unwrap_or_default();
            return Err(Error::invalid(format!("the type `{kind}` is unknown or does not fit the entry")));
        }
    };
    server.disabled = is_disabled;
    server.disabled_tools = disabled_tools(members)?;
    if let Some(timeout) = members.text(&["timeout_seconds", "tool_timeout_sec"])? {
        server.timeout_seconds = seconds(&filler.fill(&timeout)?)?;
    }
    Ok(server)
}

pub(super) fn remote(url: &str, members: &mut Members, filler: &Filler) -> Result<Server> {
    // No client gives `env` to a URL, but people set their headers' variables there. It stays among the ignored keys.
    let mut own = Members(members.0.get("env").map(|env| ("env".to_owned(), env.clone())).into_iter().collect());
    let env = own.pairs(&["env"]).unwrap_or_default();
    Ok(Server {
        url: Some(filler.fill_url(url, &env)?),
        // Files often name the wrong one of the two, and the clients that read them try both.
        transport: Some(Transport::Auto),
        auth: credential::read(members, filler, &env)?,
        ..Server::default()
    })
}

fn why_no_target(members: &mut Members) -> &'static str {
    if members.take(&["packages"]).is_some() {
        "it has no `remotes`, only `packages`; add its package as a command or a template"
    } else if members.take(&["settings"]).is_some() {
        "it has neither `url` nor `command`; a Zed extension starts it"
    } else {
        "the entry has neither `url` nor `command`"
    }
}

/// Zero is the default. Clients allow more than Toolway's longest time.
fn seconds(text: &str) -> Result<Option<u32>> {
    let seconds = text.trim().parse::<f64>().map_err(|_| Error::invalid("its timeout is not a number of seconds"))?;
    Ok((seconds > 0.0).then(|| seconds.min(MAX_TIMEOUT_SECONDS).ceil() as u32))
}

/// An allow-list becomes exceptions from `*`.
fn disabled_tools(members: &mut Members) -> Result<Patterns> {
    let mut excluded = members.list(&["disabledTools"])?.unwrap_or_default();
    excluded.extend(members.list(&["excludeTools"])?.unwrap_or_default());
    let mut included = members.list(&["includeTools", "enabledTools", "allowedTools"])?;
    // Copilot's allow-list. Other clients keep descriptions or approvals under this key.
    if included.is_none()
        && members.0.get("tools").and_then(Value::as_array).is_some_and(|it| it.iter().all(Value::is_string))
    {
        included = members.list(&["tools"])?;
    }
    // This also limits the list's length, before it is searched.
    let only_excluded = Patterns::try_from(excluded.clone()).map_err(Error::invalid)?;
    let Some(included) = included.filter(|tools| !tools.iter().any(|tool| tool == "*")) else {
        return Ok(only_excluded);
    };
    // Gemini CLI allows `name(arguments)`.
    let included = included.iter().map(|tool| tool.split('(').next().unwrap_or(tool));
    let exceptions = included.filter(|tool| !excluded.iter().any(|it| it == tool)).map(|tool| format!("!{tool}"));
    ["*".to_owned()].into_iter().chain(exceptions).collect::<Vec<_>>().try_into().map_err(Error::invalid)
}
