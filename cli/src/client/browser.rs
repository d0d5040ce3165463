//! Opens a login page in the user's browser, and receives the redirect back on a loopback port.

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

pub(super) const LOGIN_TIMEOUT: Duration = Duration::from_secs(300);
const PATH: &str = "/callback";

pub(super) struct CallbackListener {
    listener: TcpListener,
    pub(super) url: Url,
    /// The OAuth `state` that the redirect must carry. Any web page can send the browser to a loopback port, but none
    /// can guess this value.
    pub(super) state: String,
}

impl CallbackListener {
    /// Listens on a loopback port. Port 0 picks any free port.
    pub(super) async fn listen(port: u16) -> Result<Self> {
        let failed =
            |error| Exit::Other.because(format!("cannot listen on port {port} for the login's return: {error}"));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(failed)?;
        let url = format!("http://{}{PATH}", listener.local_addr().map_err(failed)?).parse();
        let url = url.map_err(|error| Exit::Internal.because(error))?;
        Ok(Self { listener, url, state: Alphanumeric.sample_string(&mut rand::rng(), 32) })
    }

    /// Opens `page` in the browser, waits for the redirect back, and returns its query.
    pub(super) async fn open_and_wait(self, page: &Url) -> Result<Callback> {
        let (sender, mut callbacks) = mpsc::channel(1);
        let receive = move |uri: Uri| {
            let callback = serde_urlencoded::from_str::<Callback>(uri.query().unwrap_or_default()).ok();
            std::future::ready(match callback.filter(|it| it.state.as_ref() == Some(&self.state)) {
                Some(callback) => {
                    let _ = sender.try_send(callback);
                    (StatusCode::OK, "You can close this page. The terminal shows how the login has ended.\n")
                }
                None => (StatusCode::BAD_REQUEST, "This is not the login that Toolway is waiting for.\n"),
            })
        };
        let shutdown = CancellationToken::new();
        let serving = axum::serve(self.listener, Router::new().route(PATH, get(receive)));
        let serving = tokio::spawn(serving.with_graceful_shutdown(shutdown.clone().cancelled_owned()).into_future());

        terminal::note(format_args!("Sign in with your browser. If it does not open, go to:\n\n  {page}\n"));
        let page = page.to_string();
        // Opening a text-mode browser blocks until it exits. If there is no browser at all, the user follows the link
        // printed above.
        tokio::task::spawn_blocking(move || webbrowser::open(&page));
        let callback = Spinner::new("Waiting for the login").during(timeout(LOGIN_TIMEOUT, callbacks.recv())).await;

        shutdown.cancel();
        // The confirmation page has to reach the browser before this process exits.
        let _ = timeout(Duration::from_secs(1), serving).await;
        callback.ok().flatten().ok_or_else(|| Exit::Connection.because("nobody has signed in within 5 minutes"))
    }
}
