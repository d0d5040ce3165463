//! Reads one server of a config file, in any client's spelling.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{
    Error, Result, Secret,
    access::Patterns,
    document,
    servers::{Auth, AuthKind, Server, Transport, settings::Secrets},
};

/// The server, and the keys that were not used.
pub(crate) fn read(entry: Value) -> (Result<Server>, Vec<String>) {
    let Value::Object(members) = entry else { return (Err(Error::invalid("the entry is not an object")), Vec::new()) };
    let mut entry = Entry(members);
    let server = entry.server();
    let ignored = if server.is_ok() { entry.0.into_iter().map(|(key, _)| key).collect() } else { Vec::new() };
    (server, ignored)
}

/// The members that have not been read yet.
struct Entry(Map<String, Value>);

impl Entry {
    /// The first of these keys that has a value.
    fn take<T: DeserializeOwned>(&mut self, keys: &[&str]) -> Result<Option<T>> {
        let found = keys.iter().find_map(|key| Some((key, self.0.shift_remove(*key).filter(|it| !it.is_null())?)));
        let Some((key, value)) = found else { return Ok(None) };
        document::from_value(value).map(Some).map_err(|error| Error::invalid(format!("`{key}`: {error}")))
    }

    fn take_secrets(&mut self, key: &str) -> Result<Secrets> {
        let members: Map<String, Value> = self.take(&[key])?.unwrap_or_default();
        let set = members.into_iter().filter(|(_, value)| !value.is_null());
        set.map(|(name, value)| Ok((name, word(key, value)?.into()))).collect()
    }

    fn server(&mut self) -> Result<Server> {
        let mut server = Server {
            url: self.take(&["url", "serverUrl", "httpUrl"])?,
            command: self.take(&["command"])?,
            disabled: self.take(&["disabled"])? == Some(true) || self.take(&["enabled"])? == Some(false),
            disabled_tools: self.disabled_tools()?,
            timeout_seconds: self.take(&["timeout_seconds"])?,
            ..Server::default()
        };
        let kind: Option<String> = self.take(&["type", "transport", "transportType"])?;
        let kind = kind.map(|kind| kind.to_ascii_lowercase().replace(['-', '_'], ""));
        match (&server.url, &server.command, kind.as_deref()) {
            (Some(_), None, None | Some("http" | "streamablehttp" | "sse" | "remote")) => {
                // Files often name the wrong one of the two, and the clients that read them try both.
                server.transport = Some(Transport::Auto);
                server.auth = self.auth()?;
            }
            (None, Some(_), None | Some("stdio" | "local")) => self.command(&mut server)?,
            (None, None, _) => return Err(Error::invalid("the entry has neither `url` nor `command`")),
            (.., None) => return Err(Error::invalid("the entry has both `url` and `command`")),
            (.., Some(kind)) => {
                return Err(Error::invalid(format!("the type `{kind}` is unknown or does not fit the entry")));
            }
        }
        refuse_placeholders(&server)?;
        Ok(server)
    }

    /// An allow-list becomes exceptions from `*`.
    fn disabled_tools(&mut self) -> Result<Patterns> {
        let excluded: Vec<String> = self.take(&["disabledTools", "excludeTools"])?.unwrap_or_default();
        let Some(included) = self.take::<Vec<String>>(&["includeTools"])? else {
            return excluded.try_into().map_err(Error::invalid);
        };
        let exceptions = included.iter().filter(|tool| !excluded.contains(tool)).map(|tool| format!("!{tool}"));
        ["*".to_owned()].into_iter().chain(exceptions).collect::<Vec<_>>().try_into().map_err(Error::invalid)
    }

    fn auth(&mut self) -> Result<Option<Auth>> {
        let mut headers = self.take_secrets("headers")?;
        let auth: Value = self.take(&["auth"])?.unwrap_or_default();
        match (auth["type"].as_str(), auth["token"].as_str()) {
            (Some("bearer"), Some(token)) => {
                drop(headers.insert("Authorization".into(), format!("Bearer {token}").into()))
            }
            (Some("bearer"), None) => return Err(Error::invalid("`auth` has no `token`")),
            (Some("oauth"), _) if headers.is_empty() => return Ok(Some(Auth::new(AuthKind::Oauth))),
            (Some("oauth"), _) => return Err(Error::invalid("`auth` of the type `oauth` cannot go with `headers`")),
            (None | Some("" | "none"), _) => {}
            (Some(other), _) => return Err(Error::invalid(format!("`auth` of the type `{other}` cannot be imported"))),
        }
        Ok(auth_from(headers))
    }

    fn command(&mut self, server: &mut Server) -> Result<()> {
        let args: Vec<Value> = self.take(&["args"])?.unwrap_or_default();
        let args = args.into_iter().map(|arg| word("args", arg)).collect::<Result<Vec<_>>>()?;
        let env = self.take_secrets("env")?;
        let words: Vec<&str> = server.command.iter().chain(&args).map(String::as_str).collect();
        if let Some((url, headers)) = mcp_remote(&words, &env) {
            (server.command, server.url) = (None, Some(url));
            (server.transport, server.auth) = (Some(Transport::Auto), auth_from(headers));
            return Ok(());
        }
        if self.0.contains_key("envFile") {
            return Err(Error::invalid("`envFile` is not read; put its values in `env`"));
        }
        server.args = Some(args).filter(|args| !args.is_empty());
        server.env = Some(env).filter(|env| !env.is_empty());
        server.cwd = self.take(&["cwd"])?;
        Ok(())
    }
}

/// People write ports and switches without quotes.
fn word(key: &str, value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(Error::invalid(format!("`{key}` holds something that is not text"))),
    }
}

fn auth_from(headers: Secrets) -> Option<Auth> {
    let (name, value) = headers.first_key_value()?;
    let is_only_authorization = headers.len() == 1 && name.eq_ignore_ascii_case("authorization");
    Some(match value.expose().strip_prefix("Bearer ").filter(|_| is_only_authorization) {
        Some(token) => Auth::bearer(token.to_owned().into()),
        None => Auth::with_headers(headers),
    })
}

/// `mcp-remote` only puts a URL on stdio. It fills `${NAME}` in its headers from the entry's own `env`.
fn mcp_remote(words: &[&str], env: &Secrets) -> Option<(String, Secrets)> {
    let is_package =
        |word: &&str| word.rsplit(['/', '\\']).next().and_then(|it| it.split('@').next()) == Some("mcp-remote");
    let args = &words[words.iter().position(is_package)? + 1..];
    let fill = |text: &str| {
        env.iter().fold(text.to_owned(), |text, (name, it)| text.replace(&format!("${{{name}}}"), it.expose()))
    };
    let headers = args.windows(2).filter(|pair| pair[0] == "--header").filter_map(|pair| pair[1].split_once(':'));
    let headers = headers.map(|(name, value)| (name.trim().to_owned(), Secret::from(fill(value.trim())))).collect();
    let url = args.iter().map(|arg| fill(arg)).find(|arg| arg.starts_with("http://") || arg.starts_with("https://"))?;
    Some((url, headers))
}

/// A `${VAR}` means the user's own environment. The gateway's would be the wrong one, and holds its secrets.
fn refuse_placeholders(server: &Server) -> Result<()> {
    let text = crate::db::json(server);
    let mut candidates = text.split("${").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    let is_name = |name: &&str| !name.is_empty() && !name.contains('"');
    match candidates.find(is_name).map(|name| name.split(":-").next().unwrap_or(name)) {
        Some(name) => {
            Err(Error::invalid(format!("it uses ${{{name}}}, which the gateway does not expand; put the value in")))
        }
        None => Ok(()),
    }
}
