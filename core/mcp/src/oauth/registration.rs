//! The three ways to be known to an authorization server.

use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use super::{Discovery, Error, discovery::lists, exchange, is_loopback, read_answer};

const BASIC: &str = "client_secret_basic";
const POST: &str = "client_secret_post";
const NONE: &str = "none";

/// A client, as one authorization server knows it.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Registration {
    /// Its `client_id`.
    pub id: String,
    /// Its `client_secret`.
    pub secret: Option<String>,
    /// Whether the secret goes in a request's body, and not in its header.
    pub(super) posts_secret: bool,
}

fn description(redirect_uri: &Url) -> Value {
    json!({
        "client_name": "Toolway",
        "application_type": if is_loopback(redirect_uri) { "native" } else { "web" },
        "redirect_uris": [redirect_uri],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": NONE,
    })
}

/// The client ID metadata document to serve at `url`.
pub fn client_metadata(url: &Url, redirect_uri: &Url) -> Value {
    let mut document = description(redirect_uri);
    document["client_id"] = url.as_str().into();
    document
}

impl Discovery {
    /// RFC 8414 makes the first of these the default.
    fn auth_method(&self) -> &'static str {
        let supported = self.metadata.token_endpoint_auth_methods_supported.as_ref();
        [BASIC, POST, NONE].into_iter().find(|method| lists(supported, method)).unwrap_or(BASIC)
    }

    /// A client that was registered beforehand.
    pub fn known_client(&self, id: &str, secret: Option<&str>) -> Registration {
        Registration { id: id.to_owned(), secret: secret.map(str::to_owned), posts_secret: self.auth_method() == POST }
    }

    /// The client whose [`client_metadata`] is at `url`, if the authorization server reads such documents.
    pub fn published_client(&self, url: &Url) -> Option<Registration> {
        let is_usable = self.metadata.client_id_metadata_document_supported == Some(true) && url.scheme() == "https";
        is_usable.then(|| self.known_client(url.as_str(), None))
    }

    /// Registers a client by RFC 7591.
    ///
    /// # Errors
    /// The authorization server does not register clients, or refuses this one.
    pub async fn register(&self, http: &toolway_egress::Client, redirect_uri: &Url) -> Result<Registration, Error> {
        let endpoint = self.metadata.registration_endpoint.as_ref().ok_or_else(|| {
            Error::Invalid("its authorization server does not register clients, so it needs a `client_id`".into())
        })?;
        let (mut request, grants) = (description(redirect_uri), self.metadata.grant_types_supported.as_ref());
        request["token_endpoint_auth_method"] = self.auth_method().into();
        if grants.is_some() && !lists(grants, "refresh_token") {
            request["grant_types"] = json!(["authorization_code"]);
        }
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        let (status, body) = exchange(http, endpoint, headers, request.to_string().into()).await?;
        let answer = read_answer(status, &body, &[]).map_err(|error| match error {
            Error::Unavailable(_) => error,
            _ => Error::Invalid(format!("registering a client failed, so it may need a `client_id`: {error}")),
        })?;
        let id = answer["client_id"].as_str().ok_or_else(|| Error::Invalid("the registration has no id".into()))?;
        let method = answer["token_endpoint_auth_method"].as_str().unwrap_or(self.auth_method());
        let secret = answer["client_secret"].as_str().filter(|secret| method != NONE && !secret.is_empty());
        Ok(Registration { id: id.to_owned(), secret: secret.map(str::to_owned), posts_secret: method == POST })
    }
}
