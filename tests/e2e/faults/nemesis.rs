//! The faults, and how each begins and ends.

use std::time::{Duration, Instant};

use rand::{RngExt, rngs::StdRng};
use sqlx::PgConnection;
use tokio::{
    task::{JoinHandle, block_in_place},
    time::{sleep, timeout},
};

use super::{
    neighbours::{Greed, delete_large_tenant},
    peers::Vice,
    stage::{LEASE_SECONDS, Stage, errors_of},
};
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Api,
    Worker,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill(Role),
    Pause(Role),
    RestartPostgres,
    /// Postgres stops without a checkpoint, and has to recover from its write-ahead log.
    CrashPostgres,
    LoseCommitReplies,
    /// The open connections to Postgres drop all bytes for good. New ones work.
    SilencePostgres,
    /// The database's address leads to a read-only standby.
    ReachStandby,
    RestartRedis,
    FlushRedis,
    Upstream(Vice),
    Model(Vice),
    RefuseWebhooks,
    /// Someone locks a tenant's row, and the rows of all its calls and runs under way.
    HoldRowLocks,
    /// Nobody reads any node's stderr.
    LeaveLogsUnread,
    DeleteLargeTenant,
    GreedyNeighbour,
}

impl Fault {
    pub const ALL: [Self; 22] = [
        Self::Kill(Role::Api),
        Self::Kill(Role::Worker),
        Self::Pause(Role::Api),
        Self::Pause(Role::Worker),
        Self::RestartPostgres,
        Self::CrashPostgres,
        Self::LoseCommitReplies,
        Self::SilencePostgres,
        Self::ReachStandby,
        Self::RestartRedis,
        Self::FlushRedis,
        Self::Upstream(Vice::Stall),
        Self::Upstream(Vice::Reset),
        Self::Upstream(Vice::Lie),
        Self::Model(Vice::Stall),
        Self::Model(Vice::Reset),
        Self::Model(Vice::Lie),
        Self::RefuseWebhooks,
        Self::HoldRowLocks,
        Self::LeaveLogsUnread,
        Self::DeleteLargeTenant,
        Self::GreedyNeighbour,
    ];

    /// Whether it takes away a node or the database, which the quiet tenant needs too.
    fn is_outage(self) -> bool {
        use Fault::*;
        matches!(
            self,
            Kill(_) | Pause(_) | RestartPostgres | CrashPostgres | LoseCommitReplies | SilencePostgres | ReachStandby
        )
    }
}

/// It skips what a node has locked, so that it cannot end in a deadlock.
const LOCK_ROWS: &str = "BEGIN;
    SELECT FROM calls JOIN tenants USING (tenant_id) WHERE name = 'acme' AND finished_at IS NULL FOR UPDATE OF calls SKIP LOCKED;
    SELECT FROM runs JOIN tenants USING (tenant_id) WHERE name = 'acme' AND finished_at IS NULL FOR UPDATE OF runs SKIP LOCKED;
    SELECT FROM tenants WHERE name = 'rival' FOR UPDATE SKIP LOCKED";

/// What is left to repair.
#[derive(Default)]
struct Damage {
    /// Each missing node's role, with the node if it is only paused.
    nodes: Vec<(Role, Option<Node>)>,
    is_postgres_down: bool,
    is_redis_down: bool,
    locks: Option<PgConnection>,
    deletion: Option<JoinHandle<()>>,
    greed: Option<Greed>,
}

impl Stage {
    /// Begins the faults one after the other, lets them overlap, and repairs everything.
    pub async fn inflict(&mut self, faults: &[Fault], random: &mut StdRng) {
        let mut damage = Damage::default();
        if !faults.iter().any(|fault| fault.is_outage()) {
            self.cluster.settle().await;
            self.quiet.expect_no_disturbance().await;
        }
        for fault in faults {
            self.begin(*fault, random, &mut damage).await;
            // A pause or a lock is short, or outlasts a lease and the takeover.
            let is_long = matches!(fault, Fault::Pause(_) | Fault::HoldRowLocks) && random.random_ratio(3, 4);
            let more = if is_long { 2000 * LEASE_SECONDS } else { 0 };
            sleep(Duration::from_millis(random.random_range(300..2000) + more)).await;
        }
        self.repair(damage).await;
        self.quiet.expect_outages();
        // The other fault may have held up every commit, so that there was no reply to lose.
        if faults.contains(&Fault::LoseCommitReplies) && self.relay.unconfirmed() == 0 {
            self.relay.lose_replies(2);
            until("a reply is lost", async || self.relay.unconfirmed() > 0).await;
            self.relay.lose_replies(0);
        }
    }

    fn nodes(&mut self, role: Role) -> &mut Vec<Node> {
        if role == Role::Api { &mut self.cluster.apis } else { &mut self.cluster.workers }
    }

    async fn begin(&mut self, fault: Fault, random: &mut StdRng, damage: &mut Damage) {
        match fault {
            Fault::Kill(role) | Fault::Pause(role) => {
                let nodes = self.nodes(role);
                let mut node = nodes.remove(random.random_range(0..nodes.len()));
                if fault == Fault::Pause(role) {
                    node.signal(Signal::STOP);
                    return damage.nodes.push((role, Some(node)));
                }
                node.end(Signal::KILL).await;
                self.api_kills.extend((role == Role::Api).then(Instant::now));
                self.errors.extend(errors_of(&node));
                damage.nodes.push((role, None));
            }
            Fault::RestartPostgres | Fault::CrashPostgres if damage.is_postgres_down => {}
            Fault::RestartPostgres | Fault::CrashPostgres => {
                block_in_place(|| self.postgres.stop(fault == Fault::CrashPostgres));
                damage.is_postgres_down = true;
            }
            Fault::LoseCommitReplies => self.relay.lose_replies(random.random_range(2..6)),
            Fault::SilencePostgres if random.random() => self.relay.silence_open_connections(),
            Fault::SilencePostgres => self.relay.silence_open_connections_soon(),
            Fault::ReachStandby => {
                self.relay.retarget(self.standby.address);
                self.relay.close_open_connections();
            }
            Fault::RestartRedis | Fault::FlushRedis if damage.is_redis_down => {}
            Fault::RestartRedis => {
                self.cluster.redis.kill().await;
                damage.is_redis_down = true;
            }
            Fault::FlushRedis => drop(self.cluster.redis.command("FLUSHALL").await),
            Fault::Upstream(vice) => self.record.lock().unwrap().upstream = Some(vice),
            Fault::Model(vice) => self.record.lock().unwrap().model = Some(vice),
            Fault::RefuseWebhooks => self.receivers.iter().for_each(|(_, receiver)| receiver.answer_with(503)),
            Fault::HoldRowLocks if damage.is_postgres_down || damage.locks.is_some() => {}
            Fault::HoldRowLocks => {
                let mut connection = self.superuser().await;
                sqlx::raw_sql(LOCK_ROWS).execute(&mut connection).await.unwrap();
                damage.locks = Some(connection);
            }
            Fault::LeaveLogsUnread => drop(join_all(self.cluster.nodes().map(fill_log_pipe)).await),
            Fault::DeleteLargeTenant if damage.deletion.is_some() => {}
            Fault::DeleteLargeTenant => {
                damage.deletion =
                    Some(tokio::spawn(delete_large_tenant(self.operator.clone(), self.superuser_url.clone())));
            }
            Fault::GreedyNeighbour if damage.greed.is_some() => {}
            Fault::GreedyNeighbour => damage.greed = Some(Greed::begin(&self.greedy[0], &self.greedy[1]).await),
        }
    }

    async fn repair(&mut self, damage: Damage) {
        self.relay.lose_replies(0);
        self.receivers.iter().for_each(|(_, receiver)| receiver.answer_with(204));
        self.record.lock().unwrap().upstream = None;
        self.record.lock().unwrap().model = None;
        if damage.is_postgres_down {
            block_in_place(|| self.postgres.start_again());
        }
        self.publish_postgres();
        drop(damage.locks);
        if damage.is_redis_down {
            self.cluster.redis.start_again().await;
        }
        for (role, paused) in damage.nodes {
            let node = match paused {
                Some(node) => node,
                None => self.cluster.new_node(if role == Role::Api { "api" } else { "worker" }).await,
            };
            node.signal(Signal::CONT);
            self.nodes(role).push(node);
        }
        self.publish_doors();
        self.cluster.nodes().for_each(|node| node.set_log_is_read(true));
        if let Some(greed) = damage.greed {
            self.greedy_calls.extend(greed.end().await);
        }
        if let Some(deletion) = damage.deletion {
            deletion.await.unwrap();
        }
    }
}

/// Stops reading a node's log, and makes it log more than a pipe holds.
async fn fill_log_pipe(node: &Node) {
    node.set_log_is_read(false);
    let long_line = format!("/{}", "x".repeat(50_000));
    for _ in 0..4 {
        let _ = timeout(Duration::from_secs(1), node.operator().request("GET", &long_line).send()).await;
    }
}
