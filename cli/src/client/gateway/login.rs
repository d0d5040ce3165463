//! Connects an account to one of the gateway's servers. The gateway keeps the tokens.

use serde::Deserialize;
use serde_json::json;
use toolway_mcp::RawJson;
use url::Url;

use super::Gateway;
use crate::client::{
    browser::Return,
    error::{Error, Exit, Result},
    terminal,
};

#[derive(Deserialize)]
struct Begun {
    authorization_url: Url,
}

impl Error {
    /// Whether signing in would cure it, and the request is then safe to send again.
    pub(crate) fn needs_login(&self) -> bool {
        self.problem.as_ref().is_some_and(|it| it.authorization_url.is_some() && it.dispatched != Some(true))
    }
}

impl Gateway {
    pub(crate) async fn login(&self, server: &str) -> Result {
        let back = Return::listen(0).await?;
        let wish = RawJson::of(&json!({"return_url": format!("{}?state={}", back.url, back.state)}));
        let begun: Begun = self.post(&["servers", server, "authorize"], wish)?.read().await?;
        let callback = back.visit(&begun.authorization_url).await?;
        let Some(code) = callback.code else {
            let why = callback.error_description.or(callback.error).unwrap_or_default();
            return Err(Exit::Connection.because(format_args!("the login has failed: {why}")));
        };
        let code = RawJson::of(&json!({"code": code}));
        self.post(&["servers", server, "authorize", "complete"], code)?.bytes().await.map(drop)
    }

    /// Does `work`. If it needs a login and someone is there to sign in, does that and then the work again.
    pub(crate) async fn signed_in<T>(&self, server: &str, mut work: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        match work().await {
            Err(error) if error.needs_login() && terminal::is_attended() => self.login(server).await?,
            Err(error) if error.needs_login() => return Err(error.adding(format_args!("run `toolway login {server}`"))),
            outcome => return outcome,
        }
        work().await
    }
}
