//! Builds the parts from the bottom layer up. Each is handed only parts that were built before it.

use std::sync::Arc;

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::Notify;

use super::{Erasure, Gateway, Watchdog};
use crate::{
    access::Access,
    agents::Agents,
    base::{Lifecycle, StartError},
    calls::{Calls, CallsParts},
    catalog::Catalogs,
    children::Children,
    cluster::{Cluster, ClusterOptions, Role},
    content::Content,
    credentials::Credentials,
    definitions::Definitions,
    descriptions::Descriptions,
    health::Health,
    inbox::Inbox,
    limits::Limiter,
    notifications::Notifications,
    providers::Providers,
    reports::Reports,
    rpc::Rpc,
    rules::Rules,
    runs::{self, Runs, RunsParts},
    servers::Servers,
    serving::Serving,
    sessions::Sessions,
    settings::Config,
    store::Db,
    telemetry::Metrics,
    tenants::{Tenants, keyring},
    vault::MasterKeys,
    webhooks::Webhooks,
};

const MIN_ADMIN_TOKEN_LENGTH: usize = 16;

pub(super) fn build(config: Config) -> BoxFuture<'static, Result<Gateway, StartError>> {
    build_parts(config).boxed()
}

async fn build_parts(config: Config) -> Result<Gateway, StartError> {
    check(&config)?;
    let config = Arc::new(config);
    let http = toolway_egress::Client::new(&config.egress)
        .map_err(|error| StartError::new(format!("TOOLWAY_EGRESS_CA or TOOLWAY_EGRESS_PROXY: {error}")))?;

    // Layers 1 and 2.
    let lifecycle = Arc::new(Lifecycle::default());
    let metrics = Metrics::new();
    let master_keys = Arc::new(MasterKeys::new(config.master_key.clone(), config.previous_master_key.clone()));
    let db =
        Db::open(config.database_url.expose(), master_keys.clone(), config.database_connections, config.lease).await?;
    keyring::check(&db, &master_keys).await?;
    let cluster_key = keyring::cluster_key(&db, &master_keys).await.map_err(StartError::new)?;
    let cluster = Cluster::new(cluster_options(&config), cluster_key, lifecycle.clone(), db.clone())?;

    // Layer 3.
    let tenants = Tenants::new(config.clone(), db.clone(), master_keys, cluster.clone(), http.clone());
    let limiter = Limiter::new(db.clone(), metrics.clone(), cluster.clone());
    let access = Access::new(config.clone(), db.clone(), cluster.clone(), tenants.clone(), limiter.clone());
    let rpc = Rpc::new(config.max_result_bytes, lifecycle.clone(), metrics.clone(), cluster.clone());
    let descriptions = Descriptions::new(db.clone(), tenants.clone());
    let credentials = Credentials::new(
        config.clone(),
        lifecycle.clone(),
        db.clone(),
        cluster.clone(),
        tenants.clone(),
        limiter.clone(),
        descriptions.clone(),
    );
    let definitions = Definitions::new(db.clone(), cluster.clone(), limiter.clone(), credentials.clone());
    let health = Health::new(db.clone(), cluster.clone());
    let providers = Providers::new(db.clone(), definitions.clone());
    let webhooks = Webhooks::new(lifecycle.clone(), db.clone(), cluster.clone(), tenants.clone());

    // Layer 4.
    let children = Children::new(&config, metrics.clone(), http.policy().clone());
    let sessions = Sessions::new(
        config.clone(),
        lifecycle.clone(),
        db.clone(),
        metrics.clone(),
        cluster.clone(),
        tenants.clone(),
        limiter.clone(),
        rpc.clone(),
        credentials.clone(),
        health.clone(),
        children.clone(),
    );
    let catalogs = Catalogs::new(
        lifecycle.clone(),
        db.clone(),
        cluster.clone(),
        tenants.clone(),
        credentials.clone(),
        descriptions.clone(),
        sessions.clone(),
    );
    let servers =
        Servers::new(config.clone(), db.clone(), definitions.clone(), descriptions, health.clone(), catalogs.clone());
    let content = Content::new(sessions.clone(), catalogs.clone());
    let notifications = Notifications::new(lifecycle.clone(), access.clone(), sessions.clone(), metrics.clone());

    // Layer 5.
    let calls = Calls::new(CallsParts {
        lifecycle: lifecycle.clone(),
        db: db.clone(),
        metrics: metrics.clone(),
        cluster: cluster.clone(),
        limiter: limiter.clone(),
        access: access.clone(),
        rpc: rpc.clone(),
        sessions: sessions.clone(),
        catalogs: catalogs.clone(),
        memory: tenants.budgets.memory.clone(),
        wake_run: |tx, run| runs::wake(tx, run).boxed(),
    });
    let inbox = Inbox::new(lifecycle.clone(), db.clone(), cluster.clone(), calls.clone());
    let reports = Reports::new(db.clone(), calls.clone());
    let rules = Rules::new(db.clone(), definitions.clone(), catalogs.clone(), calls.clone());

    // Layers 6 and 7.
    let runs = Runs::new(RunsParts {
        lifecycle: lifecycle.clone(),
        db: db.clone(),
        metrics: metrics.clone(),
        cluster: cluster.clone(),
        limiter: limiter.clone(),
        access: access.clone(),
        sessions: sessions.clone(),
        catalogs: catalogs.clone(),
        calls: calls.clone(),
        inbox: inbox.clone(),
        memory: tenants.budgets.memory.clone(),
    });
    let agents = Agents::new(db.clone(), definitions.clone());
    let serving = Serving::new(
        config.clone(),
        lifecycle.clone(),
        cluster.clone(),
        tenants.clone(),
        limiter.clone(),
        access.clone(),
        rpc.clone(),
        credentials.clone(),
        sessions.clone(),
        catalogs.clone(),
        notifications.clone(),
        calls.clone(),
        inbox.clone(),
    );
    let erasure = Arc::new(Erasure {
        lifecycle: lifecycle.clone(),
        db: db.clone(),
        cluster: cluster.clone(),
        tenants: tenants.clone(),
        access: access.clone(),
        credentials: credentials.clone(),
        catalogs: catalogs.clone(),
        calls: calls.clone(),
        runs: runs.clone(),
    });

    Ok(Gateway {
        tenants,
        access,
        credentials,
        servers,
        providers,
        webhooks,
        sessions,
        catalogs,
        content,
        notifications,
        calls,
        inbox,
        reports,
        rules,
        runs,
        agents,
        serving,
        erasure,
        config,
        lifecycle,
        db,
        metrics,
        cluster,
        limiter,
        definitions,
        health,
        children,
        work_waiting: Notify::new(),
        watchdog: Watchdog::default(),
    })
}

fn check(config: &Config) -> Result<(), StartError> {
    if config.admin_token.expose().trim().len() < MIN_ADMIN_TOKEN_LENGTH {
        return Err(StartError::new(
            "TOOLWAY_ADMIN_TOKEN must have at least 16 characters; make one with `openssl rand -hex 24`",
        ));
    }
    if config.role == Role::Worker && config.advertise_url.is_none() {
        return Err(StartError::new(
            "a worker needs TOOLWAY_ADVERTISE_URL: where other nodes reach its internal port, such as \
             http://10.0.0.7:8081",
        ));
    }
    Ok(())
}

fn cluster_options(config: &Config) -> ClusterOptions {
    ClusterOptions {
        role: config.role,
        advertise_url: config.advertise_url.clone(),
        redis_url: config.redis_url.clone(),
        lease: config.lease,
    }
}
