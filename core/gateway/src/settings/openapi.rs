//! The `openapi` setting of a server, and what follows from it for the server's credentials.

use std::collections::HashMap;

use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use toolway_mcp::RawJson;
use toolway_openapi::{CredentialScope, ReadOptions};
use url::Url;
use utoipa::ToSchema;

use super::{AuthKind, Server};
use crate::{
    base::{Error, Result, document::http_url},
    masking::path_keys,
};

/// The description of an OpenAPI service.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum OpenApi {
    /// The URL to fetch it from.
    Url(String),
    /// The description itself: an object, or its text in a string. Saving it turns it into [`OpenApi::Stored`].
    Document(RawJson),
    /// A description that has been saved.
    Stored(StoredDescription),
}

/// What a server's settings hold in place of an inline description. Its serde form is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StoredDescription {
    /// The SHA-256 of the description, in hex.
    pub digest: String,
    /// The `title` in its `info`.
    pub title: Option<String>,
    /// Its base URL, unless that is relative or missing.
    pub base_url: Option<Url>,
    /// The origins that its OAuth schemes would send a client's secret to.
    #[serde(default)]
    pub oauth_origins: Vec<String>,
}

/// A URL, the text of a description, or a description as an object.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes `OpenApi`, two of whose variants are objects")]
pub(super) enum OpenApiSource {
    Text(String),
    Object(HashMap<String, serde_json::Value>),
}

impl OpenApi {
    /// Reads the value of the setting.
    ///
    /// # Errors
    /// It is neither a string nor an object.
    pub fn from_json(json: RawJson) -> Result<Self, &'static str> {
        if let Some(text) = json.text() {
            let text = text.trim().trim_start_matches('\u{feff}');
            let is_document = text.contains(['\n', '\r']) || text.starts_with('{');
            return Ok(if is_document { Self::Document(json) } else { Self::Url(text.to_owned()) });
        }
        if !json.is_object() {
            return Err("expected a URL, or a description as an object or as text");
        }
        Ok(match json.get_all(["digest", "openapi", "swagger"]) {
            [Some(_), None, None] => json.read().map_or(Self::Document(json), Self::Stored),
            _ => Self::Document(json),
        })
    }
}

impl<'de> Deserialize<'de> for OpenApi {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_json(RawJson::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

impl Server {
    pub(crate) fn is_openapi(&self) -> bool {
        self.openapi.is_some()
    }

    pub(crate) fn description_url(&self) -> Option<Url> {
        if let Some(OpenApi::Url(url)) = &self.openapi { url.parse().ok() } else { None }
    }

    pub(crate) fn stored_description(&self) -> Option<&StoredDescription> {
        if let Some(OpenApi::Stored(stored)) = &self.openapi { Some(stored) } else { None }
    }

    /// The URL whose origin credentials are stored for, and the only one that gets them. It never depends on what is
    /// fetched: without `url`, it is the base of an inline description, or the origin of a fetched one.
    pub(crate) fn home_url(&self) -> Option<Url> {
        self.parsed_url()
            .or_else(|| self.stored_description()?.base_url.clone())
            .or_else(|| self.description_url()?.join("/").ok())
    }

    /// The origins that decide where the OAuth client's secret goes, if the description names the token endpoint.
    pub(super) fn oauth_authorities(&self) -> Vec<String> {
        let is_described = self.auth.as_ref().is_some_and(|auth| {
            matches!(auth.kind, AuthKind::Oauth | AuthKind::ClientCredentials) && auth.token_endpoint.is_none()
        });
        let of_url = self.description_url().map(|url| url.origin().ascii_serialization());
        let of_inline = self.stored_description().into_iter().flat_map(|stored| stored.oauth_origins.clone());
        let home = self.home_url().map(|url| url.origin().ascii_serialization());
        of_url.into_iter().chain(of_inline).filter(|origin| is_described && Some(origin) != home.as_ref()).collect()
    }

    /// Whether calls carry a secret.
    pub(crate) fn has_credential(&self) -> bool {
        self.auth.is_some() || self.parsed_url().is_some_and(|url| url.query().is_some())
    }

    /// How to read the description, which has come from `location` if it was fetched.
    pub(crate) fn read_options(&self, location: Option<Url>) -> ReadOptions {
        let mut options = ReadOptions::default();
        options.base = self.parsed_url();
        options.location = location;
        options.credential = self.home_url().filter(|_| self.has_credential()).map(|home| {
            let mut scope = CredentialScope::new(home.origin());
            scope.names.extend(home.query_pairs().map(|(name, _)| name.into_owned()));
            scope.names.extend(self.auth.iter().flat_map(|auth| &auth.headers).flat_map(|it| it.keys().cloned()));
            scope.has_headers = self.auth.as_ref().is_some_and(|auth| auth.kind == AuthKind::Headers);
            scope
        });
        options
    }

    /// Checks `openapi` and `url`, and brings them into their normal form. Returns the [home URL](Server::home_url).
    pub(super) fn check_openapi(&mut self) -> Result<Url> {
        if let Some(url) = &mut self.url {
            *url = path_keys::checked("url", http_url("url", url)?)?.into();
        }
        if let Some(OpenApi::Url(url)) = &mut self.openapi {
            *url = path_keys::checked("openapi", http_url("openapi", url)?)?.into();
        }
        self.home_url().ok_or_else(|| Error::invalid("the description has no absolute base URL; set `url`"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::settings::Definition;

    fn keeps_credentials(old: Value, new: Value) -> bool {
        Server::from_json(new).keeps_credentials_of(&Server::from_json(old))
    }

    fn inline(base_url: &str, oauth_origin: &str) -> Value {
        json!({"digest": "d", "base_url": base_url, "oauth_origins": [oauth_origin]})
    }

    #[test]
    fn a_string_is_a_description_if_it_has_lines_or_braces() {
        let is_url = |text: &str| matches!(OpenApi::from_json(RawJson::of(text)), Ok(OpenApi::Url(_)));
        let texts = ["https://a.example/openapi.json\n", "a.example", "openapi: 3.0.0\npaths: {}", "{}"];
        assert_eq!(texts.map(is_url), [true, true, false, false]);
    }

    #[test]
    fn credentials_stay_with_the_origin_of_the_calls() {
        let fetched = |url: &str| json!({"openapi": url});
        assert!(keeps_credentials(fetched("https://a.example/v1.json"), fetched("https://a.example/v2.json")));
        assert!(!keeps_credentials(fetched("https://a.example/v1.json"), fetched("https://b.example/v1.json")));

        let stored = |base_url| json!({"openapi": inline(base_url, "https://id.example")});
        assert!(keeps_credentials(stored("https://a.example/v1"), stored("https://a.example/v2")));
        assert!(!keeps_credentials(stored("https://a.example/v1"), stored("https://b.example/v1")));
    }

    #[test]
    fn another_description_cannot_take_a_clients_secret_elsewhere() {
        let with = |openapi: Value, kind: &str| json!({"openapi": openapi, "url": "https://a.example", "auth": {"type": kind}});
        for (old, new) in [
            (json!("https://a.example/openapi.json"), json!("https://b.example/openapi.json")),
            (inline("https://a.example", "https://id.example"), inline("https://a.example", "https://b.example")),
        ] {
            assert!(!keeps_credentials(with(old.clone(), "oauth"), with(new.clone(), "oauth")));
            assert!(keeps_credentials(with(old, "bearer"), with(new, "bearer")));
        }
    }
}
