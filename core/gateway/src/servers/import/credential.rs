//! Reads how an entry gives its server a credential. One that cannot be carried over whole is an error.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::{
    members::{Members, plain, word},
    variables::Filler,
};
use crate::{
    Error, Result, document,
    servers::{Auth, Secrets, scrubber::names_a_secret},
};

/// A key with one of these words that nothing has read may be the credential.
const CREDENTIAL_WORDS: [&str; 9] =
    ["auth", "token", "secret", "header", "apikey", "credential", "password", "bearer", "cert"];
/// Any other text under `auth` is a token.
const AUTH_KINDS: [&str; 9] =
    ["none", "true", "bearer", "basic", "oauth", "oauth2", "apikey", "headers", "clientcredentials"];
/// The OAuth settings that Codex, Copilot and Kiro have beside `url`, and their names in an `oauth` object.
const LOOSE_OAUTH_KEYS: [(&str, &str); 6] = [
    ("oauthClientId", "client_id"),
    ("oauthClientSecret", "client_secret"),
    ("oauthScopes", "scopes"),
    ("oauthGrantType", "grant_type"),
    ("oauth_resource", "resource"),
    ("scopes", "scopes"),
];
/// Toolway's settings that are text, and the keys that clients have for them.
const OAUTH_TEXTS: [(&str, &[&str]); 5] = [
    ("client_id", &["client_id"]),
    ("client_secret", &["client_secret"]),
    ("authorization_endpoint", &["authorization_endpoint", "authorizationUrl"]),
    ("token_endpoint", &["token_endpoint", "tokenUrl"]),
    ("revocation_endpoint", &["revocation_endpoint"]),
];

struct Reader<'a> {
    filler: &'a Filler<'a>,
    env: &'a BTreeMap<String, String>,
    headers: Secrets,
    /// The settings for OAuth, if the entry asks for it.
    oauth: Option<Members>,
}

pub(super) fn read(members: &mut Members, filler: &Filler, env: &BTreeMap<String, String>) -> Result<Option<Auth>> {
    let mut reader = Reader { filler, env, headers: Secrets::new(), oauth: None };
    reader.read_headers(members)?;
    reader.read_token(members, &["bearer_token", "authorization_token", "apiKey"])?;
    let unused = reader.read_auth(members)?;
    reader.find_oauth(members)?;
    if let Some(key) = members.key_with(&CREDENTIAL_WORDS) {
        return Err(Error::invalid(format!("`{key}` concerns its credential, and cannot be imported; use `headers`")));
    }
    members.0.extend(unused.0);
    let Some(mut settings) = reader.oauth.take() else { return Ok(from_headers(reader.headers)) };
    let oauth = reader.read_oauth(&mut settings)?;
    members.0.extend(settings.0);
    if reader.headers.is_empty() {
        Ok(Some(oauth))
    } else if oauth == Auth::new(oauth.kind) && reader.headers.keys().any(|name| names_a_secret(name)) {
        // A client signs in only after a 401, which the header prevents.
        Ok(from_headers(reader.headers))
    } else {
        Err(Error::invalid("it has both OAuth and `headers`, and a server can have only one; remove the other"))
    }
}

fn from_headers(headers: Secrets) -> Option<Auth> {
    let (name, value) = headers.first_key_value()?;
    let is_only_authorization = headers.len() == 1 && name.eq_ignore_ascii_case("authorization");
    Some(match value.expose().strip_prefix("Bearer ").filter(|_| is_only_authorization) {
        Some(token) => Auth::bearer(token.to_owned().into()),
        None => Auth::with_headers(headers),
    })
}

impl Reader<'_> {
    fn fill(&self, text: &str) -> Result<String> {
        self.filler.fill_from(text, self.env)
    }

    fn add_header(&mut self, name: &str, value: &str) -> Result<()> {
        let value = value.trim();
        let is_empty = ["", "bearer", "basic", "token"].iter().any(|scheme| value.eq_ignore_ascii_case(scheme));
        if is_empty && names_a_secret(name) && (value.is_empty() || name.eq_ignore_ascii_case("authorization")) {
            return Err(Error::invalid(format!("the header {name} has no credential in it")));
        }
        if self.headers.len() > 64 {
            return Err(Error::invalid("it has more than 64 headers"));
        }
        match self.headers.iter().find(|(other, _)| other.eq_ignore_ascii_case(name)) {
            Some((_, other)) if other.expose() == value => {}
            Some(_) => return Err(Error::invalid(format!("it gives the header {name} twice; remove one"))),
            None => drop(self.headers.insert(name.into(), value.to_owned().into())),
        }
        Ok(())
    }

    fn read_headers(&mut self, members: &mut Members) -> Result<()> {
        let given = members.0.get("headers").and_then(Value::as_object).into_iter().flatten();
        for (name, _) in given.filter(|(name, value)| value.is_null() && names_a_secret(name)) {
            self.add_header(name, "")?;
        }
        for (name, written) in members.pairs(&["headers", "http_headers"])? {
            let value = self.fill(&written)?;
            // `${KEY:-}` marks a header as optional.
            if !(value.is_empty() && written.ends_with(":-}")) {
                self.add_header(&name, &value)?;
            }
        }
        for (name, variable) in members.pairs(&["env_http_headers"])? {
            self.add_header(&name, &self.filler.named("env_http_headers", &variable)?)?;
        }
        Ok(())
    }

    fn read_token(&mut self, members: &mut Members, keys: &[&str]) -> Result<()> {
        let mut tokens = Vec::from_iter(members.text(keys)?.map(|token| self.fill(&token)).transpose()?);
        if let Some((key, variable)) = members.take(&["bearer_token_env_var", "bearerTokenEnv"]) {
            tokens.push(self.filler.named(&key, &word(&key, variable)?)?);
        }
        tokens.iter().try_for_each(|token| {
            self.add_header("Authorization", &format!("Bearer {}", token.trim().trim_start_matches("Bearer ")))
        })
    }

    /// `auth` is an object in mcp2cli and Cursor, and a kind or a token in FastMCP. Gives what it has not used.
    fn read_auth(&mut self, members: &mut Members) -> Result<Members> {
        let mut auth = members.take_object("auth")?.unwrap_or_default();
        match members.take(&["auth", "authType", "authProviderType"]) {
            Some((_, Value::Bool(false))) | None => {}
            Some((key, value)) => {
                let text = word(&key, value)?;
                let is_kind = key != "auth" || AUTH_KINDS.contains(&&*plain(&text));
                auth.0.insert(if is_kind { "type" } else { "token" }.into(), text.into());
            }
        }
        let kind = auth.text(&["type"])?.map(|kind| plain(&kind));
        match kind.as_deref() {
            Some("none") => return Ok(Members::default()),
            Some("oauth" | "oauth2" | "dynamicdiscovery") => self.oauth = Some(std::mem::take(&mut auth)),
            Some("clientcredentials") => {
                auth.0.insert("grant_type".into(), "client_credentials".into());
                self.oauth = Some(std::mem::take(&mut auth));
            }
            None if auth.key_with(&["clientid", "scope"]).is_some() => self.oauth = Some(std::mem::take(&mut auth)),
            None | Some("bearer" | "headers") => {
                self.read_headers(&mut auth)?;
                self.read_token(&mut auth, &["token"])?;
                if self.headers.is_empty() && (kind.is_some() || auth.key_with(&[""]).is_some()) {
                    return Err(Error::invalid("`auth` has no `token`, `headers` or `CLIENT_ID`"));
                }
            }
            Some(other) => return Err(Error::invalid(format!("`auth` of the type `{other}` cannot be imported"))),
        }
        auth.0.retain(|_, value| value != "");
        Ok(auth)
    }

    fn find_oauth(&mut self, members: &mut Members) -> Result<()> {
        let mut settings = members.take_object("oauth")?;
        let is_on = match &mut settings {
            Some(settings) => settings.switch(&["enabled"])?.or(Some(true)),
            None => members.switch(&["oauth"])?,
        };
        let mut settings = settings.unwrap_or_default();
        for (key, name) in LOOSE_OAUTH_KEYS {
            settings.0.extend(members.take(&[key]).map(|(_, value)| (name.to_owned(), value)));
        }
        if is_on.unwrap_or(!settings.0.is_empty()) {
            self.oauth.get_or_insert_default().0.extend(settings.0);
        }
        Ok(())
    }

    fn read_oauth(&self, settings: &mut Members) -> Result<Auth> {
        let kind = match settings.text(&["grant_type"])?.map(|grant| plain(&grant)).as_deref() {
            None | Some("authorizationcode") => "oauth",
            Some("clientcredentials") => "client_credentials",
            Some(other) => return Err(Error::invalid(format!("the OAuth grant `{other}` cannot be imported"))),
        };
        let mut auth = Map::from_iter([("type".into(), kind.into())]);
        for (name, keys) in OAUTH_TEXTS {
            if let Some(text) = settings.text(keys)? {
                auth.insert(name.into(), self.fill(&text)?.into());
            }
        }
        let scopes = self.words(settings, &["scopes", "scope"])?;
        if !scopes.is_empty() {
            auth.insert("scopes".into(), scopes.into());
        }
        let parameters = self.parameters(settings)?;
        if !parameters.is_empty() {
            auth.insert("authorization_params".into(), parameters.into());
        }
        if let Some(key) = settings.key_with(&["secret", "clientid", "privatekey"]) {
            return Err(Error::invalid(format!("`{key}` concerns its credential, and cannot be imported")));
        }
        // Discovery might find another issuer than the one that the secret is meant for.
        let issuer = settings.key_with(&["issuer", "authorizationserver", "metadataurl"]);
        if let Some(key) = issuer.filter(|_| auth.contains_key("client_secret") && !auth.contains_key("token_endpoint"))
        {
            return Err(Error::invalid(format!("`{key}` is not read; give `authorizationUrl` and `tokenUrl` instead")));
        }
        document::from_value(auth.into())
    }

    fn parameters(&self, settings: &mut Members) -> Result<Map<String, Value>> {
        let mut parameters = Map::new();
        if let Some((key, given)) = settings.take(&["authorization_params"]) {
            let Value::Object(given) = given else {
                return Err(Error::invalid(format!("`{key}` has to be an object")));
            };
            for (name, value) in given {
                parameters.insert(name, if value.is_null() { value } else { self.fill(&word(&key, value)?)?.into() });
            }
        }
        for (name, keys) in [("audience", &["audiences", "audience"][..]), ("resource", &["resource"])] {
            let words = self.words(settings, keys)?;
            if !words.is_empty() {
                parameters.insert(name.into(), words.join(" ").into());
            }
        }
        Ok(parameters)
    }

    /// A list, or one text with spaces between its items.
    fn words(&self, settings: &mut Members, keys: &[&str]) -> Result<Vec<String>> {
        let Some((key, value)) = settings.take(keys) else { return Ok(Vec::new()) };
        let items = if let Value::Array(items) = value { items } else { vec![value] };
        let texts = items.into_iter().map(|item| self.fill(&word(&key, item)?)).collect::<Result<Vec<_>>>()?;
        Ok(texts.join(" ").split_whitespace().map(str::to_owned).collect())
    }
}
