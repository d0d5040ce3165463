//! The routes, a file for each concept. A handler's doc comment is its OpenAPI summary and description.

mod actions;
mod calls;
mod catalog;
mod chat;
mod content;
mod credentials;
mod events;
mod health;
mod keys;
mod oauth;
mod pins;
mod providers;
mod records;
mod runs;
mod servers;
mod sessions;
mod shared;
mod tenants;
pub(crate) mod tool_description;
mod tool_result;
mod webhooks;

use utoipa_axum::router::OpenApiRouter;

pub(crate) use self::health::probes;
use crate::extract::Node;

type Routes = OpenApiRouter<Node>;

pub(crate) fn all() -> Routes {
    let all = [
        tenants::routes(),
        shared::routes(),
        keys::routes(),
        servers::routes(),
        credentials::routes(),
        oauth::routes(),
        pins::routes(),
        sessions::routes(),
        catalog::routes(),
        tool_description::routes(),
        content::routes(),
        calls::routes(),
        actions::routes(),
        events::routes(),
        providers::routes(),
        runs::routes(),
        chat::routes(),
        webhooks::routes(),
        records::routes(),
        health::routes(),
    ];
    all.into_iter().fold(Routes::default(), Routes::merge)
}
