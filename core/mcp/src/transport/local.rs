//! The in-process transport: a request is a call of the handler.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;

use super::Outgoing;
use crate::{Error, ErrorKind, Peer, client::router::Router, message::Message, server::SharedHandler};

pub(crate) async fn send(handler: &SharedHandler, message: Outgoing, router: &Arc<Router>) -> Result<(), Error> {
    let Some(id) = message.id.filter(|id| router.mark_sent(*id)) else { return Ok(()) };
    let parsed = Message::parse(message.body.as_bytes(), true).and_then(|mut messages| messages.pop());
    let Some(Message::Request { method, params, .. }) = parsed else { return Ok(()) };
    let progress_token = params.get("_meta").and_then(|meta| meta.get("progressToken"));
    let peer = Peer { router: Arc::downgrade(router), request: id, progress_token };
    let outcome = AssertUnwindSafe(handler.serve(&method, params, peer)).catch_unwind().await;
    let outcome = outcome.map_err(|_| ErrorKind::Closed("the in-process server panicked".into()).dispatched(true))?;
    router.complete(id, outcome.map_err(Error::from));
    Ok(())
}
