//! An authorization server's metadata, by RFC 8414 or OpenID Connect.

use url::Url;

use super::{
    Error,
    document::Document,
    exchange::first_document,
    urls::{at, checked, is_same_issuer, shown},
};

/// Its endpoints have been checked. An optional one that is not safe is an error only when it is needed.
#[derive(Clone, Debug)]
pub(super) struct Metadata {
    /// As the authorization server spells it, which is what `iss` is compared with.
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
    /// For an authorization server that publishes none. It is trusted to check PKCE.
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
        first_document(http, &locations(&checked(issuer, server)?), |document| Self::read(&document, issuer, server))
            .await
    }

    fn read(document: &Document, expected_issuer: &str, server: &Url) -> Result<Option<Self>, Error> {
        let (Some(issuer), Some(token_endpoint)) = (document.text("issuer"), document.text("token_endpoint")) else {
            return Ok(None);
        };
        if !is_same_issuer(issuer, expected_issuer) {
            let (asked, named) = (shown(expected_issuer), shown(issuer));
            return Err(Error::needs_endpoints(format_args!("the metadata of {asked} names another issuer, {named}")));
        }
        let endpoint = |name| document.text(name).map(|url| checked(url, server));
        Ok(Some(Self {
            issuer: issuer.to_owned(),
            token_endpoint: checked(token_endpoint, server)?,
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

fn locations(issuer: &Url) -> [Url; 6] {
    let (oauth, openid) = ("/.well-known/oauth-authorization-server", "/.well-known/openid-configuration");
    let path = issuer.path().trim_end_matches('/');
    [
        // The specification's three, in its order.
        format!("{oauth}{path}"),
        format!("{openid}{path}"),
        format!("{path}{openid}"),
        // Where a server that is mounted below a path often has it.
        format!("{path}{oauth}"),
        oauth.to_owned(),
        openid.to_owned(),
    ]
    .map(|path| at(issuer, &path))
}
