//! The three ways to get a client id: registered in advance, a client ID metadata document, or dynamic registration.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use super::{Discovery, Error, document::Document, includes, request::send, urls::is_loopback};

const SECRET_BASIC: &str = "client_secret_basic";
pub(super) const SECRET_POST: &str = "client_secret_post";
const NO_SECRET: &str = "none";
/// A secret that expires sooner than this is not used for a new login.
const MIN_SECRET_LIFETIME: Duration = Duration::from_secs(3600);

/// An OAuth client's credentials at one authorization server.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Registration {
    /// The `client_id`.
    pub id: String,
    /// The `client_secret`. A public client has none.
    pub secret: Option<String>,
    /// Whether the secret is sent in the request's body. Otherwise it is sent with HTTP Basic.
    pub(super) posts_secret: bool,
    /// Whether HTTP Basic carries the id and secret without percent-encoding, for a server that does not decode them.
    #[serde(default)]
    pub(super) skips_encoding: bool,
    /// The scopes and expiry of a dynamic registration, which decide whether it can be reused.
    #[serde(default)]
    pub(super) validity: Validity,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Validity {
    /// The scopes that the client was registered for.
    scopes: Vec<String>,
    /// Whether the authorization server rejected `scopes`, and registered the client with its default scopes instead.
    has_default_scopes: bool,
    /// When the secret expires, in seconds since 1970.
    expires_at: Option<u64>,
}

fn description(redirect_uri: &Url) -> Value {
    json!({
        "client_name": "Toolway",
        "application_type": if is_loopback(redirect_uri) { "native" } else { "web" },
        "redirect_uris": [redirect_uri],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
    })
}

/// The client ID metadata document to serve at `url`.
pub fn client_metadata(url: &Url, redirect_uri: &Url) -> Value {
    let mut document = description(redirect_uri);
    document["client_id"] = url.as_str().into();
    document["token_endpoint_auth_method"] = NO_SECRET.into();
    document
}

impl Discovery {
    /// The client authentication method to try first. `client_secret_post` is preferred because servers disagree about
    /// Basic: some require `client_id` in the form as well, and some reject that.
    fn preferred_auth_method(&self) -> Option<&'static str> {
        [SECRET_POST, SECRET_BASIC, NO_SECRET].into_iter().find(|method| includes(&self.metadata.auth_methods, method))
    }

    /// A client that was registered beforehand.
    pub fn known_client(&self, id: &str, secret: Option<&str>) -> Registration {
        Registration {
            id: id.to_owned(),
            secret: secret.map(str::to_owned),
            // RFC 8414 makes Basic the default.
            posts_secret: self.preferred_auth_method().is_some_and(|method| method != SECRET_BASIC),
            skips_encoding: false,
            validity: Validity::default(),
        }
    }

    /// The client whose [`client_metadata`] is at `url`, if the authorization server reads such documents.
    pub fn published_client(&self, url: &Url) -> Option<Registration> {
        let is_usable = self.metadata.reads_client_documents && url.scheme() == "https";
        is_usable.then(|| self.known_client(url.as_str(), None))
    }

    /// Whether an earlier registration at this authorization server can serve a login for [`Discovery::scopes`].
    pub fn can_reuse(&self, client: &Registration) -> bool {
        let Validity { scopes, has_default_scopes, expires_at } = &client.validity;
        let needed = self.login_scopes(self.scopes.clone());
        // If the scopes were rejected and have changed since, register again: the rejected one may no longer be needed.
        let has_scopes =
            if *has_default_scopes { needed == *scopes } else { needed.iter().all(|it| scopes.contains(it)) };
        let needed_until = (SystemTime::now() + MIN_SECRET_LIFETIME).duration_since(UNIX_EPOCH).unwrap_or_default();
        has_scopes && expires_at.is_none_or(|end| end > needed_until.as_secs())
    }

    /// Registers a client for [`Discovery::scopes`], by RFC 7591.
    ///
    /// # Errors
    /// The authorization server does not register clients, or refuses this one.
    pub async fn register(&self, http: &toolway_egress::Client, redirect_uri: &Url) -> Result<Registration, Error> {
        let unsupported =
            || Error::Invalid("its authorization server does not register clients, so it needs a `client_id`".into());
        let endpoint = self.metadata.registration_endpoint.clone().ok_or_else(unsupported)??;
        let failed =
            |error| Error::Invalid(format!("registering a client failed, so it may need a `client_id`: {error}"));
        let mut refusal = None;

        for request in self.registration_requests(redirect_uri) {
            let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
            match send(http, &endpoint, headers, request.to_string().into()).await?.read("client_id", &[]) {
                Ok(answer) => return Ok(self.registered_client(&request, &answer)),
                Err(error @ Error::Refused { .. }) => refusal = refusal.or(Some(error)),
                Err(error @ Error::Unavailable(_)) => return Err(error),
                Err(error) => return Err(failed(refusal.unwrap_or(error))),
            }
        }
        Err(refusal.map_or_else(unsupported, failed))
    }

    /// The registration requests to try, in order. Most servers need `scope`, but some reject it, and some register
    /// only public clients.
    fn registration_requests(&self, redirect_uri: &Url) -> Vec<Value> {
        let mut base = description(redirect_uri);
        let grant_types = &self.metadata.grant_types;
        if !grant_types.is_empty() && !includes(grant_types, "refresh_token") {
            base["grant_types"] = json!(["authorization_code"]);
        }

        let mut methods = vec![self.preferred_auth_method()];
        if methods[0] != Some(NO_SECRET) && includes(&self.metadata.auth_methods, NO_SECRET) {
            methods.push(Some(NO_SECRET));
        }

        let scope = self.login_scopes(self.scopes.clone()).join(" ");
        let mut requests = Vec::new();
        for method in methods {
            let mut request = base.clone();
            if let Some(method) = method {
                request["token_endpoint_auth_method"] = method.into();
            }

            if !scope.is_empty() {
                let mut with_scope = request.clone();
                with_scope["scope"] = scope.as_str().into();
                requests.push(with_scope);
            }
            requests.push(request);
        }
        requests
    }

    fn registered_client(&self, request: &Value, answer: &Document) -> Registration {
        let offered = &self.metadata.auth_methods;
        let assigned =
            answer.text("token_endpoint_auth_method").filter(|it| offered.is_empty() || includes(offered, it));
        let secret = if assigned == Some(NO_SECRET) { None } else { answer.text("client_secret") };
        let mut client = self.known_client(&answer.identifier("client_id").unwrap_or_default(), secret);
        if let Some(method) = assigned {
            client.posts_secret = method == SECRET_POST;
        }

        let scopes = self.login_scopes(self.scopes.clone());
        client.validity = Validity {
            has_default_scopes: !scopes.is_empty() && request["scope"].is_null(),
            scopes,
            expires_at: secret.and(answer.positive("client_secret_expires_at")).map(|seconds| seconds as u64),
        };
        client
    }
}
