//! The faults, and how each begins and ends.

use std::time::Duration;

use rand::{RngExt, rngs::StdRng};
use tokio::{task::block_in_place, time::sleep};

use super::{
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
    RestartRedis,
    FlushRedis,
    Upstream(Vice),
    Model(Vice),
    RefuseWebhooks,
}

impl Fault {
    pub const ALL: [Self; 16] = [
        Self::Kill(Role::Api),
        Self::Kill(Role::Worker),
        Self::Pause(Role::Api),
        Self::Pause(Role::Worker),
        Self::RestartPostgres,
        Self::CrashPostgres,
        Self::LoseCommitReplies,
        Self::RestartRedis,
        Self::FlushRedis,
        Self::Upstream(Vice::Stall),
        Self::Upstream(Vice::Reset),
        Self::Upstream(Vice::Lie),
        Self::Model(Vice::Stall),
        Self::Model(Vice::Reset),
        Self::Model(Vice::Lie),
        Self::RefuseWebhooks,
    ];
}

/// What is left to repair.
#[derive(Default)]
struct Damage {
    /// Each missing node's role, with the node if it is only paused.
    nodes: Vec<(Role, Option<Node>)>,
    is_postgres_down: bool,
    is_redis_down: bool,
}

impl Stage {
    /// Begins the faults one after the other, lets them overlap, and repairs everything.
    pub async fn inflict(&mut self, faults: &[Fault], random: &mut StdRng) {
        let mut damage = Damage::default();
        for fault in faults {
            self.begin(*fault, random, &mut damage).await;
            // A pause is short, or outlasts a lease and the takeover.
            let is_long = matches!(fault, Fault::Pause(_)) && random.random_ratio(3, 4);
            let more = if is_long { 2000 * LEASE_SECONDS } else { 0 };
            sleep(Duration::from_millis(random.random_range(300..2000) + more)).await;
        }
        self.repair(damage).await;
        // The other fault may have held up every commit, so that there was no reply to lose.
        if faults.contains(&Fault::LoseCommitReplies) && self.commits.unconfirmed() == 0 {
            self.commits.lose_replies(2);
            until("a reply is lost", async || self.commits.unconfirmed() > 0).await;
            self.commits.lose_replies(0);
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
                self.errors.extend(errors_of(&node));
                damage.nodes.push((role, None));
            }
            Fault::RestartPostgres | Fault::CrashPostgres if damage.is_postgres_down => {}
            Fault::RestartPostgres | Fault::CrashPostgres => {
                block_in_place(|| self.postgres.stop(fault == Fault::CrashPostgres));
                damage.is_postgres_down = true;
            }
            Fault::LoseCommitReplies => self.commits.lose_replies(random.random_range(2..6)),
            Fault::RestartRedis | Fault::FlushRedis if damage.is_redis_down => {}
            Fault::RestartRedis => {
                self.cluster.redis.kill().await;
                damage.is_redis_down = true;
            }
            Fault::FlushRedis => drop(self.cluster.redis.command("FLUSHALL").await),
            Fault::Upstream(vice) => self.record.lock().unwrap().upstream = Some(vice),
            Fault::Model(vice) => self.record.lock().unwrap().model = Some(vice),
            Fault::RefuseWebhooks => self.receivers.iter().for_each(|(_, receiver)| receiver.answer_with(503)),
        }
    }

    async fn repair(&mut self, damage: Damage) {
        self.commits.lose_replies(0);
        self.receivers.iter().for_each(|(_, receiver)| receiver.answer_with(204));
        self.record.lock().unwrap().upstream = None;
        self.record.lock().unwrap().model = None;
        if damage.is_postgres_down {
            block_in_place(|| self.postgres.start_again());
            self.commits.retarget(self.postgres.address());
        }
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
    }
}
