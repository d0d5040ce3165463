//! Serves a gateway over HTTP until the process is told to stop.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::{
    net::TcpListener,
    signal::unix::{Signal, SignalKind, signal},
    time::{sleep, timeout},
};
use toolway_gateway::Gateway;
use tracing::level_filters::LevelFilter;

use crate::{logs, settings::Settings};

/// It also ends idle connections, so it is longer than the minute that load balancers keep theirs.
const HEADER_TIMEOUT: Duration = Duration::from_secs(75);
/// How long the answers of halted work get to leave.
const LAST_ANSWERS: Duration = Duration::from_millis(500);

#[derive(Args)]
pub(crate) struct Serve {
    /// What this node does
    #[arg(long, env = "TOOLWAY_ROLE", default_value = "all")]
    role: Role,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Clone, Copy, ValueEnum)]
enum Role {
    /// Answer requests, hold sessions and execute runs
    All,
}

impl Serve {
    pub(crate) async fn run(self) -> Result<()> {
        let Self { role: Role::All, settings } = self;
        let mut config = settings.config()?;
        let _logging = logs::start(settings.log.unwrap_or(LevelFilter::INFO));
        let listener = bind(settings.listen.unwrap_or(([0, 0, 0, 0], 8080).into())).await?;
        config.public_url = config.public_url.or(loopback_url(listener.local_addr()?));
        let gateway = Gateway::start(config).await?;
        serve(gateway, listener, &mut StopSignals::new()?, &settings).await
    }
}

pub(crate) async fn bind(address: SocketAddr) -> Result<TcpListener> {
    let bound = TcpListener::bind(address).await;
    bound.with_context(|| format!("cannot listen on {address}; --listen or TOOLWAY_LISTEN chooses another address"))
}

/// Only this machine's browsers reach such an address, and they reach it under that name.
pub(crate) fn loopback_url(address: SocketAddr) -> Option<url::Url> {
    format!("http://{address}").parse().ok().filter(|_| address.ip().is_loopback())
}

/// Ctrl-C, TERM, and the closing of the terminal.
pub(crate) struct StopSignals([Signal; 3]);

impl StopSignals {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?]))
    }

    pub(crate) async fn next(&mut self) {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    }
}

/// After a signal, work under way gets time to finish. A second signal cuts that short.
pub(crate) async fn serve(
    gateway: Arc<Gateway>,
    listener: TcpListener,
    stop: &mut StopSignals,
    settings: &Settings,
) -> Result<()> {
    // Sessions and streams each take descriptors, and the usual soft limit is 1,024.
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.current.max(descriptors.maximum.min(Some(1 << 16)));
    let _ = setrlimit(Resource::Nofile, descriptors);

    let service = TowerToHyperService::new(toolway_api::router(gateway.clone(), settings.api_options()));
    let (mut http, connections) = (http1::Builder::new(), GracefulShutdown::new());
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    tracing::info!(address = %listener.local_addr()?, version = env!("CARGO_PKG_VERSION"), "listening");
    let accept = async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let _ = stream.set_nodelay(true);
                    tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(stream), service.clone())));
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    };
    tokio::select! {
        () = stop.next() => {}
        () = accept => {}
    }

    drop(listener);
    tracing::info!("stopping");
    let mut answered = tokio::spawn(connections.shutdown());
    let finished = async {
        let _ = tokio::join!(&mut answered, gateway.drain());
        // The last requests may have started work of their own.
        gateway.drain().await;
    };
    tokio::select! {
        _ = timeout(settings.grace(), finished) => {}
        () = stop.next() => {}
    }
    gateway.stop().await;
    if !answered.is_finished() {
        let _ = timeout(LAST_ANSWERS, answered).await;
    }
    Ok(())
}
