//! Tokens, and the endpoint that issues them.

use std::time::{Duration, SystemTime};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use serde::{Deserialize, Serialize};
use url::{Url, form_urlencoded};

use super::{Discovery, Error, Registration, discovery::contains, exchange, read_answer, scopes_of};

/// A token is renewed this long before it expires, or after nine tenths of its life if that is later.
const EARLY: Duration = Duration::from_secs(60);
const MAX_LIFETIME: f64 = 10.0 * 365.0 * 86_400.0;
/// The fields of a form that are no secret.
const PUBLIC_FIELDS: [&str; 5] = ["grant_type", "redirect_uri", "resource", "scope", "token_type_hint"];

/// Who asks whom for what.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Terms {
    pub(super) issuer: String,
    token_endpoint: Url,
    client: Registration,
    pub(super) resource: String,
    scopes: Vec<String>,
}

/// An access token, and all that it takes to renew it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Grant {
    pub(super) terms: Terms,
    access_token: String,
    pub(super) refresh_token: Option<String>,
    issued_at: SystemTime,
    lifetime: Option<Duration>,
}

impl Discovery {
    pub(super) fn terms(&self, client: Registration, scopes: Vec<String>) -> Terms {
        let (issuer, token_endpoint) = (self.issuer().to_owned(), self.metadata.token_endpoint.clone());
        Terms { issuer, token_endpoint, client, resource: self.resource.clone(), scopes }
    }

    /// Gets a token for the client itself, with no user.
    ///
    /// # Errors
    /// The authorization server refuses or fails.
    pub async fn client_credentials(
        &self,
        http: &toolway_egress::Client,
        client: Registration,
        scopes: Vec<String>,
    ) -> Result<Grant, Error> {
        let scope = scopes.join(" ");
        let form = (!scope.is_empty()).then_some(("scope", scope.as_str()));
        self.terms(client, scopes).request(http, "client_credentials", form.as_slice()).await
    }
}

/// What an endpoint has answered, with the secrets that it was sent and may quote.
pub(super) struct Answer {
    pub(super) status: StatusCode,
    body: Bytes,
    secrets: Vec<String>,
}

impl Answer {
    pub(super) fn read(&self) -> Result<serde_json::Value, Error> {
        read_answer(self.status, &self.body, &self.secrets.iter().map(String::as_str).collect::<Vec<_>>())
    }
}

impl Terms {
    /// Posts a form as the client.
    pub(super) async fn post(
        &self,
        http: &toolway_egress::Client,
        endpoint: &Url,
        fields: &[(&str, &str)],
    ) -> Result<Answer, Error> {
        let encoded = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        let Registration { id, secret, posts_secret } = &self.client;
        let basic = secret.as_ref().filter(|_| !posts_secret);
        let basic = basic.map(|secret| STANDARD.encode(format!("{}:{}", encoded(id), encoded(secret))));
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(fields)
            .extend_pairs(basic.is_none().then_some(("client_id", id)))
            .extend_pairs(secret.as_ref().filter(|_| *posts_secret).map(|secret| ("client_secret", secret)))
            .finish();
        let media_type = HeaderValue::from_static("application/x-www-form-urlencoded");
        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, media_type)]);
        headers.extend(basic.as_ref().and_then(|basic| header("Basic", basic)).map(|value| (AUTHORIZATION, value)));

        let (status, body) = exchange(http, endpoint, headers, form.into()).await?;
        let sent = fields.iter().filter(|(name, _)| !PUBLIC_FIELDS.contains(name)).map(|(_, value)| *value);
        let secrets = sent.chain(secret.as_deref()).flat_map(|it| [it.to_owned(), encoded(it)]).chain(basic);
        Ok(Answer { status, body, secrets: secrets.collect() })
    }

    pub(super) async fn request(
        &self,
        http: &toolway_egress::Client,
        grant_type: &str,
        fields: &[(&str, &str)],
    ) -> Result<Grant, Error> {
        let form = [&[("grant_type", grant_type), ("resource", &self.resource)], fields].concat();
        let issued_at = SystemTime::now();
        let answer = self.post(http, &self.token_endpoint, &form).await?.read()?;
        let text = |field: &str| answer[field].as_str().filter(|text| !text.is_empty());
        let access_token = text("access_token").filter(|token| header("Bearer", token).is_some());
        let access_token =
            access_token.ok_or_else(|| Error::Invalid("the answer has no usable `access_token`".into()))?;
        // Servers call their bearer tokens many things, but these two need a proof that is not made here.
        if let Some(kind) = text("token_type").filter(|it| ["dpop", "mac"].contains(&&*it.to_ascii_lowercase())) {
            return Err(Error::Invalid(format!("the token is of the type {kind}, and not a bearer token")));
        }
        // Some servers write the number as text.
        let seconds = answer["expires_in"].as_f64().or_else(|| text("expires_in")?.parse().ok());
        Ok(Grant {
            terms: Self { scopes: text("scope").map_or_else(|| self.scopes.clone(), scopes_of), ..self.clone() },
            access_token: access_token.to_owned(),
            refresh_token: text("refresh_token").map(str::to_owned),
            issued_at,
            lifetime: seconds.filter(|it| *it > 0.0).map(|it| Duration::from_secs_f64(it.min(MAX_LIFETIME))),
        })
    }
}

fn header(scheme: &str, secret: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {secret}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

impl Grant {
    /// The access token.
    pub fn access_token(&self) -> &str {
        &self.access_token
    }

    /// The `Authorization` header.
    pub fn header(&self) -> HeaderValue {
        header("Bearer", &self.access_token).unwrap_or(HeaderValue::from_static("Bearer"))
    }

    /// The authorization server's identifier.
    pub fn issuer(&self) -> &str {
        &self.terms.issuer
    }

    /// Whether it was issued for the MCP server at this URL. No other may be sent it.
    pub fn is_for(&self, server: &Url) -> bool {
        Url::parse(&self.terms.resource).is_ok_and(|resource| contains(&resource, server))
    }

    /// The scopes that were granted.
    pub fn scopes(&self) -> &[String] {
        &self.terms.scopes
    }

    /// The client, whose secret may have been changed since.
    pub fn client_mut(&mut self) -> &mut Registration {
        &mut self.terms.client
    }

    /// When the access token expires, if the authorization server said so.
    pub fn expires_at(&self) -> Option<SystemTime> {
        Some(self.issued_at + self.lifetime?)
    }

    /// When to get the next access token.
    pub fn renew_at(&self) -> Option<SystemTime> {
        Some(self.expires_at()? - EARLY.min(self.lifetime? / 10))
    }

    /// Whether there is a refresh token.
    pub fn is_refreshable(&self) -> bool {
        self.refresh_token.is_some()
    }

    /// Gets new tokens. The refresh token may be good only once, so do this in one place at a time, and store the
    /// outcome before using it.
    ///
    /// # Errors
    /// There is no refresh token, or the authorization server refuses or fails.
    pub async fn refreshed(&self, http: &toolway_egress::Client) -> Result<Self, Error> {
        let token = self.refresh_token.as_deref().ok_or_else(|| Error::Invalid("there is no refresh token".into()))?;
        let mut new = self.terms.request(http, "refresh_token", &[("refresh_token", token)]).await?;
        new.refresh_token.get_or_insert_with(|| token.to_owned());
        Ok(new)
    }
}
