//! Calls one tool, and prints the notifications that arrive meanwhile.
//!
//! ```text
//! cargo run -p toolway-mcp --example connect -- greet '{"name": "world"}'
//! cargo run -p toolway-mcp --example connect -- TOOL ARGUMENTS http://127.0.0.1:3001/mcp
//! cargo run -p toolway-mcp --example connect -- TOOL ARGUMENTS http://127.0.0.1:3001/sse
//! cargo run -p toolway-mcp --example connect -- TOOL ARGUMENTS node server.js
//! ```

include!("program.rs");
