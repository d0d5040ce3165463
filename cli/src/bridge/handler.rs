//! Passes the clients' requests to the child. Arguments and results are not looked into.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::{
    sync::broadcast::{Receiver, error::RecvError},
    time::sleep,
};
use toolway_mcp::{
    Arguments, Description, Error, Handler, List, Notice, Notices, Peer, RawJson, RpcError, Subscription,
};

use super::child::{Child, Running};

const RESUBSCRIBE_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Relay(pub(super) Arc<Child>);

fn rpc_error(error: Error) -> RpcError {
    error.rpc().cloned().unwrap_or_else(|| {
        let doubt = if error.dispatched() { "; the request may have run" } else { "" };
        RpcError::new(RpcError::INTERNAL, format!("{error}{doubt}"))
    })
}

impl Relay {
    async fn running(&self) -> Result<Arc<Running>, RpcError> {
        let down = |reason| RpcError::new(RpcError::INTERNAL, format!("the server is not running: {reason}"));
        self.0.running().await.map_err(down)
    }

    async fn subscribe(&self, uri: &str) -> Result<(Arc<Running>, Subscription), RpcError> {
        let running = self.running().await?;
        running.client.subscribe(uri).await.map(|subscription| (running, subscription)).map_err(rpc_error)
    }

    /// A subscription outlasts the child. Each new one is subscribed to, and counts as an update.
    async fn updates(&self, uri: &str) -> Result<Notices, RpcError> {
        let state = (self.clone(), uri.to_owned(), self.0.notices.subscribe(), self.subscribe(uri).await?);
        let next = async |(relay, uri, mut notices, mut held): (Self, String, Receiver<Notice>, (Arc<Running>, _))| {
            let update = loop {
                match tokio::select! { heard = notices.recv() => Some(heard), () = held.0.client.closed() => None } {
                    Some(Ok(notice)) if notice.updates(&uri) => break Some(notice),
                    Some(Ok(_)) => {}
                    Some(Err(_)) => break None,
                    None => match relay.subscribe(&uri).await {
                        Ok(renewed) => {
                            held = renewed;
                            break None;
                        }
                        Err(_) => sleep(RESUBSCRIBE_PAUSE).await,
                    },
                }
            };
            let update = update.unwrap_or_else(|| Notice::new(Notice::UPDATED, RawJson::of(&json!({"uri": uri}))));
            Some((update, (relay, uri, notices, held)))
        };
        Ok(stream::unfold(state, next).boxed())
    }

    fn notices(&self) -> Notices {
        let next = async |mut notices: Receiver<Notice>| {
            let heard = match notices.recv().await {
                Ok(notice) if notice.is_claimed || notice.method == Notice::UPDATED => Vec::new(),
                Ok(notice) => vec![notice],
                Err(RecvError::Lagged(_)) => [List::Tools, List::Resources, List::Prompts].map(List::change).into(),
                Err(RecvError::Closed) => return None,
            };
            Some((stream::iter(heard), notices))
        };
        stream::unfold(self.0.notices.subscribe(), next).flatten().boxed()
    }
}

impl Handler for Relay {
    async fn describe(&self) -> Result<Description, RpcError> {
        Ok(Description::relaying(self.running().await?.client.info(), "bridge"))
    }

    async fn handle(&self, method: &str, params: RawJson, peer: Peer) -> Result<RawJson, RpcError> {
        let (running, name) = (self.running().await?, params.field::<String>("name"));
        let tool = match name.filter(|_| method == "tools/call") {
            Some(name) => self.0.tool(&running, &name).await,
            None => None,
        };
        let Some(tool) = tool else {
            return running.client.request(method, &params, peer.call_options()).await.map_err(rpc_error);
        };
        let arguments = Arguments::of(params.get("arguments"));
        let arguments = arguments.map_err(|error| RpcError::invalid_params(error.to_string()))?;
        peer.mirrored().map(|mirrored| mirrored.verify(tool.definition(), &arguments)).transpose()?;
        running.client.call_tool(&tool, &arguments, peer.call_options()).await.map_err(rpc_error)
    }

    async fn listen(&self, resource: Option<&str>) -> Result<Notices, RpcError> {
        match resource {
            Some(uri) => self.updates(uri).await,
            None => Ok(self.notices()),
        }
    }
}
