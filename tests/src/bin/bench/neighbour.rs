//! How a tenant that sends ten times its rate limit affects another tenant's latency.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::time::{Instant, sleep_until};
use toolway_tests::harness::{Api, Cluster, Database, Served};

use crate::{
    at_most,
    figures::{Spread, at_least},
    median, upstream,
};

/// Requests per second: both the rate that the quiet tenant sends and the noisy tenant's limit.
const RATE: u32 = 200;
const ROUNDS: usize = 7;
const SECONDS: u32 = 5;

/// Sends calls to both API nodes at a fixed rate, however slow the responses are. Returns each status and latency.
async fn send(tenant: &[Api; 2], rate: u32) -> Vec<(u16, Duration)> {
    let start = Instant::now();
    let due = stream::iter(0..rate * SECONDS).then(async |turn| {
        sleep_until(start + Duration::from_secs(1) * turn / rate).await;
        turn
    });
    let call = async |turn| {
        let sent = Instant::now();
        (tenant[turn as usize % 2].call("up.echo0", upstream::exchange().0).await.status, sent.elapsed())
    };
    due.map(call).buffer_unordered(256).collect().await
}

/// The 99th percentile of the tenant's latency, in milliseconds.
async fn p99(tenant: &[Api; 2]) -> f64 {
    let mut calls = send(tenant, RATE).await;
    assert!(calls.iter().all(|(status, _)| *status == 200));
    calls.sort();
    calls[calls.len() * 99 / 100].1.as_secs_f64() * 1e3
}

pub(crate) async fn measure(database: &Database) -> bool {
    let server = Served::start(upstream::routes()).await;
    let cluster = Cluster::start(&database.url(), 2, 2, &[]).await;
    let tenant = async |name: &str| {
        let api = cluster.apis[0].tenant(name).await;
        api.add_server("up", json!({"url": server.url("/1"), "protocol_version": upstream::LEGACY})).await;
        [0, 1].map(|node| api.at(&cluster.apis[node].url))
    };
    let quiet = tenant("quiet").await;
    let noisy = tenant("noisy").await;
    cluster.apis[0].operator().patch("/v1/tenants/noisy", json!({"limits": {"requests_per_second": RATE}})).await.ok();
    p99(&quiet).await;

    let mut alone = Vec::new();
    let mut beside = Vec::new();
    let mut admitted = Vec::new();
    for _ in 0..ROUNDS {
        alone.push(p99(&quiet).await);
        // The flood runs on its own thread, so that sending it does not inflate the quiet tenant's latencies.
        let token = noisy[0].token().to_owned();
        let urls = [0, 1].map(|node| cluster.apis[node].url.clone());
        let flood = tokio::task::spawn_blocking(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async { send(&urls.map(|url| Api::new(&url).with_token(&token)), 10 * RATE).await })
        });
        beside.push(p99(&quiet).await);
        let flood = flood.await.unwrap();
        assert!(flood.iter().all(|(status, _)| matches!(status, 200 | 429)));
        admitted.push(flood.iter().filter(|(status, _)| *status == 200).count() as f64);
    }
    let ratio = median(beside.iter().zip(&alone).map(|(beside, alone)| beside / alone).collect());
    println!("p99 alone {:.2} ms, beside the flood {:.2} ms", median(alone), median(beside));
    let share = Spread::of(admitted.iter().map(|passed| passed / f64::from(RATE * SECONDS)));
    // On top of the rate, each of the two API nodes may admit a burst of one second's requests.
    let with_bursts = f64::from(SECONDS + 2) / f64::from(SECONDS);
    at_least("what passes of the flood, as a multiple of its limit", share, 0.9)
        & at_most("the same", share, with_bursts)
        & at_most("the neighbour's p99, as a multiple of its p99 alone", ratio, 2.0)
}
