//! `resources/read`, `prompts/get` and `completion/complete`.

use tokio::time::Instant;
use toolway_mcp::{CallOptions, List, Peer, RawJson};

use super::{Serving, directory::qualify_uri_of, handler::RequestContext, relay::Relayable};
use crate::{
    access::{Permit, Use},
    base::{Code, Error, Frame, Result},
    content::Fetch,
    rpc::WireError,
    sessions::SessionGuard,
};

// The names of the frames that carry a fetch's outcome between nodes.
const RESULT: &str = "result";
const FAILED: &str = "failed";

/// A request for content, with the names and URIs that its server knows.
struct ResolvedFetch {
    server: String,
    fetch: Fetch,
    /// Whether the client asked for a resource by a qualified URI.
    was_qualified: bool,
}

impl ResolvedFetch {
    /// Qualifies the URIs of a resource's parts, if the client used a qualified URI.
    fn translate_result(&self, result: RawJson) -> RawJson {
        if !self.was_qualified {
            return result;
        }
        let Some(contents) = result.get("contents") else { return result };
        let contents = contents.items().into_iter().map(|content| qualify_uri_of(&self.server, &content));
        result.with("contents", Some(RawJson::array(contents)))
    }
}

impl RequestContext {
    /// If the request lacks a credential and the user then signs in, it is made a second time.
    pub(super) async fn fetch(&self, fetch: Fetch, peer: &Peer) -> Result<RawJson> {
        let resolved = self.resolve_fetch(fetch).await?;
        let mut outcome = self.relay_fetch(&resolved, peer).await;
        if let Err(error) = &outcome
            && self.sign_in(&resolved.server, error, peer).await
        {
            outcome = self.refreshed().await?.relay_fetch(&resolved, peer).await;
        }
        Ok(resolved.translate_result(outcome?))
    }

    async fn relay_fetch(&self, resolved: &ResolvedFetch, peer: &Peer) -> Result<RawJson> {
        let permit = self.caller.permit(&resolved.server, Use::Content)?;
        self.serving.relay(permit, resolved.fetch.clone(), peer).await
    }

    async fn resolve_fetch(&self, fetch: Fetch) -> Result<ResolvedFetch> {
        Ok(match fetch {
            Fetch::Resource(params) => {
                let (server, own) = self.resolve_member(&params, "uri").await?;
                let was_qualified = own.get("uri") != params.get("uri");
                ResolvedFetch { server, fetch: Fetch::Resource(own), was_qualified }
            }
            Fetch::Prompt(params) => {
                let (server, own) = self.resolve_member(&params, "name").await?;
                ResolvedFetch { server, fetch: Fetch::Prompt(own), was_qualified: false }
            }
            Fetch::Completion(params) => {
                let reference = params.get("ref").ok_or_else(|| Error::invalid("`ref` is missing"))?;
                let is_prompt = reference.field::<String>("type").is_some_and(|kind| kind == "ref/prompt");
                let (server, own) = self.resolve_member(&reference, if is_prompt { "name" } else { "uri" }).await?;
                ResolvedFetch { server, fetch: Fetch::Completion(params.with("ref", Some(own))), was_qualified: false }
            }
        })
    }

    /// Resolves an object's `name`, which is a prompt's, or its `uri`. Returns the server, and the object with the
    /// server's own value for that member.
    async fn resolve_member(&self, object: &RawJson, key: &str) -> Result<(String, RawJson)> {
        let given: String = object.field(key).ok_or_else(|| Error::invalid(format!("`{key}` must be a string")))?;
        let (server, own) = if key == "name" {
            let (server, own) = self.resolve_name(List::Prompts, &given).await?;
            (server.into_owned(), own)
        } else {
            self.resolve_uri(&given).await?
        };
        Ok((server, if own == given { object.clone() } else { object.with(key, Some(RawJson::of(&own))) }))
    }
}

impl Relayable for Fetch {
    const NAME: &str = "relay_fetch";
    const IS_REPEATABLE: bool = true;
    type Outcome = Result<RawJson>;

    fn wanted(&self) -> Use<'_> {
        Use::Content
    }

    async fn perform(
        self,
        _: &Serving,
        permit: Permit,
        session: SessionGuard,
        options: CallOptions,
    ) -> Result<RawJson> {
        self.send(&permit, &session, options).await
    }

    fn not_performed(error: Error) -> Result<RawJson> {
        Err(error)
    }

    fn interrupted() -> Result<RawJson> {
        Err(Error::new(Code::Unavailable, "the node that was making the request stopped; try again"))
    }

    fn write_outcome(outcome: Result<RawJson>) -> Frame {
        match outcome {
            Ok(result) => Frame::new(RESULT, result),
            Err(error) => Frame::new(FAILED, RawJson::of(&WireError::from(error))),
        }
    }

    fn read_outcome(&self, frame: &Frame, sent_at: Instant) -> Option<Result<RawJson>> {
        match frame.name.as_str() {
            RESULT => Some(Ok(frame.data.clone())),
            FAILED => Some(match frame.data.read::<WireError>() {
                Ok(error) => Err(error.into_error(sent_at)),
                Err(_) => Self::interrupted(),
            }),
            _ => None,
        }
    }
}
