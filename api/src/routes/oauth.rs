//! The routes that a browser or an authorization server visits during a login. They take no bearer token.

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Redirect},
};
use serde::Deserialize;
use serde_json::Value;
use toolway_gateway::mcp::oauth::Callback;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::{
    extract::{Node, Query},
    problem::Result,
    reply::PRIVATE,
};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(start_login))
        .routes(routes!(receive_callback))
        .routes(routes!(show_login_outcome))
        .routes(routes!(get_client_metadata))
}

/// Mail and chat programs add parameters of their own to a link, so unknown ones are ignored.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Link {
    /// As it is in the link.
    ticket: String,
    /// As in a request to `authorize`.
    return_url: Option<String>,
}

/// Open the `authorization_url` of a problem or an action
#[utoipa::path(get, path = "/oauth/start", tag = "Credentials", params(Link),
    responses((status = SEE_OTHER, description = "To the authorization server.")))]
async fn start_login(gateway: State<Node>, Query(link): Query<Link>) -> Result<impl IntoResponse> {
    Ok((PRIVATE, Redirect::to(gateway.follow_link(&link.ticket, link.return_url.as_deref()).await?.as_str())))
}

/// Take a browser back from an authorization server
///
/// This is the redirect URI to register for a client.
#[utoipa::path(get, path = "/oauth/callback", tag = "Credentials",
    responses((status = SEE_OTHER, description = "To the return URL, with `server` and `code`, or `error`.")))]
async fn receive_callback(gateway: State<Node>, Query(callback): Query<Callback>) -> Result<impl IntoResponse> {
    Ok((PRIVATE, Redirect::to(gateway.receive_callback(callback).await?.as_str())))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Outcome {
    /// The login's code.
    code: Option<String>,
    /// Why there is none.
    error_description: Option<String>,
}

/// Show how a login has ended
///
/// This is the return URL of a tenant that has no `return_urls`.
#[utoipa::path(get, path = "/oauth/return", tag = "Credentials", params(Outcome),
    responses((status = OK, description = "A page.", content_type = "text/plain", body = String)))]
async fn show_login_outcome(Query(outcome): Query<Outcome>) -> impl IntoResponse {
    let page = match outcome.code {
        Some(code) => format!(
            "You have signed in. To connect your account, give this code to the program in which you began, within 10 \
             minutes:\n\n{code}\n\nIf someone else sent you here, close this page. The code would give them your \
             account.\n\nA program sends it as {{\"code\": …}} to POST /v1/servers/{{server}}/authorize/complete.\n"
        ),
        None => format!("The login has failed: {}\n", outcome.error_description.unwrap_or_default()),
    };
    (PRIVATE, page)
}

/// Get Toolway's client ID metadata document
#[utoipa::path(get, path = "/oauth/client-metadata.json", tag = "Credentials",
    responses((status = OK, description = "The document.", body = Object)))]
async fn get_client_metadata(gateway: State<Node>) -> Result<Json<Value>> {
    Ok(Json(gateway.client_metadata()?))
}
