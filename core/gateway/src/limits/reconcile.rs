//! Reconciliation: a node reports its counts to Redis, and gets the other nodes' counts back.
//!
//! In Redis, a meter is a hash. One field has the total that all nodes have admitted, and there is a field with each
//! node's calls in flight.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use super::{
    Limit, Limiter,
    meter::{Meter, Report, View},
    meters::MeterKey,
};
use crate::base::{Result, sha256_hex};

pub(crate) const RECONCILE_INTERVAL: Duration = Duration::from_millis(100);
/// A meter of calls is reported at every reconciliation for this long after its last use. After that, it is reported
/// this often for as long as it has calls in flight.
const WARM_TIME: Duration = Duration::from_secs(2);
/// A meter that has not been used for this long is dropped, here and in Redis.
const IDLE_TIME: Duration = Duration::from_secs(60);
const TOTAL_FIELD: &str = "total";

/// The fields of a meter's hash in Redis.
type Fields = HashMap<String, u64>;

impl Limiter {
    /// Exchanges counts with the other nodes, and drops idle meters.
    pub(crate) async fn reconcile(&self) -> Result<()> {
        let reports = self.collect_reports();
        if let Some(answers) = self.exchange(&reports).await {
            self.apply_answers(&reports, answers);
        }
        self.reconciled.notify_waiters();
        Ok(())
    }

    fn collect_reports(&self) -> Vec<(MeterKey, Report)> {
        let shares_rates = matches!(self.view(Limit::RequestsPerSecond), View::Reconciled);
        let shares_calls = matches!(self.view(Limit::ConcurrentCalls), View::Reconciled);
        let now = Instant::now();

        let mut reports = Vec::new();
        self.meters.lock().retain(|key, meter| {
            let is_shared = if key.limit == Limit::RequestsPerSecond { shares_rates } else { shares_calls };
            if !is_shared {
                meter.forget_reports();
            } else if is_due(key.limit, meter, now) {
                reports.push((key.clone(), meter.report()));
            }
            meter.in_flight > 0 || meter.is_listed || now - meter.used_at < IDLE_TIME
        });
        reports
    }

    /// Returns one answer for each report, or `None` if there is nothing to report or Redis is unavailable.
    async fn exchange(&self, reports: &[(MeterKey, Report)]) -> Option<Vec<Fields>> {
        if reports.is_empty() {
            return None;
        }
        let bus = &self.cluster.bus;
        let mut connection = bus.connection()?;
        let node = self.cluster.node_id().as_str();

        let mut pipeline = redis::pipe();
        for (MeterKey { limit, tenant, user }, report) in reports {
            let user_hash = user.as_deref().map(sha256_hex).unwrap_or_default();
            let key = bus.name(&format!("{}:{tenant}:{user_hash}", limit.name()));
            pipeline.hincr(&key, TOTAL_FIELD, report.admitted).ignore();
            if report.in_flight > 0 {
                pipeline.hset(&key, node, report.in_flight).ignore();
            } else {
                pipeline.hdel(&key, node).ignore();
            }
            pipeline.expire(&key, IDLE_TIME.as_secs().cast_signed()).ignore();
            pipeline.hgetall(&key);
        }
        pipeline.query_async(&mut connection).await.inspect_err(|error| bus.report_failure(error)).ok()
    }

    fn apply_answers(&self, reports: &[(MeterKey, Report)], answers: Vec<Fields>) {
        let peers = self.cluster.roster.peers();
        let mut meters = self.meters.lock();
        let now = Instant::now();
        for ((key, report), fields) in reports.iter().zip(answers) {
            // Only the nodes in the roster count, so a dead node's calls stop counting once it has been removed.
            let elsewhere = peers.iter().filter_map(|peer| fields.get(peer.id.as_str())).sum();
            let total = fields.get(TOTAL_FIELD).copied().unwrap_or_default();
            if let Some(meter) = meters.get_mut(key) {
                meter.reconcile(*report, total, elsewhere, now);
            }
        }
    }
}

/// Whether a meter has to be reported in this reconciliation.
fn is_due(limit: Limit, meter: &Meter, now: Instant) -> bool {
    let is_warm = now - meter.used_at < WARM_TIME;
    let Some(last) = meter.last_reading else { return meter.in_flight > 0 || meter.is_listed || is_warm };
    match limit {
        Limit::RequestsPerSecond => meter.used_at + RECONCILE_INTERVAL > last.at,
        _ => is_warm || meter.in_flight != last.in_flight || (meter.is_listed && now - last.at > WARM_TIME),
    }
}
