//! Keeps a server's secrets out of answers, and away from any other destination.

use serde_json::Value;
use url::Url;

use super::{Auth, LiveServer, Scrubber, Server, path_keys, scrubber::names_a_secret, settings::Secrets};
use crate::{Result, db, document, tenants::Snapshot};

impl Server {
    pub(crate) fn parsed_url(&self) -> Option<Url> {
        self.url.as_deref()?.parse().ok()
    }

    fn query(&self) -> Option<&str> {
        self.url.as_deref()?.split_once('?').map(|(_, query)| query)
    }

    pub(super) fn has_destination_of(&self, other: &Self) -> bool {
        let origin = |server: &Self| server.parsed_url().map(|url| url.origin());
        origin(self) == origin(other) && self.template == other.template && self.command == other.command
    }

    /// Each secret, under the name that `secrets` shows.
    fn named_secrets(&self) -> Vec<(String, &str)> {
        fn members<'a>(field: &'a str, of: Option<&'a Secrets>) -> impl Iterator<Item = (String, &'a str)> {
            of.into_iter().flatten().map(move |(name, value)| (format!("{field}.{name}"), value.expose()))
        }
        let auth = self.auth.as_ref();
        let has_key_in_path = self.parsed_url().is_some_and(|url| path_keys::has_any(&url));
        let path = self.url.as_deref().filter(|_| has_key_in_path).map(|url| ("url.path".to_owned(), url));
        let query = self.query().map(|query| ("url.query".to_owned(), query));
        let token = auth.and_then(|auth| auth.token.as_ref()).map(|token| ("auth.token".to_owned(), token.expose()));
        let secret =
            auth.and_then(|auth| auth.client_secret.as_ref()).map(|it| ("auth.client_secret".to_owned(), it.expose()));
        (path.into_iter().chain(query).chain(token).chain(secret))
            .chain(members("auth.headers", auth.and_then(|auth| auth.headers.as_ref())))
            .chain(members("variables", self.variables.as_ref()))
            .chain(members("env", self.env.as_ref()))
            .collect()
    }

    pub(super) fn redacted(&self) -> Self {
        let url = self.parsed_url().map(path_keys::shown_url);
        let mut shown = Self { url, env: None, variables: None, ..self.clone() };
        shown.secrets = self.named_secrets().into_iter().map(|(name, _)| name).collect();
        if let Some(auth) = &mut shown.auth {
            (auth.token, auth.headers, auth.client_secret) = (None, None, None);
        }
        shown
    }

    /// Takes the secrets that this leaves out from `old`, if both point to the same place.
    pub(super) fn with_secrets_of(mut self, old: &Self) -> Self {
        if !self.has_destination_of(old) {
            return self;
        }
        self.inherit_url_secrets(old);
        self.env = self.env.or_else(|| old.env.clone());
        self.variables = self.variables.or_else(|| old.variables.clone());
        if let (Some(auth), Some(old)) = (&mut self.auth, &old.auth)
            && auth.identity() == old.identity()
        {
            auth.token = auth.token.take().or_else(|| old.token.clone());
            auth.headers = auth.headers.take().or_else(|| old.headers.clone());
            auth.client_secret = auth.client_secret.take().or_else(|| old.client_secret.clone());
        }
        self
    }

    fn inherit_url_secrets(&mut self, old: &Self) {
        let Some((mut url, stored)) = self.parsed_url().zip(old.parsed_url()) else { return };
        if url.query().is_none() {
            url.set_query(stored.query());
        }
        path_keys::restore(&mut url, &stored);
        self.url = Some(url.into());
    }

    /// Applies a merge patch. One that points the server elsewhere keeps only the secrets that it brings.
    pub(super) fn patched(&self, patch: &Value) -> Result<Self> {
        let mut patched = self.merged(patch)?;
        patched.auth.iter_mut().for_each(|auth| auth.keep_omissions_of(&patch["auth"]));
        Ok(patched)
    }

    fn merged(&self, patch: &Value) -> Result<Self> {
        let bare = document::patched(&self.redacted(), patch)?;
        if !bare.has_destination_of(self) {
            return Ok(bare);
        }
        let mut base = self.clone();
        if bare.auth.as_ref().map(|auth| auth.kind) != self.auth.as_ref().map(|auth| auth.kind) {
            base.auth = None;
        } else if bare.auth.as_ref().map(Auth::identity) != self.auth.as_ref().map(Auth::identity) {
            base.auth = self.redacted().auth;
        }
        let mut merged = document::patched(&base, patch)?;
        merged.inherit_url_secrets(self);
        Ok(merged)
    }

    pub(super) fn has_secrets_of(&self, other: &Self) -> bool {
        self.named_secrets() == other.named_secrets()
    }

    pub(crate) fn scrubber(&self) -> Scrubber {
        let scrubber = Scrubber::default();
        scrubber.learn_from(self);
        scrubber
    }
}

impl LiveServer {
    /// A digest of all that decides where a call goes. A waiting call is sent only while this stays the same.
    ///
    /// A new token or password does not change it. Any other header, variable or parameter does, since it may choose a
    /// project or a database.
    pub(crate) fn target(&self, tenant: &Snapshot) -> String {
        let Server { auth, template, variables, command, args, env, cwd, builtin, roots, .. } = &self.settings;
        let url = self.settings.parsed_url();
        let query = url.iter().flat_map(|url| url.query_pairs().into_owned());
        let headers = auth.iter().filter_map(|auth| auth.headers.as_ref());
        let named = headers
            .chain(variables)
            .chain(env)
            .flatten()
            .map(|(name, value)| (name.clone(), value.expose().to_owned()));
        let choices: Vec<_> = query.chain(named).filter(|(name, _)| !names_a_secret(name)).collect();
        let (path, is_per_user) = (url.as_ref().map(Url::path), auth.as_ref().is_some_and(|auth| auth.per_user));
        let target =
            db::json(&(&self.binding, path, is_per_user, choices, template, command, args, cwd, builtin, roots));
        hex::encode(&tenant.key.derive(&["target", &target])[..16])
    }
}
