//! Measures the program at `TOOLWAY_BIN`. Speeds are compared only within one run. It fails if a target is missed.

mod calls;
mod catalog;
mod cli;
mod credentials;
mod failover;
mod hop;
mod load;
mod mcp;
mod memory;
mod neighbour;
mod runs;
mod sessions;
mod upstream;

use std::{process::ExitCode, time::Duration};

use toolway_tests::harness::Database;

const MIB: f64 = 1024.0 * 1024.0;

/// Prints a figure beside its target, and says whether it is met.
fn at_most(what: &str, figure: f64, target: f64) -> bool {
    println!("{what}: {figure:.2} (target: at most {target}){}", if figure <= target { "" } else { " MISSED" });
    figure <= target
}

/// The CPU time of all of a process's threads, in user and kernel mode.
fn cpu(pid: u32) -> Duration {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let fields = stat.rsplit(')').next().unwrap().split_whitespace();
    // Linux counts these in hundredths of a second on every architecture in use.
    Duration::from_millis(10 * fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>())
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let mut parts: Vec<String> = std::env::args().skip(1).collect();
    if parts.is_empty() {
        parts = [
            "calls",
            "credentials",
            "memory",
            "catalog",
            "runs",
            "hop",
            "sessions",
            "neighbour",
            "failover",
            "mcp",
            "cli",
        ]
        .map(String::from)
        .into();
    }
    let mut is_met = true;
    for part in parts {
        println!("\n## {part}");
        let database = Database::migrated().await;
        is_met &= match part.as_str() {
            "calls" => calls::measure(&database).await,
            "credentials" => credentials::measure(&database).await,
            "mcp" => mcp::measure(&database).await,
            "memory" => memory::measure(&database).await,
            "catalog" => catalog::measure(&database).await,
            "runs" => runs::measure(&database).await,
            "hop" => hop::measure(&database).await,
            "sessions" => sessions::measure(&database).await,
            "neighbour" => neighbour::measure(&database).await,
            "failover" => failover::measure(&database).await,
            "cli" => cli::measure(&database).await,
            _ => panic!("there is no part `{part}`"),
        };
    }
    if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
