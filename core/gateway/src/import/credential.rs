//! Converts the credential of an entry with a URL to an [`Auth`]. A credential that cannot be imported completely is an
//! error.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::{
    members::{Members, normalize, scalar_text},
    variables::Expander,
};
use crate::{
    base::{Error, Result, document},
    masking::is_secret_name,
    settings::{Auth, Secrets},
};

/// An unused key that contains one of these words may hold the credential, so its server is skipped.
const CREDENTIAL_WORDS: [&str; 9] =
    ["auth", "token", "secret", "header", "apikey", "credential", "password", "bearer", "cert"];
/// The strings under `auth` that name a kind of authentication. Any other string there is a token.
const AUTH_KINDS: [&str; 9] =
    ["none", "true", "bearer", "basic", "oauth", "oauth2", "apikey", "headers", "clientcredentials"];
/// The OAuth settings that Codex, Copilot and Kiro write beside `url`, each with its name in an `oauth` object.
const TOP_LEVEL_OAUTH_KEYS: [(&str, &str); 6] = [
    ("oauthClientId", "client_id"),
    ("oauthClientSecret", "client_secret"),
    ("oauthScopes", "scopes"),
    ("oauthGrantType", "grant_type"),
    ("oauth_resource", "resource"),
    ("scopes", "scopes"),
];
/// Toolway's OAuth settings whose value is a string, each with the keys that clients use for it.
const OAUTH_STRING_KEYS: [(&str, &[&str]); 5] = [
    ("client_id", &["client_id"]),
    ("client_secret", &["client_secret"]),
    ("authorization_endpoint", &["authorization_endpoint", "authorizationUrl"]),
    ("token_endpoint", &["token_endpoint", "tokenUrl"]),
    ("revocation_endpoint", &["revocation_endpoint"]),
];

/// Collects the headers and OAuth settings that an entry gives, in whichever of its keys.
struct CredentialReader<'a> {
    expander: &'a Expander<'a>,
    env: &'a BTreeMap<String, String>,
    headers: Secrets,
    /// The OAuth settings, if the entry asks for OAuth.
    oauth: Option<Members>,
}

/// Takes the credential out of `members`. `env` holds the variables that the entry itself sets.
pub(super) fn read(members: &mut Members, expander: &Expander, env: &BTreeMap<String, String>) -> Result<Option<Auth>> {
    let mut reader = CredentialReader { expander, env, headers: Secrets::new(), oauth: None };
    reader.read_headers(members)?;
    reader.read_token(members, &["bearer_token", "authorization_token", "apiKey"])?;
    let unused = reader.read_auth(members)?;
    reader.collect_oauth(members)?;

    if let Some(key) = members.find_key_containing(&CREDENTIAL_WORDS) {
        return Err(Error::invalid(format!("`{key}` concerns its credential, and cannot be imported; use `headers`")));
    }
    members.0.extend(unused.0);

    let Some(mut settings) = reader.oauth.take() else { return Ok(from_headers(reader.headers)) };
    let oauth = reader.convert_oauth(&mut settings)?;
    members.0.extend(settings.0);

    if reader.headers.is_empty() {
        Ok(Some(oauth))
    } else if oauth == Auth::new(oauth.kind) && reader.headers.keys().any(|name| is_secret_name(name)) {
        // The entry only switches OAuth on. A client would sign in only after a 401, which the header's credential
        // prevents, so the header is what counts.
        Ok(from_headers(reader.headers))
    } else {
        Err(Error::invalid("it has both OAuth and `headers`, and a server can have only one; remove the other"))
    }
}

/// A lone `Authorization: Bearer …` becomes a bearer token. Any other headers stay headers.
fn from_headers(headers: Secrets) -> Option<Auth> {
    let (name, value) = headers.first_key_value()?;
    let is_only_authorization = headers.len() == 1 && name.eq_ignore_ascii_case("authorization");
    if is_only_authorization && let Some(token) = value.expose().strip_prefix("Bearer ") {
        return Some(Auth::bearer(token.to_owned().into()));
    }
    Some(Auth::with_headers(headers))
}

impl CredentialReader<'_> {
    fn expand(&self, text: &str) -> Result<String> {
        self.expander.expand_with_env(text, self.env)
    }

    fn add_header(&mut self, name: &str, value: &str) -> Result<()> {
        let value = value.trim();
        let is_only_scheme = name.eq_ignore_ascii_case("authorization")
            && ["bearer", "basic", "token"].iter().any(|scheme| value.eq_ignore_ascii_case(scheme));
        if is_only_scheme || (value.is_empty() && is_secret_name(name)) {
            return Err(Error::invalid(format!("the header {name} has no credential in it")));
        }
        if self.headers.len() > 64 {
            return Err(Error::invalid("it has more than 64 headers"));
        }

        match self.headers.iter().find(|(other, _)| other.eq_ignore_ascii_case(name)) {
            Some((_, other)) if other.expose() == value => {}
            Some(_) => return Err(Error::invalid(format!("it gives the header {name} twice; remove one"))),
            None => {
                self.headers.insert(name.into(), value.to_owned().into());
            }
        }
        Ok(())
    }

    fn read_headers(&mut self, members: &mut Members) -> Result<()> {
        // `take_pairs` drops a `null`, but a credential's header with that value has to be an error.
        let given = members.0.get("headers").and_then(Value::as_object).into_iter().flatten();
        for (name, _) in given.filter(|(name, value)| value.is_null() && is_secret_name(name)) {
            self.add_header(name, "")?;
        }

        for (name, written) in members.take_pairs(&["headers", "http_headers"])? {
            let value = self.expand(&written)?;
            // `${KEY:-}` marks a header as optional.
            if !(value.is_empty() && written.ends_with(":-}")) {
                self.add_header(&name, &value)?;
            }
        }

        for (name, variable) in members.take_pairs(&["env_http_headers"])? {
            self.add_header(&name, &self.expander.resolve_named("env_http_headers", &variable)?)?;
        }
        Ok(())
    }

    fn read_token(&mut self, members: &mut Members, keys: &[&str]) -> Result<()> {
        let mut tokens = Vec::new();
        if let Some(token) = members.take_text(keys)? {
            tokens.push(self.expand(&token)?);
        }
        if let Some((key, variable)) = members.take(&["bearer_token_env_var", "bearerTokenEnv"]) {
            tokens.push(self.expander.resolve_named(&key, &scalar_text(&key, variable)?)?);
        }

        for token in tokens {
            self.add_header("Authorization", &format!("Bearer {}", token.trim().trim_start_matches("Bearer ")))?;
        }
        Ok(())
    }

    /// Reads `auth`, which is an object in mcp2cli and Cursor, and a kind or a token in FastMCP. Returns the members of
    /// `auth` that it has not used.
    fn read_auth(&mut self, members: &mut Members) -> Result<Members> {
        let mut auth = members.take_object("auth")?.unwrap_or_default();
        match members.take(&["auth", "authType", "authProviderType"]) {
            Some((_, Value::Bool(false))) | None => {}
            Some((key, value)) => {
                let text = scalar_text(&key, value)?;
                let is_kind = key != "auth" || AUTH_KINDS.contains(&&*normalize(&text));
                auth.0.insert(if is_kind { "type" } else { "token" }.into(), text.into());
            }
        }

        let kind = auth.take_text(&["type"])?.map(|kind| normalize(&kind));
        match kind.as_deref() {
            Some("none") => return Ok(Members::default()),
            Some("oauth" | "oauth2" | "dynamicdiscovery") => self.oauth = Some(std::mem::take(&mut auth)),
            Some("clientcredentials") => {
                auth.0.insert("grant_type".into(), "client_credentials".into());
                self.oauth = Some(std::mem::take(&mut auth));
            }
            None if auth.find_key_containing(&["clientid", "scope"]).is_some() => {
                self.oauth = Some(std::mem::take(&mut auth))
            }
            None | Some("bearer" | "headers") => {
                self.read_headers(&mut auth)?;
                self.read_token(&mut auth, &["token"])?;
                // Every key contains the empty string, so this finds any member with content.
                let has_other_content = auth.find_key_containing(&[""]).is_some();
                if self.headers.is_empty() && (kind.is_some() || has_other_content) {
                    return Err(Error::invalid("`auth` has no `token`, `headers` or `CLIENT_ID`"));
                }
            }
            Some(other) => return Err(Error::invalid(format!("`auth` of the type `{other}` cannot be imported"))),
        }

        auth.0.retain(|_, value| value != "");
        Ok(auth)
    }

    /// Collects the OAuth settings from `oauth` and from the keys beside `url`, unless the entry switches OAuth off.
    fn collect_oauth(&mut self, members: &mut Members) -> Result<()> {
        let mut settings = members.take_object("oauth")?;
        let is_on = match &mut settings {
            Some(settings) => settings.take_bool(&["enabled"])?.or(Some(true)),
            None => members.take_bool(&["oauth"])?,
        };

        let mut settings = settings.unwrap_or_default();
        for (key, name) in TOP_LEVEL_OAUTH_KEYS {
            settings.0.extend(members.take(&[key]).map(|(_, value)| (name.to_owned(), value)));
        }

        if is_on.unwrap_or(!settings.0.is_empty()) {
            self.oauth.get_or_insert_default().0.extend(settings.0);
        }
        Ok(())
    }

    fn convert_oauth(&self, settings: &mut Members) -> Result<Auth> {
        let kind = match settings.take_text(&["grant_type"])?.map(|grant| normalize(&grant)).as_deref() {
            None | Some("authorizationcode") => "oauth",
            Some("clientcredentials") => "client_credentials",
            Some(other) => return Err(Error::invalid(format!("the OAuth grant `{other}` cannot be imported"))),
        };

        let mut auth = Map::from_iter([("type".into(), kind.into())]);
        for (name, keys) in OAUTH_STRING_KEYS {
            if let Some(text) = settings.take_text(keys)? {
                auth.insert(name.into(), self.expand(&text)?.into());
            }
        }
        let scopes = self.take_words(settings, &["scopes", "scope"])?;
        if !scopes.is_empty() {
            auth.insert("scopes".into(), scopes.into());
        }
        let parameters = self.authorization_params(settings)?;
        if !parameters.is_empty() {
            auth.insert("authorization_params".into(), parameters.into());
        }

        if let Some(key) = settings.find_key_containing(&["secret", "clientid", "privatekey"]) {
            return Err(Error::invalid(format!("`{key}` concerns its credential, and cannot be imported")));
        }
        // Toolway finds the issuer by discovery, which might lead to another one than the entry names. The client
        // secret must not be sent there.
        let sends_secret_by_discovery = auth.contains_key("client_secret") && !auth.contains_key("token_endpoint");
        if sends_secret_by_discovery
            && let Some(key) = settings.find_key_containing(&["issuer", "authorizationserver", "metadataurl"])
        {
            return Err(Error::invalid(format!("`{key}` is not read; give `authorizationUrl` and `tokenUrl` instead")));
        }
        document::from_value(auth.into())
    }

    /// The extra parameters of the authorization request. A `null` is kept, since it switches a parameter off.
    fn authorization_params(&self, settings: &mut Members) -> Result<Map<String, Value>> {
        let mut parameters = Map::new();
        if let Some((key, given)) = settings.take(&["authorization_params"]) {
            let Value::Object(given) = given else {
                return Err(Error::invalid(format!("`{key}` has to be an object")));
            };
            for (name, value) in given {
                parameters.insert(
                    name,
                    if value.is_null() { value } else { self.expand(&scalar_text(&key, value)?)?.into() },
                );
            }
        }

        for (name, keys) in [("audience", &["audiences", "audience"][..]), ("resource", &["resource"])] {
            let words = self.take_words(settings, keys)?;
            if !words.is_empty() {
                parameters.insert(name.into(), words.join(" ").into());
            }
        }
        Ok(parameters)
    }

    /// Takes a setting that is either a list or one string with spaces between its items, as scopes are.
    fn take_words(&self, settings: &mut Members, keys: &[&str]) -> Result<Vec<String>> {
        let Some((key, value)) = settings.take(keys) else { return Ok(Vec::new()) };
        let items = if let Value::Array(items) = value { items } else { vec![value] };
        let texts = items.into_iter().map(|item| self.expand(&scalar_text(&key, item)?)).collect::<Result<Vec<_>>>()?;
        Ok(texts.join(" ").split_whitespace().map(str::to_owned).collect())
    }
}
