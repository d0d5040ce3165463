//! OpenAPI services as servers. `outside` has FastAPI and GitHub's description, and `tests/deploy` has Kubernetes.

mod calls;
mod credentials;
mod fetched;
mod governance;
mod inline;

use axum::{
    http::StatusCode,
    response::{IntoResponse, Response},
};
use toolway_tests::fixture::rest::{Rest, is_for_description};

use crate::support::*;

fn shop() -> Value {
    let order = json!({"type": "object", "required": ["item"],
        "properties": {"item": {"type": "string"}, "amount": {"type": "number"}}});
    let customer = json!({"name": "customer", "in": "query", "schema": {"type": "string"}});
    json!({"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}, "paths": {
        "/orders/{id}": {"get": {"operationId": "get_order", "parameters": [customer]}},
        "/orders": {"post": {"operationId": "create_order",
            "requestBody": {"required": true, "content": {"application/json": {"schema": order}}}}},
    }})
}

/// The shop's description, with one more operation.
fn shop_with(path: &str, operation: Value) -> Value {
    let mut description = shop();
    description["paths"][path] = json!({"get": operation});
    description
}

/// An app whose server `shop` has these settings too.
async fn setup(description: Value, settings: Value) -> (App, Rest) {
    let app = App::start().await;
    let rest = Rest::start(description).await;
    app.add_server("shop", merged(rest.settings(), settings)).await;
    (app, rest)
}

async fn tools(api: &Api) -> Vec<Value> {
    api.column("/v1/servers/shop/tools", "name").await
}

async fn check(api: &Api) -> Value {
    api.post("/v1/servers/shop/check", "").await.ok()
}

async fn get_order(api: &Api, id: &str) -> Reply {
    api.call("shop.get_order", json!({"id": id})).await
}

fn redirect(status: StatusCode, to: &str) -> Option<Response> {
    Some((status, [("location", to.to_owned())]).into_response())
}
