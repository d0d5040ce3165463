//! Serves the static files of the web console. The console has no backend of its own: its pages call the public API.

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

use crate::{reply::PRIVATE_HEADERS, state::AppState};

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/console");

/// The console's Content Security Policy. It requires Trusted Types and allows no policy that creates them, so the
/// browser refuses to parse any string as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; media-src data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// The page's links are relative to `/console`, so that a reverse proxy can serve the gateway under a path prefix.
pub(crate) fn routes() -> Router<AppState> {
    Router::new()
        .route("/console", get(async || file("index.html")))
        .route("/console/", get(Redirect::permanent("../console")))
        .route("/console/{*path}", get(async |Path(path): Path<String>| file(&path)))
}

fn file(path: &str) -> Response {
    match (FILES.get_file(path), mime_guess::from_path(path).first_raw()) {
        (Some(file), Some(media_type)) => {
            (PRIVATE_HEADERS, [(CONTENT_SECURITY_POLICY, POLICY), (CONTENT_TYPE, media_type)], file.contents())
                .into_response()
        }
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}
