//! A description's security schemes: where an API key goes, and where a user signs in.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use url::{Origin, Url};

use crate::document::{Defect, Document, Object};

const MAX_SCHEMES: usize = 100;
const MAX_SCOPES: usize = 200;
const MAX_NAME_BYTES: usize = 256;
/// How the names of the headers that carry an API key usually end.
const KEY_NAMES: [&str; 5] = ["api-key", "apikey", "api-token", "auth-token", "access-token"];

/// What is known about a service's credential before it is read. Its parameters are left out of the tools.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CredentialScope {
    /// The only origin that may get the credential.
    pub origin: Origin,
    /// The headers and query parameters that it is known to set.
    pub names: Vec<String>,
    /// Whether it may set headers beside those.
    pub has_headers: bool,
}

impl CredentialScope {
    /// The scope of a credential that sets only what the description's security schemes name.
    pub fn new(origin: Origin) -> Self {
        Self { origin, names: Vec::new(), has_headers: false }
    }
}

/// The ways to get an OAuth token that a description names.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OAuth {
    /// The authorization code flow.
    pub login: Option<OAuthFlow>,
    /// The client credentials flow.
    pub client_credentials: Option<OAuthFlow>,
    /// The issuer of an OpenID Connect scheme, whose metadata has the endpoints.
    pub issuer: Option<String>,
    /// The scopes that the operations need, in all.
    pub scopes: Vec<String>,
}

/// The endpoints of an OAuth flow.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OAuthFlow {
    /// Where a user signs in.
    pub authorization_url: Option<Url>,
    /// Where tokens are requested.
    pub token_url: Url,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Location {
    Path,
    Query,
    Header,
    Cookie,
}

impl Location {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        [Self::Path, Self::Query, Self::Header, Self::Cookie].into_iter().find(|it| it.as_str() == text)
    }

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Path => "path",
            Self::Query => "query",
            Self::Header => "header",
            Self::Cookie => "cookie",
        }
    }
}

/// Where an API key goes.
#[derive(Debug)]
pub(crate) struct KeyPlace {
    pub(crate) location: Location,
    pub(crate) name: String,
}

/// How one operation is authenticated.
#[derive(Clone, Debug, Default)]
pub(crate) struct Security {
    /// Whether the description says that the operation needs no credential.
    pub(crate) is_public: bool,
    /// Where a token goes, unless it goes into `Authorization`.
    pub(crate) token_place: Option<Arc<KeyPlace>>,
    /// The API keys of the whole description.
    pub(crate) keys: Arc<[Arc<KeyPlace>]>,
}

enum Scheme {
    Key(Arc<KeyPlace>),
    Bearer,
    OAuth,
    Other,
}

pub(crate) struct Schemes {
    by_name: IndexMap<String, Scheme>,
    keys: Arc<[Arc<KeyPlace>]>,
    oauth: OAuth,
    scopes: IndexSet<String>,
}

impl Schemes {
    /// A scheme that cannot be read is left out.
    pub(crate) fn read(document: &Document, base: &Url) -> Self {
        let components = document.object(document.root.get("components")).unwrap_or_default();
        let declared = components.get("securitySchemes").or(document.root.get("securityDefinitions"));

        let mut oauth = OAuth::default();
        let mut by_name = IndexMap::new();
        for (name, scheme) in document.object(declared).unwrap_or_default().0.into_iter().take(MAX_SCHEMES) {
            let scheme = document.resolved(&scheme).and_then(|scheme| read_scheme(document, &scheme, base, &mut oauth));
            by_name.extend(scheme.map(|scheme| (name, scheme)));
        }
        let keys = by_name.values().filter_map(Scheme::key).collect();
        Self { by_name, keys, oauth, scopes: IndexSet::new() }
    }

    /// Reads an operation's requirements, and notes the OAuth scopes in them.
    pub(crate) fn security_of(&mut self, document: &Document, operation: &Object) -> Result<Security, Defect> {
        let requirements = operation.get("security").or(document.root.get("security"));
        let mut accepted = Vec::new();
        let mut has_scopes = false;
        for requirement in document.items(requirements)? {
            for (name, scopes) in document.object(&requirement)?.0 {
                let Some(scheme) = self.by_name.get(&name) else { continue };
                // Later requirements are alternatives to the first, so their scopes are not needed too.
                if matches!(scheme, Scheme::OAuth) && !std::mem::replace(&mut has_scopes, true) {
                    let scopes = document.texts(Some(&scopes))?.into_iter().filter(|it| is_scope(it));
                    self.scopes.extend(scopes.take(MAX_SCOPES.saturating_sub(self.scopes.len())));
                }
                accepted.push(scheme);
            }
        }

        let is_public = accepted.is_empty() && (requirements.is_some() || !self.by_name.is_empty());
        // Many descriptions declare a scheme and forget to require it.
        if accepted.is_empty() {
            accepted.extend(self.by_name.values());
        }
        let takes_bearer = accepted.iter().any(|scheme| matches!(scheme, Scheme::Bearer | Scheme::OAuth));
        let token_place = if takes_bearer { None } else { accepted.into_iter().find_map(Scheme::key) };
        Ok(Security { is_public, token_place, keys: self.keys.clone() })
    }

    /// Whether the credential sets this parameter, so that it is no argument.
    pub(crate) fn is_credentials(&self, credential: &CredentialScope, location: Location, name: &str) -> bool {
        let is_key = || self.keys.iter().any(|key| key.location == location && is_same_name(&key.name, name));
        let looks_like_key = || KEY_NAMES.iter().any(|end| name.to_lowercase().replace('_', "-").ends_with(end));
        location != Location::Path
            && (is_key()
                || credential.names.iter().any(|known| is_same_name(known, name))
                || (credential.has_headers && location == Location::Header && looks_like_key()))
    }

    pub(crate) fn into_oauth(self) -> OAuth {
        OAuth { scopes: self.scopes.into_iter().collect(), ..self.oauth }
    }
}

impl Scheme {
    fn key(&self) -> Option<Arc<KeyPlace>> {
        if let Self::Key(place) = self { Some(place.clone()) } else { None }
    }
}

/// Whether some server would take two names for the same. Many ignore case, PHP and CGI write `.`, ` ` or `-` as `_`, and
/// Protobuf's JSON reads `customerId` as `customer_id`.
pub(crate) fn is_same_name(one: &str, other: &str) -> bool {
    folded(one).eq(folded(other))
}

/// The letters that [`is_same_name`] compares.
pub(crate) fn folded(name: &str) -> impl Iterator<Item = char> {
    let letters = name.trim().chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase);
    letters.enumerate().filter_map(|(index, letter)| match letter {
        '_' | '-' | '.' | ' ' => (index == 0).then_some('_'),
        letter => Some(letter),
    })
}

fn is_scope(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// Also adds the scheme's endpoints to `oauth`, unless an earlier scheme has named some.
fn read_scheme(document: &Document, scheme: &Object, base: &Url, oauth: &mut OAuth) -> Result<Scheme, Defect> {
    let lowercase = |key| scheme.text(key).unwrap_or_default().to_lowercase();
    Ok(match lowercase("type").as_str() {
        "apikey" => {
            let name = scheme.text("name").filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()));
            match (Location::parse(&lowercase("in")), name) {
                // Swagger 2.0 has no other way to describe a bearer token.
                (Some(Location::Header), Some(name)) if name.eq_ignore_ascii_case("authorization") => Scheme::Bearer,
                (Some(Location::Path) | None, _) | (_, None) => Scheme::Other,
                (Some(location), Some(name)) => Scheme::Key(Arc::new(KeyPlace { location, name })),
            }
        }
        "http" if lowercase("scheme") == "bearer" => Scheme::Bearer,
        "oauth2" => {
            let flows = document.object(scheme.get("flows"))?;
            let flow = |name, name_in_swagger| -> Result<_, Defect> {
                let is_own = lowercase("flow") == name_in_swagger;
                Ok(read_flow(&if is_own { scheme.clone() } else { document.object(flows.get(name))? }, base))
            };
            let login = flow("authorizationCode", "accesscode")?.filter(|flow| flow.authorization_url.is_some());
            oauth.login = oauth.login.take().or(login);
            oauth.client_credentials = oauth.client_credentials.take().or(flow("clientCredentials", "application")?);
            Scheme::OAuth
        }
        "openidconnect" => {
            let issuer = endpoint(scheme, "openIdConnectUrl", base)
                .and_then(|url| Some(url.as_str().split_once("/.well-known/")?.0.to_owned()));
            oauth.issuer = oauth.issuer.take().or(issuer);
            Scheme::OAuth
        }
        _ => Scheme::Other,
    })
}

fn read_flow(flow: &Object, base: &Url) -> Option<OAuthFlow> {
    let authorization_url = endpoint(flow, "authorizationUrl", base);
    Some(OAuthFlow { authorization_url, token_url: endpoint(flow, "tokenUrl", base)? })
}

/// A relative URL such as `token` lies below the base URL, which is how FastAPI and Swagger UI mean it.
fn endpoint(object: &Object, key: &str, base: &Url) -> Option<Url> {
    let folder: Url = format!("{}/", base.as_str().trim_end_matches('/')).parse().ok()?;
    folder.join(&object.text(key).filter(|text| (1..=2048).contains(&text.len()))?).ok()
}
