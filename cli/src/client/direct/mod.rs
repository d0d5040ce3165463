//! Connects to an MCP server directly, without a gateway.

mod login;
mod oauth;
mod tokens;

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, header::AUTHORIZATION};
use tokio::{sync::mpsc, time::timeout};
use toolway_gateway::masking::Scrubber;
use toolway_mcp::{Arguments, CallOptions, Client, Endpoint, ErrorKind, Event, Options, RawJson, Tool};
use url::Url;

use self::oauth::{OauthLogin, TokenError};
pub(super) use self::tokens::TokenFile;
use super::{
    config::{Auth, Remote, Transport},
    error::{Error, Exit, Result, unless_interrupted},
    network,
    terminal::Spinner,
    tools::{ToolSource, progress_label},
};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct DirectServer {
    url: Url,
    endpoint: Endpoint,
    options: Options,
    has_token: bool,
    /// Masks the credential in everything that is printed. A server can echo its credential, and a command's output
    /// often goes to a model or a log.
    scrubber: Scrubber,
    oauth: Option<OauthLogin>,
    connection: Option<Connection>,
}

struct Connection {
    client: Client,
    tools: Vec<Tool>,
}

impl DirectServer {
    /// Prepares a connection without opening it. `tokens` is called only if the server uses OAuth.
    pub(super) fn new(remote: &Remote, tokens: impl FnOnce(&Url) -> Result<TokenFile>) -> Result<Self> {
        let url = remote.url.read(network::parse_http_url)?;
        let scrubber = Scrubber::default();
        scrubber.learn_from_url(url.as_str());

        let mut headers = HeaderMap::new();
        let mut oauth = None;
        match &remote.auth {
            Auth::None => {}
            Auth::Bearer(setting) => {
                let header = |text: &str| if text.is_empty() { Err("is empty") } else { network::bearer(text) };
                headers.insert(AUTHORIZATION, setting.read(header)?);
                scrubber.learn(setting.text()?.trim());
            }
            Auth::Headers(settings) => {
                for (name, setting) in settings.iter().filter(|(_, setting)| !setting.is_left_out()) {
                    headers.insert(name, setting.read(network::header)?);
                    scrubber.learn_from_header(name.as_str(), setting.text()?.trim());
                }
            }
            Auth::Oauth(client) => {
                oauth = Some(OauthLogin::new(url.clone(), (**client).clone(), tokens(&url)?, scrubber.clone())?)
            }
        }

        let endpoint = match remote.transport {
            Transport::Auto => Endpoint::url,
            Transport::StreamableHttp => Endpoint::streamable_http,
            Transport::Sse => Endpoint::sse,
        };
        let endpoint = endpoint(network::client_for(&url)?, url.clone(), headers);

        let mut options = Options::default();
        options.timeout = remote.timeout;
        options.connect_timeout = remote.timeout;
        let for_results = scrubber.clone();
        options.mask = Some(Arc::new(move |result| for_results.mask_result(result)));
        let has_token = matches!(remote.auth, Auth::Bearer(_));
        Ok(Self { url, endpoint, options, has_token, scrubber, oauth, connection: None })
    }

    /// Signs in with the browser, unless the stored login can be used or refreshed.
    pub(super) async fn login_if_needed(&self) -> Result {
        let oauth = self.require_oauth()?;
        match oauth.usable_header(None).await {
            Ok(_) => Ok(()),
            Err(token_error) => oauth.sign_in(&token_error, &self.endpoint, &self.options).await,
        }
    }

    /// Signs in with the browser, even if the stored login still works.
    pub(super) async fn login_again(&self) -> Result {
        let oauth = self.require_oauth()?;
        // Any refresh that is due happens first. Whether it succeeds does not matter.
        let _ = oauth.usable_header(None).await;
        let token_error = TokenError::LoginNeeded { rejected: oauth.stored_header(), challenge: None };
        oauth.sign_in(&token_error, &self.endpoint, &self.options).await
    }

    fn require_oauth(&self) -> Result<&OauthLogin> {
        let no_oauth = || Exit::Configuration.because("there is nothing to sign in to: `auth.type` is not `oauth`");
        self.oauth.as_ref().ok_or_else(no_oauth)
    }

    /// Revokes the tokens of the stored login, if there is one, at their issuer.
    pub(super) async fn revoke_login(&self) -> Result {
        match &self.oauth {
            Some(oauth) => oauth.revoke().await,
            None => Ok(()),
        }
    }

    /// Closes the connection, so that the server can drop its session.
    pub(super) async fn close(&mut self) {
        if let Some(connection) = self.connection.take() {
            let _ = timeout(CLOSE_TIMEOUT, connection.client.close()).await;
        }
    }

    async fn connected(&mut self) -> Result<&Connection, toolway_mcp::Error> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => Spinner::new("Connecting").during(self.connect()).await?,
        };
        Ok(self.connection.insert(connection))
    }

    async fn connect(&self) -> Result<Connection, toolway_mcp::Error> {
        let mut endpoint = self.endpoint.clone();
        if let Some(oauth) = &self.oauth {
            endpoint = endpoint.authorized_by(Arc::new(oauth.clone()));
        }
        let client = Client::connect(&endpoint, &self.options).await?;
        Ok(Connection { tools: client.tools().await?.items, client })
    }

    /// Runs `work` on the connection. If it fails before it was sent, because a login was needed or the session was
    /// lost, this signs in or reconnects and retries once.
    ///
    /// `rpc_error_exit` is the exit code to use if the server answers with a JSON-RPC error.
    async fn with_connection<T>(
        &mut self,
        rpc_error_exit: Exit,
        work: impl AsyncFn(&Connection) -> Result<T, toolway_mcp::Error>,
    ) -> Result<T> {
        if self.oauth.is_some() && self.connection.is_none() {
            // Refresh the token first, so that a slow refresh does not count against the handshake's timeout.
            self.login_if_needed().await?;
        }

        let mut has_retried = false;
        loop {
            let (error, exit) = match self.connected().await {
                Ok(connection) => match work(connection).await {
                    Ok(outcome) => return Ok(outcome),
                    Err(error) if error.rpc().is_some() && error.dispatched() => (error, rpc_error_exit),
                    Err(error) if error.dispatched() => {
                        return Err(self.failure(&error).adding("the tool may have run"));
                    }
                    Err(error) => (error, Exit::Connection),
                },
                Err(error) => (error, Exit::Connection),
            };

            let may_retry = !has_retried && !error.dispatched();
            has_retried = true;
            match self.oauth.as_ref().and_then(|oauth| Some((oauth, oauth.token_error_of(&error)?))) {
                Some((oauth, token_error)) if may_retry => {
                    oauth.sign_in(&token_error, &self.endpoint, &self.options).await?
                }
                None if may_retry && matches!(error.kind(), ErrorKind::SessionLost) => {}
                _ => return Err(Error { exit, ..self.failure(&error) }),
            }
            self.close().await;
        }
    }

    fn failure(&self, error: &toolway_mcp::Error) -> Error {
        let failure = Exit::Connection.because(self.scrubber.scrub(&error.to_string()));
        match error.challenge() {
            Some(_) if self.has_token => failure.adding("check `auth.token`"),
            Some(_) if self.oauth.is_none() => failure.adding("the server needs `auth`: a token, or OAuth"),
            _ => failure,
        }
    }
}

impl ToolSource for DirectServer {
    fn origin(&self) -> String {
        self.url[..url::Position::AfterPath].to_owned()
    }

    async fn tools(&mut self) -> Result<Vec<RawJson>> {
        let definitions = async |it: &Connection| Ok(it.tools.iter().map(|tool| tool.definition().clone()).collect());
        self.with_connection(Exit::Connection, definitions).await
    }

    async fn tool(&mut self, name: &str) -> Result<Option<RawJson>> {
        self.with_connection(Exit::Connection, async |it| Ok(it.tool(name).map(|tool| tool.definition().clone()))).await
    }

    async fn call(&mut self, tool: &str, arguments: &Arguments) -> Result<RawJson> {
        let result =
            unless_interrupted(self.with_connection(Exit::Tool, async |it| it.call(tool, arguments).await)).await;
        result?.ok_or_else(|| Exit::Connection.because(format_args!("the server no longer has the tool `{tool}`")))
    }
}

impl Connection {
    fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name() == name)
    }

    async fn call(&self, name: &str, arguments: &Arguments) -> Result<Option<RawJson>, toolway_mcp::Error> {
        let Some(tool) = self.tool(name) else { return Ok(None) };
        let (sender, mut events) = mpsc::channel(16);
        let mut options = CallOptions::default();
        options.events = Some(sender);

        let mut call = std::pin::pin!(self.client.call_tool(tool, arguments, options));
        let mut spinner = Spinner::new(&format!("Calling {name}"));
        loop {
            tokio::select! {
                result = spinner.during(&mut call) => return result.map(Some),
                Some(event) = events.recv() => match event {
                    Event::Notice(it) if it.method.ends_with("progress") => {
                        spinner.set_label(&progress_label(name, &it.params));
                    }
                    _ => {}
                },
            }
        }
    }
}
