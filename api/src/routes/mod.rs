//! The routes, a file for each concept. A handler's doc comment is its OpenAPI summary and description.

mod actions;
mod calls;
mod catalog;
mod chat;
mod content;
mod events;
mod health;
mod keys;
mod providers;
mod runs;
mod servers;
mod sessions;
mod tenants;

use utoipa_axum::router::OpenApiRouter;

use crate::extract::Node;

type Routes = OpenApiRouter<Node>;

pub(crate) fn all() -> Routes {
    let all = [
        tenants::routes(),
        keys::routes(),
        servers::routes(),
        sessions::routes(),
        catalog::routes(),
        content::routes(),
        calls::routes(),
        actions::routes(),
        events::routes(),
        providers::routes(),
        runs::routes(),
        chat::routes(),
        health::routes(),
    ];
    all.into_iter().fold(Routes::default(), Routes::merge)
}
