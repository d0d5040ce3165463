//! Reads a command that only puts a URL on stdio, such as `npx mcp-remote URL`, as that URL.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{
    command::program_name,
    entry,
    members::Members,
    variables::{Dollars, Filler, Reference},
};
use crate::{Error, Result, servers::Server};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Program {
    McpRemote,
    Supergateway,
    McpProxy,
}

/// Flags with a value that concerns only the proxy's own process.
const LOCAL_FLAGS: [&str; 7] =
    ["--transport", "--host", "--auth-timeout", "--logLevel", "--log-level", "--timeout", "--ping-interval"];
const LOCAL_SWITCHES: [&str; 5] = ["--allow-http", "--debug", "--silent", "--enable-proxy", "-y"];

/// What a proxy's arguments say, under the keys that an entry has for it.
#[derive(Default)]
struct Arguments {
    url: Option<String>,
    headers: Map<String, Value>,
    oauth: Map<String, Value>,
    hidden_tools: Vec<String>,
    unknown_flags: Vec<String>,
}

/// `None` if the command is no such proxy, and so has to run as it is.
pub(super) fn read(
    words: &[String],
    env: &BTreeMap<String, String>,
    members: &mut Members,
    filler: &Filler,
) -> Result<Option<Server>> {
    let proxy_of = |word: &String| match program_name(word) {
        "mcp-remote" => Some(Program::McpRemote),
        "supergateway" => Some(Program::Supergateway),
        "mcp-proxy" => Some(Program::McpProxy),
        _ => None,
    };
    let found = words.iter().enumerate().find_map(|(at, word)| Some((proxy_of(word)?, &words[at + 1..])));
    let Some((proxy, args)) = found else { return Ok(None) };
    let args = args.iter().map(|arg| filler.fill_from(arg, env)).collect::<Result<Vec<_>>>()?;
    let mut arguments = Arguments::parse(&args)?;
    // The other two can also serve a local program, or be another program of the same name.
    let is_understood = proxy == Program::McpRemote || arguments.unknown_flags.is_empty();
    let Some(url) = arguments.url.filter(|_| is_understood) else { return Ok(None) };
    if proxy == Program::McpProxy
        && let Some(token) = access_token(env, members, filler)?
    {
        arguments.headers.insert("Authorization".into(), format!("Bearer {token}").into());
    }
    for flag in arguments.unknown_flags {
        if ["auth", "token", "header", "client", "key", "secret"].iter().any(|word| flag.contains(word)) {
            return Err(Error::invalid(format!("`{flag}` concerns its credential, and cannot be imported")));
        }
        members.0.insert(flag, true.into());
    }
    if !arguments.hidden_tools.is_empty() {
        arguments.hidden_tools.extend(members.list(&["excludeTools"])?.unwrap_or_default());
        members.0.insert("excludeTools".into(), arguments.hidden_tools.into());
    }
    let mut remote = Members(Map::from_iter([("headers".into(), arguments.headers.into())]));
    if !arguments.oauth.is_empty() {
        remote.0.insert("oauth".into(), arguments.oauth.into());
    }
    // The arguments are filled already.
    let nothing = |reference: &Reference| Err(format!("{} cannot be filled", reference.name));
    let server = entry::remote(&url, &mut remote, &Filler::new(Dollars::Literal, &nothing))?;
    members.0.extend(remote.0);
    if server.auth.is_none() && !env.is_empty() {
        members.0.insert("env".into(), json!(env));
    }
    Ok(Some(server))
}

/// `mcp-proxy` reads it from its environment, to which Codex's `env_vars` passes the user's own.
fn access_token(env: &BTreeMap<String, String>, members: &Members, filler: &Filler) -> Result<Option<String>> {
    const NAME: &str = "API_ACCESS_TOKEN";
    let is_passed_on = members.0.get("env_vars").and_then(Value::as_array).is_some_and(|it| it.contains(&NAME.into()));
    match env.get(NAME) {
        Some(token) => filler.fill(token).map(Some),
        None => is_passed_on.then(|| filler.named("env_vars", NAME)).transpose(),
    }
}

impl Arguments {
    fn parse(args: &[String]) -> Result<Self> {
        let (mut parsed, mut args) = (Self::default(), args.iter().map(String::as_str));
        while let Some(arg) = args.next() {
            if !arg.starts_with('-') {
                if ["http://", "https://", "${"].iter().any(|start| arg.starts_with(start)) {
                    parsed.url.get_or_insert_with(|| arg.into());
                } else if !parsed.headers.is_empty() && arg.contains(':') {
                    // supergateway takes several values after one `--header`.
                    parsed.apply("--header", || Ok(arg))?;
                }
                continue;
            }
            let (flag, mut attached) = arg.split_once(['=', ' ']).map_or((arg, None), |(flag, it)| (flag, Some(it)));
            let value = || {
                attached.take().or_else(|| args.next()).ok_or_else(|| Error::invalid(format!("`{flag}` has no value")))
            };
            parsed.apply(flag, value)?;
        }
        Ok(parsed)
    }

    fn apply<'a>(&mut self, flag: &str, mut value: impl FnMut() -> Result<&'a str>) -> Result<()> {
        match flag {
            "--sse" | "--streamableHttp" => self.url = Some(value()?.into()),
            "--header" | "--headers" | "-H" => {
                let first = value()?;
                let (name, text) = match first.split_once(':') {
                    Some(pair) => pair,
                    None if flag == "--header" => {
                        return Err(Error::invalid("a `--header` is not of the form Name: value"));
                    }
                    None => (first, value()?),
                };
                self.headers.insert(name.trim().into(), text.trim().into());
            }
            "--oauth2Bearer" => {
                drop(self.headers.insert("Authorization".into(), format!("Bearer {}", value()?).into()))
            }
            "--static-oauth-client-info" | "--static-oauth-client-metadata" => {
                let client: Map<String, Value> = serde_json::from_str(value()?).map_err(|_| {
                    Error::invalid(format!(
                        "`{flag}` has to be followed by JSON; a file is not read, so put its text there"
                    ))
                })?;
                self.oauth.insert("enabled".into(), true.into());
                self.oauth.extend(client);
            }
            "--resource" => match value()?.trim() {
                "" => self.set_parameter("resource", Value::Null),
                resource => self.set_parameter("resource", resource.into()),
            },
            "--disable-resource-parameter" => self.set_parameter("resource", Value::Null),
            "--ignore-tool" => self.hidden_tools.push(value()?.into()),
            _ if LOCAL_FLAGS.contains(&flag) => _ = value()?,
            _ if LOCAL_SWITCHES.contains(&flag) => {}
            _ => self.unknown_flags.push(flag.into()),
        }
        Ok(())
    }

    fn set_parameter(&mut self, name: &str, value: Value) {
        self.oauth.insert("authorization_params".into(), json!({name: value}));
    }
}
