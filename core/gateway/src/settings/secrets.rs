//! Keeps a server's secrets out of responses, and from being sent to any destination but the one they were saved for.

use std::collections::BTreeMap;

use serde_json::Value;
use url::Url;

use super::{Auth, OpenApi, Server};
use crate::{
    base::{Result, Secret, document},
    masking::{Certainty, Findings, Scrubber, path_keys},
};

/// Headers or variables, whose values are secret.
pub(crate) type Secrets = BTreeMap<String, Secret>;

impl Server {
    pub(crate) fn parsed_url(&self) -> Option<Url> {
        self.url.as_deref()?.parse().ok()
    }

    /// The URLs among the settings, each with the name of its field.
    fn urls(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let of_description = if let Some(OpenApi::Url(url)) = &self.openapi { Some(("openapi", &**url)) } else { None };
        self.url.as_deref().map(|url| ("url", url)).into_iter().chain(of_description)
    }

    /// Whether `auth` has the same kind and client in both, and leads to the same token endpoint.
    pub(super) fn has_auth_identity_of(&self, other: &Self) -> bool {
        self.auth.as_ref().map(Auth::identity) == other.auth.as_ref().map(Auth::identity)
            && self.oauth_authorities() == other.oauth_authorities()
    }

    /// Whether both servers have the same origin, template or program.
    pub(super) fn has_destination_of(&self, other: &Self) -> bool {
        let origin = |server: &Self| server.home_url().map(|url| url.origin());
        origin(self) == origin(other) && self.template == other.template && self.command == other.command
    }

    pub(crate) fn has_secrets_of(&self, other: &Self) -> bool {
        self.named_secrets() == other.named_secrets()
    }

    /// Each secret, with the name under which the field `secrets` lists it.
    fn named_secrets(&self) -> Vec<(String, &str)> {
        fn members<'a>(field: &'a str, map: Option<&'a Secrets>) -> impl Iterator<Item = (String, &'a str)> {
            map.into_iter().flatten().map(move |(name, value)| (format!("{field}.{name}"), value.expose()))
        }

        let mut secrets = Vec::new();
        for (field, url) in self.urls() {
            if Url::parse(url).is_ok_and(|url| path_keys::has_any(&url)) {
                secrets.push((format!("{field}.path"), url));
            }
            if let Some((_, query)) = url.split_once('?') {
                secrets.push((format!("{field}.query"), query));
            }
        }
        if let Some(auth) = &self.auth {
            if let Some(token) = &auth.token {
                secrets.push(("auth.token".to_owned(), token.expose()));
            }
            if let Some(client_secret) = &auth.client_secret {
                secrets.push(("auth.client_secret".to_owned(), client_secret.expose()));
            }
            secrets.extend(members("auth.headers", auth.headers.as_ref()));
        }
        secrets.extend(members("variables", self.variables.as_ref()));
        secrets.extend(members("env", self.env.as_ref()));
        secrets
    }

    /// The settings without their secrets, whose names are listed in `secrets` instead.
    pub(super) fn redacted(&self) -> Self {
        Self {
            url: self.parsed_url().map(path_keys::shown_url),
            openapi: self.description_url().map(path_keys::shown_url).map(OpenApi::Url).or(self.openapi.clone()),
            auth: self.auth.clone().map(Auth::without_secrets),
            env: None,
            variables: None,
            secrets: self.named_secrets().into_iter().map(|(name, _)| name).collect(),
            ..self.clone()
        }
    }

    /// Copies from `old` the secrets that these settings leave out, if both point to the same destination.
    pub(super) fn inherit_secrets(mut self, old: &Self) -> Self {
        self.inherit_url_secrets(old);
        if !self.has_destination_of(old) {
            return self;
        }
        self.env = self.env.or_else(|| old.env.clone());
        self.variables = self.variables.or_else(|| old.variables.clone());
        if self.has_auth_identity_of(old)
            && let (Some(auth), Some(old)) = (&mut self.auth, &old.auth)
        {
            auth.token = auth.token.take().or_else(|| old.token.clone());
            auth.headers = auth.headers.take().or_else(|| old.headers.clone());
            auth.client_secret = auth.client_secret.take().or_else(|| old.client_secret.clone());
        }
        self
    }

    /// Each URL keeps its own secrets for as long as it keeps its origin.
    fn inherit_url_secrets(&mut self, old: &Self) {
        let inherited = |new: Option<Url>, stored: Option<Url>| {
            let (mut url, stored) = new.zip(stored).filter(|(new, stored)| new.origin() == stored.origin())?;
            path_keys::inherit(&mut url, &stored);
            Some(String::from(url))
        };
        if let Some(url) = inherited(self.parsed_url(), old.parsed_url()) {
            self.url = Some(url);
        }
        if let Some(url) = inherited(self.description_url(), old.description_url()) {
            self.openapi = Some(OpenApi::Url(url));
        }
    }

    /// Applies a JSON merge patch. If the patch changes the destination, the result has only the patch's own secrets.
    pub(crate) fn patched(&self, patch: &Value) -> Result<Self> {
        let mut patched = self.merged(patch)?;
        if let Some(auth) = &mut patched.auth {
            auth.keep_null_params_of(&patch["auth"]);
        }
        Ok(patched)
    }

    fn merged(&self, patch: &Value) -> Result<Self> {
        // Patch a copy without secrets first, to see where the new settings point.
        let preview = document::patched(&self.redacted(), patch)?;
        if !preview.has_destination_of(self) {
            return Ok(preview.inherit_secrets(self));
        }

        let mut base = self.clone();
        if preview.auth.as_ref().map(|auth| auth.kind) != self.auth.as_ref().map(|auth| auth.kind) {
            base.auth = None;
        } else if !preview.has_auth_identity_of(self) {
            base.auth = base.auth.map(Auth::without_secrets);
        }
        let mut merged = document::patched(&base, patch)?;
        merged.inherit_url_secrets(self);
        Ok(merged)
    }

    /// A new scrubber that masks the credentials in these settings.
    pub(crate) fn scrubber(&self) -> Scrubber {
        let scrubber = Scrubber::default();
        self.add_secrets_to(&scrubber);
        scrubber
    }

    /// Adds the credentials in these settings to those that `scrubber` masks.
    pub(crate) fn add_secrets_to(&self, scrubber: &Scrubber) {
        let mut findings = Findings::default();
        for (_, url) in self.urls() {
            findings.read_url(url);
        }
        if let Some(url) = self.url.as_ref().filter(|_| self.is_openapi()) {
            findings.read_base_query(url);
        }
        if let Some(auth) = &self.auth {
            if let Some(token) = &auth.token {
                findings.read_setting("token", token.expose(), Certainty::Sure);
            }
            if let Some(client_secret) = &auth.client_secret {
                findings.add(client_secret.expose(), Certainty::Sure);
            }
            for (name, value) in auth.headers.iter().flatten() {
                findings.read_setting(name, value.expose(), Certainty::Sure);
            }
        }
        for (name, value) in self.env.iter().chain(&self.variables).flatten() {
            findings.read_setting(name, value.expose(), Certainty::Possible);
        }
        findings.read_arguments(self.args.as_deref().unwrap_or_default());
        scrubber.remember(findings);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use toolway_mcp::RawJson;

    use super::*;

    fn stored() -> Server {
        Server::from_json(json!({"url": "https://example.com/mcp?k=1", "auth": {"type": "bearer", "token": "abc"}}))
    }

    #[test]
    fn redacted_settings_list_their_secrets_by_name_only() {
        let expected = Server::from_json(json!({
            "url": "https://example.com/mcp",
            "auth": {"type": "bearer"},
            "secrets": ["url.query", "auth.token"],
        }));
        assert_eq!(stored().redacted(), expected);
    }

    #[test]
    fn settings_that_are_sent_back_keep_their_secrets() {
        assert!(stored().redacted().inherit_secrets(&stored()).has_secrets_of(&stored()));
    }

    #[test]
    fn a_patch_to_another_path_keeps_the_secrets() {
        let patched = stored().patched(&json!({"url": "https://example.com/v2"})).unwrap();
        assert!(patched.has_secrets_of(&stored()));
    }

    #[test]
    fn a_patch_to_another_origin_drops_the_secrets() {
        let patched = stored().patched(&json!({"url": "https://example.org/mcp"})).unwrap();
        assert_eq!(patched.named_secrets(), []);
    }

    #[test]
    fn a_value_of_unknown_kind_is_masked_in_errors_only() {
        let scrubber = Server::from_json(json!({"env": {"A": "blue-whale"}})).scrubber();
        let text = RawJson::of("a blue-whale");
        assert_eq!(scrubber.mask_result(text.clone()), text);
        assert_eq!(scrubber.mask_error(text), RawJson::of("a [redacted]"));
    }

    #[test]
    fn a_uuid_in_the_servers_path_is_masked_in_errors() {
        let url = "https://example.com/0b9c1d2e-3f40-4a5b-8c6d-7e8f90a1b2c3/mcp";
        assert_eq!(
            Server::from_json(json!({"url": url})).scrubber().scrub(&format!("no route {url}.")),
            "no route https://example.com/[redacted]/mcp."
        );
    }
}
