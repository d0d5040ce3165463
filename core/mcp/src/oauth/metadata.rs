//! An authorization server's metadata, by RFC 8414 or OpenID Connect.

use url::Url;

use super::{
    Error,
    document::Document,
    request::first_document,
    urls::{for_display, is_same_issuer, require_secure, with_path},
};

/// An authorization server's endpoints and features. Every endpoint has been checked to be safe for secrets. An
/// optional endpoint that failed the check holds its error, which is reported only if that endpoint is needed.
#[derive(Clone, Debug)]
pub(super) struct Metadata {
    /// The issuer exactly as the authorization server wrote it, since a callback's `iss` must equal that.
    pub(super) issuer: String,
    pub(super) token_endpoint: Url,
    pub(super) authorization_endpoint: Option<Result<Url, Error>>,
    pub(super) registration_endpoint: Option<Result<Url, Error>>,
    pub(super) revocation_endpoint: Option<Result<Url, Error>>,
    pub(super) scopes: Vec<String>,
    pub(super) grant_types: Vec<String>,
    pub(super) auth_methods: Vec<String>,
    pub(super) has_pkce: bool,
    pub(super) reads_client_documents: bool,
    pub(super) sends_iss: bool,
}

impl Metadata {
    /// The metadata to assume for an authorization server that publishes none. It is trusted to check PKCE.
    pub(super) fn assumed(issuer: String, token_endpoint: Url) -> Self {
        Self {
            issuer,
            token_endpoint,
            authorization_endpoint: None,
            registration_endpoint: None,
            revocation_endpoint: None,
            scopes: Vec::new(),
            grant_types: Vec::new(),
            auth_methods: Vec::new(),
            has_pkce: true,
            reads_client_documents: false,
            sends_iss: false,
        }
    }

    /// Fetches the metadata of `issuer`, for the MCP server at `server`. A document that names another issuer is never
    /// used.
    pub(super) async fn fetch(
        http: &toolway_egress::Client,
        issuer: &str,
        server: &Url,
    ) -> Result<Option<Self>, Error> {
        first_document(http, &locations(&require_secure(issuer, server)?), |document| {
            Self::read(&document, issuer, server)
        })
        .await
    }

    fn read(document: &Document, expected_issuer: &str, server: &Url) -> Result<Option<Self>, Error> {
        let (Some(issuer), Some(token_endpoint)) = (document.text("issuer"), document.text("token_endpoint")) else {
            return Ok(None);
        };

        if !is_same_issuer(issuer, expected_issuer) {
            let asked = for_display(expected_issuer);
            let named = for_display(issuer);
            return Err(Error::needs_endpoints(format_args!("the metadata of {asked} names another issuer, {named}")));
        }

        let endpoint = |name| document.text(name).map(|url| require_secure(url, server));
        Ok(Some(Self {
            issuer: issuer.to_owned(),
            token_endpoint: require_secure(token_endpoint, server)?,
            authorization_endpoint: endpoint("authorization_endpoint"),
            registration_endpoint: endpoint("registration_endpoint"),
            revocation_endpoint: endpoint("revocation_endpoint"),
            scopes: document.words("scopes_supported"),
            grant_types: document.words("grant_types_supported"),
            auth_methods: document.words("token_endpoint_auth_methods_supported"),
            has_pkce: document.words("code_challenge_methods_supported").iter().any(|method| method == "S256"),
            reads_client_documents: document.is_true("client_id_metadata_document_supported"),
            sends_iss: document.is_true("authorization_response_iss_parameter_supported"),
        }))
    }
}

/// The URLs to try for an issuer's metadata, in order.
fn locations(issuer: &Url) -> [Url; 6] {
    let oauth = "/.well-known/oauth-authorization-server";
    let openid = "/.well-known/openid-configuration";
    let path = issuer.path().trim_end_matches('/');
    [
        // The three locations that the MCP specification lists, in its order.
        format!("{oauth}{path}"),
        format!("{openid}{path}"),
        format!("{path}{openid}"),
        // Locations that servers mounted below a path often use instead.
        format!("{path}{oauth}"),
        oauth.to_owned(),
        openid.to_owned(),
    ]
    .map(|path| with_path(issuer, &path))
}
