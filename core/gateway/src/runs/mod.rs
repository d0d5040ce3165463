//! Runs: loops in which a model calls tools until it has an answer.
//!
//! - A run is a journal in Postgres, and a pure function from that journal to the next step. Any worker can therefore
//!   continue any run.
//! - A step's journal entry, its event and the rows of its calls are committed together, under the run's lease.
//! - No database connection is held while a model or a tool works. A run that waits for an action holds nothing at all.
//! - A run's calls are admitted like any other call, and its caller's rights are looked up again at every step.
//! - What a run or its readers hold in memory counts against their user's share, and is reserved before it is read.
//!
//! To follow a run, read `start`, `journal`, `executor` and `writer`, in that order. Its events reach clients through
//! `feed` and `follower`.

mod allowed_agents;
mod cancel;
mod compaction;
mod content;
mod conversation;
mod conversation_list;
mod event;
mod executor;
mod fallback;
mod feed;
mod follower;
mod input;
mod journal;
mod listing;
mod loading;
mod model;
mod options;
mod output;
mod pages;
mod prompt;
mod query;
mod repeat;
mod request;
mod resent;
mod run;
mod start;
mod store;
mod stream_item;
mod takeover;
mod tools;
mod transcript;
mod validation;
mod writer;

use std::sync::Arc;

use toolway_egress::Budget;

pub use self::{
    compaction::CompactionMethod,
    conversation_list::{Conversation, ConversationFilter},
    event::RunEvent,
    input::{FunctionCall, Input, InputContent, InputMessage, Role},
    query::RunFilter,
    request::{OpenAiApi, RunRequest},
    resent::{MessageText, ResentMessage},
    run::{Run, RunEnded, RunStatus, StopReason, ToolError},
    stream_item::{Completion, Milestone, RunEvents, RunStreamItem, StoredEvent},
};
use self::{feed::Feed, pages::PageReads, store::RunState};
pub(crate) use self::{
    store::{CLAIM, RENEW_LEASES, wake},
    validation::{check_agent, check_schemas},
};
use crate::{
    access::Access,
    base::{Lifecycle, Result, RunId, TenantId},
    calls::{CallProgress, Calls},
    catalog::Catalogs,
    cluster::{Cluster, ClusterEvent, Polls, Signal, Signals, Wake},
    inbox::Inbox,
    limits::Limiter,
    providers::Outages,
    sessions::Sessions,
    store::{Db, Pace, Tx},
    telemetry::Metrics,
    tenants,
};

/// Starts, executes, lists and cancels runs.
pub struct Runs {
    lifecycle: Arc<Lifecycle>,
    db: Arc<Db>,
    metrics: Arc<Metrics>,
    cluster: Arc<Cluster>,
    limiter: Arc<Limiter>,
    access: Arc<Access>,
    sessions: Arc<Sessions>,
    catalogs: Arc<Catalogs>,
    calls: Arc<Calls>,
    inbox: Arc<Inbox>,
    /// The bytes that callers may make this node hold.
    memory: Arc<Budget>,
    /// Tells a run's executor that one of the run's calls or actions has changed.
    call_changes: Arc<Signals<RunId, ()>>,
    feed: Feed,
    outages: Outages,
    pub(crate) polls: Polls<RunId, RunState>,
    page_reads: PageReads,
}

/// The parts that [`Runs`] uses.
pub(crate) struct RunsParts {
    pub(crate) lifecycle: Arc<Lifecycle>,
    pub(crate) db: Arc<Db>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) limiter: Arc<Limiter>,
    pub(crate) access: Arc<Access>,
    pub(crate) sessions: Arc<Sessions>,
    pub(crate) catalogs: Arc<Catalogs>,
    pub(crate) calls: Arc<Calls>,
    pub(crate) inbox: Arc<Inbox>,
    pub(crate) memory: Arc<Budget>,
}

impl Runs {
    pub(crate) fn new(parts: RunsParts) -> Arc<Self> {
        Arc::new(Self {
            feed: Feed::new(parts.cluster.bus.clone()),
            lifecycle: parts.lifecycle,
            db: parts.db,
            metrics: parts.metrics,
            cluster: parts.cluster,
            limiter: parts.limiter,
            access: parts.access,
            sessions: parts.sessions,
            catalogs: parts.catalogs,
            calls: parts.calls,
            inbox: parts.inbox,
            memory: parts.memory,
            call_changes: Arc::default(),
            outages: Outages::new(),
            polls: Polls::default(),
            page_reads: PageReads::default(),
        })
    }

    /// Handles the cluster's events that concern runs. A run's topic on the bus is its id.
    pub(crate) fn on_cluster_event(&self, event: ClusterEvent) {
        match event {
            ClusterEvent::Wake(Wake::Run(id)) => self.call_changes.send(&id, Signal::Changed),
            ClusterEvent::Wake(Wake::Released(id)) => self.feed.on_released(&id),
            ClusterEvent::Wake(Wake::Draft { run, after, length }) => self.feed.on_draft_wanted(&run, after, length),
            ClusterEvent::Wake(_) => {}
            ClusterEvent::Connected => self.feed.on_connected(),
            ClusterEvent::Subscribed(topic) => self.feed.on_subscribed(&topic.as_str().into()),
            ClusterEvent::Message { topic, json } => self.feed.on_remote_message(&topic.as_str().into(), &json),
        }
    }

    /// Tells this node's waiters the state of their runs' rows. `tx` is a transaction across tenants.
    pub(crate) async fn poll(&self, tx: &mut Tx) -> Result<()> {
        self.polls.poll(|tenants, ids| store::states(tx, tenants, ids)).await
    }

    /// Passes a call's progress on to the followers of its run.
    pub(crate) fn report_progress(&self, progress: CallProgress) {
        self.feed.publish_progress(progress);
    }

    /// Wakes every request that waits for a run, so that it notices that this node is halting.
    pub(crate) fn report_halt(&self) {
        self.feed.wake_all_followers();
    }

    /// Deletes an end user's runs. Call [`Runs::stop_runs_of_user`] first.
    pub(crate) async fn delete_user(&self, tenant: &TenantId, user: &str) -> Result<()> {
        store::delete_user(&self.db, tenant, user).await
    }

    /// Deletes all of a tenant's runs.
    pub(crate) async fn delete_tenant(&self, tenant: &TenantId) -> Result<()> {
        store::delete_tenant(&self.db, tenant).await
    }

    /// Deletes the runs that have outlived their tenant's `retention_days`.
    pub(crate) async fn delete_expired(&self, pace: &mut Pace) -> Result<()> {
        let retentions = tenants::retentions(&self.db).await?;
        store::delete_expired(&self.db, &retentions, pace).await
    }
}
