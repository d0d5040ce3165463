//! Measures the program at `TOOLWAY_BIN`. Speeds are compared only within one run. It fails if a target is missed.

mod assistant;
mod baseline;
mod calls;
mod catalog;
mod chart;
mod cli;
mod costs;
mod credentials;
mod durable;
mod failover;
mod figures;
mod hop;
mod latency;
mod load;
mod mcp;
mod memory;
mod neighbour;
mod openapi;
mod other_build;
mod peers;
mod process;
mod queries;
mod retention;
mod rules;
mod run_memory;
mod runs;
mod sessions;
mod shipped;
mod soak;
mod tenants;
mod upstream;

use std::process::ExitCode;

use toolway_tests::harness::Database;

use self::{
    figures::{MIB, at_most, median},
    process::cpu,
};

const PARTS: &str = "calls durable latency tenants retention stdio variants results queries credentials rules redaction memory run-memory catalog openapi runs assistant costs hop sessions neighbour failover mcp cli";

async fn measure(part: &str) -> bool {
    println!("\n## {part}");
    let database = &Database::migrated().await;
    match part {
        "calls" => calls::over_http(database).await,
        "durable" => durable::measure(database).await,
        "retention" => retention::measure(database).await,
        "stdio" => calls::over_stdio(database).await,
        "variants" => calls::variants(database).await,
        "results" => calls::long_results(database).await,
        "latency" => latency::measure(database).await,
        "tenants" => tenants::measure(database).await,
        "queries" => queries::measure(database).await,
        "credentials" => credentials::measure(database).await,
        "rules" => rules::warm_call(database).await,
        "redaction" => rules::redaction(database).await,
        "memory" => memory::measure(database).await,
        "run-memory" => run_memory::measure(database).await,
        "catalog" => catalog::measure(database).await,
        "openapi" => openapi::measure(database).await,
        "runs" => runs::measure(database).await,
        "assistant" => assistant::measure(database).await,
        "costs" => costs::measure(database).await,
        "hop" => hop::measure(database).await,
        "sessions" => sessions::measure(database).await,
        "neighbour" => neighbour::measure(database).await,
        "failover" => failover::measure(database).await,
        "mcp" => mcp::measure(database).await,
        "cli" => cli::measure(database).await,
        "baseline" => baseline::measure(database).await,
        "soak" => soak::measure(database).await,
        _ => panic!("there is no part `{part}`; there are: {PARTS} baseline soak"),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let asked = std::env::args().skip(1).collect::<Vec<_>>().join(" ");
    if asked == upstream::STDIO_FLAG {
        upstream::serve_stdio();
        return ExitCode::SUCCESS;
    }
    let mut is_met = true;
    for part in if asked.is_empty() { PARTS } else { &asked }.split(' ') {
        is_met &= measure(part).await;
    }
    if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
