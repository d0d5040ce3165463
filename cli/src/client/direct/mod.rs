//! A server that is reached with no gateway, as a source of tools.

mod account;
mod login;
mod tokens;

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, header::AUTHORIZATION};
use tokio::{sync::mpsc, time::timeout};
use toolway_gateway::servers::Scrubber;
use toolway_mcp::{Arguments, CallOptions, Client, Endpoint, ErrorKind, Event, Options, RawJson, Tool};
use url::Url;

use self::account::{Account, Lapse};
pub(super) use self::tokens::Tokens;
use super::{
    config::{Auth, Remote, Transport},
    error::{Error, Exit, Result, unless_interrupted},
    network,
    terminal::Spinner,
    tools::{Source, progress_label},
};

const CLOSING_TIME: Duration = Duration::from_secs(2);

pub(super) struct Direct {
    url: Url,
    endpoint: Endpoint,
    options: Options,
    has_token: bool,
    /// A server can quote its credential, and what a command prints often goes to a model or a log.
    scrubber: Scrubber,
    account: Option<Account>,
    connection: Option<Connection>,
}

struct Connection {
    client: Client,
    tools: Vec<Tool>,
}

impl Direct {
    /// `tokens` is asked only for a server with OAuth.
    pub(super) fn new(remote: &Remote, tokens: impl FnOnce(&Url) -> Result<Tokens>) -> Result<Self> {
        let url = remote.url.read(network::web_url)?;
        let (mut headers, mut account) = (HeaderMap::new(), None);
        let scrubber = Scrubber::default();
        scrubber.learn_from_url(url.as_str());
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
                account = Some(Account::new(url.clone(), (**client).clone(), tokens(&url)?, scrubber.clone())?)
            }
        }
        let endpoint = match remote.transport {
            Transport::Auto => Endpoint::url,
            Transport::StreamableHttp => Endpoint::streamable_http,
            Transport::Sse => Endpoint::sse,
        };
        let endpoint = endpoint(network::client_for(&url)?, url.clone(), headers);
        let mut options = Options::default();
        (options.timeout, options.connect_timeout) = (remote.timeout, remote.timeout);
        let for_results = scrubber.clone();
        options.mask = Some(Arc::new(move |result| for_results.mask_result(result)));
        let has_token = matches!(remote.auth, Auth::Bearer(_));
        Ok(Self { url, endpoint, options, has_token, scrubber, account, connection: None })
    }

    /// Signs in anew if it is `forced` to, and otherwise only if no stored login can be used or refreshed.
    pub(super) async fn login(&self, forced: bool) -> Result {
        let no_oauth = || Exit::Configuration.because("there is nothing to sign in to: `auth.type` is not `oauth`");
        let account = self.account.as_ref().ok_or_else(no_oauth)?;
        let lapse = match account.usable(None).await {
            _ if forced => Lapse::Login(account.stored_header(), None),
            Ok(_) => return Ok(()),
            Err(lapse) => lapse,
        };
        account.recover(&lapse, &self.endpoint, &self.options).await
    }

    /// Revokes the tokens of the stored login, if there is one, at their issuer.
    pub(super) async fn revoke_login(&self) -> Result {
        match &self.account {
            Some(account) => account.revoke().await,
            None => Ok(()),
        }
    }

    /// Lets the server drop its session.
    pub(super) async fn close(&mut self) {
        if let Some(connection) = self.connection.take() {
            let _ = timeout(CLOSING_TIME, connection.client.close()).await;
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
        if let Some(account) = &self.account {
            endpoint = endpoint.authorized_by(Arc::new(account.clone()));
        }
        let client = Client::connect(&endpoint, &self.options).await?;
        Ok(Connection { tools: client.tools().await?.items, client })
    }

    /// Does `work` on the connection. If it has not run for want of a login or a session, gets that and tries again.
    async fn with_connection<T>(
        &mut self,
        refusal: Exit,
        work: impl AsyncFn(&Connection) -> Result<T, toolway_mcp::Error>,
    ) -> Result<T> {
        if self.account.is_some() && self.connection.is_none() {
            // A slow refresh must not count against the handshake's time.
            self.login(false).await?;
        }
        let mut is_second = false;
        loop {
            let (error, exit) = match self.connected().await {
                Ok(connection) => match work(connection).await {
                    Ok(outcome) => return Ok(outcome),
                    Err(error) if error.rpc().is_some() && error.dispatched() => (error, refusal),
                    Err(error) if error.dispatched() => {
                        return Err(self.failure(&error).adding("the tool may have run"));
                    }
                    Err(error) => (error, Exit::Connection),
                },
                Err(error) => (error, Exit::Connection),
            };
            let may_repeat = !std::mem::replace(&mut is_second, true) && !error.dispatched();
            match self.account.as_ref().and_then(|account| Some((account, account.lapse_in(&error)?))) {
                Some((account, lapse)) if may_repeat => account.recover(&lapse, &self.endpoint, &self.options).await?,
                None if may_repeat && matches!(error.kind(), ErrorKind::SessionLost) => {}
                _ => return Err(Error { exit, ..self.failure(&error) }),
            }
            self.close().await;
        }
    }

    fn failure(&self, error: &toolway_mcp::Error) -> Error {
        let failure = Exit::Connection.because(self.scrubber.scrub(&error.to_string()));
        match error.challenge() {
            Some(_) if self.has_token => failure.adding("check `auth.token`"),
            Some(_) if self.account.is_none() => failure.adding("the server needs `auth`: a token, or OAuth"),
            _ => failure,
        }
    }
}

impl Source for Direct {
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
        let (mut options, (sender, mut events)) = (CallOptions::default(), mpsc::channel(16));
        options.events = Some(sender);
        let mut call = std::pin::pin!(self.client.call_tool(tool, arguments, options));
        let mut spinner = Spinner::new(&format!("Calling {name}"));
        loop {
            tokio::select! {
                result = spinner.during(&mut call) => return result.map(Some),
                Some(event) = events.recv() => match event {
                    Event::Notice(it) if it.method.ends_with("progress") => {
                        spinner.relabel(&progress_label(name, &it.params));
                    }
                    _ => {}
                },
            }
        }
    }
}
