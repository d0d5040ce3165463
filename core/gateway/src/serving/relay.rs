//! A request whose progress, log lines and questions go straight to its client, and are stored nowhere.

use std::{pin::pin, sync::Arc};

use serde::{Deserialize, Serialize};
use tokio::{sync::mpsc, time::Instant};
use toolway_mcp::{Abilities, CallOptions, Event, Mirrored, Peer, RawJson};

use super::{failure::of_headers, remote};
use crate::{
    Code, Error, Frames, Gateway, Result,
    access::{Permit, Use},
    calls::{self, Answer, PlainCall},
    cluster::hop::Errand,
    content::Fetch,
    sessions::{Hold, Routed},
};

/// An errand that can have a client listening.
pub(crate) trait Relayed: Errand {
    const RELAYED_NAME: &str;

    fn perform(
        self,
        permit: Permit,
        session: Hold,
        options: CallOptions,
        mirrored: Option<&Mirrored>,
    ) -> impl Future<Output = Result<Answer>> + Send;

    /// The failure when the node that was performing it has stopped.
    fn interrupted() -> Error;
}

impl Relayed for PlainCall {
    const RELAYED_NAME: &str = "relay_call";

    async fn perform(
        self,
        permit: Permit,
        session: Hold,
        options: CallOptions,
        mirrored: Option<&Mirrored>,
    ) -> Result<Answer> {
        let check = |definition: &RawJson, arguments: &_| {
            mirrored.map_or(Ok(()), |mirrored| mirrored.verify(definition, arguments)).map_err(of_headers)
        };
        self.send(permit, session, options, check).await
    }

    fn interrupted() -> Error {
        calls::interrupted()
    }
}

impl Relayed for Fetch {
    const RELAYED_NAME: &str = "relay_fetch";

    async fn perform(self, _: Permit, session: Hold, options: CallOptions, _: Option<&Mirrored>) -> Result<Answer> {
        self.send(&session, &options).await.map(|result| Answer::new(String::new(), result, false))
    }

    fn interrupted() -> Error {
        Error::new(Code::Unavailable, "the node that was making the request stopped; try again")
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Relay<E> {
    errand: E,
    abilities: Abilities,
    logs: bool,
    meta: Vec<(String, RawJson)>,
    mirrored: Option<Mirrored>,
}

impl Gateway {
    pub(super) async fn relay<E: Relayed>(self: &Arc<Self>, permit: Permit, errand: E, peer: &Peer) -> Result<Answer> {
        let mut options = peer.call_options();
        let abilities = peer.abilities().within(&permit.server().settings.features());
        let (meta, mirrored) = (std::mem::take(&mut options.meta), peer.mirrored().cloned());
        let relay = Relay { errand, abilities, logs: options.logs, meta, mirrored };
        let sent_at = Instant::now();
        match self.route(&permit, &relay).await? {
            Routed::Here(session) => relay.perform(permit, session, options.events).await,
            Routed::There(frames) => {
                let attending = Box::pin(remote::attend(self, permit.caller(), frames, peer, sent_at));
                attending.await.unwrap_or_else(|| Err(E::interrupted()))
            }
        }
    }
}

impl<E: Relayed> Relay<E> {
    async fn perform(self, permit: Permit, session: Hold, events: Option<mpsc::Sender<Event>>) -> Result<Answer> {
        let (mut options, gateway) = (CallOptions::default(), session.gateway.clone());
        (options.events, options.abilities) = (events, Some(self.abilities));
        (options.logs, options.meta) = (self.logs, self.meta);
        let performing = pin!(self.errand.perform(permit, session, options, self.mirrored.as_ref()));
        gateway.halting.run_until_cancelled(performing).await.unwrap_or_else(|| Err(E::interrupted()))
    }
}

impl<E: Relayed> Errand for Relay<E> {
    const NAME: &str = E::RELAYED_NAME;
    const IS_REPEATABLE: bool = E::IS_REPEATABLE;
    type Output = Frames;

    fn wanted(&self) -> Use<'_> {
        self.errand.wanted()
    }

    async fn run(self, permit: Permit, session: Hold) -> Result<Frames> {
        Ok(remote::report(session.gateway.clone(), |events| self.perform(permit, session, Some(events))))
    }
}
