//! What a server says when it refuses a token.

use http::{HeaderMap, StatusCode, header::WWW_AUTHENTICATE};

use crate::{Client, Endpoint, ErrorKind, Options};

/// A 401, or a 403 that asks for more scopes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Challenge {
    /// Whether the token is valid, but does not reach far enough.
    pub lacks_scope: bool,
    /// The scopes that the request needs.
    pub scopes: Vec<String>,
    /// Where the server describes its authorization.
    pub resource_metadata: Option<String>,
}

impl Challenge {
    pub(crate) fn read(status: StatusCode, headers: &HeaderMap) -> Option<Self> {
        if !matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return None;
        }
        let values = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let mut all = values.flat_map(|value| http_auth::ChallengeParser::new(value).map_while(Result::ok));
        let params = all.find(|it| it.scheme.eq_ignore_ascii_case("bearer")).map(|it| it.params).unwrap_or_default();
        let param = |name: &str| {
            params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_unescaped())
        };
        let lacks_scope = param("error").is_some_and(|error| error == "insufficient_scope");
        (lacks_scope || status == StatusCode::UNAUTHORIZED).then(|| Self {
            lacks_scope,
            scopes: super::scopes_of(&param("scope").unwrap_or_default()),
            resource_metadata: param("resource_metadata"),
        })
    }

    /// Connects without a token and lists the tools, since many servers ask for a token only then. `None` is a server
    /// that did not ask.
    ///
    /// # Errors
    /// The server cannot be reached.
    pub async fn provoke(endpoint: &Endpoint, options: &Options) -> Result<Option<Self>, crate::Error> {
        match async { Client::connect(endpoint, options).await?.tools().await }.await {
            Err(error) if matches!(error.kind(), ErrorKind::Network(_) | ErrorKind::Timeout(_)) => Err(error),
            listed => Ok(listed.err().and_then(|error| error.challenge().cloned())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(status: u16, values: &[&'static str]) -> Option<Challenge> {
        let headers = values.iter().map(|value| (WWW_AUTHENTICATE, value.parse().unwrap())).collect();
        Challenge::read(status.try_into().unwrap(), &headers)
    }

    #[test]
    fn the_bearer_challenge_is_found_among_others_and_only_a_403_about_scopes_is_one() {
        let mixed = r#"Basic realm="a, scope=\"no\"", bearer Scope="a b", resource_metadata="https://h/m""#;
        let found = read(401, &["Negotiate", mixed]).unwrap();
        assert_eq!(
            (found.scopes, found.resource_metadata.unwrap()),
            (vec!["a".into(), "b".into()], "https://h/m".into())
        );
        assert_eq!(read(401, &[]), Some(Challenge::default()));
        assert_eq!(read(403, &[r#"Bearer error="invalid_request""#]), None);
        assert!(read(403, &["Bearer error=insufficient_scope"]).unwrap().lacks_scope);
    }
}
