//! Exchanges this node's counts for the others' through Redis.
//!
//! A meter is a hash there: the total that all nodes have admitted, and each node's calls in flight.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    Limit,
    meter::{Meter, Report, View},
    meters::Key,
};
use crate::{Gateway, Result, access};

pub(crate) const RECONCILE_INTERVAL: Duration = Duration::from_millis(100);
/// How long after its last use a count of calls is kept current, and how often one with calls in flight is repeated.
const WARM_TIME: Duration = Duration::from_secs(2);
/// An unused meter is forgotten after this time, here and in Redis.
const MEMORY: Duration = Duration::from_secs(60);
const TOTAL: &str = "total";

fn is_due(limit: Limit, meter: &Meter, now: Instant) -> bool {
    let Some(last) = meter.last else { return meter.held > 0 || meter.is_listed || now - meter.used_at < WARM_TIME };
    match limit {
        Limit::RequestsPerSecond => meter.used_at + RECONCILE_INTERVAL > last.at,
        _ => {
            now - meter.used_at < WARM_TIME || meter.held != last.held || (meter.is_listed && now - last.at > WARM_TIME)
        }
    }
}

pub(crate) async fn reconcile(gateway: Arc<Gateway>) -> Result<()> {
    let is_shared = |limit| matches!(gateway.view(limit), View::Reconciled);
    let (shares_rates, shares_calls) = (is_shared(Limit::RequestsPerSecond), is_shared(Limit::ConcurrentCalls));
    let (now, mut reports) = (Instant::now(), Vec::new());
    gateway.meters.all().retain(|key @ (limit, ..), meter| {
        match if *limit == Limit::RequestsPerSecond { shares_rates } else { shares_calls } {
            true if is_due(*limit, meter, now) => reports.push((key.clone(), meter.report())),
            true => {}
            false => meter.lose_touch(),
        }
        meter.held > 0 || meter.is_listed || now - meter.used_at < MEMORY
    });
    if let Some(answers) = exchange(&gateway, &reports).await {
        let (peers, mut all) = (gateway.roster.peers(), gateway.meters.all());
        let now = Instant::now();
        for ((key, report), counts) in reports.iter().zip(answers) {
            // A dead node's calls stop counting when it leaves the roster.
            let elsewhere = peers.iter().filter_map(|peer| counts.get(&*peer.id)).sum();
            let total = counts.get(TOTAL).copied().unwrap_or_default();
            all.get_mut(key).into_iter().for_each(|meter| meter.reconcile(*report, total, elsewhere, now));
        }
    }
    gateway.meters.reconciled.notify_waiters();
    Ok(())
}

async fn exchange(gateway: &Gateway, reports: &[(Key, Report)]) -> Option<Vec<HashMap<String, u64>>> {
    let mut connection = gateway.bus.connection().filter(|_| !reports.is_empty())?;
    let (mut pipeline, node) = (redis::pipe(), &*gateway.roster.id);
    for ((limit, tenant, user), report) in reports {
        let user = user.as_deref().map(access::hash).unwrap_or_default();
        let key = gateway.bus.name(&format!("{}:{}:{user}", limit.name(), &**tenant));
        pipeline.hincr(&key, TOTAL, report.admitted).ignore();
        if report.held > 0 { pipeline.hset(&key, node, report.held) } else { pipeline.hdel(&key, node) }.ignore();
        pipeline.expire(&key, MEMORY.as_secs().cast_signed()).ignore().hgetall(&key);
    }
    pipeline.query_async(&mut connection).await.inspect_err(|error| gateway.bus.report_failure(error)).ok()
}
