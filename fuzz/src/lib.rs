//! Property tests for Toolway's parsers. `cargo test` checks each property on seeded random mutations of the lines in
//! `seeds/`, and `fuzz/run.sh` gives the same lines to libFuzzer as its corpus.

#[cfg(test)]
mod seeded;

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};
pub use toolway_gateway::properties::{import, names};
pub use toolway_llm::properties::{provider_streams, text_scanner};
pub use toolway_mcp::properties::framing;
pub use toolway_openapi::properties::requests;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().build().unwrap());

pub fn descriptions(input: &[u8]) -> bool {
    RUNTIME.block_on(toolway_openapi::properties::descriptions(input))
}

pub fn schemas(input: &[u8]) -> bool {
    RUNTIME.block_on(toolway_api::properties::schemas(input))
}
