//! Decides which values in a server's settings are credentials, from their names and from what the values look like.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;

/// A name that has a word ending in one of these, as `PGPASSWORD` does, names a secret.
const SECRET_SUFFIXES: [&str; 6] = ["token", "secret", "password", "passwd", "passphrase", "apikey"];
/// A name that has one of these as a whole word also names a secret.
const SECRET_WORDS: [&str; 16] = [
    "key",
    "pass",
    "pwd",
    "pw",
    "pat",
    "auth",
    "authorization",
    "authentication",
    "bearer",
    "cookie",
    "credential",
    "credentials",
    "jwt",
    "session",
    "sig",
    "signature",
];
/// A name whose last word is one of these names an ordinary setting, even if it has a secret's word too, as `TOKEN_URL`
/// and `AUTH_MODE` do.
const SETTING_WORDS: &str = "accept account address agent alias arn audience branch bucket channel cluster command commit \
    config country currency database dataset db dir directory domain email encoding endpoint env environment features \
    file folder format group header home host hostname id ids index issuer lang language length level limit locale \
    location login method mode model name namespace org organization origin owner path port prefix profile project \
    provider referer region repo repository role root schema scope scopes server sha site slug stage subdomain table team \
    tenant timeout timezone tools toolsets ttl type tz uri url user username version warehouse workspace zone";
/// After one of these words, `key` means an identifier and not a secret, as in `PROJECT_KEY`.
const IDENTIFIER_KEY_KINDS: [&str; 8] =
    ["issue", "partition", "primary", "project", "public", "routing", "sort", "space"];
/// Values that are never secrets, whatever their name.
const FLAG_VALUES: [&str; 6] = ["default", "disabled", "enabled", "false", "optional", "required"];
/// How many levels of nested JSON, lists of pairs and URLs are searched inside one value.
const MAX_DEPTH: usize = 4;

/// How sure it is that a value is a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Certainty {
    /// The value may or may not be a secret. It is masked in errors and stderr, but not in results.
    Possible,
    /// The value is a credential, and is masked everywhere.
    Sure,
}

/// The secrets that have been found so far.
#[derive(Default)]
pub(crate) struct Findings(pub(super) Vec<(String, Certainty)>);

/// Splits a name such as `X-Api-Key`, `API_KEY` or `apiKey` into lower-case words.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for character in name.chars() {
        if character.is_ascii_uppercase() && spaced.ends_with(|last: char| last.is_ascii_lowercase()) {
            spaced.push(' ');
        }
        spaced.push(if character.is_ascii_alphabetic() { character } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_ascii_lowercase).collect()
}

fn names_a_setting(name: &str) -> bool {
    match &words(name)[..] {
        [.., kind, last] if last == "key" => IDENTIFIER_KEY_KINDS.contains(&&**kind),
        [.., kind, last] if last == "id" && kind == "session" => false,
        [.., last] => SETTING_WORDS.split(' ').any(|word| word == last),
        [] => false,
    }
}

fn has_secret_word(name: &str) -> bool {
    words(name).iter().any(|word| SECRET_WORDS.contains(&&**word) || has_secret_suffix(word))
}

pub(crate) fn is_secret_name(name: &str) -> bool {
    has_secret_word(name) && !names_a_setting(name)
}

/// Whether the name can be an identifier's or a secret's. `PROJECT_KEY` and `SECRET_ID` are identifiers at some
/// services and secrets at others, so their values decide.
fn is_ambiguous(name: &str) -> bool {
    let words = words(name);
    let is_identifier = words.last().is_some_and(|last| last == "key" || last == "id");
    is_identifier && has_secret_word(name) && !words.iter().any(|word| word == "public")
}

/// Whether the word names a secret even if its value looks like a path, as `token`, `pgpassword` and `accesstoken` do.
/// `key` and `credentials` do not, because they often name a file.
fn has_secret_suffix(word: &str) -> bool {
    SECRET_SUFFIXES.iter().any(|suffix| word.ends_with(suffix))
}

/// Whether the value has a long run of mixed letters and digits, as generated keys do.
fn looks_random(value: &str) -> bool {
    let is_mixed = |run: &str| {
        let has = |test: fn(&u8) -> bool| run.as_bytes().iter().any(test);
        run.len() >= 16 && has(u8::is_ascii_digit) && has(u8::is_ascii_alphabetic)
    };
    !value.contains(char::is_whitespace) && value.split(|it: char| !it.is_ascii_alphanumeric()).any(is_mixed)
}

fn is_uuid(value: &str) -> bool {
    value.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && value.chars().all(|it| it == '-' || it.is_ascii_hexdigit())
}

/// Whether a text that has no name to judge by, such as a segment of a URL's path, looks like a generated key.
pub(crate) fn looks_like_a_key(segment: &str) -> bool {
    segment.len() >= 20 && looks_random(segment)
}

/// Whether the value looks like a file's path. Base64 can start with a slash too, but it has capitals and no dot.
fn looks_like_a_path(value: &str) -> bool {
    ["/", "./", "../", "~/"].iter().any(|start| value.starts_with(start))
        && (value.contains('.') || !looks_random(value) || !value.contains(char::is_uppercase))
}

fn percent_decoded(text: &str) -> String {
    let escaped = text.replace('+', "%2B").replace('&', "%26").replace('=', "%3D");
    form_urlencoded::parse(escaped.as_bytes()).map(|(decoded, _)| decoded).collect()
}

impl Findings {
    pub(crate) fn add(&mut self, secret: &str, certainty: Certainty) {
        self.0.push((secret.trim().to_owned(), certainty));
    }

    /// Collects the secrets in a header, an environment variable or a parameter. `otherwise` is the certainty for a
    /// value that neither its name nor its form classifies.
    pub(crate) fn read_setting(&mut self, name: &str, value: &str, otherwise: Certainty) {
        self.read_nested(name, value.trim(), otherwise, MAX_DEPTH);
    }

    fn read_nested(&mut self, name: &str, value: &str, otherwise: Certainty, depth: usize) {
        let has_parts = depth > 0 && self.read_parts(name, value, depth - 1);
        if FLAG_VALUES.contains(&&*value.to_ascii_lowercase()) {
            return;
        }

        let is_path = looks_like_a_path(value);
        if is_secret_name(name) && (!is_path || words(name).iter().any(|word| has_secret_suffix(word))) {
            // In `Bearer abc`, only `abc` is the secret.
            let is_scheme =
                |word: &str| name.to_ascii_lowercase().contains("auth") || word.eq_ignore_ascii_case("bearer");
            let secret = match value.split_once(' ') {
                Some((word, rest)) if is_scheme(word) => rest,
                _ => value,
            };
            self.add(secret, Certainty::Sure);
            return;
        }

        if is_ambiguous(name) && !has_parts && !is_path {
            let has_lowercase_and_digits =
                value.contains(char::is_lowercase) && value.contains(|it: char| it.is_ascii_digit());
            if looks_random(value) || is_uuid(value) || (has_lowercase_and_digits && otherwise == Certainty::Sure) {
                self.add(value, Certainty::Sure);
                return;
            }
        }

        let is_short_number = value.len() < 12 && value.parse::<f64>().is_ok();
        if has_parts || is_path || names_a_setting(name) || is_short_number {
            return;
        }

        let is_prose = value.contains([' ', ',']) || (value.len() <= 12 && value.chars().all(char::is_alphabetic));
        let certainty = if looks_random(value) {
            Certainty::Sure
        } else if is_prose {
            Certainty::Possible
        } else {
            otherwise
        };
        self.add(value, certainty);
    }

    /// If the value is composite (a JSON object, a scheme with its credential, a list of pairs or a URL), collects the
    /// secrets in its parts and returns true.
    fn read_parts(&mut self, name: &str, value: &str, depth: usize) -> bool {
        if let Ok(Value::Object(members)) = serde_json::from_str(value) {
            for (name, member) in &members {
                let text = member.as_str().map_or_else(|| member.to_string(), str::to_owned);
                self.read_nested(name, text.trim(), Certainty::Possible, depth);
            }
            return true;
        }

        if let Some((scheme, credential)) = value.split_once(' ')
            && ["bearer", "basic"].contains(&&*scheme.to_ascii_lowercase())
            && !credential.trim().contains(' ')
        {
            self.add(credential, Certainty::Sure);
            if let Some(login) = STANDARD.decode(credential.trim()).ok().and_then(|it| String::from_utf8(it).ok()) {
                self.read_login(&login);
            }
            return true;
        }

        // A cookie, or a connection string such as `Host=db;Password=abc`.
        let items: Vec<_> =
            value.split(if value.contains(';') { ';' } else { ' ' }).filter(|it| !it.trim().is_empty()).collect();
        let pairs: Vec<_> = items.iter().filter_map(|item| item.split_once('=')).collect();
        let is_cookie = words(name).iter().any(|word| word == "cookie");
        if (is_cookie || pairs.len() > 1) && pairs.len() == items.len() {
            let otherwise = if is_cookie { Certainty::Sure } else { Certainty::Possible };
            for (name, value) in pairs {
                self.read_nested(name, value.trim().trim_matches(['"', '\'']), otherwise, depth);
            }
            return true;
        }

        let is_url = value.contains("://") || value.rsplit_once('@').is_some_and(|(login, _)| login.contains(':'));
        if is_url {
            self.read_url_parts(value, depth);
        }
        is_url
    }

    /// Collects the secrets in `user:password`. Some services take their API key as the user.
    fn read_login(&mut self, login: &str) {
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        self.add(password, Certainty::Sure);
        if looks_random(user) {
            self.add(user, Certainty::Sure);
        }
    }

    /// Collects the secrets in a server's own URL. The API never shows its query, so the whole query may be a secret
    /// too.
    pub(crate) fn read_url(&mut self, url: &str) {
        self.read_url_parts(url, MAX_DEPTH);
        if let Some((_, query)) = url.split_once('?') {
            self.add(query, Certainty::Possible);
        }
    }

    /// Collects the parameters of a REST API's base URL that could be keys, since the API repeats them in its responses.
    /// A word, a date or a number is masked only together with its name, because results may have it as data too.
    pub(crate) fn read_base_query(&mut self, url: &str) {
        let query = url.split_once('?').unwrap_or_default().1;
        for (name, value) in form_urlencoded::parse(query.as_bytes()).filter(|(name, _)| !names_a_setting(name)) {
            let is_mixed = value.contains(char::is_lowercase) && value.contains(|it: char| it.is_ascii_digit());
            let is_masked_anyway =
                self.0.iter().any(|(known, certainty)| *known == value && *certainty == Certainty::Sure);
            if value.len() >= 8 && !is_masked_anyway {
                self.add(&if is_mixed { value.into_owned() } else { format!("{name}={value}") }, Certainty::Sure);
            }
        }
    }

    /// Parses the URL by hand, since a database's URL often has several hosts or no scheme, which URL parsers refuse.
    fn read_url_parts(&mut self, url: &str, depth: usize) {
        let (location, query) = url.split_once('?').unwrap_or((url, ""));
        let mut location = location.split_once("://").map_or(location, |(_, rest)| rest);
        // After a `/`, an `@` belongs to the path, unless the `/` is inside the password.
        if let Some((login, rest)) = location.rsplit_once('@')
            && !login.split(':').next().unwrap_or_default().contains('/')
        {
            self.read_login(&percent_decoded(login));
            location = rest;
        }

        for segment in location.split('/').skip(1) {
            if looks_like_a_key(segment) {
                self.add(&percent_decoded(segment), Certainty::Sure);
            } else if is_uuid(segment) {
                // A UUID in the path is the secret of some hosted servers, but only a workspace's id at others.
                self.add(segment, Certainty::Possible);
            }
        }

        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            // A parameter without a value, as in `?abc123`, may itself be the key.
            let (name, value) = if value.is_empty() { ("", &*name) } else { (&*name, &*value) };
            self.read_nested(name, value, Certainty::Possible, depth.saturating_sub(1));
        }
    }

    /// Collects the secrets in a command's arguments: `--token abc`, `--token=abc`, `TOKEN=abc`, `Authorization: Bearer
    /// abc` and URLs. Unlike headers and `env`, arguments are not write-only in the API, so only those that surely are
    /// credentials count.
    pub(crate) fn read_arguments(&mut self, arguments: &[String]) {
        let mut found = Self::default();
        // The previous argument, if it is a flag that may take this one as its value.
        let mut flag = "";
        for argument in arguments {
            let is_name = |name: &str| name.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it));
            let pair =
                argument.split_once(['=', ':']).filter(|(name, value)| is_name(name) && !value.starts_with("//"));
            match pair {
                _ if !argument.starts_with('-') && is_secret_name(flag) => {
                    found.read_setting(flag, argument, Certainty::Possible)
                }
                Some((name, value)) => found.read_setting(name, value, Certainty::Possible),
                None if argument.starts_with('-') => {}
                None => found.read_setting(flag, argument, Certainty::Possible),
            }
            flag = if argument.starts_with('-') && pair.is_none() { argument } else { "" };
        }
        self.0.extend(found.0.into_iter().filter(|(_, certainty)| *certainty == Certainty::Sure));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sure(findings: Findings) -> Vec<String> {
        let sure =
            findings.0.into_iter().filter(|(secret, certainty)| *certainty == Certainty::Sure && !secret.is_empty());
        sure.map(|(secret, _)| secret).collect()
    }

    fn in_setting(name: &str, value: &str, otherwise: Certainty) -> Vec<String> {
        let mut findings = Findings::default();
        findings.read_setting(name, value, otherwise);
        sure(findings)
    }

    #[test]
    fn credentials_are_found_by_their_name_or_their_looks() {
        for (name, value, secret) in [
            ("GITHUB_PERSONAL_ACCESS_TOKEN", "hunter2", "hunter2"),
            ("PGPASSWORD", "/two words", "/two words"),
            ("apiKey", "letmein", "letmein"),
            ("PAGERDUTY_ROUTING_KEY", "a1b2c3d4e5f6g7h8i9j0", "a1b2c3d4e5f6g7h8i9j0"),
            ("VAULT_SECRET_ID", "0b9c1d2e-3f40-4a5b-8c6d-7e8f90a1b2c3", "0b9c1d2e-3f40-4a5b-8c6d-7e8f90a1b2c3"),
            ("AWS_SECRET_ACCESS_KEY", "/aB3dE5fG7hI9jK1lM3nO5", "/aB3dE5fG7hI9jK1lM3nO5"),
            ("GH", "ghp_a1b2c3d4e5f6g7h8i9j0", "ghp_a1b2c3d4e5f6g7h8i9j0"),
            ("Authorization", "Key abc-def", "abc-def"),
            ("Authorization", "Basic dXNlcjpzM2NyZXQh", "s3cret!"),
            ("Cookie", "lang=en; sid=abc-def", "abc-def"),
            ("DATABASE_URL", "postgres://app:p%40ss+word@db1:5432,db2:5432/shop", "p@ss+word"),
            ("DSN", "app:letmein@tcp(db:3306)/shop", "letmein"),
            ("CONNECTION", "Server=db;User Id=app;Password=let me in;", "let me in"),
            ("ENDPOINT", "https://example.com/v1?region=eu-west-1&api_key=letmein", "letmein"),
            ("HOOK_URL", "https://example.com/hooks/a1b2c3d4e5f6g7h8i9j0k1l2", "a1b2c3d4e5f6g7h8i9j0k1l2"),
            ("HEADERS", r#"{"Authorization": "Bearer letmein", "Notion-Version": "2022-06-28"}"#, "letmein"),
        ] {
            assert!(in_setting(name, value, Certainty::Possible).contains(&secret.to_owned()), "{name}");
        }
    }

    #[test]
    fn a_header_with_an_ambiguous_name_is_a_credential_if_it_has_small_letters_and_digits() {
        for name in ["X-Project-Key", "X-Token-Id"] {
            assert_eq!(in_setting(name, "open4sesame", Certainty::Sure), ["open4sesame"]);
        }
    }

    #[test]
    fn other_settings_are_no_credentials_even_among_headers() {
        for (name, value) in [
            ("AWS_REGION", "eu-west-1"),
            ("DATA", "/srv/data/reports"),
            ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/google/account.json"),
            ("TOKEN_FILE", "token.txt"),
            ("AUTH_MODE", "password"),
            ("AUTH", "disabled"),
            ("MAX_TOKENS", "100000"),
            ("JIRA_PROJECT_KEY", "PLATFORM"),
            ("X-Issue-Key", "PLATFORM-123"),
            ("PUBLIC_KEY", "a1b2c3d4e5f6g7h8i9j0"),
            ("NOTION_PAGE_ID", "0123456789abcdef0123456789abcdef"),
            ("API_BASE", "https://example.com/api/v2"),
            ("DATABASE_URL", "postgres://reporting@db/warehouse"),
            ("Notion-Version", "2022-06-28"),
            ("X-Department", "finance"),
            ("X-MCP-Toolsets", "repos,issues"),
        ] {
            assert_eq!(in_setting(name, value, Certainty::Sure), [""; 0], "{name}");
        }
    }

    #[test]
    fn credentials_are_found_among_a_commands_arguments() {
        let arguments = [
            "-y",
            "@scope/server@1.2.3",
            "/srv/data",
            "--region",
            "eu-west-1",
            "--token",
            "first-one",
            "--api-key=second-one",
            "-e",
            "PASSWORD=third-one",
            "--header",
            "X-Api-Key: fourth-one",
            "postgres://a:fifth-one@db/x",
        ];
        let mut findings = Findings::default();
        findings.read_arguments(&arguments.map(String::from));
        assert_eq!(sure(findings), ["first-one", "second-one", "third-one", "fourth-one", "fifth-one"]);
    }
}
