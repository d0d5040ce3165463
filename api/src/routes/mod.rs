//! The REST handlers, in one file per concept.
//!
//! API users read the doc comments here: a handler's first paragraph becomes its OpenAPI summary, and the rest its
//! description.

mod actions;
mod agents;
mod calls;
mod catalog;
mod content;
mod conversations;
mod credentials;
mod events;
mod identity;
mod keys;
mod node;
mod oauth;
mod openai;
mod pins;
mod providers;
mod records;
mod rules;
mod runs;
mod servers;
mod sessions;
mod shared;
mod tenants;
mod tool_openapi;
mod tool_result;
mod webhooks;

pub(crate) use self::{calls::serve_call as call_tool, node::probes};
use crate::state::Routes;

pub(crate) fn all() -> Routes {
    let all = [
        tenants::routes(),
        shared::routes(),
        keys::routes(),
        servers::routes(),
        credentials::routes(),
        oauth::routes(),
        identity::routes(),
        pins::routes(),
        sessions::routes(),
        catalog::routes(),
        tool_openapi::routes(),
        content::routes(),
        calls::routes(),
        actions::routes(),
        rules::routes(),
        events::routes(),
        providers::routes(),
        runs::routes(),
        conversations::routes(),
        agents::routes(),
        openai::routes(),
        webhooks::routes(),
        records::routes(),
        node::routes(),
    ];
    all.into_iter().fold(Routes::default(), Routes::merge)
}
