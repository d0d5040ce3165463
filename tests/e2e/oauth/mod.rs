//! OAuth to servers, against an authorization server that misbehaves on demand. `outside` has a real one.

mod client_auth;
mod clients;
mod discovery;
mod logins;
mod overrides;
mod refreshing;
mod registration;
mod revoking;
mod vendors;
mod waiting;

use crate::{
    credentials::{CREDENTIAL, whoami},
    support::*,
};

/// An app whose server `s` each user signs in to.
async fn setup() -> (App, Authority, Fixture) {
    let app = App::start().await;
    let authority = Authority::start().await;
    let server = app.oauth_server("s", &authority).await;
    (app, authority, server)
}

/// Signs in by the `authorization_url` of a problem or an action, and completes the login.
async fn follow_link(api: &Api, holder: &Value, account: &str) {
    let returned = Browser::signed_in_as(account).open(text(&holder["authorization_url"])).await;
    api.complete("s", &returned.code()).await.ok();
}
