//! Sends the user's browser to a login, and takes it back on loopback.

use std::{net::Ipv4Addr, time::Duration};

use axum::{Router, routing::get};
use http::{StatusCode, Uri};
use rand::distr::{Alphanumeric, SampleString};
use tokio::{net::TcpListener, sync::mpsc, time::timeout};
use tokio_util::sync::CancellationToken;
use toolway_mcp::oauth::Callback;
use url::Url;

use super::{
    error::{Exit, Result},
    terminal::{self, Spinner},
};

pub(super) const PATIENCE: Duration = Duration::from_secs(300);
const PATH: &str = "/callback";

pub(super) struct Return {
    listener: TcpListener,
    pub(super) url: Url,
    /// What the browser has to bring back. Any page can send it to a loopback port, but none can guess this.
    pub(super) state: String,
}

impl Return {
    /// Port 0 is any that is free.
    pub(super) async fn listen(port: u16) -> Result<Self> {
        let failed =
            |error| Exit::Other.because(format!("cannot listen on port {port} for the login's return: {error}"));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(failed)?;
        let url = format!("http://{}{PATH}", listener.local_addr().map_err(failed)?).parse();
        let url = url.map_err(|error| Exit::Internal.because(error))?;
        Ok(Self { listener, url, state: Alphanumeric.sample_string(&mut rand::rng(), 32) })
    }

    /// Opens `page`, and gives the query with which the browser comes back.
    pub(super) async fn visit(self, page: &Url) -> Result<Callback> {
        let (returned, mut returns) = mpsc::channel(1);
        let receive = move |uri: Uri| {
            let callback = serde_urlencoded::from_str::<Callback>(uri.query().unwrap_or_default()).ok();
            std::future::ready(match callback.filter(|it| it.state.as_ref() == Some(&self.state)) {
                Some(callback) => {
                    let _ = returned.try_send(callback);
                    (StatusCode::OK, "You can close this page. The terminal shows how the login has ended.\n")
                }
                None => (StatusCode::BAD_REQUEST, "This is not the login that Toolway is waiting for.\n"),
            })
        };
        let over = CancellationToken::new();
        let serving = axum::serve(self.listener, Router::new().route(PATH, get(receive)));
        let serving = tokio::spawn(serving.with_graceful_shutdown(over.clone().cancelled_owned()).into_future());

        terminal::note(format_args!("Sign in with your browser. If it does not open, go to:\n\n  {page}\n"));
        let page = page.to_string();
        // A text browser holds its caller until it ends. Where there is no browser, the link above does.
        tokio::task::spawn_blocking(move || webbrowser::open(&page));
        let callback = Spinner::new("Waiting for the login").during(timeout(PATIENCE, returns.recv())).await;
        over.cancel();
        // The page has to reach the browser before this process ends.
        let _ = timeout(Duration::from_secs(1), serving).await;
        callback.ok().flatten().ok_or_else(|| Exit::Connection.because("nobody has signed in within 5 minutes"))
    }
}
