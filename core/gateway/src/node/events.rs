//! Connects the events that lower parts publish to the higher parts that act on them.
//!
//! This is the whole list of what flows upwards, besides the `WakeRun` function that `wiring` gives to `calls`.

use std::sync::Arc;

use futures_util::FutureExt;

use super::Gateway;
use crate::{
    access::Revocation,
    actions::ApprovalsOf,
    base::{AsyncPublisher, Publisher},
    cluster::{Change, ClusterEvent, Invalidation, Wake},
    credentials::CredentialStored,
    servers::ServerChange,
};

pub(super) fn connect(gateway: &Arc<Gateway>) {
    subscribe(gateway, &gateway.cluster.events, on_cluster_event);
    subscribe(gateway, &gateway.sessions.events, |gateway, event| gateway.catalogs.on_session_event(event));
    subscribe(gateway, &gateway.calls.progress, |gateway, progress| gateway.runs.report_progress(progress));

    subscribe_async(gateway, &gateway.cluster.changes.events, on_invalidation);
    subscribe_async(gateway, &gateway.access.events, on_revocation);
    subscribe_async(gateway, &gateway.credentials.events, on_credential_stored);
    subscribe_async(gateway, &gateway.servers.events, on_server_change);
}

// A subscriber holds the gateway weakly, since the gateway holds the publisher.

fn subscribe<E: 'static>(gateway: &Arc<Gateway>, publisher: &Publisher<E>, handle: fn(&Gateway, E)) {
    let gateway = Arc::downgrade(gateway);
    publisher.subscribe(move |event| {
        if let Some(gateway) = gateway.upgrade() {
            handle(&gateway, event);
        }
    });
}

fn subscribe_async<E: 'static, F>(
    gateway: &Arc<Gateway>,
    publisher: &AsyncPublisher<E>,
    handle: fn(Arc<Gateway>, E) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let gateway = Arc::downgrade(gateway);
    publisher.subscribe(move |event| match gateway.upgrade() {
        Some(gateway) => handle(gateway, event).boxed(),
        None => std::future::ready(()).boxed(),
    });
}

fn on_cluster_event(gateway: &Gateway, event: ClusterEvent) {
    match event {
        ClusterEvent::Wake(Wake::Work) => gateway.work_waiting.notify_one(),
        ClusterEvent::Wake(Wake::Call(id)) => gateway.calls.report_changed(&id),
        about_runs => gateway.runs.on_cluster_event(about_runs),
    }
}

/// Drops what a committed change has made stale, whichever node made it.
async fn on_invalidation(gateway: Arc<Gateway>, invalidation: Invalidation) {
    let change = match invalidation {
        Invalidation::One(change) => change,
        Invalidation::All => {
            gateway.access.invalidate_all();
            gateway.health.invalidate_all();
            return invalidate_all_tenants(gateway);
        }
    };
    match change {
        Change::Key(hash) => gateway.access.invalidate_key(&hash),
        Change::TokenCutoff(key) => gateway.access.invalidate_token_cutoff(&key),
        Change::Tenant(name) => {
            gateway.tenants.invalidate(&name);
            if gateway.sessions.retire_outdated(Some(&name)).await.is_err() {
                invalidate_all_tenants(gateway);
            }
        }
        Change::Shared => invalidate_all_tenants(gateway),
        Change::Credential(change) => gateway.sessions.retire_for_credential(&change),
        Change::Health(change) => gateway.health.on_change(&change),
        Change::UserErased { tenant, user_hash } => {
            gateway.calls.log.forget_user(&tenant, &user_hash);
            gateway.sessions.close_sessions_of_user(&tenant, &user_hash);
        }
    }
}

fn invalidate_all_tenants(gateway: Arc<Gateway>) {
    gateway.tenants.invalidate_all();
    // Checking the sessions reloads every tenant that has one, and other changes must not wait for that.
    tokio::spawn(async move { gateway.lifecycle.retry_during_outage(|| gateway.sessions.retire_outdated(None)).await });
}

async fn on_revocation(gateway: Arc<Gateway>, revocation: Revocation) {
    let (tenant, approvals) = match revocation {
        Revocation::Key(tenant, key) => (tenant, ApprovalsOf::Key(key)),
        Revocation::UsersTokens(tenant, user) => (tenant, ApprovalsOf::User(user.to_string())),
    };
    gateway.inbox.clone().cancel_impossible_approvals(tenant, approvals).await;
}

async fn on_credential_stored(gateway: Arc<Gateway>, CredentialStored(tenant): CredentialStored) {
    // If this fails, a background loop does it within seconds.
    let _ = gateway.inbox.settle_logins(Some(&tenant)).await;
}

async fn on_server_change(gateway: Arc<Gateway>, change: ServerChange) {
    match change {
        ServerChange::SecretReplaced { tenant, server } => {
            // If this fails, the login can still be answered by hand.
            let _ = gateway.inbox.retry_logins(tenant.as_ref(), &server).await;
        }
        ServerChange::Deleted { tenant, server } => {
            gateway.inbox.clone().cancel_impossible_approvals(tenant, ApprovalsOf::Server(server)).await;
        }
    }
}
