//! Tests that use the built program as its users do, each on a database of its own.
//!
//! Those under `outside` need programs that `tests/outside.sh` installs, and are ignored without it.

mod actions;
mod authorization;
mod bridge;
mod calls;
mod catalog;
mod check;
mod cluster;
mod commands;
mod content;
mod contract;
mod credentials;
mod dev;
mod durable_calls;
mod egress;
mod events;
mod http2;
mod identity;
mod import;
mod isolation;
mod keys;
mod library;
mod limits;
mod negotiation;
mod oauth;
mod outside;
mod payloads;
mod pins;
mod processes;
mod records;
mod revocation;
mod rotation;
mod runs;
mod sdks;
mod secrecy;
mod servers;
mod serving;
mod sessions;
mod shared;
mod startup;
mod support;
mod telemetry;
mod tenants;
mod tokens;
mod webhooks;
