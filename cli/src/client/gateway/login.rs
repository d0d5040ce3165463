//! Signs in to one of the gateway's servers through the browser. The gateway stores the tokens.

use serde::Deserialize;
use serde_json::json;
use toolway_mcp::RawJson;
use url::Url;

use super::Gateway;
use crate::client::{
    browser::CallbackListener,
    error::{Error, Exit, Result},
    terminal,
};

#[derive(Deserialize)]
struct Authorization {
    authorization_url: Url,
}

impl Error {
    /// Whether the request failed for lack of a login, and is safe to send again after signing in.
    pub(crate) fn needs_login(&self) -> bool {
        self.problem.as_ref().is_some_and(|it| it.authorization_url.is_some() && it.dispatched != Some(true))
    }
}

impl Gateway {
    pub(crate) async fn login(&self, server: &str) -> Result {
        let listener = CallbackListener::listen(0).await?;
        let request = RawJson::of(&json!({"return_url": format!("{}?state={}", listener.url, listener.state)}));
        let authorization: Authorization = self.post(&["servers", server, "authorize"], request)?.read().await?;

        let callback = listener.open_and_wait(&authorization.authorization_url).await?;
        let Some(code) = callback.code else {
            let why = callback.error_description.or(callback.error).unwrap_or_default();
            return Err(Exit::Connection.because(format_args!("the login has failed: {why}")));
        };

        let code = RawJson::of(&json!({"code": code}));
        self.post(&["servers", server, "authorize", "complete"], code)?.bytes().await.map(drop)
    }

    /// Runs `work`. If it fails for lack of a login and there is a terminal, signs in and runs it once more.
    pub(crate) async fn with_login<T>(&self, server: &str, mut work: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        match work().await {
            Err(error) if error.needs_login() && terminal::is_interactive() => self.login(server).await?,
            Err(error) if error.needs_login() => return Err(error.adding(format_args!("run `toolway login {server}`"))),
            outcome => return outcome,
        }
        work().await
    }
}
