//! The latency of calls at a fixed rate, compared with nginx. wrk cannot hold a fixed rate, so this module generates
//! its own load.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    thread,
    time::{Duration, Instant},
};

use toolway_tests::harness::{Database, Node, Served};

use crate::{
    figures::{Spread, at_most},
    load::{CONNECTIONS, Target},
    other_build::OtherBuild,
    peers::Peer,
    shipped, upstream,
};

const ROUNDS: usize = 5;
const RATE: u32 = 2000;
const SECONDS: u32 = 5;

fn read_body(connection: &mut impl BufRead) -> String {
    let head = connection.lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let length = head.filter_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok()).last();
    let mut body = String::new();
    connection.take(length.unwrap()).read_to_string(&mut body).unwrap();
    body
}

/// Sends one connection's share of the calls, starting with call number `first`. Returns their latencies in
/// milliseconds.
fn send(target: &Target, start: Instant, first: u32) -> Vec<f64> {
    let (address, path) = target.url.strip_prefix("http://").unwrap().split_once('/').unwrap();
    let token = &target.tokens[0];
    let body = target.body.replace("{n}", "1");
    let request = format!(
        "POST /{path} HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {token}\r\n\
         Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut connection = BufReader::new(TcpStream::connect(address).unwrap());
    let call = |turn| {
        let due = start + Duration::from_secs(1) * turn / RATE;
        // If the previous call delayed this one, measure its latency from when it was due.
        let sent = due.checked_duration_since(Instant::now()).map(thread::sleep).map_or(due, |()| Instant::now());
        connection.get_mut().write_all(request.as_bytes()).unwrap();
        let body = read_body(&mut connection);
        assert!(body.contains(&target.expected), "{body}");
        sent.elapsed().as_secs_f64() * 1e3
    };
    (first..RATE * SECONDS).step_by(CONNECTIONS).map(call).collect()
}

/// Runs one round, and returns the median and 99th percentile of its latencies.
async fn round(target: Target) -> [f64; 2] {
    let load = move || {
        let start = Instant::now() + Duration::from_millis(500);
        let target = &target;
        thread::scope(|scope| {
            let threads: Vec<_> =
                (0..CONNECTIONS as u32).map(|it| scope.spawn(move || send(target, start, it))).collect();
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
        })
    };
    let mut times = tokio::task::spawn_blocking(load).await.unwrap();
    times.sort_by(f64::total_cmp);
    [50, 99].map(|percent| times[times.len() * percent / 100])
}

pub(crate) async fn measure(database: &Database) -> bool {
    let served = Served::start(upstream::routes()).await;
    let node = Node::start(&database.url(), &[]).await;
    let released = OtherBuild::released(&[]).await;
    let nginx = Peer::nginx(served.address, "/guarded/json").await;
    let url = served.url("/guarded/json");
    let ours = shipped::target("Toolway", &node, &url).await;
    let old = shipped::target("Toolway 0.1.0", &released.node, &url).await;
    let mut rounds = Vec::new();
    for _ in 0..=ROUNDS {
        rounds.push([round(nginx.target.clone()).await, round(ours.clone()).await, round(old.clone()).await]);
    }
    let warm = &rounds[1..];
    for (place, name) in [nginx.target.name, ours.name, old.name].into_iter().enumerate() {
        let [p50, p99] = [0, 1].map(|figure| Spread::of(warm.iter().map(|round| round[place][figure])));
        println!("{name}: median {p50} ms, p99 {p99} ms");
    }
    let p99_ratio = |place: usize| Spread::of(warm.iter().map(|round| round[place][1] / round[0][1]));
    println!("0.1.0: p99, as a multiple of nginx's: {}", p99_ratio(2));
    at_most("p99 at 2,000 calls a second, as a multiple of nginx's", p99_ratio(1), 3.0)
}
