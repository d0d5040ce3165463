//! Authenticates the client at a token or revocation endpoint.

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{
    HeaderMap, HeaderValue,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::{Url, form_urlencoded};

use super::{
    Error, Registration,
    document::Document,
    request::{HttpResponse, send},
};

/// The fields of a form that hold a secret.
const SECRET_FIELDS: [&str; 4] = ["code", "code_verifier", "refresh_token", "token"];
/// Error codes that may only mean that the client secret was sent by the wrong method.
const CLIENT_REFUSALS: [&str; 6] =
    ["invalid_client", "unauthorized_client", "invalid_request", "access_denied", "http_400", "http_401"];
/// The characters to percent-encode: all except those that RFC 3986 calls unreserved.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// An endpoint's response, with the secrets that the request carried so that they can be masked if it quotes them.
pub(super) struct FormResponse {
    pub(super) reply: HttpResponse,
    secrets: Vec<String>,
}

impl FormResponse {
    pub(super) fn read(&self) -> Result<Document, Error> {
        self.reply.read("access_token", &self.secrets)
    }

    fn is_refusal(&self, codes: &[&str]) -> bool {
        matches!(self.read(), Err(Error::Refused { code, .. }) if codes.contains(&code.as_str()))
    }
}

fn percent_encoded(text: &str) -> String {
    utf8_percent_encode(text, ENCODED).to_string()
}

/// Builds an `Authorization` header that is marked as sensitive. `None` if `secret` has invalid characters.
pub(super) fn authorization(scheme: &str, secret: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {secret}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

impl Registration {
    /// The credentials for `Authorization: Basic`, if this client uses that.
    fn basic(&self) -> Option<String> {
        if self.posts_secret {
            return None;
        }
        let secret = self.secret.as_deref()?;
        let encoded = |text: &str| if self.skips_encoding { text.to_owned() } else { percent_encoded(text) };
        Some(STANDARD.encode(format!("{}:{}", encoded(&self.id), encoded(secret))))
    }

    /// Copies of this client, one for each other method of sending its secret.
    fn with_other_methods(&self) -> Vec<Self> {
        let mut tried = vec![self.basic()];
        let mut others = Vec::new();
        for other in [
            Self { posts_secret: true, skips_encoding: false, ..self.clone() },
            Self { posts_secret: false, skips_encoding: false, ..self.clone() },
            Self { posts_secret: false, skips_encoding: true, ..self.clone() },
        ] {
            if !tried.contains(&other.basic()) {
                tried.push(other.basic());
                others.push(other);
            }
        }
        others
    }

    /// Posts a form, and retries with each other authentication method while the endpoint rejects the client. Returns
    /// the response, and the client with the method that got it.
    ///
    /// The methods must be tried because metadata lists those of the authorization server, but not the one that this
    /// client was registered with. Also, Cognito accepts only Basic at its revocation endpoint.
    pub(super) async fn post_by_any_method(
        &self,
        http: &toolway_egress::Client,
        endpoint: &Url,
        fields: &[(&str, &str)],
    ) -> Result<(Self, FormResponse), Error> {
        let first = self.post(http, endpoint, fields).await?;
        if first.is_refusal(&CLIENT_REFUSALS) {
            for other in self.with_other_methods() {
                let answer = other.post(http, endpoint, fields).await?;
                // The first attempt may have used up the authorization code. Its error is then the one to report.
                if answer.is_refusal(&["invalid_grant"]) {
                    break;
                }
                if !answer.is_refusal(&CLIENT_REFUSALS) {
                    return Ok((other, answer));
                }
            }
        }
        Ok((self.clone(), first))
    }

    /// Posts a form, authenticated as this client. With Basic, `client_id` is left out of the form, because some
    /// servers would count it as a second authentication method.
    pub(super) async fn post(
        &self,
        http: &toolway_egress::Client,
        endpoint: &Url,
        fields: &[(&str, &str)],
    ) -> Result<FormResponse, Error> {
        let basic = self.basic();
        let form = {
            let mut form = form_urlencoded::Serializer::new(String::new());
            form.extend_pairs(fields);
            if basic.is_none() {
                form.append_pair("client_id", &self.id);
                if let Some(secret) = &self.secret {
                    form.append_pair("client_secret", secret);
                }
            }
            form.finish()
        };

        let media_type = HeaderValue::from_static("application/x-www-form-urlencoded");
        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, media_type)]);
        headers.extend(basic.as_ref().and_then(|it| authorization("Basic", it)).map(|value| (AUTHORIZATION, value)));
        let reply = send(http, endpoint, headers, form.into()).await?;

        let sent = fields.iter().filter(|(name, _)| SECRET_FIELDS.contains(name)).map(|(_, value)| *value);
        let spellings =
            |it: &str| [it.to_owned(), percent_encoded(it), form_urlencoded::byte_serialize(it.as_bytes()).collect()];
        Ok(FormResponse {
            reply,
            secrets: sent.chain(self.secret.as_deref()).flat_map(spellings).chain(basic).collect(),
        })
    }
}
