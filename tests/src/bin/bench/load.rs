//! Loads several targets with wrk, so that drift in the machine's speed affects all of them equally.

use std::{fs, time::Duration};

use futures_util::future::join_all;
use serde_json::Value;
use tokio::process::Command;
use toolway_tests::harness::{Database, Node};

use crate::{
    figures::Spread,
    process::{cpu, postmaster},
    upstream,
};

pub(crate) const CONNECTIONS: usize = 32;
/// Side by side, the CPU of two nodes of one build differs by up to this factor.
pub(crate) const NOISE: f64 = 1.03;
const ROUNDS: usize = 11;
const SECONDS: u64 = 2;

/// An endpoint to load, and the request to send it. `check.lua` describes what `{n}` and `{once}` stand for in a body
/// or a header.
#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) name: &'static str,
    /// The processes whose CPU time is measured, including their descendants.
    pub(crate) pids: Vec<u32>,
    pub(crate) url: String,
    /// Requests take these bearer tokens in turn.
    pub(crate) tokens: Vec<String>,
    pub(crate) headers: Vec<String>,
    pub(crate) body: String,
    /// The text that every reply must contain.
    pub(crate) expected: String,
}

impl Target {
    /// The standard call of 100 bytes, posted to `url` as plain arguments.
    pub(crate) fn new(name: &'static str, pid: u32, url: String, token: &str) -> Self {
        let (arguments, expected) = upstream::exchange();
        let tokens = vec![token.to_owned()];
        let body = arguments.to_string();
        Self { name, pids: vec![pid], url, tokens, headers: Vec::new(), body, expected }
    }

    pub(crate) fn toolway(name: &'static str, node: &Node, token: &str, server: &str) -> Self {
        Self::new(name, node.pid(), format!("{}/v1/servers/{server}/tools/echo0", node.url), token)
    }

    /// The same call, with a new idempotency key each time.
    pub(crate) fn keyed(self) -> Self {
        Self { headers: vec!["Idempotency-Key: {once}".into()], ..self }
    }
}

/// Turns a JSON-RPC request into a body template that gives each request its own id.
pub(crate) fn numbered(mut message: Value) -> String {
    message["id"] = "{n}".into();
    message.to_string().replace(r#""{n}""#, "{n}")
}

pub(crate) struct Round {
    pub(crate) calls: f64,
    pub(crate) per_second: f64,
    pub(crate) cpu_us: f64,
    pub(crate) postgres_us: f64,
}

/// Loads the targets in turn, after one warm-up round. Returns each target's rounds, and prints their medians and
/// spreads.
pub(crate) async fn interleave<const N: usize>(database: &Database, targets: [Target; N]) -> [Vec<Round>; N] {
    interleave_with(database, targets, |_| {}).await
}

/// Like [`interleave`], and calls `prepare` before each of a target's measured rounds.
pub(crate) async fn interleave_with<const N: usize>(
    database: &Database,
    targets: [Target; N],
    prepare: impl Fn(&Target),
) -> [Vec<Round>; N] {
    let mut all = [(); N].map(|()| Vec::new());
    let postgres = postmaster(database).await;
    for target in &targets {
        round(target, postgres, 1).await;
    }
    for _ in 0..ROUNDS {
        for (target, rounds) in targets.iter().zip(&mut all) {
            prepare(target);
            rounds.push(round(target, postgres, SECONDS).await);
        }
    }
    for (target, rounds) in targets.iter().zip(&all) {
        let of = |figure: fn(&Round) -> f64| Spread::of(rounds.iter().map(figure));
        let per_second = of(|it| it.per_second);
        let cpu_us = of(|it| it.cpu_us);
        let postgres_us = of(|it| it.postgres_us);
        println!(
            "{}: {per_second:.0} a second, {cpu_us:.1} µs of CPU each, and {postgres_us:.1} of Postgres's",
            target.name
        );
    }
    all
}

/// Loads all targets at once, so they must not share processes. Drift in the machine's speed then affects them equally,
/// which reveals CPU differences of a few percent. Only the CPU figures of these rounds are meaningful.
pub(crate) async fn side_by_side<const N: usize>(database: &Database, targets: [Target; N]) -> [Vec<Round>; N] {
    let mut all = [(); N].map(|()| Vec::new());
    let postgres = postmaster(database).await;
    let together = async |seconds| join_all(targets.iter().map(|target| round(target, postgres, seconds))).await;
    together(1).await;
    for _ in 0..ROUNDS {
        all.iter_mut().zip(together(SECONDS).await).for_each(|(rounds, round)| rounds.push(round));
    }
    for (target, rounds) in targets.iter().zip(&all) {
        println!("{}: {:.1} µs of CPU a call", target.name, Spread::of(rounds.iter().map(|it| it.cpu_us)));
    }
    all
}

/// One target's figure as a multiple of another's, round by round.
pub(crate) fn ratio(of: &[Round], to: &[Round], figure: fn(&Round) -> f64) -> Spread {
    Spread::of(of.iter().zip(to).map(|(of, to)| figure(of) / figure(to)))
}

pub(crate) fn cpu_ratio(of: &[Round], to: &[Round]) -> Spread {
    ratio(of, to, |round| round.cpu_us)
}

pub(crate) fn rate_ratio(of: &[Round], to: &[Round]) -> Spread {
    ratio(of, to, |round| round.per_second)
}

/// Postgres's CPU for a call of one target, as a multiple of another target's own.
pub(crate) fn postgres_ratio(of: &[Round], to: &[Round]) -> Spread {
    Spread::of(of.iter().zip(to).map(|(of, to)| of.postgres_us / to.cpu_us))
}

async fn round(target: &Target, postgres: u32, seconds: u64) -> Round {
    let folder = tempfile::tempdir().unwrap();
    let tokens = target.tokens.join("\n");
    for (name, text) in [("check.lua", include_str!("check.lua")), ("expected", &target.expected), ("tokens", &tokens)]
    {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let mut wrk = Command::new("wrk");
    wrk.current_dir(&folder).args(["-t1", &format!("-c{CONNECTIONS}"), &format!("-d{seconds}s"), "--timeout=30s"]);
    wrk.args(["-s", "check.lua", "-H", "Content-Type: application/json"]);
    wrk.args(target.headers.iter().flat_map(|header| ["-H", header]));
    wrk.args([&target.url, "--", &target.body, "expected", "tokens"]).arg(folder.path());

    let spent = || [target.pids.iter().copied().map(cpu).sum(), cpu(postgres)];
    let before = spent();
    let output = wrk.output().await.unwrap();
    let counted = str::from_utf8(&output.stdout).unwrap().split("counted").skip(1).flat_map(str::split_whitespace);
    let [calls, failed, micros] = counted.flat_map(str::parse).collect::<Vec<f64>>()[..] else { panic!("{output:?}") };
    assert!(failed == 0.0 && calls > 0.0, "{} gave wrong replies: {output:?}", target.name);
    // Work that a call defers, such as writing the call log, is part of its cost.
    let mut after = spent();
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let earlier = std::mem::replace(&mut after, spent());
        if after[0] + after[1] <= earlier[0] + earlier[1] + Duration::from_millis(250) {
            break;
        }
    }
    let [cpu_us, postgres_us] = [0, 1].map(|it| after[it].saturating_sub(before[it]).as_secs_f64() * 1e6 / calls);
    Round { calls, per_second: calls / micros * 1e6, cpu_us, postgres_us }
}
