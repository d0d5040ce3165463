//! Tests that use the built program as its users do, each on a database of its own.
//!
//! Those under `outside` need programs that `tests/outside.sh` installs, and are ignored without it.

mod actions;
mod authorization;
mod calls;
mod catalog;
mod check;
mod content;
mod contract;
mod dev;
mod durable_calls;
mod egress;
mod events;
mod import;
mod isolation;
mod keys;
mod library;
mod negotiation;
mod outside;
mod payloads;
mod processes;
mod runs;
mod sdks;
mod servers;
mod sessions;
mod startup;
mod support;
mod tenants;
