//! Recognises a command that only proxies stdio to a URL, such as `npx mcp-remote URL`, and imports that URL instead.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{
    command::program_name,
    entry,
    members::Members,
    variables::{Expander, Reference, VariableSyntax},
};
use crate::{
    base::{Error, Result},
    settings::Server,
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Program {
    McpRemote,
    Supergateway,
    McpProxy,
}

/// Flags that take a value and affect only the proxy's own process, so they are ignored.
const LOCAL_FLAGS: [&str; 7] =
    ["--transport", "--host", "--auth-timeout", "--logLevel", "--log-level", "--timeout", "--ping-interval"];
/// Like [`LOCAL_FLAGS`], for flags without a value.
const LOCAL_SWITCHES: [&str; 5] = ["--allow-http", "--debug", "--silent", "--enable-proxy", "-y"];

/// A proxy's parsed arguments. `headers` and `oauth` have the form of an entry's members of those names.
#[derive(Default)]
struct Arguments {
    url: Option<String>,
    headers: Map<String, Value>,
    oauth: Map<String, Value>,
    hidden_tools: Vec<String>,
    unknown_flags: Vec<String>,
}

/// Returns `None` if the command is not such a proxy, and so has to be imported as a command.
pub(super) fn read(
    words: &[String],
    env: &BTreeMap<String, String>,
    members: &mut Members,
    expander: &Expander,
) -> Result<Option<Server>> {
    let proxy_of = |word: &String| match program_name(word) {
        "mcp-remote" => Some(Program::McpRemote),
        "supergateway" => Some(Program::Supergateway),
        "mcp-proxy" => Some(Program::McpProxy),
        _ => None,
    };
    let found = words.iter().enumerate().find_map(|(at, word)| Some((proxy_of(word)?, &words[at + 1..])));
    let Some((proxy, args)) = found else { return Ok(None) };

    let args = args.iter().map(|arg| expander.expand_with_env(arg, env)).collect::<Result<Vec<_>>>()?;
    let mut arguments = Arguments::parse(&args)?;
    // supergateway and mcp-proxy can also serve a local program, and other programs share their names. So an unknown
    // flag means that the command may not be a proxy to a URL.
    if proxy != Program::McpRemote && !arguments.unknown_flags.is_empty() {
        return Ok(None);
    }
    let Some(url) = arguments.url else { return Ok(None) };

    if proxy == Program::McpProxy
        && let Some(token) = access_token(env, members, expander)?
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
        arguments.hidden_tools.extend(members.take_list(&["excludeTools"])?.unwrap_or_default());
        members.0.insert("excludeTools".into(), arguments.hidden_tools.into());
    }

    let mut remote = Members(Map::from_iter([("headers".into(), arguments.headers.into())]));
    if !arguments.oauth.is_empty() {
        remote.0.insert("oauth".into(), arguments.oauth.into());
    }
    // The arguments have been expanded above, and must not be expanded again.
    let refuse = |reference: &Reference| Err(format!("{} cannot be filled", reference.name));
    let server = entry::read_remote(&url, &mut remote, &Expander::new(VariableSyntax::Literal, &refuse))?;

    // Put back what has not been used, so that it is reported and searched for a credential.
    members.0.extend(remote.0);
    if server.auth.is_none() && !env.is_empty() {
        members.0.insert("env".into(), json!(env));
    }
    Ok(Some(server))
}

/// The token that `mcp-proxy` reads from its environment. The entry sets it in `env`, or passes the user's own through
/// with Codex's `env_vars`.
fn access_token(env: &BTreeMap<String, String>, members: &Members, expander: &Expander) -> Result<Option<String>> {
    const NAME: &str = "API_ACCESS_TOKEN";
    let is_passed_on = members.0.get("env_vars").and_then(Value::as_array).is_some_and(|it| it.contains(&NAME.into()));
    match env.get(NAME) {
        Some(token) => expander.expand(token).map(Some),
        None if is_passed_on => expander.resolve_named("env_vars", NAME).map(Some),
        None => Ok(None),
    }
}

impl Arguments {
    fn parse(args: &[String]) -> Result<Self> {
        let mut parsed = Self::default();
        let mut args = args.iter().map(String::as_str);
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

            let (flag, mut attached) = match arg.split_once(['=', ' ']) {
                Some((flag, value)) => (flag, Some(value)),
                None => (arg, None),
            };
            let value = || {
                attached.take().or_else(|| args.next()).ok_or_else(|| Error::invalid(format!("`{flag}` has no value")))
            };
            parsed.apply(flag, value)?;
        }
        Ok(parsed)
    }

    /// Records one flag. `value` consumes and returns the flag's next value.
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
                self.headers.insert("Authorization".into(), format!("Bearer {}", value()?).into());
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
            _ if LOCAL_FLAGS.contains(&flag) => {
                value()?;
            }
            _ if LOCAL_SWITCHES.contains(&flag) => {}
            _ => self.unknown_flags.push(flag.into()),
        }
        Ok(())
    }

    fn set_parameter(&mut self, name: &str, value: Value) {
        self.oauth.insert("authorization_params".into(), json!({name: value}));
    }
}
