//! The routes that a browser or an authorization server visits during a login. They take no bearer token.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Redirect},
};
use serde::Deserialize;
use serde_json::Value;
use toolway_gateway::{Gateway, mcp::oauth::Callback};
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::{extract::Query, problem::Result, reply::PRIVATE_HEADERS, state::Routes};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(start_login))
        .routes(routes!(receive_callback))
        .routes(routes!(show_login_outcome))
        .routes(routes!(get_client_metadata))
}

/// The query of a login link. Unknown parameters are ignored, because mail and chat programs add their own to links.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct LinkQuery {
    /// The ticket that identifies the login. Pass it exactly as it appears in the link.
    ticket: String,
    /// Where the browser goes after the login. The same rules apply as for `return_url` in a request to `authorize`.
    return_url: Option<String>,
}

/// Start a login from the `authorization_url` of an error or an action
#[utoipa::path(get, path = "/oauth/start", tag = "Credentials", params(LinkQuery),
    responses((status = SEE_OTHER, description = "Redirects to the authorization server.")))]
async fn start_login(gateway: State<Arc<Gateway>>, Query(link): Query<LinkQuery>) -> Result<impl IntoResponse> {
    Ok((
        PRIVATE_HEADERS,
        Redirect::to(gateway.credentials.follow_link(&link.ticket, link.return_url.as_deref()).await?.as_str()),
    ))
}

/// Receive the redirect from an authorization server
///
/// Register this route as the redirect URI of your OAuth client.
#[utoipa::path(get, path = "/oauth/callback", tag = "Credentials",
    responses((status = SEE_OTHER,
        description = "Redirects to the return URL, with `server` and either `code` or `error` in its query.")))]
async fn receive_callback(gateway: State<Arc<Gateway>>, Query(callback): Query<Callback>) -> Result<impl IntoResponse> {
    Ok((PRIVATE_HEADERS, Redirect::to(gateway.credentials.receive_callback(callback).await?.as_str())))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OutcomeQuery {
    /// The code that completes the login. It is present if the user signed in.
    code: Option<String>,
    /// Why the login failed. It is shown if there is no `code`.
    error_description: Option<String>,
}

/// Show the outcome of a login
///
/// A login returns to this page if its tenant has configured no `return_urls`.
#[utoipa::path(get, path = "/oauth/return", tag = "Credentials", params(OutcomeQuery),
    responses((status = OK, description = "Returns a text page for the user.", content_type = "text/plain",
        body = String)))]
async fn show_login_outcome(Query(outcome): Query<OutcomeQuery>) -> impl IntoResponse {
    let page = match outcome.code {
        Some(code) => format!(
            "You have signed in. To connect your account, give this code to the program in which you began, within 10 \
             minutes:\n\n{code}\n\nIf someone else sent you here, close this page. The code would give them your \
             account.\n\nA program sends it as {{\"code\": …}} to POST /v1/servers/{{server}}/authorize/complete.\n"
        ),
        None => format!("The login has failed: {}\n", outcome.error_description.unwrap_or_default()),
    };
    (PRIVATE_HEADERS, page)
}

/// Get Toolway's client ID metadata document
#[utoipa::path(get, path = "/oauth/client-metadata.json", tag = "Credentials",
    responses((status = OK, description = "Returns the metadata document.", body = Object)))]
async fn get_client_metadata(gateway: State<Arc<Gateway>>) -> Result<Json<Value>> {
    Ok(Json(gateway.credentials.client_metadata()?))
}
