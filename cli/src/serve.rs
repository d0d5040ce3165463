//! Serves a gateway over HTTP until the process is told to stop.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use clap::{Args, ValueEnum};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use toolway_gateway::{Config, Gateway};
use tracing::level_filters::LevelFilter;
use url::Url;

use crate::{
    listener::{Cores, Handler, Listener, handler_of},
    logs,
    settings::Settings,
    traces,
};

/// How long the answers of halted work get to leave.
const LAST_ANSWERS: Duration = Duration::from_secs(1);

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
    /// Answer requests, and leave sessions and runs to the workers
    Api,
    /// Hold sessions and execute runs
    Worker,
}

impl Serve {
    pub(crate) async fn run(self) -> Result<()> {
        let Self { role, settings } = self;
        let mut config = settings.config()?;
        config.role = match role {
            Role::All => toolway_gateway::Role::All,
            Role::Api => toolway_gateway::Role::Api,
            Role::Worker => toolway_gateway::Role::Worker,
        };
        let _logging = logs::start(settings.log.unwrap_or(LevelFilter::INFO));
        let exporting = traces::start()?;
        config.traces = exporting.is_some();
        let everywhere = |port| SocketAddr::from(([0, 0, 0, 0], port));
        let ports = Ports::bind(&settings, everywhere(8080), Some(everywhere(8081)))?;
        ports.complete(&mut config);
        let mut stop = StopSignals::new()?;
        serve(Gateway::start(config).await?, ports, &mut stop, &settings).await;
        Ok(())
    }
}

pub(crate) struct Ports {
    pub(crate) public: Listener,
    internal: Option<Listener>,
    cores: Arc<Cores>,
}

impl Ports {
    /// The addresses are the defaults.
    pub(crate) fn bind(settings: &Settings, public: SocketAddr, internal: Option<SocketAddr>) -> Result<Self> {
        let public = Listener::bind(settings.listen.unwrap_or(public), "--listen or TOOLWAY_LISTEN")?;
        let bind_internal = |address| Listener::bind(address, "--internal-listen or TOOLWAY_INTERNAL_LISTEN");
        let internal = settings.internal_listen.or(internal).map(bind_internal);
        Ok(Self { public, internal: internal.transpose()?, cores: Cores::start()?.into() })
    }

    /// Fills in the URLs that follow from the addresses.
    pub(crate) fn complete(&self, config: &mut Config) {
        let url = |address: SocketAddr| Url::parse(&format!("http://{address}")).ok();
        // Only this machine's browsers reach such an address, and they reach it under that name. A worker's has no
        // pages for them.
        let has_pages = config.role != toolway_gateway::Role::Worker;
        let public = Some(self.public.address).filter(|address| has_pages && address.ip().is_loopback());
        let internal = self.internal.as_ref().map(|it| it.address).filter(|address| !address.ip().is_unspecified());
        config.public_url = config.public_url.take().or(public.and_then(url));
        config.advertise_url = config.advertise_url.take().or(internal.and_then(url));
    }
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
pub(crate) async fn serve(gateway: Arc<Gateway>, ports: Ports, stop: &mut StopSignals, settings: &Settings) {
    // Sessions and streams each take descriptors, and the usual soft limit is 1,024.
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.current.max(descriptors.maximum.min(Some(1 << 18)));
    let _ = setrlimit(Resource::Nofile, descriptors);

    let internal_address = ports.internal.as_ref().map(|it| it.address.to_string());
    tracing::info!(address = %ports.public.address, internal_address, version = env!("CARGO_PKG_VERSION"), "listening");
    let handler: Handler = if gateway.role() == toolway_gateway::Role::Worker {
        handler_of(toolway_api::probes(gateway.clone()))
    } else {
        let mut options = settings.api_options();
        options.log_request = Some(logs::log_request);
        let service = toolway_api::service(gateway.clone(), options);
        Arc::new(move |request| service.respond(request))
    };
    let public_closing = CancellationToken::new();
    let internal_closing = CancellationToken::new();
    let max_requests = settings.max_requests as usize;
    let mut answered = ports.public.serve(handler, ports.cores.clone(), max_requests, public_closing.clone());
    let hops_answered = ports
        .internal
        .map(|it| it.serve_internal(gateway.clone(), ports.cores.clone(), max_requests, internal_closing.clone()));
    stop.next().await;

    tracing::info!("stopping");
    gateway.leave();
    let finished = async {
        sleep(settings.drain_delay()).await;
        public_closing.cancel();
        let _ = tokio::join!(&mut answered, gateway.drain());
        // The last requests may have started work of their own.
        gateway.drain().await;
    };
    tokio::select! {
        _ = timeout(settings.drain_delay() + settings.grace(), finished) => {}
        () = stop.next() => {}
    }
    public_closing.cancel();
    gateway.stop().await;
    internal_closing.cancel();
    let last_answers = async {
        for task in hops_answered.into_iter().chain([answered]).filter(|task| !task.is_finished()) {
            let _ = task.await;
        }
    };
    let _ = timeout(LAST_ANSWERS, last_answers).await;
}
