//! What the end-to-end tests and the benchmark share: a harness that runs the built program on a real Postgres, and
//! the servers that it talks to. Everything listens on loopback.

pub mod fixture;
pub mod harness;
