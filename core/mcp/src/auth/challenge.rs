//! Parses the `WWW-Authenticate` challenge with which a server asks for a token.

use http::{HeaderMap, StatusCode, header::WWW_AUTHENTICATE};

/// AWS API Gateway and Lambda URLs rename `WWW-Authenticate` to this.
const REMAPPED: &str = "x-amzn-remapped-www-authenticate";

/// A server's demand for authorization: a 401, or a 403 that asks for more scopes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Challenge {
    /// Whether the token is valid but lacks a required scope.
    pub lacks_scope: bool,
    /// The scopes that the request needs.
    pub scopes: Vec<String>,
    /// The URL of the server's protected resource metadata (RFC 9728).
    pub resource_metadata: Option<String>,
}

impl Challenge {
    /// The challenge of a response, if it has one.
    pub fn read(status: StatusCode, headers: &HeaderMap) -> Option<Self> {
        if !matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return None;
        }

        let values = headers.get_all(WWW_AUTHENTICATE).iter().chain(headers.get_all(REMAPPED));
        let params: Vec<_> = values.flat_map(|value| parse(&String::from_utf8_lossy(value.as_bytes()))).collect();
        let param = |name: &str| {
            // RFC 9728 allows `resource_metadata` in any scheme.
            let counts = |it: &&Param| (it.is_bearer || name == "resource_metadata") && !it.value.is_empty();
            params.iter().filter(counts).find(|it| it.name.eq_ignore_ascii_case(name)).map(|it| it.value.clone())
        };
        let lacks_scope = param("error").is_some_and(|error| error == "insufficient_scope");
        (lacks_scope || status == StatusCode::UNAUTHORIZED).then(|| Self {
            lacks_scope,
            scopes: super::scopes_of(&param("scope").unwrap_or_default()),
            resource_metadata: param("resource_metadata"),
        })
    }
}

struct Param {
    is_bearer: bool,
    name: String,
    value: String,
}

/// The parameters of a `WWW-Authenticate` header. Servers leave out commas, quotes and the scheme, so this is more
/// lenient than RFC 9110's grammar.
fn parse(header: &str) -> Vec<Param> {
    let mut params = Vec::new();
    let mut is_bearer = true;
    let mut rest = header;

    // Only a word at the start or after a comma names a scheme.
    let mut may_be_scheme = true;
    loop {
        let word = rest.trim_start_matches([' ', '\t', ',', ';']);
        if word.is_empty() {
            return params;
        }

        may_be_scheme |= rest[..rest.len() - word.len()].contains(',');
        let (name, after) = word.split_at(word.find([' ', '\t', ',', ';', '=']).unwrap_or(word.len()));
        rest = after;
        if let Some(after) = after.trim_start().strip_prefix('=') {
            let (value, after) = split_value(after.trim_start());
            params.push(Param { is_bearer, name: name.to_owned(), value });
            rest = after;
        } else if may_be_scheme {
            is_bearer = name.eq_ignore_ascii_case("bearer");
        }
        may_be_scheme = false;
    }
}

/// Splits `text` into its leading value, quoted or bare, and the rest.
fn split_value(text: &str) -> (String, &str) {
    let Some(quoted) = text.strip_prefix('"') else {
        let (value, rest) = text.split_at(text.find([' ', '\t', ',', ';']).unwrap_or(text.len()));
        return (value.to_owned(), rest);
    };

    let mut value = String::new();
    let mut characters = quoted.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => break,
            '\\' => value.extend(characters.next()),
            other => value.push(other),
        }
    }
    (value, characters.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(status: u16, values: &[&str]) -> Option<Challenge> {
        let header = |value: &&str| (WWW_AUTHENTICATE, http::HeaderValue::from_bytes(value.as_bytes()).unwrap());
        Challenge::read(status.try_into().unwrap(), &values.iter().map(header).collect())
    }

    #[test]
    fn a_challenge_is_read_in_each_form_that_servers_use() {
        for header in [
            r#"Basic realm="a, scope=\"no\"", bearer Scope="read", resource_metadata="https://h/m?a=b""#,
            r#"Bearer scope=read, resource_metadata=https://h/m?a=b"#,
            r#"Bearer realm="r" scope = "read" resource_metadata="https://h/m?a=b""#,
            r#"Bearer, realm="r"; scope="read"; resource_metadata="https://h/m?a=b","#,
            r#"Bearer error_description="Anmeldung nötig", scope="read", resource_metadata="https://h/m?a=b""#,
            r#"Bearer error_description="no "token" here", scope="read", resource_metadata="https://h/m?a=b""#,
            r#"Bearer error_description="give scope=no", scope="read", resource_metadata="https://h/m?a=b""#,
            r#"Bearer realm=My Server, scope="read", resource_metadata="https://h/m?a=b""#,
            r#"DPoP scope="no", resource_metadata="https://h/m?a=b", Bearer scope="read""#,
            r#"Bearer realm="first", scope="", Bearer scope="read", resource_metadata="https://h/m?a=b""#,
            r#"scope="read", resource_metadata="https://h/m?a=b"#,
        ] {
            let found = read(401, &["Negotiate YWJj==", header]).unwrap();
            assert_eq!(found.scopes, ["read"], "{header}");
            assert_eq!(found.resource_metadata.as_deref(), Some("https://h/m?a=b"), "{header}");
        }
    }

    #[test]
    fn a_challenge_is_read_under_the_name_that_aws_gives_it() {
        let headers = HeaderMap::from_iter([(REMAPPED.parse().unwrap(), "Bearer scope=read".parse().unwrap())]);
        assert_eq!(Challenge::read(StatusCode::UNAUTHORIZED, &headers).unwrap().scopes, ["read"]);
    }

    #[test]
    fn any_401_is_a_challenge() {
        for headers in [&[][..], &["Bearer"], &[r#"Bearer resource_metadata="""#], &[r#"=,="\"#]] {
            assert_eq!(read(401, headers), Some(Challenge::default()));
        }
    }

    #[test]
    fn a_403_is_a_challenge_only_if_it_is_about_scopes() {
        assert_eq!(read(403, &[r#"Bearer error="invalid_request""#]), None);
        assert!(read(403, &["Bearer error=insufficient_scope"]).unwrap().lacks_scope);
    }
}
