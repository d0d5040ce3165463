//! Loads several targets in turn with wrk, so that all of them meet the same drift of the machine.

use std::time::Duration;

use tokio::process::Command;

use crate::{cpu, median};

const ROUNDS: usize = 5;
const SECONDS: &str = "4s";

pub(crate) struct Target {
    pub(crate) name: &'static str,
    /// The processes whose CPU counts.
    pub(crate) pids: Vec<u32>,
    pub(crate) url: String,
    pub(crate) headers: Vec<String>,
    pub(crate) body: String,
}

pub(crate) fn bearer(token: &str) -> Vec<String> {
    vec![format!("Authorization: Bearer {token}")]
}

pub(crate) struct Round {
    pub(crate) calls: f64,
    per_second: f64,
    cpu_us: f64,
    p99_ms: f64,
}

/// Gives each target's rounds, and prints their medians. Every reply has to hold `expected`.
pub(crate) async fn interleave<const N: usize>(targets: [Target; N], expected: &str) -> [Vec<Round>; N] {
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&script, include_str!("check.lua")).unwrap();
    let mut all = [(); N].map(|()| Vec::new());
    for _ in 0..ROUNDS {
        for (target, rounds) in targets.iter().zip(&mut all) {
            rounds.push(round(target, script.path(), expected).await);
        }
    }
    for (target, rounds) in targets.iter().zip(&all) {
        let of = |figure: fn(&Round) -> f64| median(rounds.iter().map(figure).collect());
        let (per_second, cpu_us, p99_ms) = (of(|it| it.per_second), of(|it| it.cpu_us), of(|it| it.p99_ms));
        println!("{}: {per_second:.0} calls/s, {cpu_us:.1} µs CPU a call, p99 {p99_ms:.1} ms", target.name);
    }
    all
}

/// The median, over the rounds, of one target's CPU a call as a multiple of another's.
pub(crate) fn cpu_ratio(of: &[Round], to: &[Round]) -> f64 {
    median(of.iter().zip(to).map(|(of, to)| of.cpu_us / to.cpu_us).collect())
}

async fn round(target: &Target, script: &std::path::Path, expected: &str) -> Round {
    let spent = || target.pids.iter().copied().map(cpu).sum::<Duration>();
    let (before, mut wrk) = (spent(), Command::new("wrk"));
    wrk.args(["-t1", "-c32", "-d", SECONDS, "-s"]).arg(script).args(target.headers.iter().flat_map(|it| ["-H", it]));
    let output = wrk.args([&target.url, "--", &target.body, expected]).output().await.unwrap();
    let output = String::from_utf8(output.stdout).unwrap();
    let counted = output.split_once("counted").unwrap().1.split_whitespace().map(|number| number.parse().unwrap());
    let [calls, failed, micros, p99] = counted.collect::<Vec<f64>>()[..] else { panic!("{output}") };
    assert_eq!(failed, 0.0, "{} gave wrong replies:\n{output}", target.name);
    // What a call leaves to be done later, such as writing its log, is part of its cost.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let cpu_us = (spent() - before).as_secs_f64() * 1e6 / calls;
    Round { calls, per_second: calls / micros * 1e6, cpu_us, p99_ms: p99 / 1e3 }
}
