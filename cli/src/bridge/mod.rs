//! `toolway bridge`: serves one stdio MCP server over Streamable HTTP and HTTP+SSE, to any number of clients.
//!
//! - All clients share one child process. Each receives only its own results and progress.
//! - A child that dies is restarted, and clients keep their sessions. A request that the child was working on fails,
//!   and is not sent again.
//! - Without a token, the bridge answers only requests to a loopback host name, so that web pages cannot reach it.

mod child;
mod handler;
mod routes;

use std::{ffi::OsString, net::SocketAddr, process::Command, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use clap::Args;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use toolway_mcp::{Endpoint, http::Server};

use self::child::Child;
use crate::{
    listener::{Cores, Listener, handler_of},
    serve::StopSignals,
};

/// The number of concurrent requests that the listener is sized for.
const MAX_REQUESTS: usize = 10_000;

const TOKEN_VARIABLE: &str = "TOOLWAY_BRIDGE_TOKEN";
/// How long the last responses get to reach their clients when the bridge stops.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Args)]
pub(crate) struct Bridge {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1:8057")]
    listen: SocketAddr,
    /// An environment variable for the server, in addition to those that it inherits. May be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_assignment)]
    env: Vec<(String, String)>,
    /// The bearer token that clients must send. Needed to listen beyond loopback
    #[arg(long, env = TOKEN_VARIABLE, hide_env_values = true, value_parser = parse_token)]
    token: Option<String>,
    /// The server's program and its arguments. They are not passed through a shell
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("write it as NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

fn parse_token(text: &str) -> Result<String, &'static str> {
    let token = Some(text.trim()).filter(|it| !it.is_empty() && it.chars().all(|it| it.is_ascii_graphic()));
    token.map(str::to_owned).ok_or("a token is visible ASCII without spaces; make one with `openssl rand -hex 24`")
}

impl Bridge {
    pub(crate) async fn run(self) -> Result<()> {
        let Self { listen, env, token, command } = self;
        if token.is_none() && !listen.ip().is_loopback() {
            bail!("anyone who reaches {listen} could use the server; give --token, or listen on 127.0.0.1");
        }

        let listener = Listener::bind(listen, "--listen")?;
        let mut stop = StopSignals::new()?;
        let endpoint = Endpoint::command(move || {
            let mut child = Command::new(&command[0]);
            child.args(&command[1..]).env_remove(TOKEN_VARIABLE).envs(env.iter().cloned());
            Ok(child)
        });
        let child = Arc::new(Child::default());
        let server = Server::new("bridge");
        let shutdown = CancellationToken::new();

        eprintln!("Listening on http://{0}/mcp (Streamable HTTP) and http://{0}/sse (HTTP+SSE)", listener.address);
        let handler = handler_of(routes::all(&server, &child, token));
        let serving = listener.serve(handler, Cores::none().into(), MAX_REQUESTS, shutdown.clone());
        let outcome = tokio::select! {
            error = child.keep_running(&endpoint) => Err(error.into()),
            () = stop.next() => Ok(()),
        };

        shutdown.cancel();
        child.stop().await;
        server.close();
        let _ = timeout(SHUTDOWN_TIMEOUT, serving).await;
        outcome
    }
}
