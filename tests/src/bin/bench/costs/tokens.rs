//! A tenant's keyed calls beside a flood of unknown tokens, against those beside a flood of tokens that are only garbage.

use std::time::Instant;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use futures_util::future::join_all;
use serde_json::json;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use toolway_tests::harness::{Api, Database, Node};

use crate::{at_most, figures::Spread, median};

const CONNECTIONS: [usize; 2] = [200, 2000];
const ROUNDS: usize = 5;
const CALLS: usize = 15;

type MakeToken = fn() -> String;

/// It is refused without a look-up.
fn garbage() -> String {
    format!("{:032x}", rand::random::<u128>())
}

fn unknown_key() -> String {
    format!("tw_{}", garbage())
}

fn unknown_issuer() -> String {
    let parts = [json!({"alg": "RS256"}), json!({"iss": garbage(), "aud": "a"})];
    let [header, claims] = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    format!("{header}.{claims}.c2lnbmF0dXJl")
}

/// Sends a new token on each connection as soon as the last has been refused. It runs on a thread of its own, so that
/// it does not delay the calls that are timed.
fn flood(url: &str, connections: usize, token: MakeToken, started: oneshot::Sender<()>, stop: &CancellationToken) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let api = Api::new(url);
        let send = async || assert_eq!(api.with_token(&token()).get("/v1/me").await.status, 401);
        join_all((0..connections).map(|_| send())).await;
        started.send(()).unwrap();
        let keep_sending = async || {
            while !stop.is_cancelled() {
                send().await;
            }
        };
        join_all((0..connections).map(|_| keep_sending())).await;
    });
}

/// The median time of a keyed call during a flood, in milliseconds.
async fn time_beside(node: &Node, api: &Api, connections: usize, token: MakeToken) -> f64 {
    let (started, has_started) = oneshot::channel();
    let stop = CancellationToken::new();
    let (url, stopped) = (node.url.clone(), stop.clone());
    let flooding = tokio::task::spawn_blocking(move || flood(&url, connections, token, started, &stopped));
    has_started.await.unwrap();

    let mut times = Vec::new();
    for _ in 0..CALLS {
        let sent = Instant::now();
        api.with("Idempotency-Key", &garbage()).call("demo.now", "").await.ok();
        times.push(sent.elapsed().as_secs_f64() * 1e3);
    }
    stop.cancel();
    flooding.await.unwrap();
    median(times)
}

pub(super) async fn measure(database: &Database) -> bool {
    let node = Node::start(&database.url(), &[("TOOLWAY_DATABASE_CONNECTIONS", "16")]).await;
    let api = node.tenant("tokens").await;
    api.add_server("demo", json!({"builtin": "demo"})).await;

    let mut is_met = true;
    for connections in CONNECTIONS {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let time = async |token| time_beside(&node, &api, connections, token).await;
            rounds.push([time(garbage).await, time(unknown_key).await, time(unknown_issuer).await]);
        }
        let beside_garbage = Spread::of(rounds.iter().map(|round| round[0]));
        println!("{connections} connections: a keyed call takes {beside_garbage:.1} ms beside garbage");
        for (place, kind) in [(1, "keys"), (2, "issuers")] {
            let ratio = Spread::of(rounds.iter().map(|round| round[place] / round[0]));
            is_met &= at_most(&format!("Its time beside unknown {kind}, as a multiple of that"), ratio, 2.0);
        }
    }
    is_met
}
