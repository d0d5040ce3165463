//! The console's files. They are all that the gateway does for it: its pages use the public API.

use axum::{
    Router,
    extract::Path,
    http::{
        StatusCode,
        header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE},
    },
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use include_dir::{Dir, include_dir};

use crate::{extract::Node, reply::PRIVATE};

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/console");

/// With trusted types demanded and none allowed, the browser refuses to make markup of any string.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; media-src data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// Its links are relative to `/console`, so that a proxy may put the gateway under a prefix.
pub(crate) fn routes() -> Router<Node> {
    Router::new()
        .route("/console", get(async || file("index.html")))
        .route("/console/", get(Redirect::permanent("../console")))
        .route("/console/{*path}", get(async |Path(path): Path<String>| file(&path)))
}

fn file(path: &str) -> Response {
    match (FILES.get_file(path), mime_guess::from_path(path).first_raw()) {
        (Some(file), Some(kind)) => {
            (PRIVATE, [(CONTENT_SECURITY_POLICY, POLICY), (CONTENT_TYPE, kind)], file.contents()).into_response()
        }
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}
